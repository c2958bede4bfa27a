"""The rules of an episode in the built-in world: success, timeout, path ratio, and crossing the wall."""

import math
from typing import TYPE_CHECKING, Any

from engine.world.room import STEP_SIZE, SUCCESS_RADIUS, WALL_LEFT, WALL_RIGHT, Room

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

WALL_CENTER = (WALL_LEFT + WALL_RIGHT) / 2


def has_reached_goal[Array: ("Tensor", "NDArray[Any]")](positions: Array, goals: Array) -> Array:
    """Whether each of `positions` [..., 2] lies within `SUCCESS_RADIUS` of its goal in `goals` [..., 2]."""
    return ((positions - goals) ** 2).sum(-1) <= SUCCESS_RADIUS**2


def compute_path_ratio(step_count: int, shortest_distance: float) -> float | None:
    """The length of `step_count` full steps over the shortest path's. None if no path exists."""
    return step_count * STEP_SIZE / shortest_distance if math.isfinite(shortest_distance) else None


def has_center_wall(room: Room) -> bool:
    """Whether `room` is divided by the standard wall alone, so that crossing it is defined."""
    return bool(room.walls) and all((left, right) == (WALL_LEFT, WALL_RIGHT) for left, _, right, _ in room.walls)


def has_crossed_wall(start_x: "Tensor | float", positions: "Tensor") -> "Tensor":
    """Whether `positions` [..., 2] lie on the other side of the standard wall's center line from `start_x` [...]."""
    return (positions[..., 0] > WALL_CENTER) != (start_x > WALL_CENTER)
