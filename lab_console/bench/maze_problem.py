"""The keypoint model at the start of an episode, in a maze whose frames have any size."""

from functools import partial

import torch
from torch import Tensor

from engine.card import BUNDLED_PREFIX
from engine.models.checkpoint import load_checkpoint
from engine.models.dispatch import encode_observations
from engine.planning.measures import Transition
from engine.planning.mpc import MPCController
from engine.planning.registry import make_cost_function, make_planner
from engine.strategy import PlanSettings
from engine.world.catalog import find_room
from engine.world.episodes import sample_episode
from engine.world.geometry import get_cell_centers, rasterize_walls
from engine.world.room import Point, Room
from lab_console.bench.planning_problem import SEED


class MazeProblem:
    """The walls scale with `image_size`, and the agent keeps the size in pixels at which the model was trained."""

    def __init__(self, image_size: int, device: torch.device) -> None:
        checkpoint = load_checkpoint(f"{BUNDLED_PREFIX}keypoint", device)
        self.model = checkpoint.model
        self.planner = make_planner(PlanSettings().resolve_defaults(checkpoint.metadata), self.model)
        self.room = find_room(f"maze:{SEED}")
        self.episode = sample_episode(self.room, SEED, 0)
        self.frame = _render_frame(self.room, self.episode.start, image_size).to(device)
        self.goal_frame = _render_frame(self.room, self.episode.goal, image_size).to(device)
        self.env_indices = torch.arange(1, device=device)
        self.controller = self.start_episode()

    @torch.no_grad()
    def start_episode(self) -> MPCController:
        """Encode both frames, compute the arrival-time field and select the first action."""
        make_cost = partial(make_cost_function, "wavefront", self.model)
        view = encode_observations(self.model, self.frame)
        goal = encode_observations(self.model, self.goal_frame)
        controller = MPCController(self.model, make_cost, self.planner, view, goal, [SEED])
        controller.select_actions(self.env_indices)
        return controller

    @torch.no_grad()
    def compute_field(self) -> None:
        """Compute the arrival-time field again, as after a change of the scene."""
        self.controller.cost_fn.observe(Transition(self.env_indices, self.controller.view, None))


def _render_frame(room: Room, position: Point, image_size: int) -> Tensor:
    """A frame [1, 2, image_size, image_size] with the channels of `engine.world.camera.render`."""
    offsets = image_size * (torch.from_numpy(get_cell_centers(image_size)) - torch.tensor(position))
    agent_channel = (-0.5 * offsets.square().sum(-1)).clamp(min=-40).exp()
    return torch.stack([agent_channel, torch.from_numpy(rasterize_walls(room, image_size)).to(agent_channel)])[
        None
    ].float()
