"""OGBench's point mazes, drawn from above."""

from functools import cache
from pathlib import Path
from typing import Any

import gymnasium
import mujoco
import numpy as np
import ogbench  # noqa: F401 (registers its environments)
from numpy.typing import NDArray

from engine.envs.maze_editing import Cell, Maze
from engine.envs.presets.catalog import NoArguments, Split
from engine.envs.presets.top_down_renderer import HIDDEN_GROUP, Background, TopDownRenderer, enable_blocks

CELL_SIZE = 4.0
TRAIN_POSITION_NOISE = 1.25  # up to the walls: the ball's radius is 0.7


def _make_env(env_id: str) -> Any:
    env: Any = gymnasium.make(env_id, disable_env_checker=True).unwrapped
    Path(env.fullpath).unlink()  # a temporary file that OGBench does not remove
    return env


@cache
def _get_renderer(env_id: str) -> tuple[TopDownRenderer, Background]:
    """One renderer for this process, without the goal marker and the light that follows the agent."""
    env = _make_env(env_id)
    env.model.geom("target").group = HIDDEN_GROUP
    env.model.light("torso_light").active = False
    mujoco.mj_forward(env.model, env.data)
    center = env.ij_to_xy((np.array(env.maze_map.shape) - 1) / 2)
    renderer = TopDownRenderer(env.model, center, CELL_SIZE, max(env.maze_map.shape))
    return renderer, renderer.render_background(env.data)


class OGBenchMazeTask(gymnasium.Env):
    """Episode N runs OGBench's task N % 5 + 1, with its own position noise and success rule."""

    def __init__(self, split: Split, arguments: NoArguments, env_id: str) -> None:
        self.split = split
        self.env = _make_env(env_id)
        self.action_space = self.env.action_space
        self.observation_space = self.env.observation_space
        self._renderer, self._background = _get_renderer(env_id)
        self._block_ids = {
            self._flip_cell(cell): self.env.model.geom("block_{}_{}".format(*cell)).id
            for cell in np.argwhere(self.env.maze_map == 1)
        }
        self._walls = frozenset(self._block_ids)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if len(self._walls) < len(self._block_ids):
            self.set_walls(frozenset(self._block_ids))
        np.random.seed(seed)  # OGBench draws its position noise from the global generator
        task_id = (options or {}).get("episode_index", 0) % self.env.num_tasks + 1
        start, info = self.env.reset(seed=seed, options={"task_id": task_id})
        if self.split == "train":
            cell = self.np_random.choice(np.argwhere(self.env.maze_map == 0))
            start = self.env.ij_to_xy(cell) + self.np_random.uniform(-TRAIN_POSITION_NOISE, TRAIN_POSITION_NOISE, 2)
        self.env.set_xy(info["goal"])
        goal_frame = self.render()
        self.env.set_xy(start)
        self._endpoints = {"start": start, "goal": info["goal"]}
        return start, {"goal": goal_frame, "position": start, "goal_position": info["goal"]}

    def step(self, action: NDArray[Any]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        state, reward, terminated, _, info = self.env.step(action)
        return state, reward, terminated, False, {"success": info["success"], "position": info["xy"]}

    def render(self) -> Any:
        return self._renderer.render(self.env.data, self._background)

    def get_maze(self) -> Maze:
        """The present cells. OGBench compiles a block only where its maze has a wall."""
        positions = {"agent": self.env.get_xy(), **self._endpoints}
        occupied_cells = {name: self._flip_cell(self.env.xy_to_ij(xy)) for name, xy in positions.items()}
        blocks = frozenset(self._block_ids)
        return Maze(self.env.maze_map.shape, self._renderer.cell_size, self._walls, blocks, occupied_cells)

    def set_walls(self, walls: frozenset[Cell]) -> None:
        """Enable the blocks in `walls`, and disable the others, until the next `reset`."""
        for model in (self.env.model, self._renderer.model):
            enable_blocks(model, list(self._block_ids.values()), [cell in walls for cell in self._block_ids])
        self._walls = walls
        self._background = self._renderer.render_background(self.env.data)

    def _flip_cell(self, cell: Any) -> Cell:
        """OGBench's row 0 is at the bottom of the frame."""
        return len(self.env.maze_map) - 1 - int(cell[0]), int(cell[1])
