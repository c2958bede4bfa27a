"""Fermat's principle: gradient descent on the arrival time follows the shortest path."""

import math

import numpy as np

from engine.world.arrival import DEFAULT_GRID_SIZE, arrival_time
from engine.world.geometry import Array, get_cell_centers
from engine.world.room import Point, Room


def compute_distance_field(room: Room, goal: Point, measure: str, size: int = DEFAULT_GRID_SIZE) -> Array:
    """The distance [size, size] to `goal`: geodesic if `measure` is "walking", and Euclidean if it is "straight".

    Both are infinite in the cells that the agent cannot reach.
    """
    geodesic = arrival_time(room, goal, size)
    if measure == "walking":
        return geodesic
    euclidean = np.linalg.norm(get_cell_centers(size) - goal, axis=-1)
    return np.where(np.isfinite(geodesic), euclidean, np.inf)


def descend_field(field: Array, start: Point) -> Array:
    """The gradient descent path [points, 2] on `field` from `start` to a local minimum, in steps of half a cell."""
    size = len(field)
    padded = np.pad(field, 1, constant_values=np.inf)
    free_centers = get_cell_centers(size)[np.isfinite(field)]
    # A start beside a wall may lie in a blocked cell, so the descent begins at the nearest free one.
    x, y = free_centers[np.linalg.norm(free_centers - start, axis=1).argmin()] * size + 1
    path = [start]
    while True:
        path.append(((x - 1) / size, (y - 1) / size))
        row, column = int(y), int(x)
        dx = _compute_upwind_descent(*padded[row, column - 1 : column + 2])
        dy = _compute_upwind_descent(*padded[row - 1 : row + 2, column])
        norm = math.hypot(dx, dy)
        if not norm:
            return np.array(path)
        x += dx / norm / 2
        if padded[int(y + dy / norm / 2), int(x)] <= padded[row, column]:  # otherwise it would cut a wall's corner
            y += dy / norm / 2


def _compute_upwind_descent(previous: float, current: float, following: float) -> float:
    """The one-sided difference to the lower neighbor, signed by its side. A central difference is 0 on a ridge."""
    decrease = max(current - min(previous, following), 0)
    return decrease if following <= previous else -decrease
