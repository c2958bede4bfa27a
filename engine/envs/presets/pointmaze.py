"""Gymnasium-Robotics' PointMaze from above, on its own layouts and on those of Diverse Maze."""

from functools import cache, lru_cache
from itertools import product
from pathlib import Path
from typing import Any

import gymnasium
import mujoco
import numpy as np
from gymnasium_robotics.envs.maze.point_maze import PointMazeEnv
from numpy.typing import NDArray

from engine.envs.maze_editing import Maze
from engine.envs.presets.catalog import DiverseMazeArguments, NoArguments, Split
from engine.envs.presets.layouts import (
    FREE,
    WALL,
    Cell,
    Layout,
    MazeEpisode,
    canonicalize_layout,
    generate_train_layouts,
    get_free_cells,
    read_layout_file,
    sample_test_cells,
)
from engine.envs.presets.top_down_renderer import HIDDEN_GROUP, TopDownRenderer, enable_blocks
from engine.errors import InputError

SUCCESS_RADIUS = 0.5
POSITION_NOISE = 0.25  # around a cell's center, as in PointMaze's own reset
TRAIN_POSITION_NOISE = 0.39  # up to the walls: the ball's radius is 0.1
TRAIN_LAYOUT_SIZE = 6
DEFAULT_TRAIN_LAYOUTS = 5
DEFAULT_BANDS = {6: ((5, 16),), 10: ((5, 8), (9, 12), (13, 16))}  # by layout size


class MazeSimulator:
    """One compiled PointMaze model and one renderer for all the layouts of a shape in this process.

    The model has a wall block in every cell, and a layout disables some of them. Compiling a model for each episode
    would cost more than running it.
    """

    def __init__(self, row_count: int, column_count: int) -> None:
        env = PointMazeEnv(maze_map=[[1] * column_count] * row_count)
        Path(env.tmp_xml_file_path).unlink(missing_ok=True)
        self.point_env = env.point_env
        self.model = env.model
        self.model.site_group[env.target_site_id] = HIDDEN_GROUP
        cells = np.ndindex(row_count, column_count)
        self._block_ids = np.array([self.model.geom(f"block_{row}_{column}").id for row, column in cells])
        self._layout: Layout = ()
        self.renderer = TopDownRenderer(self.model, (0.0, 0.0), 1.0, max(row_count, column_count))
        self.get_background = lru_cache(maxsize=32)(self._render_background)

    def select(self, layout: Layout, data: Any) -> None:
        """Make `point_env` simulate `data` in `layout`."""
        self.point_env.data = data
        if layout != self._layout:
            enable_blocks(self.model, self._block_ids, np.array(list("".join(layout))) == WALL)
            self._layout = layout

    def _render_background(self, layout: Layout) -> Any:
        self.select(layout, self.point_env.data)
        return self.renderer.render_background(self.point_env.data)


get_simulator = cache(MazeSimulator)


