"""A graph of the transitions that the world model predicts, built by breadth-first graph search in latent space.

Lengths are in edges: one unit is `locator.edge_length` actions, the nominal length of a graph edge.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.actions import get_unit_directions
from engine.models.base import View, WorldModel
from engine.models.dispatch import predict_positions, rollout_latents
from engine.models.locator import EDGES_PER_SIDE

DIRECTION_COUNT = 8  # outgoing edges of each node
CELL_SIZE = 0.83  # a cell's diagonal is shorter than the standard wall is thick, so no cell spans both of its sides
GRID_MARGIN = 2  # cells on each side
GRID_SIDE = math.ceil(EDGES_PER_SIDE / CELL_SIZE) + 2 * GRID_MARGIN
CELL_COUNT = GRID_SIDE * GRID_SIDE
MAX_DISPLACEMENT_ERROR = 0.3  # a predicted displacement further than this from the commanded one is a collision


class GridProjection:
    """Maps latents to 2D positions on the graph's grid, through the model's position probe."""

    def __init__(self, model: WorldModel) -> None:
        self.model = model
        self.edge_length = model.locator.edge_length  # in actions
        self.steps_per_edge = model.locator.steps_per_edge
        self.origin = model.locator.bounds[0] / self.edge_length - GRID_MARGIN * CELL_SIZE

    def get_positions(self, latents: Tensor) -> Tensor:
        """The grid positions [..., 2] of `latents` [..., *latent]."""
        return (predict_positions(self.model, latents) / self.edge_length - self.origin).nan_to_num(0)

    def to_probe_positions(self, positions: Tensor) -> Tensor:
        """Convert grid `positions` [..., 2] to the coordinates of the position probe."""
        return (positions + self.origin) * self.edge_length

    @staticmethod
    def get_cells(positions: Tensor) -> Tensor:
        """The cell indices [...] of `positions` [..., 2]. Border cells are excluded, so each has eight neighbors."""
        column, row = (positions / CELL_SIZE).clamp(1, GRID_SIDE - 2).long().unbind(-1)
        return row * GRID_SIDE + column


@dataclass
class TransitionGraph:
    """One directed graph for each environment, with at most one node in each grid cell."""

    positions: Tensor  # [envs, CELL_COUNT, 2]
    successors: Tensor  # [envs, CELL_COUNT, DIRECTION_COUNT]: the cell that an edge leads to; a self-loop if blocked
    has_node: Tensor  # [envs, CELL_COUNT]


def build_transition_graph(
    model: WorldModel, projection: GridProjection, context: Tensor, root_latents: list[Tensor]
) -> TransitionGraph:
    """Search breadth-first from each of `root_latents` [envs, *latent] until no edge reaches a new cell.

    `context` [envs, *context] is the static latent of each environment.
    """
    env_count = len(context)
    device = context.device
    steps_per_edge = projection.steps_per_edge
    displacements = min(1.0, steps_per_edge / projection.edge_length) * get_unit_directions(DIRECTION_COUNT, device)
    actions = (displacements * projection.edge_length / steps_per_edge)[:, None].expand(-1, steps_per_edge, -1)

    # A node's index is env_index * CELL_COUNT + cell.
    node_positions = torch.zeros(env_count * CELL_COUNT, 2, device=device)
    successors = torch.arange(CELL_COUNT, device=device).repeat(env_count)[:, None].repeat(1, DIRECTION_COUNT)
    has_node = torch.zeros(env_count * CELL_COUNT, dtype=torch.bool, device=device)

    # The candidates for the next frontier. Where several share a cell, the one with the lowest error is kept.
    latents = torch.cat(root_latents)
    positions = projection.get_positions(latents)
    root_env_indices = torch.arange(env_count, device=device).repeat(len(root_latents))
    nodes = root_env_indices * CELL_COUNT + projection.get_cells(positions)
    errors = torch.arange(len(latents), device=device).float()  # earlier roots take precedence

    while len(selected := _select_best_per_node(nodes, errors.masked_fill(has_node[nodes], torch.inf))):
        frontier = nodes[selected]
        frontier_positions = positions[selected]
        env_indices = frontier // CELL_COUNT
        has_node[frontier] = True
        node_positions[frontier] = frontier_positions

        # Expand the frontier in all directions: [frontier, DIRECTION_COUNT, ...].
        state = View(latents[selected], context[env_indices])
        latents = rollout_latents(model, state, actions.expand(len(frontier), -1, -1, -1))[:, :, -1]
        positions = projection.get_positions(latents)
        errors = (positions - frontier_positions[:, None] - displacements).norm(dim=-1)
        is_free = errors < MAX_DISPLACEMENT_ERROR
        successors[frontier] = torch.where(is_free, projection.get_cells(positions), successors[frontier])

        nodes = (env_indices[:, None] * CELL_COUNT + successors[frontier]).flatten()
        latents = latents.flatten(0, 1)
        positions = positions.flatten(0, 1)
        errors = errors.flatten()

    return TransitionGraph(
        node_positions.view(env_count, CELL_COUNT, 2),
        successors.view(env_count, CELL_COUNT, DIRECTION_COUNT),
        has_node.view(env_count, CELL_COUNT),
    )


def _select_best_per_node(nodes: Tensor, errors: Tensor) -> Tensor:
    """For each distinct value in `nodes` [n], the index of its lowest finite entry of `errors` [n]."""
    by_error = errors.argsort(stable=True)
    by_error = by_error[errors[by_error].isfinite()]
    sorted_nodes, by_node = nodes[by_error].sort(stable=True)
    is_first = sorted_nodes.diff(prepend=sorted_nodes[:1] - 1) != 0
    return by_error[by_node][is_first]
