"""A watched episode in a built-in room, where the user can also drive the agent and move the walls."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.actions import clip_actions
from engine.experiments.diagnose.heatmaps import EpisodeHeatmaps
from engine.experiments.evaluate.room_runner import RoomRunner
from engine.experiments.interactive.episode import (
    BaseSnapshot,
    IterationMetrics,
    WatchedEpisode,
    compute_effective_sample_size,
)
from engine.models.base import View
from engine.models.checkpoint import Checkpoint
from engine.models.dispatch import rollout_latents
from engine.planning.sampling import Round
from engine.strategy import PlanSettings
from engine.tensors import to_array
from engine.world.camera import render
from engine.world.episodes import EpisodeSpec
from engine.world.geometry import Array
from engine.world.room import Point, Room
from engine.world.rules import has_center_wall, has_crossed_wall, has_reached_goal
from engine.world.simulator import roll

MAX_EVALUATED_SAMPLES = 1024
CHANNEL_COLORS = np.array([(255, 235, 130), (110, 150, 235)])  # RGB of the camera's agent and wall channels


@dataclass(frozen=True, eq=False, kw_only=True)
class EpisodeSnapshot(BaseSnapshot):
    """Positions are in the room's coordinates."""

    privileged: bool
    distribution_shift: str  # how the room stands to those that the model was trained on
    room: Room
    episode: EpisodeSpec
    trajectory: Array  # [steps + 1, 2]
    distances_to_goal: tuple[float, ...]  # the true walking distance, at the start and after each step
    open_loop_prediction: Array | None  # [points, 2], of the actions that the user has driven
    heatmap_name: str
    is_cost_in_room_widths: bool
    rank_correlation: float | None  # of the cost function with the true arrival time
    is_preview: bool  # it lacks `rank_correlation`
    visible_fraction: float = 1  # of the heatmap's range, from its lowest value up


