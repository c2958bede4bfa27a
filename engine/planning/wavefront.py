"""The `wavefront` cost function: the arrival time at the goal, computed from the world model's own predictions.

1. Graph search: roll the model out from the goal and from the agent to build a graph (transition_graph.py).
2. Value iteration: a node's arrival time is the minimum, over its edges, of edge cost plus the successor's time.
3. Lookup: the cost of a predicted latent comes from the nodes around its position.
4. Barriers: a collision that the model did not predict adds a barrier segment, and value iteration runs again.
5. Visit penalty: nodes near a stalled agent become more costly, which fills in local minima.

Lengths and times are in graph edges.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import normalize, pad, relu

from engine.models.base import View, WorldModel
from engine.planning.measures import Measure, Transition
from engine.planning.transition_graph import (
    CELL_COUNT,
    DIRECTION_COUNT,
    GRID_SIDE,
    GridProjection,
    TransitionGraph,
    build_transition_graph,
)
from engine.planning.wavefront_rules import (
    BARRIER_PENALTY,
    compute_jump_penalties,
    compute_visit_penalties,
    detect_collisions,
    sweep_until_converged,
)

UNREACHABLE_COST = 1000.0  # an arrival time of at least this means that no path leads to the goal

VISIBILITY_RADIUS = 0.85  # a more distant node may be behind a wall, so the excess distance is penalized steeply
MAX_STEP_GAIN = 4.0  # arrival times one step apart differ by less than this, unless a wall separates them
WALL_PROXIMITY_PENALTY = 5.0  # times the fraction of a node's edges that are blocked: corners are predicted poorly

BARRIER_OFFSET = 0.15  # from the agent
BARRIER_HALF_LENGTH = 0.8
MAX_BARRIERS = 32  # for each environment; the oldest is overwritten
COLLISION_THRESHOLD = 0.4  # a step that ends this far short of its predicted position is a collision

MIN_PROGRESS = 0.2  # the decrease in cost, for each edge traveled, below which the agent has stalled
MAX_STALLED_EDGES = 6  # after stalling for the duration of this many edges, the planned direction gets a barrier
VISIT_PENALTY_VARIANCE = 0.36  # of the Gaussian that is added around a stalled agent


class NeighborNodes(NamedTuple):
    """The 3 × 3 grid cells around some positions. Each field is [n, positions, 9]."""

    costs: Tensor  # of reaching the goal through the node, with all penalties
    arrival_times: Tensor  # of the node, plus the penalty of any barrier on the way to it
    cells: Tensor


class WavefrontCost(Measure):
    """The arrival-time cost over a `TransitionGraph`, corrected online from collisions and stalls."""

    def __init__(self, model: WorldModel, goal: View) -> None:
        super().__init__(model, goal)
        env_count = len(goal.code)
        device = goal.code.device
        self.projection = GridProjection(model)
        self.goal_positions = self.projection.get_positions(goal.code)
        self.agent_positions = self.goal_positions.clone()
        self.graph = TransitionGraph(
            torch.zeros(env_count, CELL_COUNT, 2, device=device),
            torch.zeros(env_count, CELL_COUNT, DIRECTION_COUNT, dtype=torch.long, device=device),
            torch.zeros(env_count, CELL_COUNT, dtype=torch.bool, device=device),
        )
        self.arrival_times = torch.zeros(env_count, CELL_COUNT, device=device)
        self.node_penalties = torch.zeros(env_count, CELL_COUNT, device=device)  # wall proximity plus visit penalty
        self.agent_times = torch.zeros(env_count, device=device)  # the arrival time at the agent
        self.best_costs = torch.zeros(env_count, device=device)  # the agent's lowest cost since value iteration ran
        self.stalled_steps = torch.zeros(env_count, dtype=torch.long, device=device)
        # [envs, slots, endpoint, 2]. An unused slot has zero length and blocks nothing.
        self.barriers = torch.zeros(env_count, 0, 2, 2, device=device)
        self.barrier_counts = torch.zeros(env_count, dtype=torch.long, device=device)
        offsets = torch.arange(-1, 2, device=device)
        self.neighbor_offsets = (offsets[:, None] * GRID_SIDE + offsets).flatten()

    @property
    def has_barriers(self) -> bool:
        """Whether any environment has had a barrier."""
        return self.barriers.shape[1] > 0

    def reset_goals(self, env_indices: Tensor, goal: View) -> Self:
        """Replace the goals of `env_indices` [n] with `goal` [n], and keep the other environments' graphs.

        The first observation of each new episode rebuilds its graph.
        """
        self.goal = View(
            self.goal.code.index_copy(0, env_indices, goal.code),
            self.goal.scene.index_copy(0, env_indices, goal.scene),
        )
        self.goal_positions[env_indices] = self.projection.get_positions(goal.code)
        self.agent_times[env_indices] = 0
        return self

    def cost(self, latents: Tensor, env_indices: Tensor) -> Tensor:
        """The cost [n, num_samples, horizon] of predicted `latents` [n, num_samples, horizon, *latent]."""
        positions = self.projection.get_positions(latents)
        shape = positions.shape[:3]
        neighbors = self._get_neighbor_nodes(positions.flatten(1, 2), env_indices)
        costs, best_neighbors = neighbors.costs.min(-1, keepdim=True)
        arrival_times = neighbors.arrival_times.gather(-1, best_neighbors).view(shape)

        gains = -arrival_times.diff(dim=2, prepend=self.agent_times[env_indices].view(-1, 1, 1).expand(-1, shape[1], 1))
        if not self.has_barriers:
            return costs.view(shape) + compute_jump_penalties(gains, MAX_STEP_GAIN).cumsum(2)

        # The model does not know the barriers, so its rollouts pass through them.
        start_positions = self.agent_positions[env_indices, None, None].expand(-1, shape[1], 1, 2)
        previous_positions = torch.cat([start_positions, positions[:, :, :-1]], 2)
        barrier_penalties = self._compute_barrier_penalties(previous_positions, positions, env_indices)
        jump_penalties = compute_jump_penalties(gains - barrier_penalties, MAX_STEP_GAIN)
        return costs.view(shape) + (barrier_penalties + jump_penalties).cumsum(2)

    def observe(self, transition: Transition) -> bool:
        """Build the graph on a first observation, and otherwise correct it. Returns whether `barriers` was replaced."""
        env_indices = transition.env_indices
        slot_count = self.barriers.shape[1]
        previous_positions = self.agent_positions[env_indices]
        self.agent_positions[env_indices] = self.projection.get_positions(transition.view.code)
        if transition.predicted is None:
            self._build_graph(env_indices, transition.view)
        else:
            self._correct_graph(env_indices, previous_positions, self.projection.get_positions(transition.predicted))
        return self.barriers.shape[1] != slot_count

    def get_unreachable(self) -> Tensor:
        """[envs]: whether the graph has no path from the agent to the goal."""
        return self.agent_times >= UNREACHABLE_COST

    def get_map_version(self, env_index: int) -> int:
        """A number that changes whenever a new barrier changes the field of `env_index`."""
        return int(self.barrier_counts[env_index])

    def compute_field(self, latents: Tensor, env_index: int) -> Tensor:
        """The arrival time [n] at `latents` [n, *latent], in actions. It is infinite where no path exists."""
        cells = self.graph.has_node[env_index].nonzero()[:, 0]
        node_times = self.arrival_times[env_index, cells]
        distances = torch.cdist(self.projection.get_positions(latents), self.graph.positions[env_index, cells])
        min_distances, nearest_nodes = distances.min(1, keepdim=True)
        is_too_far = distances > min_distances.clamp(min=VISIBILITY_RADIUS)
        is_behind_wall = node_times < node_times[nearest_nodes] - MAX_STEP_GAIN
        times = (node_times + distances).masked_fill(is_too_far | is_behind_wall, torch.inf).amin(1)
        return times.masked_fill(times >= UNREACHABLE_COST, torch.inf) * self.projection.edge_length

    def get_path(self, env_index: int) -> Tensor:
        """The shortest path [nodes, 2] from the agent to the goal, in the coordinates of the position probe."""
        positions = self.graph.positions[env_index]
        successors = self.graph.successors[env_index]
        times = self.arrival_times[env_index]
        edge_costs = self._compute_edge_costs(torch.tensor([env_index], device=times.device))[0]
        edge_times = (times[successors] + edge_costs).masked_fill(times[successors] >= times[:, None], torch.inf)
        best_times, best_edges = edge_times.min(1, keepdim=True)
        next_cells = torch.where(best_times.isfinite(), successors.gather(1, best_edges), -1)[:, 0].tolist()
        distances = (positions - self.agent_positions[env_index]).norm(dim=1)
        path = [int(distances.masked_fill(~self.graph.has_node[env_index], torch.inf).argmin())]
        while next_cells[path[-1]] >= 0:
            path.append(next_cells[path[-1]])
        return self.projection.to_probe_positions(positions[path])

    def _get_neighbor_nodes(self, positions: Tensor, env_indices: Tensor) -> NeighborNodes:
        """Look up the nodes around `positions` [n, positions, 2]."""
        cells = self.projection.get_cells(positions)[..., None] + self.neighbor_offsets
        nodes = cells.add(env_indices.view(-1, 1, 1), alpha=CELL_COUNT)  # flat indices
        node_positions = self.graph.positions.view(-1, 2)[nodes]
        times = self.arrival_times.take(nodes).clamp(max=3 * UNREACHABLE_COST)
        if self.has_barriers:
            times = times + self._compute_barrier_penalties(positions[:, :, None], node_positions, env_indices)
        distances = vector_norm(node_positions - positions.unsqueeze(2), dim=-1)
        costs = times + self.node_penalties.take(nodes) + 1.2 * distances + 30 * relu(distances - VISIBILITY_RADIUS)
        return NeighborNodes(costs, times, cells)

    def _compute_barrier_penalties(self, starts: Tensor, ends: Tensor, env_indices: Tensor) -> Tensor | float:
        """The penalty [n, a, b] of each segment from `starts` to `ends`, which broadcast to [n, a, b, 2]."""
        if not self.has_barriers:
            return 0.0
        return BARRIER_PENALTY * intersects_barrier(starts, ends, self.barriers[env_indices])

    def _compute_edge_costs(self, env_indices: Tensor) -> Tensor:
        """The length plus the barrier penalty of each edge: [n, CELL_COUNT, DIRECTION_COUNT]."""
        starts = self.graph.positions[env_indices, :, None]
        ends = self.graph.positions[env_indices[:, None, None], self.graph.successors[env_indices]]
        return (ends - starts).norm(dim=-1) + self._compute_barrier_penalties(starts, ends, env_indices)

    def _build_graph(self, env_indices: Tensor, state: View) -> None:
        """Rebuild the graphs of `env_indices` from the goal and from `state`, and clear their corrections."""
        root_latents = [self.goal.code[env_indices], state.code]
        graph = build_transition_graph(self.model, self.projection, state.scene, root_latents)
        self.graph.positions[env_indices] = graph.positions
        self.graph.successors[env_indices] = graph.successors
        self.graph.has_node[env_indices] = graph.has_node
        self.barriers[env_indices] = 0
        self.barrier_counts[env_indices] = 0
        self._update_arrival_times(env_indices)

        is_blocked = graph.successors == torch.arange(CELL_COUNT, device=env_indices.device)[:, None]
        wall_penalties = WALL_PROXIMITY_PENALTY * is_blocked.float().mean(-1)
        # The penalty vanishes at the goal, which may itself lie beside a wall.
        self.node_penalties[env_indices] = wall_penalties.minimum(0.3 * self.arrival_times[env_indices])

    def _update_arrival_times(self, env_indices: Tensor) -> None:
        """Run value iteration on the graphs of `env_indices`, and restart their stall detection."""
        positions = self.graph.positions[env_indices]
        successors = self.graph.successors[env_indices]
        edge_costs = self._compute_edge_costs(env_indices)
        rows = torch.arange(len(env_indices), device=env_indices.device)
        goal_cells = self.projection.get_cells(self.goal_positions[env_indices])

        # If no path exists, these initial values lead the agent to the node nearest to the goal.
        times = UNREACHABLE_COST + 10 * (positions - self.goal_positions[env_indices, None]).norm(dim=-1)
        times = times.masked_fill(~self.graph.has_node[env_indices], torch.inf)
        # The goal's outgoing edges are assumed to be reversible.
        times = times.scatter(1, successors[rows, goal_cells], edge_costs[rows, goal_cells])
        times[rows, goal_cells] = 0
        times = run_value_iteration(times, successors, edge_costs)

        agent_positions = self.agent_positions[env_indices, None, None]
        distances = (positions[:, None] - agent_positions).norm(dim=-1)
        distances = distances + self._compute_barrier_penalties(agent_positions, positions[:, None], env_indices)
        nearest_cells = distances[:, 0].masked_fill(times.isinf(), torch.inf).argmin(1)
        self.arrival_times[env_indices] = times
        self.agent_times[env_indices] = times[rows, nearest_cells]
        self.best_costs[env_indices] = torch.inf
        self.stalled_steps[env_indices] = 0

    def _correct_graph(self, env_indices: Tensor, previous_positions: Tensor, predicted_positions: Tensor) -> None:
        """Add a barrier for each agent that has collided unexpectedly, or has stalled for too long."""
        positions = self.agent_positions[env_indices]
        threshold = COLLISION_THRESHOLD * min(1, 1 / self.projection.edge_length)
        has_collided = detect_collisions(previous_positions, positions, predicted_positions, threshold)

        cells = self._track_progress(env_indices, positions)
        is_stuck = self.stalled_steps[env_indices] >= MAX_STALLED_EDGES * self.projection.steps_per_edge
        is_blocked = has_collided | is_stuck
        if is_blocked.any():
            errors = predicted_positions - positions
            directions = torch.where(has_collided[:, None], errors, self._get_descent_directions(env_indices, cells))
            self._add_barriers(env_indices[is_blocked], directions[is_blocked])

    def _track_progress(self, env_indices: Tensor, positions: Tensor) -> Tensor:
        """Count stalled steps and add the visit penalty. Returns the cell [n] of each agent's best neighbor node."""
        neighbors = NeighborNodes(
            *(field.squeeze(1) for field in self._get_neighbor_nodes(positions[:, None], env_indices))
        )
        # A node whose time is implausibly far below the agent's previous time is behind a wall.
        excess_gains = relu(self.agent_times[env_indices, None] - MAX_STEP_GAIN - neighbors.arrival_times)
        jump_penalties = compute_jump_penalties(excess_gains, 0)
        best_neighbors = (neighbors.costs + jump_penalties).argmin(1, keepdim=True)
        costs, times, cells = (field.gather(1, best_neighbors).view(-1) for field in neighbors)

        steps_per_edge = self.projection.steps_per_edge
        best_costs = self.best_costs[env_indices]
        is_en_route = (times > 1.5) & (times < UNREACHABLE_COST)
        is_stalled = is_en_route & (costs > best_costs - MIN_PROGRESS / steps_per_edge)
        self.agent_times[env_indices] = times
        self.best_costs[env_indices] = best_costs.minimum(costs)
        self.stalled_steps[env_indices] = is_stalled * (self.stalled_steps[env_indices] + 1)

        if is_stalled.any():
            squared_distances = (self.graph.positions[env_indices] - positions[:, None]).square().sum(-1)
            visit_penalties = compute_visit_penalties(squared_distances, VISIT_PENALTY_VARIANCE)
            self.node_penalties[env_indices] += is_stalled[:, None] * visit_penalties / steps_per_edge
        return cells

    def _get_descent_directions(self, env_indices: Tensor, cells: Tensor) -> Tensor:
        """The vector [n, 2] from each of `cells` [n] to its successor with the lowest arrival time."""
        successors = self.graph.successors[env_indices, cells]
        best_edges = self.arrival_times[env_indices[:, None], successors].argmin(1, keepdim=True)
        next_cells = successors.gather(1, best_edges)[:, 0]
        return self.graph.positions[env_indices, next_cells] - self.graph.positions[env_indices, cells]

    def _add_barriers(self, env_indices: Tensor, blocked_directions: Tensor) -> None:
        """Add a barrier just ahead of each agent, perpendicular to its entry of `blocked_directions` [n, 2]."""
        normals = normalize(blocked_directions, dim=1)
        centers = self.agent_positions[env_indices] + BARRIER_OFFSET * normals
        half_extents = BARRIER_HALF_LENGTH * torch.stack([-normals[:, 1], normals[:, 0]], 1)
        slots = self.barrier_counts[env_indices] % MAX_BARRIERS
        if slots.max() >= self.barriers.shape[1]:
            self.barriers = pad(self.barriers, (0, 0, 0, 0, 0, 1))
        self.barriers[env_indices, slots] = torch.stack([centers - half_extents, centers + half_extents], 1)
        self.barrier_counts[env_indices] += 1
        self._update_arrival_times(env_indices)


