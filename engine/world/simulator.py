"""The ground-truth dynamics of the agent, batched."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.actions import clip_actions
from engine.tensors import get_array_module
from engine.world.room import BORDER_MARGIN, STEP_SIZE, Room

# The agent stops this far from a wall face. Walls can then include their boundary, which leaves no seam between
# adjacent walls, and the agent still slides along them.
WALL_CLEARANCE = 1e-6
SENTINEL_WALL = (2.0, 2.0, 3.0, 3.0)  # outside the room, so an empty room needs no special case

type FloatArray = NDArray[np.float32]


@lru_cache(maxsize=64)
def get_wall_boxes(room: Room, device: torch.device) -> Tensor:
    """The walls [walls + 1, 4]. The last is `SENTINEL_WALL`."""
    return torch.tensor([*room.walls, SENTINEL_WALL], device=device)


def stack_walls(rooms: Sequence[Room]) -> FloatArray:
    """The walls [4, walls, rooms] of all `rooms`, padded with `SENTINEL_WALL`."""
    wall_count = 1 + max(len(room.walls) for room in rooms)
    boxes = [[*room.walls, *[SENTINEL_WALL] * (wall_count - len(room.walls))] for room in rooms]
    return np.ascontiguousarray(np.transpose(boxes), np.float32)


def move_agents(walls: FloatArray, positions: FloatArray, actions: FloatArray) -> FloatArray:
    """`step` of `positions` and `actions` [n, 2], each agent among its own `walls` [4, walls, n or 1]."""
    displacements = STEP_SIZE * clip_actions(actions)
    return np.array(_move(list(walls), *positions.T, *displacements.T)).T


def step(room: Room, positions: Tensor, pushes: Tensor) -> Tensor:
    """The positions [..., 2] that result from one action, `pushes` [..., 2], at `positions` [..., 2]."""
    return roll(room, positions, pushes[..., None, :])[..., 0, :]


def roll(room: Room, starts: Tensor, pushes: Tensor) -> Tensor:
    """Roll out the action sequences `pushes` [..., steps, 2] from `starts` [..., 2].

    Returns the position [..., steps, 2] after each action.
    """
    starts, displacements = torch.broadcast_tensors(starts[..., None, :], STEP_SIZE * clip_actions(pushes))
    # With agents along the last axis and walls along the first, every operation runs over contiguous memory.
    faces = get_wall_boxes(room, starts.device).T[..., None].unbind()
    x, y = starts[..., 0, :].reshape(-1, 2).T.contiguous()
    coordinates = []
    for dx, dy in displacements.reshape(len(x), *displacements.shape[-2:]).permute(1, 2, 0).contiguous():
        x, y = _move(faces, x, y, dx, dy)
        coordinates += [x, y]
    return torch.stack(coordinates).T.contiguous().view(displacements.shape)


def is_free(room: Room, positions: Tensor) -> Tensor:
    """Whether `positions` [..., 2] lie outside all walls and inside the border margin."""
    walls = get_wall_boxes(room, positions.device)
    points = positions[..., None, :]
    is_in_wall = ((walls[:, :2] <= points) & (points <= walls[:, 2:])).all(-1).any(-1)
    return ~is_in_wall & ((positions >= BORDER_MARGIN) & (positions <= 1 - BORDER_MARGIN)).all(-1)


def _move[Array: (Tensor, NDArray[Any])](
    faces: Sequence[Array], x: Array, y: Array, dx: Array, dy: Array
) -> tuple[Array, Array]:
    """Move along x and then along y. The four `faces` are [walls, agents or 1], and the others are [agents]."""
    x0, y0, x1, y1 = faces
    x = _move_along_axis(x, dx, x0, x1, is_aligned=(y0 <= y) & (y <= y1))
    return x, _move_along_axis(y, dy, y0, y1, is_aligned=(x0 <= x) & (x <= x1))


def _move_along_axis[Array: (Tensor, NDArray[Any])](
    coordinates: Array, displacements: Array, low_faces: Array, high_faces: Array, is_aligned: Array
) -> Array:
    """Add `displacements` to `coordinates` [agents], stopping at the first wall that `is_aligned` [walls, agents]."""
    xp = get_array_module(coordinates)
    upper_limits = xp.amin(xp.where(is_aligned & (low_faces > coordinates), low_faces - WALL_CLEARANCE, 1.0), 0)
    lower_limits = xp.amax(xp.where(is_aligned & (high_faces < coordinates), high_faces + WALL_CLEARANCE, 0.0), 0)
    limits = xp.minimum(lower_limits, coordinates), xp.maximum(upper_limits, coordinates)
    return (coordinates + displacements).clip(*limits).clip(BORDER_MARGIN, 1 - BORDER_MARGIN)