class InteractiveEpisode(WatchedEpisode[EpisodeSnapshot]):
    """An episode whose room can change, and whose actions the user can choose."""

    IS_Y_UP = True
    runner: RoomRunner

    def __init__(
        self, checkpoint: Checkpoint, room: Room, spec: EpisodeSpec, settings: PlanSettings, seed: int
    ) -> None:
        super().__init__(RoomRunner(checkpoint, room, [spec], settings, seed), spec.index, seed)
        self.spec = spec
        self._goal_image = _render_rgb(room, self.runner.env.goals[0])
        self.heatmaps = EpisodeHeatmaps(self.runner)
        self._is_preview_due = False
        self.trajectory = [self.runner.env.positions]
        self.distances_to_goal = [self.runner.env.compute_distance_to_goal(0)]
        self._clear_open_loop_prediction()

    def step(self, action: Point | None = None) -> None:
        """Apply the plan's next action, or the user's `action`."""
        if self.runner.done:
            return
        if action is None:
            self._clear_open_loop_prediction()
            super().step()
            return
        actions = clip_actions(torch.tensor([action]).to(self.runner.env.positions))
        self._extend_open_loop_prediction(actions)
        self._abandon_search()
        self.runner.step(actions)
        self._record_step()

    def set_room(self, room: Room) -> None:
        """Change the walls in mid-episode."""
        self.runner.set_room(room)
        self._abandon_search()
        self._clear_open_loop_prediction()
        self.distances_to_goal[-1] = self.runner.env.compute_distance_to_goal(0)
        self.heatmaps = EpisodeHeatmaps(self.runner)

    def request_preview(self) -> None:
        """Leave the rank correlation out of the next snapshot, which then need not wait for the true arrival time."""
        self._is_preview_due = True

    def get_snapshot(self, heatmap_name: str = "measure") -> EpisodeSnapshot:
        runner = self.runner
        metadata = runner.checkpoint.metadata
        is_preview, self._is_preview_due = self._is_preview_due, False
        return EpisodeSnapshot(
            **self._capture_base_fields(),
            privileged=runner.is_privileged,
            distribution_shift=metadata.get_distribution_shift(runner.room.door, runner.room.walls),
            room=runner.room,
            episode=self.spec,
            trajectory=to_array(torch.cat(self.trajectory)),
            distances_to_goal=tuple(self.distances_to_goal),
            open_loop_prediction=to_array(torch.cat(self._open_loop_positions)) if self._open_loop_positions else None,
            heatmap_name=heatmap_name,
            heatmap=self.heatmaps.get_heatmap(heatmap_name),
            is_cost_in_room_widths=self.heatmaps.is_in_room_widths,
            rank_correlation=None if is_preview else self.heatmaps.compute_rank_correlation(),
            is_preview=is_preview,
        )

    def describe(self) -> dict[str, Any]:
        room = self.runner.room
        shift = self.runner.checkpoint.metadata.get_distribution_shift(room.door, room.walls)
        return super().describe() | {"familiarity": shift, "start": self.spec.start, "goal": self.spec.goal}

    def evaluate_iteration(self, iteration: Round) -> tuple[IterationMetrics, Array]:
        """The iteration's metrics, and the trajectory [points, 2] that its plan would really take."""
        env = self.runner.env
        start_x = env.positions[0, 0]
        actions = iteration.plan[0].repeat_interleave(self.runner.agent.action_repeat, 0)
        trajectory = torch.cat([env.positions, roll(self.runner.room, env.positions[0], actions)])
        crossing_fraction = plan_crosses = None
        if has_center_wall(self.runner.room) and has_crossed_wall(start_x, env.goals[0]):
            ends = self.runner.predict_trajectories(iteration.pushes[0, :MAX_EVALUATED_SAMPLES])[:, -1]
            crossing_fraction = float(has_crossed_wall(start_x, ends).float().mean())
            plan_crosses = bool(has_crossed_wall(start_x, trajectory[-1]))
        metrics = IterationMetrics(
            round=iteration.iteration,
            routes=iteration.weights.shape[1],
            crossing=crossing_fraction,
            carrying=compute_effective_sample_size(iteration),
            plan_crosses=plan_crosses,
            plan_reaches=bool(has_reached_goal(trajectory, env.goals).any()),
        )
        return metrics, to_array(trajectory)

    def _render_observation(self) -> NDArray[np.uint8]:
        return _render_rgb(self.runner.room, self.runner.env.positions[0])

    def _predict_trajectories(self, actions: Tensor) -> Tensor:
        predicted = self.runner.predict_trajectories(actions)
        return torch.cat([self.runner.env.positions.expand(len(predicted), 1, 2), predicted], 1)

    def _get_path(self) -> Tensor | None:
        return self.runner.get_path()

    def _record_step(self) -> None:
        super()._record_step()
        self.trajectory.append(self.runner.env.positions)
        self.distances_to_goal.append(self.runner.env.compute_distance_to_goal(0))

    def _clear_open_loop_prediction(self) -> None:
        self._open_loop_view: View | None = None
        self._open_loop_positions: list[Tensor] = []

    @torch.no_grad()
    def _extend_open_loop_prediction(self, actions: Tensor) -> None:
        runner = self.runner
        if self._open_loop_view is None:
            self._open_loop_view = runner.agent.controller.view.select(runner.active)
            self._open_loop_positions = [runner.env.positions]
        latents = rollout_latents(runner.agent.model, self._open_loop_view, actions[:, None, None])[:, 0, 0]
        self._open_loop_view = View(latents, self._open_loop_view.scene)
        self._open_loop_positions.append(runner.decoder.decode_smooth(latents))


def _render_rgb(room: Room, position: Tensor) -> NDArray[np.uint8]:
    """The camera's image of an agent at `position` [2], with its top row first."""
    channels = to_array(render(room, position).movedim(0, -1))[::-1]
    return (channels @ CHANNEL_COLORS).clip(0, 255).astype(np.uint8)