class MazeTask(gymnasium.Env):
    """Goal reaching in PointMaze. Subclasses choose the episodes."""

    action_space = gymnasium.spaces.Box(-1.0, 1.0, (2,), np.float32)
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,), np.float64)

    def sample_episode(self, episode_index: int) -> MazeEpisode:
        """The layout, start and goal, drawn from `np_random`."""
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.episode = self.sample_episode((options or {}).get("episode_index", 0))
        layout = self.episode.layout
        self._simulator = get_simulator(len(layout), len(layout[0]))
        self._data = mujoco.MjData(self._simulator.model)
        self._background = self._simulator.get_background(layout)
        self._goal = self._convert_to_world(self.episode.goal)
        self._data.qpos[:] = self._goal
        goal_frame = self.render()
        row_velocity, column_velocity = self.episode.start_velocity
        self._data.qpos[:] = self._convert_to_world(self.episode.start)
        self._data.qvel[:] = (column_velocity, -row_velocity)
        state = np.concatenate([self._data.qpos, self._data.qvel])
        return state, {"goal": goal_frame, "position": state[:2], "goal_position": self._goal}

    def step(self, action: NDArray[Any]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._simulator.select(self.episode.layout, self._data)
        state = self._simulator.point_env.step(action)[0]
        success = bool(np.linalg.norm(state[:2] - self._goal) <= SUCCESS_RADIUS)
        return state, float(success), success, False, {"position": state[:2]}

    def render(self) -> Any:
        return self._simulator.renderer.render(self._data, self._background)

    def get_maze(self) -> Maze:
        """The present cells. Each has a wall block, so each can become a wall."""
        layout = self.episode.layout
        shape = len(layout), len(layout[0])
        cells = frozenset(product(range(shape[0]), range(shape[1])))
        x, y = self._data.qpos
        agent = (shape[0] - 1) / 2 - y, (shape[1] - 1) / 2 + x
        positions = {"agent": agent, "start": self.episode.start, "goal": self.episode.goal}
        occupied_cells = {name: (round(row), round(column)) for name, (row, column) in positions.items()}
        walls = cells.difference(get_free_cells(layout))
        return Maze(shape, self._simulator.renderer.cell_size, walls, cells, occupied_cells)

    def set_walls(self, walls: frozenset[Cell]) -> None:
        """Replace the layout until the next `reset`."""
        layout = tuple(
            "".join(WALL if (row, column) in walls else FREE for column in range(len(text)))
            for row, text in enumerate(self.episode.layout)
        )
        self.episode = self.episode._replace(layout=layout)
        self._background = self._simulator.get_background(layout)

    def _convert_to_world(self, position: tuple[float, float]) -> NDArray[np.float64]:
        """From (row, column) to PointMaze's (x, y), whose origin is the maze's center and whose y points up."""
        layout = self.episode.layout
        return np.array([position[1] - (len(layout[0]) - 1) / 2, (len(layout) - 1) / 2 - position[0]])

    def _sample_position(self, cell: Cell, noise: float = POSITION_NOISE) -> tuple[float, float]:
        row, column = cell + self.np_random.uniform(-noise, noise, 2)
        return float(row), float(column)

    def _sample_train_episode(self, layout: Layout) -> MazeEpisode:
        cells = get_free_cells(layout)
        start = self._sample_position(cells[self.np_random.integers(len(cells))], TRAIN_POSITION_NOISE)
        return MazeEpisode(layout, start, goal=start)


class FixedMazeTask(MazeTask):
    """The layout of a registered PointMaze id, with the start and the goal in two different random cells."""

    def __init__(self, split: Split, arguments: NoArguments, env_id: str) -> None:
        self.split = split
        maze_map = gymnasium.spec(env_id).kwargs["maze_map"]
        self.layout = tuple("".join(WALL if cell == 1 else FREE for cell in row) for row in maze_map)

    def sample_episode(self, episode_index: int) -> MazeEpisode:
        if self.split == "train":
            return self._sample_train_episode(self.layout)
        cells = get_free_cells(self.layout)
        start_index, goal_index = self.np_random.choice(len(cells), 2, replace=False)
        start = self._sample_position(cells[start_index])
        return MazeEpisode(self.layout, start, goal=self._sample_position(cells[goal_index]))


class DiverseMazeTask(MazeTask):
    """Diverse Maze: a few small training layouts, and an unseen layout in each test episode."""

    def __init__(self, split: Split, arguments: DiverseMazeArguments, size: int) -> None:
        self.split = split
        self.size = size
        self.bands = DEFAULT_BANDS[size] if arguments.band is None else (arguments.band,)
        self.file_episodes = read_layout_file(arguments.layout_file).episodes if arguments.layout_file else ()
        self.train_layouts = self._choose_train_layouts(arguments)
        self._train_classes = frozenset(map(canonicalize_layout, self.train_layouts))
        if arguments.band is not None:
            low, high = arguments.band
            self.file_episodes = tuple(
                episode for episode in self.file_episodes if low <= (episode.measure_distance() or 0) <= high
            )
        if split == "test" and arguments.layout_file and not self.file_episodes:
            restriction = f" in band {list(arguments.band)}" if arguments.band else ""
            raise InputError(f"{arguments.layout_file} has no episodes{restriction}")

    def _choose_train_layouts(self, arguments: DiverseMazeArguments) -> tuple[Layout, ...]:
        """Small layouts, from a file if one applies. The large preset ignores the training layouts of `layout_file`."""
        path = arguments.train_layout_file or (arguments.layout_file if self.size == TRAIN_LAYOUT_SIZE else None)
        layouts = read_layout_file(path).train_layouts if path else ()
        if not layouts and arguments.train_layout_file is None:
            test_classes = frozenset(canonicalize_layout(episode.layout) for episode in self.file_episodes)
            count = arguments.train_layouts or DEFAULT_TRAIN_LAYOUTS
            return generate_train_layouts(TRAIN_LAYOUT_SIZE, count, test_classes)
        if len(layouts) < (arguments.train_layouts or 1):
            raise InputError(
                f"train_layouts is {arguments.train_layouts or 1}, but {path} has {len(layouts)} train_maps"
            )
        return layouts[: arguments.train_layouts]

    def sample_episode(self, episode_index: int) -> MazeEpisode:
        if self.split == "train":
            return self._sample_train_episode(self.train_layouts[episode_index % len(self.train_layouts)])
        if self.file_episodes:
            count = len(self.file_episodes)
            if episode_index >= count:  # repeating an episode would count it twice
                raise InputError(f"layout_file has {count} episodes, so --trips must be at most {count}")
            return self.file_episodes[episode_index]
        band = self.bands[episode_index % len(self.bands)]
        layout, start_cell, goal_cell = sample_test_cells(self.np_random, self.size, band, self._train_classes)
        return MazeEpisode(layout, self._sample_position(start_cell), self._sample_position(goal_cell))
