"""Kappen's drunken spider: stochastic optimal control over a narrow bridge, or around the lake.

The running cost is u²/2 + ½, and the noise variance is ν for each unit of time. The cost-to-go is -ν ln ψ, where the
desirability ψ solves ν²∇²ψ = ψ on land, with ψ = 1 at the goal and ψ = 0 on water. The outer boundary is reflecting.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import solveh_banded
from scipy.special import logit

from engine.seeding import derive_seed
from engine.world.geometry import Array
from engine.world.room import Box

START = (0.125, 0.375)
GOAL = (0.875, 0.375)
GOAL_RADIUS = 1 / 32
BRIDGE_Y = 0.375
LAKE_LEFT, LAKE_RIGHT, LAKE_TOP = 0.3125, 0.6875, 0.75


@dataclass(frozen=True)
class SpiderSolution:
    """The solution for one noise level and one bridge width."""

    desirability: Array  # ψ [rows, columns], on nodes that span 0..1
    bridge_fraction: float  # of the optimally controlled paths, those that cross the bridge


def get_lake_boxes(bridge_width: float) -> tuple[Box, Box]:
    """The water below and above the bridge."""
    return (
        (LAKE_LEFT, 0, LAKE_RIGHT, BRIDGE_Y - bridge_width / 2),
        (LAKE_LEFT, BRIDGE_Y + bridge_width / 2, LAKE_RIGHT, LAKE_TOP),
    )


def solve_desirability(noise: float, bridge_width: float, cells: int = 128) -> SpiderSolution:
    """Solve for ψ by five-point finite differences on (cells + 1)² nodes."""
    side = cells + 1
    x, y = _make_node_grid(side)
    is_goal = (np.hypot(x - GOAL[0], y - GOAL[1]) <= GOAL_RADIUS).ravel()
    lake_masks = [(x0 <= x) & (x <= x1) & (y0 <= y) & (y <= y1) for x0, y0, x1, y1 in get_lake_boxes(bridge_width)]
    is_fixed = is_goal | np.any(lake_masks, 0).ravel()  # Dirichlet nodes

    # A boundary node has half a cell, and half-weight edges along the boundary. That keeps the matrix symmetric.
    cell_weights = np.array([0.5, *[1] * (cells - 1), 0.5])
    has_next_node = np.arange(side) < cells
    bands = np.zeros((side + 1, side**2), order="F")
    bands[0] = np.where(is_fixed, 1, np.outer(cell_weights, cell_weights).ravel() * (4 + 1 / (cells * noise) ** 2))
    goal_neighbor_counts = np.zeros(side**2)
    edge_weights = {1: np.outer(cell_weights, has_next_node), side: np.outer(has_next_node, cell_weights)}
    for offset, weights in edge_weights.items():
        bands[offset] = -weights.ravel() * ~is_fixed * ~np.roll(is_fixed, -offset)
        goal_neighbor_counts += np.roll(is_goal, offset).astype(float) + np.roll(is_goal, -offset)

    # Two right-hand sides: one for ψ, and one for the Green's function G from the start.
    sources = np.zeros((2, side**2))
    sources[0] = np.where(is_fixed, is_goal, goal_neighbor_counts)
    sources[1, _get_start_node(side)] = 1
    solutions = solveh_banded(bands, sources.T, overwrite_ab=True, lower=True, check_finite=False)
    desirability, green = solutions.T.reshape(2, side, side)

    # The net probability flux across x = 0.5 is G ∂ₓψ - ψ ∂ₓG.
    left, right = cells // 2, cells // 2 + 1
    flux = cell_weights * (green[:, left] * desirability[:, right] - desirability[:, left] * green[:, right])
    return SpiderSolution(desirability, float(flux[y[:, 0] < LAKE_TOP].sum() / flux.sum()))


def simulate_walks(solution: SpiderSolution, count: int, seed: int) -> Iterator[Array]:
    """Yield the positions [count, 2] of controlled random walks after each step, until all have reached the goal.

    A walk moves to a neighbor node with probability proportional to ψ there, which discretizes the control ν∇ln ψ.
    """
    side = len(solution.desirability)
    padded = np.pad(np.arange(side**2).reshape(side, side), 1, mode="reflect")
    neighbors = np.stack([padded[1:-1, 2:], padded[1:-1, :-2], padded[2:, 1:-1], padded[:-2, 1:-1]], -1).reshape(-1, 4)
    desirability = solution.desirability.ravel()
    cumulative_weights = desirability[neighbors].cumsum(1)
    node_positions = np.stack(_make_node_grid(side), -1).reshape(-1, 2)
    rng = np.random.default_rng(derive_seed("spider", seed))
    nodes = np.full(count, _get_start_node(side))
    while (is_active := desirability[nodes] < 1).any():
        weights = cumulative_weights[nodes]
        directions = (weights < (1 - rng.random((count, 1))) * weights[:, -1:]).sum(1)
        nodes = np.where(is_active, neighbors[nodes, directions], nodes)
        yield node_positions[nodes]


def find_critical_noise(noises: Array, bridge_fractions: Sequence[float]) -> float | None:
    """The noise at which `bridge_fractions` falls through 0.5, or None. Interpolates the nearly linear log-odds."""
    log_odds = logit(np.clip(bridge_fractions, 1e-12, 1 - 1e-12))
    if not log_odds.min(initial=0) < 0 < log_odds.max(initial=0):
        return None
    return float(np.interp(0, -log_odds, noises))


def _make_node_grid(side: int) -> tuple[Array, Array]:
    coordinates = np.linspace(0, 1, side)
    x, y = np.meshgrid(coordinates, coordinates)
    return x, y


def _get_start_node(side: int) -> int:
    return round(START[1] * (side - 1)) * side + round(START[0] * (side - 1))
