"""A watched episode in an outside environment, drawn over its real frames."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.actions import clip_actions
from engine.envs.gymnasium_env import GymnasiumEnv
from engine.envs.maze_editing import Cell, Maze, MazeEditError
from engine.experiments.diagnose.frame_field import compute_frame_field, get_frame_path
from engine.experiments.evaluate.env_runner import start_env_episodes
from engine.experiments.interactive.episode import (
    BaseSnapshot,
    IterationMetrics,
    WatchedEpisode,
    compute_effective_sample_size,
)
from engine.models.checkpoint import Checkpoint
from engine.models.dispatch import rollout_latents
from engine.planning.sampling import Round
from engine.strategy import PlanSettings
from engine.tensors import to_array
from engine.world.geometry import Array


@dataclass(frozen=True, eq=False, kw_only=True)
class FrameSnapshot(BaseSnapshot):
    """Positions are the model's own estimates, in pixels of the observation: x along its columns, y along its rows."""

    env_name: str
    episode_index: int
    trajectory: Array | None  # [points, 2]; None if the model's latent holds no position in the image
    maze: Maze | None  # if its cells can be edited
    surprised: bool  # the environment looks or moves unlike the one that the model learned


class FrameEpisode(WatchedEpisode[FrameSnapshot]):
    """It resets `env`, which the caller opens and closes."""

    IS_Y_UP = False

    def __init__(
        self, checkpoint: Checkpoint, env: GymnasiumEnv, episode_index: int, settings: PlanSettings, seed: int
    ) -> None:
        super().__init__(start_env_episodes(checkpoint, env, [episode_index], settings, seed), episode_index, seed)
        self.env = env
        self.maze = env.get_maze(0)
        self._goal_image = env.convert_to_rgb(self.runner.goal_observations)[0]
        height, width = self._goal_image.shape[:2]
        self._frame_size = torch.tensor([width, height], device=checkpoint.model.device)
        self._trajectory = [self._locate(self.runner.agent.controller.view.code)]

    def toggle_cells(self, cells: frozenset[Cell]) -> None:
        """Open those of a maze's `cells` that are walls, and close the others. The agent sees the new frame at once."""
        maze = self.env.get_maze(0)
        if maze is None:
            raise MazeEditError(f"{self.env.name} has no cells to edit")
        walls = maze.walls ^ cells
        maze.check_walls(walls)
        self.runner.last_observations = self.env.set_walls(0, walls)
        self.runner.agent.revise_observations(self.runner.last_observations, self.runner.active.cpu().numpy())
        self.maze = replace(maze, walls=walls)
        self._abandon_search()

    def get_snapshot(self, heatmap_name: str = "measure") -> FrameSnapshot:
        agent = self.runner.agent
        field = compute_frame_field(agent.controller) if heatmap_name == "measure" else None
        positions = [position for position in self._trajectory if position is not None]
        return FrameSnapshot(
            **self._capture_base_fields(),
            heatmap=None if field is None else to_array(field),
            env_name=self.env.name,
            episode_index=self.episode_index,
            trajectory=to_array(torch.cat(positions)) if positions else None,
            maze=self.maze,
            surprised=bool(agent.surprised[0]),
        )

    def evaluate_iteration(self, iteration: Round) -> tuple[IterationMetrics, None]:
        """The iteration's metrics. What its plan would really do is unknown without the true dynamics."""
        sample_count = iteration.weights.shape[1]
        effective_sample_size = compute_effective_sample_size(iteration)
        return IterationMetrics(iteration.iteration, sample_count, None, effective_sample_size, None, None), None

    def _render_observation(self) -> NDArray[np.uint8]:
        return self.env.convert_to_rgb(self.runner.last_observations)[0]

    @torch.no_grad()
    def _predict_trajectories(self, actions: Tensor) -> Tensor | None:
        start = self._trajectory[-1]
        if start is None:
            return None
        agent = self.runner.agent
        predicted = self._locate(rollout_latents(agent.model, agent.controller.view, clip_actions(actions)[None])[0])
        return None if predicted is None else torch.cat([start.expand(len(predicted), 1, 2), predicted], 1)

    def _get_path(self) -> Tensor | None:
        path = get_frame_path(self.runner.agent.controller)
        return None if path is None else path * self._frame_size

    def _record_step(self) -> None:
        super()._record_step()
        self._trajectory.append(self._locate(self.runner.agent.controller.view.code))

    def _locate(self, latents: Tensor) -> Tensor | None:
        positions = self.runner.agent.model.get_image_positions(latents)
        return None if positions is None else positions * self._frame_size
