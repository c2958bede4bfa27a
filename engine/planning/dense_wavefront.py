"""The `wavefront` cost function of the keypoint model: the arrival time at every pixel of its map.

1. Propagate: a shortest-path search from the goal gives each pixel a time (pixel_graph.py).
2. Read: the time at a position is interpolated from the free pixels around it (field_lookup.py).
3. Repair: an unexpected collision, or a long stall, draws a barrier into the map, and the times are propagated again.
4. Penalize: a position where the agent stalls becomes more costly, so that no local minimum holds it.

Lengths and times are in pixels of the model's map. The maps are on the model's device. The few numbers that decide on
a repair are NumPy arrays, since an operation on those costs a fraction of one on a tensor.
"""

from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import normalize

from engine.actions import get_unit_directions
from engine.errors import InputError
from engine.models.base import View
from engine.models.keypoint.dispatch import rollout_latents
from engine.models.keypoint.model import FREE_SPACE, NOVELTY, OBSTACLES, PIXEL_SIZE, POSITION, KeypointModel
from engine.models.keypoint.sampling import get_pixel_positions, get_squared_distances, sample_bilinear
from engine.models.keypoint.scene import FREE_THRESHOLD
from engine.planning.edge_costs import EdgeProber, compute_edge_costs
from engine.planning.field_lookup import FIELD_CHANNELS, GOAL_RADIUS, ArrivalFields, read_trajectories
from engine.planning.goal_marker import MAX_MARKER_RADIUS, find_goal_markers
from engine.planning.measures import Measure, Transition
from engine.planning.pixel_graph import UNREACHABLE_TIME, compute_arrival_times
from engine.planning.wavefront_rules import compute_visit_penalties, detect_collisions

MAX_MAP_PIXELS = 512 * 512
MAX_CHUNK_PIXELS = {"cpu": 2**14, "cuda": 2**18}  # of the maps that are propagated at once
BLOCKED_WEIGHT = 1e-5  # of a blocked pixel in the interpolation, where a free one has 1
VISIT_PENALTY_VARIANCE = 1.0
MIN_OPEN_SPACE = 0.65  # of the free-space map, where a collision is unexpected
MIN_COLLISION_ERROR = 0.3  # relative to a typical move
BARRIER_HALF_WIDTH = 1.6
MIN_PROGRESS = 0.25  # the gain in time that ends a stall
STALL_HORIZONS = 3  # planning horizons without progress, after which the way ahead counts as blocked
SURPRISE_RATE = 0.25  # of the moving average of the fraction of steps that are unfamiliar or badly predicted
CONTACT_TOLERANCE = 0.6  # the prediction error beside an obstacle that is surprising, relative to a typical move
SURPRISE_THRESHOLD = 0.4

type Rows = NDArray[np.int64]  # environment indices on the host
type Mask = NDArray[np.bool_]


