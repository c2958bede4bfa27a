"""Cost functions that need the built-in room: true distances, and the exploration behind `experience`."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from engine.envs.decoder import LatentDecoder
from engine.models.base import View, WorldModel
from engine.planning.landmark_graph import LandmarkGraph, generate_random_actions
from engine.planning.measures import Measure, TableCost
from engine.seeding import derive_seed
from engine.world.episodes import sample_episode
from engine.world.geometry import get_cell_centers
from engine.world.room import Point, Room
from engine.world.simulator import roll

EXACT_GRID_SIZE = 128  # cells a side of the table that the oracle model reads
UNREACHABLE_COST = 100.0  # replaces an infinite distance, so that action sequences can still be ranked


class _PositionTableCost(Measure):
    """A table [batch, cells] of distances, for a model whose latent is the position."""

    def __init__(self, model: WorldModel, goal: View, table: Tensor) -> None:
        super().__init__(model, goal)
        self.table = table

    def cost(self, latents: Tensor, env_indices: Tensor) -> Tensor:
        column, row = (latents * EXACT_GRID_SIZE).long().clamp(0, EXACT_GRID_SIZE - 1).unbind(-1)
        return self.table[env_indices[:, None, None], row * EXACT_GRID_SIZE + column]


def make_privileged_cost(name: str, decoder: LatentDecoder, goal: View, goal_positions: Sequence[Point]) -> Measure:
    """`walking` or `straight`: decode each latent to a position, and read the true distance there."""
    if decoder.is_exact:
        points = get_cell_centers(EXACT_GRID_SIZE).reshape(-1, 2)
    else:
        points = decoder.grid_positions.double().cpu().numpy()
    if name == "walking":
        from engine.world.arrival import arrival_at  # no other cost function needs scikit-fmm

        distances = [arrival_at(decoder.room, position, points) for position in goal_positions]
    else:
        distances = [np.linalg.norm(points - position, axis=1) for position in goal_positions]
    table = torch.from_numpy(np.minimum(np.stack(distances), UNREACHABLE_COST)).float().to(decoder.device)
    if decoder.is_exact:
        return _PositionTableCost(decoder.model, goal, table)
    return TableCost(decoder.model, goal, decoder.grid_index, table)


def explore_room(decoder: LatentDecoder, step_count: int, seed: int) -> LandmarkGraph:
    """The landmark graph of `step_count` random steps. The model gets their observations and actions, nothing else."""
    positions, actions = _sample_exploration(decoder.room, step_count, seed)
    return LandmarkGraph(decoder.encode_positions(positions.to(decoder.device)).code, actions.to(decoder.device))


@lru_cache(maxsize=16)
def _sample_exploration(room: Room, step_count: int, seed: int) -> tuple[Tensor, Tensor]:
    rng = np.random.default_rng(derive_seed("wander", room.walls, seed))
    actions = torch.stack(list(islice(generate_random_actions(rng), step_count)))
    start = torch.tensor(sample_episode(room, derive_seed("wander", seed), 0).start)
    return torch.cat([start[None], roll(room, start, actions)]), actions
