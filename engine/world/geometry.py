"""Exact geometry of a room's walls: coverage of grid cells, visibility, and shortest paths."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from engine.world.room import Point, Room

type Array = NDArray[np.float64]
CORNER_OFFSET = 3e-7  # paths turn this far outside a corner, because walls include their boundary
MAX_CHUNK_EDGES = 2**20  # of the visibility graphs that are relaxed at once


def get_cell_centers(size: int) -> Array:
    """The (x, y) of each cell of a grid over the room, as [row, column, 2] with row 0 at y = 0."""
    centers = (np.arange(size) + 0.5) / size
    return np.stack(np.meshgrid(centers, centers), -1)


def rasterize_walls(room: Room, size: int) -> Array:
    """The fraction [size, size] of each cell that walls cover. Overlapping walls count once."""
    walls = np.array(room.walls).reshape(-1, 4)
    grid_lines = np.arange(size + 1) / size
    # Split the room at every wall face and grid line, so that each rectangle is entirely wall or entirely free.
    x_edges = np.union1d(grid_lines, walls[:, 0::2])
    y_edges = np.union1d(grid_lines, walls[:, 1::2])
    is_wall = np.zeros((len(y_edges) - 1, len(x_edges) - 1))
    for x0, y0, x1, y1 in walls:
        is_wall[slice(*y_edges.searchsorted([y0, y1])), slice(*x_edges.searchsorted([x0, x1]))] = 1
    areas = is_wall * np.outer(np.diff(y_edges), np.diff(x_edges)) * size**2
    row_areas = np.add.reduceat(areas, y_edges.searchsorted(grid_lines[:-1]), 0)
    return np.add.reduceat(row_areas, x_edges.searchsorted(grid_lines[:-1]), 1)


def compute_visible_distances(room: Room, sources: Array, targets: Array) -> Array:
    """Distances [n, m] from `sources` [n, 2] to `targets` [m, 2] or [n, m, 2]. Infinite where a wall is between."""
    starts, ends = np.broadcast_arrays(sources[:, None].astype(float), targets)
    center_x, center_y = ((ends + starts) / 2).reshape(-1, 2).T.copy()
    half_dx, half_dy = ((ends - starts) / 2).reshape(-1, 2).T.copy()
    distances = 2 * np.hypot(half_dx, half_dy)
    left, right = center_x - abs(half_dx), center_x + abs(half_dx)
    bottom, top = center_y - abs(half_dy), center_y + abs(half_dy)
    for x0, y0, x1, y1 in np.array(room.walls).reshape(-1, 4) + 1e-12 * np.array([-1, -1, 1, 1]):
        # Separating axis test: a segment misses a wall if they are disjoint along x, y or the segment's normal.
        candidates = np.flatnonzero((left <= x1) & (right >= x0) & (bottom <= y1) & (top >= y0))
        dx, dy = half_dx[candidates], half_dy[candidates]
        normal_offset = dx * (y0 + y1 - 2 * center_y[candidates]) - dy * (x0 + x1 - 2 * center_x[candidates])
        normal_extent = abs(dx) * (y1 - y0) + abs(dy) * (x1 - x0)
        distances[candidates[abs(normal_offset) <= normal_extent]] = np.inf
    return distances.reshape(starts.shape[:-1])


def walking_distance(room: Room, points: Array, goal: Point) -> Array:
    """The exact geodesic distance [n] from `points` [n, 2] to `goal`, or infinity if no path exists.

    This is Bellman-Ford on the visibility graph of the walls' corners.
    """
    nodes, node_distances = _compute_node_distances(room, np.array([goal]))
    return (compute_visible_distances(room, points, nodes[0]) + node_distances).min(1)


def compute_pairwise_walking_distances(room: Room, starts: Array, goals: Array) -> Array:
    """The `walking_distance` [n] from each of `starts` [n, 2] to its own of `goals` [n, 2]."""
    chunk_size = max(1, MAX_CHUNK_EDGES // (1 + _build_visibility_graph(room)[1].size))
    distances = []
    for first in range(0, len(starts), chunk_size):
        chunk = slice(first, first + chunk_size)
        nodes, node_distances = _compute_node_distances(room, goals[chunk])
        distances.append((compute_visible_distances(room, starts[chunk], nodes) + node_distances).min(1))
    return np.concatenate(distances)


def _compute_node_distances(room: Room, goals: Array) -> tuple[Array, Array]:
    """For each of `goals` [n, 2], the corners followed by that goal [n, nodes, 2], and their distances to it."""
    corners, edge_lengths = _build_visibility_graph(room)
    distances = compute_visible_distances(room, corners, goals).T
    while not np.array_equal(relaxed := (edge_lengths + distances[:, None]).min(2, initial=np.inf), distances):
        distances = relaxed
    nodes = np.concatenate([np.broadcast_to(corners, (len(goals), *corners.shape)), goals[:, None]], 1)
    return nodes, np.pad(distances, ((0, 0), (0, 1)))


@lru_cache(maxsize=16)
def _build_visibility_graph(room: Room) -> tuple[Array, Array]:
    """The free corners [corners, 2] of the walls, and the visible distances [corners, corners] between them."""
    free_corners = [
        (x, y)
        for x0, y0, x1, y1 in room.walls
        for x in (x0 - CORNER_OFFSET, x1 + CORNER_OFFSET)
        for y in (y0 - CORNER_OFFSET, y1 + CORNER_OFFSET)
        if room.is_free((x, y))
    ]
    corners = np.array(free_corners).reshape(-1, 2)
    return corners, compute_visible_distances(room, corners, corners)