class DenseWavefront(Measure):
    """Arrival times for a batch of episodes, each with its own map and goal."""

    model: KeypointModel

    def __init__(self, model: KeypointModel, goal: View) -> None:
        super().__init__(model, goal)
        count, _, height, width = goal.scene.shape
        if height * width > MAX_MAP_PIXELS:
            raise InputError(
                f"measure 'wavefront' takes maps of at most {MAX_MAP_PIXELS:,} pixels, but these frames give "
                f"{height}×{width} at the model's downsampling of {int(model.downsampling)}"
            )
        device = goal.code.device
        self.fields = ArrivalFields(
            images=torch.zeros(count, FIELD_CHANNELS, height, width, device=device),
            goal_positions=goal.code[:, POSITION].clone(),
            agent_positions=goal.code[:, POSITION].clone(),
            agent_times=torch.zeros(count, device=device),
        )
        self.goal_distances = get_squared_distances(goal.code[:, POSITION], height, width).sqrt()
        self.prober = EdgeProber(model)
        self.scenes = goal.scene.clone()  # as observed
        self.repaired_scenes = goal.scene.clone()  # with the barriers drawn in
        self.barriers = torch.zeros(count, height, width, dtype=torch.bool, device=device)
        self.times = torch.zeros(count, height, width, device=device)
        self.successors = torch.zeros(count, height * width, dtype=torch.int32, device=device)
        self.best_times = np.zeros(count, np.float32)
        self.stall_counts = np.zeros(count, np.int64)
        self.repair_counts = [0] * count
        self.error_rates = np.zeros(count, np.float32)
        self.has_marker = np.zeros(count, bool)
        self.is_novel = np.zeros(count, bool)
        motion = model.dynamics.motion
        self.speed = float(motion.speed)
        self.min_error = max(4 * float(motion.error_scale), 0.4 * self.prober.acceleration)  # any less is noise
        self.horizon = 2 * model.locator.steps_per_edge

    def cost(self, latents: Tensor, env_indices: Tensor) -> Tensor:
        """The time to the goal, with penalties, [n, samples, steps] for `latents` [n, samples, steps, 7]."""
        return read_trajectories(self.fields, latents, env_indices, has_penalties=True)

    def rollout_cost(self, view: View, actions: Tensor, env_indices: Tensor) -> Tensor:
        """`cost` of rollouts in the repaired map, so that the predictor respects the barriers."""
        repaired = View(view.code, self.repaired_scenes.index_select(0, env_indices))
        return self.cost(rollout_latents(self.model, repaired, actions), env_indices)

    def observe(self, transition: Transition) -> bool:
        """Follow a real step: map a new scene, or check the prediction and repair the map."""
        env_indices, view = transition.env_indices, transition.view
        if view.scene.shape[1:] != self.scenes.shape[1:]:
            raise InputError(
                f"the observation and the goal must have one size, but their maps are {list(view.scene.shape[2:])}"
                f" and {list(self.scenes.shape[2:])}"
            )
        rows = env_indices.numpy(force=True)
        positions = view.code[:, POSITION]
        previous_positions = self.fields.agent_positions.index_select(0, env_indices)
        self.fields.agent_positions.index_copy_(0, env_indices, positions)
        self.is_novel[rows] = view.code.numpy(force=True)[:, NOVELTY] > 0
        predicted = transition.predicted
        if predicted is None:
            predicted = transition.previous_context_prediction
            if predicted is None:
                self._clear_history(env_indices, rows)
            self._set_scenes(env_indices, rows, view.scene)
            self._propagate(env_indices)
        if predicted is not None:
            self._check_step(env_indices, rows, previous_positions, positions, predicted[:, POSITION])
        return False

    def reset_goals(self, env_indices: Tensor, goal: View) -> Self | None:
        """Give the episodes `env_indices` [n] new goals. Their first observations follow."""
        if goal.scene.shape[1:] != self.scenes.shape[1:]:
            return None
        self.goal = View(*(old.index_put((env_indices,), new) for old, new in zip(self.goal, goal, strict=True)))
        self.fields.goal_positions[env_indices] = goal.code[:, POSITION]
        self.goal_distances[env_indices] = get_squared_distances(goal.code[:, POSITION], *goal.scene.shape[2:]).sqrt()
        return self

    def get_surprised(self) -> Tensor:
        """[episodes]: where the frame looks unfamiliar, or the predictions keep failing."""
        return torch.from_numpy(self.error_rates > SURPRISE_THRESHOLD).to(self.times.device)

    def get_unreachable(self) -> Tensor:
        """[episodes]: where the map has no path to the goal. A surprised agent does not trust its map that far."""
        is_novel = torch.from_numpy(self.is_novel).to(self.times.device)
        return (self.fields.agent_times >= UNREACHABLE_TIME) & ~self.get_surprised() & ~is_novel

    def get_map_version(self, env_index: int) -> int:
        """The number of barriers that have been drawn for `env_index`."""
        return self.repair_counts[env_index]

    def compute_field(self, latents: Tensor, env_index: int) -> Tensor:
        """The time [n] from `latents` [n, 7] in steps at a typical speed; infinite where there is no path."""
        env_indices = torch.tensor([env_index], device=latents.device)
        times = read_trajectories(self.fields, latents[None, :, None], env_indices, has_penalties=False)
        return self._convert_to_steps(times[0, :, 0])

    def sample_image_field(self, image_positions: Tensor, env_index: int) -> Tensor:
        """`compute_field` at `image_positions` [n, 2], which are fractions of the frame's width and height."""
        return self.compute_field(image_positions / self.goal.code[env_index, PIXEL_SIZE] - 0.5, env_index)

    def get_image_field(self, env_index: int) -> Tensor:
        """The time [height, width] over the frame, in steps; NaN in obstacles and infinite where there is no path."""
        is_blocked = self.repaired_scenes[env_index, FREE_SPACE][0] <= FREE_THRESHOLD
        return self._convert_to_steps(self.times[env_index]).masked_fill(is_blocked, torch.nan)

    def get_image_path(self, env_index: int) -> Tensor:
        """The quickest path [points, 2] from the agent toward the goal, in fractions of the frame's size."""
        height, width = self.times.shape[1:]
        return (self._trace_path(env_index) + 0.5) / self.times.new_tensor([width, height])

    def _convert_to_steps(self, times: Tensor) -> Tensor:
        return (times / self.speed).masked_fill(times >= UNREACHABLE_TIME, torch.inf)

    def _update_agent_times(self, env_indices: Tensor) -> NDArray[np.float32]:
        """Read the time [n] at each agent, and store it."""
        positions = self.fields.agent_positions.index_select(0, env_indices).view(-1, 1, 1, 2)
        times = read_trajectories(self.fields, positions, env_indices, has_penalties=False).view(-1)
        self.fields.agent_times.index_copy_(0, env_indices, times)
        return times.numpy(force=True)

    def _trace_path(self, env_index: int) -> Tensor:
        """The positions [points, 2] from the agent along each pixel's successor."""
        height, width = self.times.shape[1:]
        squared_distances = get_squared_distances(self.fields.agent_positions[env_index], height, width)
        is_blocked = self.repaired_scenes[env_index, FREE_SPACE][0] <= FREE_THRESHOLD
        nodes = [int((squared_distances + 2 * is_blocked).argmin())]
        successors = self.successors[env_index].numpy(force=True)
        while 0 <= (successor := int(successors[nodes[-1]])) < height * width:
            nodes.append(successor)
        points = [
            self.fields.agent_positions[env_index, None],
            get_pixel_positions(height, width, self.times.device).flatten(0, 1)[nodes[1:]],
        ]
        if self.fields.agent_times[env_index] < UNREACHABLE_TIME:
            points.append(self.fields.goal_positions[env_index, None])
        return torch.cat(points)

    def _clear_history(self, env_indices: Tensor, rows: Rows) -> None:
        self.barriers.index_fill_(0, env_indices, False)
        self.fields.images.index_fill_(0, env_indices, 0)
        self.stall_counts[rows] = 0
        self.error_rates[rows] = self.is_novel[rows]

    def _set_scenes(self, env_indices: Tensor, rows: Rows, scenes: Tensor) -> None:
        """Store the observed `scenes` [n, 2, height, width], without any marker on the goal."""
        self.scenes[env_indices] = scenes
        self.has_marker[rows] = False
        masks = find_goal_markers(scenes[:, OBSTACLES.start], self.goal_distances.index_select(0, env_indices))
        if masks is not None and (has_marker := masks.any((1, 2))).any():
            self.has_marker[rows] = has_marker.numpy(force=True)
            obstacles = scenes[:, OBSTACLES].masked_fill(masks[:, None], 0)
            self.scenes[env_indices[has_marker]] = self.model.build_scene(obstacles[has_marker])

    def _propagate(self, env_indices: Tensor) -> None:
        """Compute the times again. Barriers are guesses, so they are dropped where they leave no path."""
        chunk_size = max(1, MAX_CHUNK_PIXELS[env_indices.device.type] // self.successors.shape[1])
        for chunk in env_indices.split(chunk_size):
            scenes = self.scenes.index_select(0, chunk)
            free_space = scenes[:, FREE_SPACE.start].masked_fill_(self.barriers[chunk], 0)
            is_free = free_space > FREE_THRESHOLD
            goal_distances = self.goal_distances.index_select(0, chunk)
            edge_costs = compute_edge_costs(free_space, self.prober.compute_slowness(free_space), goal_distances)
            times, self.successors[chunk] = compute_arrival_times(is_free, edge_costs, goal_distances)
            weights = is_free + BLOCKED_WEIGHT
            self.repaired_scenes[chunk] = scenes
            self.times[chunk] = times
            self.fields.images[chunk, :2] = torch.stack([weights, weights * times], 1)
        rows = env_indices.numpy(force=True)
        self.best_times[rows] = self._update_agent_times(env_indices)
        if unreachable := np.flatnonzero(self.best_times[rows] >= UNREACHABLE_TIME).tolist():
            sealed_indices = env_indices[unreachable][self.barriers[env_indices[unreachable]].any((1, 2))]
            if len(sealed_indices):
                self.barriers.index_fill_(0, sealed_indices, False)
                self._propagate(sealed_indices)

    def _check_step(
        self, env_indices: Tensor, rows: Rows, previous_positions: Tensor, positions: Tensor, predicted: Tensor
    ) -> None:
        """Track surprise and progress, and draw a barrier where the agent did not reach the `predicted` position."""
        errors = predicted - positions
        is_mispredicted = has_collided = np.hypot(*errors.numpy(force=True).T) > self.min_error
        if is_mispredicted.any():
            is_mispredicted, has_collided = self._classify_errors(env_indices, rows, previous_positions, predicted)
        error_rates = self.error_rates[rows]
        self.error_rates[rows] = error_rates + SURPRISE_RATE * ((self.is_novel[rows] | is_mispredicted) - error_rates)
        blocked = np.flatnonzero(has_collided | self._track_progress(env_indices, rows)).tolist()
        for index in blocked:
            env_index = int(rows[index])
            direction = normalize(errors[index], dim=0) if has_collided[index] else self._get_path_direction(env_index)
            self._draw_barrier(env_index, direction)
        if blocked:
            self._propagate(env_indices[blocked])

    def _classify_errors(
        self, env_indices: Tensor, rows: Rows, previous_positions: Tensor, predicted: Tensor
    ) -> tuple[Mask, Mask]:
        """Whether [n] each error of the `predicted` positions [n, 2] is surprising, and whether it is a collision."""
        positions = self.fields.agent_positions[env_indices]
        errors = predicted - positions
        # Beside a known obstacle the prediction is merely imprecise, and a barrier there could close a narrow door.
        directions = get_unit_directions(8, positions.device)
        probes = (positions[:, None] + directions)[:, None]
        maps = torch.cat([self.scenes[env_indices, FREE_SPACE], self.repaired_scenes[env_indices, FREE_SPACE]], 1)
        is_seen_free, is_free = (sample_bilinear(maps, probes)[:, :, 0] > MIN_OPEN_SPACE).unbind(1)
        tolerances = torch.where(
            is_seen_free.all(1), self.min_error, max(self.min_error, CONTACT_TOLERANCE * self.speed)
        )
        is_surprising = (vector_norm(errors, dim=1) > tolerances).numpy(force=True)
        # The controller's prediction still takes an erased marker for an obstacle.
        goal_distances = vector_norm(positions - self.fields.goal_positions[env_indices], dim=1).numpy(force=True)
        is_at_marker = self.has_marker[rows] & (goal_distances < MAX_MARKER_RADIUS)
        is_open_ahead = is_free.gather(1, (errors @ directions.T).argmax(1, keepdim=True))[:, 0]
        min_error = max(self.min_error, MIN_COLLISION_ERROR * self.speed)
        has_collided = is_open_ahead & detect_collisions(previous_positions, positions, predicted, min_error)
        return is_surprising & ~is_at_marker, has_collided.numpy(force=True)

    def _track_progress(self, env_indices: Tensor, rows: Rows) -> Mask:
        """Penalize the positions of stalled agents. Returns which [n] have stalled for too long."""
        times = self._update_agent_times(env_indices)
        has_progressed = times < self.best_times[rows] - MIN_PROGRESS
        is_stalled = ~has_progressed & (times > GOAL_RADIUS) & (times < UNREACHABLE_TIME)
        stall_counts = is_stalled * (self.stall_counts[rows] + 1)
        self.best_times[rows[has_progressed]] = times[has_progressed]
        self.stall_counts[rows] = stall_counts
        if penalized := rows[stall_counts >= self.horizon].tolist():
            squared_distances = get_squared_distances(self.fields.agent_positions[penalized], *self.times.shape[1:])
            penalties = compute_visit_penalties(squared_distances, VISIT_PENALTY_VARIANCE)
            self.fields.images[penalized, 2] += penalties * (2 / self.horizon)
        return stall_counts >= STALL_HORIZONS * self.horizon

    def _get_path_direction(self, env_index: int) -> Tensor:
        path = self._trace_path(env_index)
        return normalize(path[:3][-1] - path[0], dim=0)

    def _draw_barrier(self, env_index: int, direction: Tensor) -> None:
        """Block the pixels just ahead of the agent, across `direction` [2]."""
        height, width = self.times.shape[1:]
        offsets = get_pixel_positions(height, width, direction.device) - self.fields.agent_positions[env_index]
        ahead = offsets @ direction
        across = offsets[..., 0] * direction[1] - offsets[..., 1] * direction[0]
        self.barriers[env_index] |= (ahead > 0.1) & (ahead <= 1.6) & (across.abs() <= BARRIER_HALF_WIDTH)
        self.stall_counts[env_index] = 0
        self.repair_counts[env_index] += 1
