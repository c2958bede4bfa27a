"""Trajectory stitching: synthetic sequences through stored states, around the positions where the world has changed.

A short walk passes a new door a few times, in a few directions. But every stored state, of the walk or of the replay
buffer, marks a free position. So an action leads to the stored state that is nearest to its target, and where there is
none, there is a wall. Positions are those of the model's position probe, and their unit is one action.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from engine.actions import clip_actions
from engine.experiments.adapt.exploration import ExplorationBuffer, compute_similarities
from engine.experiments.adapt.latent_sequences import LatentSequences
from engine.experiments.adapt.trajectory import HORIZON

CELL_SIZE = 0.2  # one replayed state is kept for each cell
SNAP_RADIUS = 0.4  # a move that ends this near its target is free, and its action is relabeled to the exact move
REACH_MARGIN = 0.05
FRICTION = 0.1  # a cost on the length of a move, without which a blocked agent drifts along the wall
MAX_WALK_DEVIATION = 0.25  # from the line of an action, of a state of the walk that it leads to
START_RADIUS = 3  # around a change
AIM_STD = 1.2  # of the point that a sequence heads for, around the change
ACTION_NOISE_STD = 0.2  # around a sequence's heading
MAX_FREE_ERROR = 0.25  # of the displacement of a step that touched nothing
WALL_DEPTHS = (0.12, 1.3)  # behind an unexpected collision, the replayed states in this range are dropped
WALL_HALF_LENGTH = 2
OCCUPIED_DEPTH = 0.6  # that applies only if a replayed state lies this far behind it,
OCCUPIED_RADIUS = 0.25  # within this distance
ALIGNMENT_STATES = 64  # of the walk
ALIGNMENT_BANDWIDTH = 0.2
TEST_SEQUENCES = 64
MAX_TEST_ERROR = 0.5
MIN_TEST_ACCURACY = 0.9


class StoredStates(NamedTuple):
    """Free states of the target domain."""

    latents: Tensor  # [n, latent_size]
    positions: Tensor  # [n, 2]
    replay_count: int  # the states after these are the walk's


def find_successors(stored_positions: Tensor, replay_count: int, positions: Tensor, actions: Tensor) -> Tensor:
    """The indices [n] in `stored_positions` [m, 2] that `actions` [n, 2] lead to from `positions` [n, 2].

    A move that slides along a wall ends in the disc whose diameter is the action. Only states in that disc count, which
    excludes those behind a wall that is thicker than the action is long. The states from index `replay_count` on are
    the walk's. They must lie near the action's line, or a new door would draw in moves that the wall beside it blocks.
    """
    radii = actions.norm(dim=1, keepdim=True) / 2 + REACH_MARGIN
    rows, indices = (torch.cdist(positions + actions / 2, stored_positions) <= radii).nonzero().T
    moves = stored_positions[indices] - positions[rows]
    costs = (moves - actions[rows]).norm(dim=1) + FRICTION * moves.norm(dim=1)
    directions = normalize(actions, dim=1)[rows]
    deviations = (moves[:, 0] * directions[:, 1] - moves[:, 1] * directions[:, 0]).abs()
    costs.masked_fill_((indices >= replay_count) & (deviations > MAX_WALK_DEVIATION), torch.inf)
    min_costs = costs.new_zeros(len(positions)).scatter_reduce(0, rows, costs, "amin", include_self=False)
    is_best = costs == min_costs[rows]
    return indices.new_zeros(len(positions)).scatter_reduce(0, rows[is_best], indices[is_best], "amax")


def can_stitch(positions: Tensor, actions: Tensor) -> bool:
    """Whether stitching reproduces held-out steps of `positions` [n, steps + 1, 2] and `actions` [n, steps, 2].

    It does not if walls are thin or the states are sparse, relative to an action.
    """
    starts = positions[:TEST_SEQUENCES, :-1].flatten(0, 1)
    ends = positions[:TEST_SEQUENCES, 1:].flatten(0, 1)
    test_actions = actions[:TEST_SEQUENCES].flatten(0, 1)
    stored_positions = positions[TEST_SEQUENCES:].flatten(0, 1)
    if not len(stored_positions):
        return False
    stored_positions = stored_positions[_select_one_per_cell(stored_positions)]
    successors = find_successors(stored_positions, len(stored_positions), starts, test_actions)
    errors = (stored_positions[successors] - ends).norm(dim=1)
    return bool((errors < MAX_TEST_ERROR).float().mean() >= MIN_TEST_ACCURACY)


def _select_one_per_cell(positions: Tensor) -> Tensor:
    cells, cell_indices = (positions / CELL_SIZE).round().unique(dim=0, return_inverse=True)
    indices = torch.arange(len(positions), device=positions.device)
    return indices.new_zeros(len(cells)).scatter_reduce(0, cell_indices, indices, "amax")


class Stitcher:
    """Makes sequences of the target domain from `buffer` and from `replay_latents` [groups, n, latent_size]."""

    @torch.no_grad()
    def __init__(self, buffer: ExplorationBuffer, replay_latents: Tensor) -> None:
        self._buffer = buffer
        self._replay_latents = replay_latents
        self._replay_positions = buffer.model.locator(replay_latents)
        self._kept_indices = _select_one_per_cell(self._replay_positions.flatten(0, 1))

    @torch.no_grad()
    def make_sequences(self, count: int, generator: torch.Generator) -> LatentSequences | None:
        """`count` sequences that start near a change, or None if the walk has met none."""
        steps = self._buffer.get_recent_steps()
        if not steps.is_changed.any():
            return None
        states = self.collect_states()
        changes = steps.ends[steps.is_changed]
        change_indices, start_indices = (torch.cdist(changes, states.positions) < START_RADIUS).nonzero().T
        if not len(start_indices):
            return None
        # Each start is equally likely, however many changes are near it.
        weights = 1 / start_indices.bincount()[start_indices]
        pairs = torch.multinomial(weights.cpu(), count, replacement=True, generator=generator)
        indices = [start_indices[pairs]]
        aims = changes[change_indices[pairs]] + AIM_STD * torch.randn(count, 2, generator=generator).to(changes)
        headings = normalize(aims - states.positions[indices[0]], dim=1)
        noise = ACTION_NOISE_STD * torch.randn(count, HORIZON, 2, generator=generator)
        actions = clip_actions(headings[:, None] + noise.to(headings))
        for step_actions in actions.unbind(1):
            starts = states.positions[indices[-1]]
            indices.append(find_successors(states.positions, states.replay_count, starts, step_actions))
        paths = torch.stack(indices, 1)
        moves = states.positions[paths].diff(dim=1)
        is_free = (moves - actions).norm(dim=-1, keepdim=True) < SNAP_RADIUS
        is_free |= paths[:, 1:, None] >= states.replay_count  # the walk's states are too sparse to imply a wall
        return LatentSequences(states.latents[paths], actions.new_zeros(count, 0), moves.where(is_free, actions))

    @torch.no_grad()
    def collect_states(self) -> StoredStates:
        """The replayed states that no collision of the walk contradicts, and the walk's own."""
        steps = self._buffer.get_recent_steps()
        latents = self._align_replay_latents(steps.end_latents, steps.ends).flatten(0, 1)[self._kept_indices]
        positions = self._replay_positions.flatten(0, 1)[self._kept_indices]

        normals = normalize(steps.shortfalls, dim=1)
        shortfall_norms = steps.shortfalls.norm(dim=1)
        is_new_wall = steps.is_changed & (shortfall_norms > SNAP_RADIUS)
        contacts, normals = steps.ends[is_new_wall], normals[is_new_wall]
        was_free = torch.cdist(contacts + OCCUPIED_DEPTH * normals, positions).amin(1) < OCCUPIED_RADIUS
        contacts, normals = contacts[was_free], normals[was_free]
        depths = positions @ normals.T - (contacts * normals).sum(1)
        is_abreast = torch.cdist(positions, contacts).square() - depths.square() < WALL_HALF_LENGTH**2
        is_kept = ~(is_abreast & (depths > WALL_DEPTHS[0]) & (depths < WALL_DEPTHS[1])).any(1)

        is_free = shortfall_norms < MAX_FREE_ERROR  # states on its jambs would widen a new door
        return StoredStates(
            torch.cat([latents[is_kept], steps.end_latents[is_free]]),
            torch.cat([positions[is_kept], steps.ends[is_free]]),
            int(is_kept.sum()),
        )

    def _align_replay_latents(self, walk_latents: Tensor, walk_positions: Tensor) -> Tensor:
        """Shift each group, which has one layout, by the mean difference to the walk's latents at equal positions."""
        stride = math.ceil(len(walk_positions) / ALIGNMENT_STATES)
        latents, positions = self._replay_latents, self._replay_positions
        weights = compute_similarities(positions, walk_positions[::stride], ALIGNMENT_BANDWIDTH)  # [groups, n, walk]
        weights /= weights.sum((1, 2), keepdim=True)
        shifts = weights.sum(1) @ walk_latents[::stride] - (weights.sum(2, keepdim=True) * latents).sum(1)
        return latents + shifts[:, None]
