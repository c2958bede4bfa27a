"""Arrival times over the pixels of a batch of a keypoint model's maps, along the edges of edge_costs.py.

A CPU runs Dijkstra's algorithm on each map. A GPU runs value iteration on all maps at once, which is also the plain
form that `untuned` selects.
"""

import copy
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.devices import OPTIMIZATIONS_ENABLED
from engine.planning.edge_costs import EDGE_OFFSETS, gather_neighbors
from engine.planning.wavefront_rules import sweep_until_converged

if TYPE_CHECKING:
    from scipy.sparse import csr_array

UNREACHABLE_TIME = 10_000.0  # times from here up mean that no path leads to the goal
MAX_GOAL_DEPTH = 2.5  # pixels; a goal that the map puts this far inside an obstacle is still taken to be beside it


def compute_arrival_times(is_free: Tensor, edge_costs: Tensor, goal_distances: Tensor) -> tuple[Tensor, Tensor]:
    """The time [n, height, width] from each pixel to its map's goal, and each pixel's successor.

    `goal_distances` [n, height, width] are those in a straight line.
    A pixel with no path gets `UNREACHABLE_TIME` plus a term that falls toward the nearest point to the goal.
    Successors [n, height × width] are flat pixel indices; the last one of a path lies outside their range.
    """
    goal_depths = goal_distances.where(is_free, torch.inf).amin((1, 2), keepdim=True).clamp(max=MAX_GOAL_DEPTH)
    unreachable_times = UNREACHABLE_TIME + 10 * goal_distances
    is_at_goal = goal_distances <= (goal_depths + 0.5).clamp(min=1)
    terminal_costs = (goal_distances.where(is_at_goal, unreachable_times) + 1e-6).where(is_free, torch.inf)
    solve = _run_dijkstra if is_free.is_cpu and OPTIMIZATIONS_ENABLED.get() else _run_value_iteration
    times, successors = solve(edge_costs, terminal_costs)
    return times.where(times < torch.inf, unreachable_times), successors


def _run_value_iteration(edge_costs: Tensor, terminal_costs: Tensor) -> tuple[Tensor, Tensor]:
    def compute_edge_times(times: Tensor) -> Tensor:
        return gather_neighbors(times, torch.inf) + edge_costs

    times = sweep_until_converged(lambda times: compute_edge_times(times).amin(1), terminal_costs)
    _, height, width = times.shape
    steps = torch.tensor([y * width + x for x, y in EDGE_OFFSETS], device=times.device)
    successors = (
        torch.arange(height * width, device=times.device) + steps[compute_edge_times(times).argmin(1).flatten(1)]
    )
    return times, successors.where((times < terminal_costs).flatten(1), -1).int()


def _run_dijkstra(edge_costs: Tensor, terminal_costs: Tensor) -> tuple[Tensor, Tensor]:
    from scipy.sparse.csgraph import dijkstra

    count, height, width = terminal_costs.shape
    node_count = height * width
    cost_indices, shared_graph = _get_reversed_graph(height, width)
    graph = copy.copy(shared_graph)
    times = np.empty((count, node_count + 1), np.float32)
    successors = np.empty((count, node_count + 1), np.int32)
    maps = zip(edge_costs.numpy(force=True), terminal_costs.numpy(force=True), strict=True)
    for row, (costs, goal_costs) in enumerate(maps):
        graph.data = np.concatenate([costs.take(cost_indices), goal_costs.ravel()], dtype=np.float64)
        # The limit keeps the terminal costs of most pixels out of the heap. Only sealed pixels need theirs.
        times[row], successors[row] = dijkstra(
            graph, True, node_count, return_predecessors=True, limit=UNREACHABLE_TIME
        )
        if (is_sealed := np.isinf(times[row])).any():
            graph.data[-node_count:][~is_sealed[:-1]] = np.inf
            sealed_times, sealed_successors = dijkstra(graph, True, node_count, return_predecessors=True)
            times[row, is_sealed] = sealed_times[is_sealed]
            successors[row, is_sealed] = sealed_successors[is_sealed]
    return torch.from_numpy(times[:, :-1].reshape(count, height, width)), torch.from_numpy(successors[:, :-1])


@lru_cache(maxsize=4)
def _get_reversed_graph(height: int, width: int) -> tuple[NDArray[np.int64], "csr_array"]:
    """The sparse structure that all maps of one size share, with each edge reversed for a search from the goal.

    One more node is the goal, with an edge to every pixel. Returns the other edges' flat indices into the costs
    [16, height, width], and the graph with placeholder weights.
    """
    from scipy.sparse import csr_array

    node_count = height * width
    rows, columns = np.divmod(np.arange(node_count), width)
    x, y = np.array(EDGE_OFFSETS).T
    tail_rows, tail_columns = rows[:, None] - y, columns[:, None] - x
    is_inside = (tail_rows >= 0) & (tail_rows < height) & (tail_columns >= 0) & (tail_columns < width)
    pixel_tails = (tail_rows * width + tail_columns)[is_inside]
    tails = np.append(pixel_tails, np.arange(node_count))
    row_starts = np.concatenate([[0], is_inside.sum(1).cumsum(), [len(tails)]])
    structure = (np.ones(len(tails), np.int8), tails.astype(np.int32), row_starts.astype(np.int32))
    return is_inside.nonzero()[1] * node_count + pixel_tails, csr_array(structure, shape=(node_count + 1,) * 2)