def run_value_iteration(values: Tensor, successors: Tensor, edge_costs: Tensor) -> Tensor:
    """Apply Bellman backups to the cost-to-go `values` [n, nodes] until they converge.

    `successors` and `edge_costs` are [n, nodes, edges]. A value never increases, so `values` is an upper bound.
    """
    indices = successors.flatten(1)
    return sweep_until_converged(
        lambda times: (times.gather(1, indices).view_as(edge_costs) + edge_costs).amin(-1), values
    )


def intersects_barrier(starts: Tensor, ends: Tensor, barriers: Tensor) -> Tensor:
    """Whether each segment from `starts` to `ends` [n, a, b, 2] intersects any of its `barriers` [n, slots, 2, 2]."""
    intersects = torch.zeros_like((starts + ends)[..., 0], dtype=torch.bool)
    for barrier in barriers[:, None, None].unbind(3):
        barrier_start, barrier_end = barrier.unbind(-2)
        straddles_barrier = _straddles_line(barrier_start, barrier_end, starts, ends)
        intersects |= straddles_barrier & _straddles_line(starts, ends, barrier_start, barrier_end)
    return intersects


def _straddles_line(line_start: Tensor, line_end: Tensor, first_point: Tensor, second_point: Tensor) -> Tensor:
    """Whether the two points lie strictly on opposite sides of the line."""
    direction = line_end - line_start
    first_side = _compute_cross_product(direction, first_point - line_start)
    return first_side * _compute_cross_product(direction, second_point - line_start) < 0


def _compute_cross_product(first: Tensor, second: Tensor) -> Tensor:
    return first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]
