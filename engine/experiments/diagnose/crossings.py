"""Whether a model predicts where walls stop the agent, measured against the true room."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass

import torch
from torch import Tensor

from engine.actions import get_unit_directions
from engine.envs.decoder import LatentDecoder
from engine.models.checkpoint import Checkpoint
from engine.models.dispatch import rollout_latents
from engine.statistics import Rate
from engine.world.room import STEP_SIZE, Room
from engine.world.rules import has_crossed_wall, has_reached_goal
from engine.world.simulator import roll

HEIGHT_COUNT = 37
START_X = 0.35
CROSSING_STEP_COUNT = 7
STRAIGHT_STEP_COUNT = 5


@dataclass(frozen=True)
class CrossingCounts:
    """Trials in which the agent gets through and in which it is blocked, and those that the model predicts right."""

    open: int
    open_right: int
    blocked: int
    blocked_right: int

    @classmethod
    def add_up(cls, counts: Iterable["CrossingCounts"]) -> "CrossingCounts":
        """The sum of `counts`, field by field."""
        return cls(*map(sum, zip(*map(astuple, counts), strict=True)))

    @property
    def right(self) -> int:
        return self.open_right + self.blocked_right

    @property
    def rate(self) -> Rate:
        return Rate(self.right, self.open + self.blocked)

    @property
    def rates(self) -> dict[str, Rate]:
        """That of all trials, and those of the open and the blocked ones."""
        return {
            "all": self.rate,
            "open": Rate(self.open_right, self.open),
            "blocked": Rate(self.blocked_right, self.blocked),
        }

    @property
    def fraction(self) -> float:
        return self.rate.fraction


@torch.no_grad()
def count_wall_crossings(checkpoint: Checkpoint, room: Room) -> CrossingCounts:
    """Roll out full actions towards the standard wall at many heights, and compare the side with the simulator's."""
    decoder = LatentDecoder(checkpoint, room)
    heights = torch.linspace(0.05, 0.95, HEIGHT_COUNT, device=decoder.device)
    starts = torch.stack([torch.full_like(heights, START_X), heights], -1)
    actions = get_unit_directions(1, decoder.device).expand(HEIGHT_COUNT, _round_up(checkpoint, CROSSING_STEP_COUNT), 2)
    is_open = has_crossed_wall(START_X, roll(room, starts, actions)[:, -1])
    return _count(is_open, has_crossed_wall(START_X, _predict_ends(decoder, starts, actions)) == is_open)


@torch.no_grad()
def count_straight_runs(checkpoint: Checkpoint, room: Room) -> CrossingCounts:
    """For any room: of straight runs from all over it, those whose predicted end is near the real one."""
    decoder = LatentDecoder(checkpoint, room)
    starts = decoder.grid_positions[::3]
    directions = get_unit_directions(8, decoder.device)[torch.arange(len(starts)) % 8]
    actions = directions[:, None].expand(-1, _round_up(checkpoint, STRAIGHT_STEP_COUNT), -1)
    ends = roll(room, starts, actions)[:, -1]
    is_open = (starts + STEP_SIZE * actions.sum(1) - ends).norm(dim=1) < 1e-4
    return _count(is_open, has_reached_goal(_predict_ends(decoder, starts, actions), ends))


def _round_up(checkpoint: Checkpoint, step_count: int) -> int:
    """`step_count` simulator steps, rounded up to whole model steps."""
    return step_count + -step_count % checkpoint.metadata.design.action_repeat


def _predict_ends(decoder: LatentDecoder, starts: Tensor, actions: Tensor) -> Tensor:
    model_actions = actions[:, None, :: decoder.checkpoint.metadata.design.action_repeat]
    latents = rollout_latents(decoder.model, decoder.encode_positions(starts), model_actions)
    return decoder.decode(latents[:, 0, -1])


def _count(is_open: Tensor, is_right: Tensor) -> CrossingCounts:
    masks = (is_open, is_open & is_right, ~is_open, ~is_open & is_right)
    return CrossingCounts(*(int(mask.sum()) for mask in masks))
