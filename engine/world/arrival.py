"""The ground-truth arrival-time field: the geodesic distance to the goal, by the fast marching method."""

import numpy as np
import skfmm
from numpy.typing import NDArray

from engine.errors import InputError
from engine.world.geometry import Array, compute_visible_distances, get_cell_centers
from engine.world.room import BORDER_MARGIN, Point, Room

DEFAULT_GRID_SIZE = 128
MAX_GRID_SIZE = 4096
SOURCE_RADIUS_CELLS = 3  # the front starts as a disk of this radius, which halves the error of a point source
NEIGHBOR_OFFSETS = np.array([(dx, dy) for dx in (-1, 0, 1) for dy in (-1, 0, 1)])


def arrival_time(room: Room, goal: Point, size: int = DEFAULT_GRID_SIZE) -> Array:
    """The geodesic distance [size, size] from each cell center to `goal`. Infinite in walls and where unreachable."""
    if not 1 <= size <= MAX_GRID_SIZE:
        raise InputError(f"size must lie in 1..{MAX_GRID_SIZE}, got {size}")
    centers = get_cell_centers(size)
    distances = np.linalg.norm(centers - goal, axis=-1)
    is_blocked = _find_blocked_cells(room, size)

    # The source disk excludes every cell that a wall hides from the goal, but includes the nearest visible cell.
    is_near = (distances < SOURCE_RADIUS_CELLS / size) & ~is_blocked
    is_visible = np.zeros_like(is_near)
    is_visible[is_near] = np.isfinite(compute_visible_distances(room, centers[is_near], np.array([goal]))[:, 0])
    nearest_hidden_distance = distances[is_near & ~is_visible].min(initial=SOURCE_RADIUS_CELLS / size)
    nearest_visible_distance = distances[is_visible].min(initial=np.inf)
    radius = max(nearest_hidden_distance, nearest_visible_distance + 1e-9)
    is_source = is_visible & (distances < radius)

    field = np.where(is_source, distances, np.inf)
    if not (_find_adjacent_cells(is_source) & ~is_source & ~is_blocked).any():
        return field  # the front cannot leave the source, so there is no zero contour to march from
    level_set = np.where(is_source, distances - radius, np.maximum(distances - radius, 1e-9))
    times = skfmm.travel_time(np.ma.MaskedArray(level_set, is_blocked), np.ones((size, size)), dx=1 / size, order=2)
    return np.where(is_source, field, np.ma.filled(times, np.inf) + radius)


def arrival_at(room: Room, goal: Point, points: Array, size: int = DEFAULT_GRID_SIZE) -> Array:
    """The geodesic distance [...] from `points` [..., 2] to `goal`, read from a field of `size` × `size` cells."""
    return sample_field(room, arrival_time(room, goal, size), points)


def sample_field(room: Room, field: Array, points: Array) -> Array:
    """The values [...] of the arrival-time `field` [size, size] at `points` [..., 2]."""
    size = len(field)
    flat_points = points.reshape(-1, 2)
    cells = (flat_points.clip(BORDER_MARGIN, 1 - BORDER_MARGIN - 1e-6) * size).astype(int)
    times = field[cells[:, 1], cells[:, 0]]
    # A free point beside a wall may lie in a blocked cell. It uses the best neighbor cell that is visible from it.
    blocked_indices = np.flatnonzero(np.isinf(times))
    neighbors = (cells[blocked_indices, None] + NEIGHBOR_OFFSETS).clip(0, size - 1)
    distances = compute_visible_distances(room, flat_points[blocked_indices], (neighbors + 0.5) / size)
    times[blocked_indices] = (distances + field[neighbors[..., 1], neighbors[..., 0]]).min(1)
    return times.reshape(points.shape[:-1])


def _find_blocked_cells(room: Room, size: int) -> NDArray[np.bool_]:
    """The mask [size, size] of cells that are in a wall or in the border margin."""
    centers = (np.arange(size) + 0.5) / size
    is_outside = (centers < BORDER_MARGIN) | (centers > 1 - BORDER_MARGIN)
    is_blocked = is_outside[:, None] | is_outside

    def rasterize_interval(low: float, high: float) -> NDArray[np.bool_]:
        is_inside = (low <= centers) & (centers <= high)
        is_inside[min(int((low + high) / 2 * size), size - 1)] = True  # a wall thinner than a cell still blocks
        return is_inside

    for x0, y0, x1, y1 in room.walls:
        is_blocked |= rasterize_interval(y0, y1)[:, None] & rasterize_interval(x0, x1)
    return is_blocked


def _find_adjacent_cells(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The cells that share an edge with a cell of `mask`. The grid does not wrap around."""
    padded = np.pad(mask, 1)
    return padded[:-2, 1:-1] | padded[2:, 1:-1] | padded[1:-1, :-2] | padded[1:-1, 2:]
