from itertools import product

import numpy as np
import pytest
import torch

from engine.envs.gymnasium_env import open_env
from engine.envs.maze_editing import Maze, MazeEditError
from tests.engine.envs.helpers import require_preset

MAZE = Maze((4, 6), 0.1, frozenset({(1, 1)}), frozenset({(0, 0), (1, 1), (1, 2), (2, 2)}), {"goal": (2, 2)})


def test_cell_centers_map_back_to_cells():
    assert MAZE.get_cell_center((0, 0)) == pytest.approx((0.25, 0.65))
    assert all(MAZE.find_cell(MAZE.get_cell_center(cell)) == cell for cell in product(range(-1, 5), range(-1, 7)))


@pytest.mark.parametrize(("cell", "cause"), [((0, 0), "outer wall"), ((2, 3), "own walls"), ((2, 2), "the goal is")])
def test_invalid_edits_are_refused(cell, cause):
    MAZE.check_walls(frozenset({(1, 2)}))
    with pytest.raises(MazeEditError, match=cause):
        MAZE.check_walls(MAZE.walls ^ {cell})


@pytest.mark.parametrize("preset", ["diverse-maze", pytest.param("ogbench-pointmaze-medium", marks=pytest.mark.slow)])
def test_opened_wall_changes_frame_and_physics_until_reset(preset):
    require_preset(preset)
    with open_env(preset, workers=1) as env:

        def find_wall_beside_agent():
            for episode_index in range(20):
                frame = env.reset(0, [episode_index]).observations[0]
                maze = env.get_maze(0)
                row, column = maze.occupied_cells["agent"]
                if (row - 1, column) in maze.walls and row > 1:
                    return episode_index, frame, maze, (row - 1, column)

        def push_up():
            for _ in range(20):
                env.step(torch.tensor([[0.0, 1.0]]), torch.tensor([0]))
            return env.get_maze(0).occupied_cells["agent"]

        episode_index, frame, maze, cell = find_wall_beside_agent()
        is_changed = (env.set_walls(0, maze.walls - {cell})[0].int() - frame.int()).abs().amax(-1) > 60
        y, x = (np.argwhere(is_changed.numpy()).mean(0) + 0.5) / len(frame)
        assert (x, 1 - y) == pytest.approx(maze.get_cell_center(cell), abs=maze.cell_size / 3)
        assert push_up()[0] <= cell[0]

        assert torch.equal(env.reset(0, [episode_index]).observations[0], frame)
        assert push_up() == maze.occupied_cells["agent"]
