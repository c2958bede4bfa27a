import json
from contextlib import closing, contextmanager

import numpy as np
import pytest
import torch

from engine.envs.gymnasium_env import open_env
from engine.envs.spec import resolve_env
from engine.envs.worker_pool import WorkerPool
from engine.errors import InputError
from tests.engine.envs.helpers import require_preset, write_config
from tests.engine.envs.presets import worker_checks

PIXELS_PER_CELL = 64 / (2 * 8.8 * np.tan(np.pi / 8))
CORRIDOR = ["######", "#OOOO#", "####O#", "#OOOO#", "######"]


@contextmanager
def start_worker(env, split="test"):
    """Yield a function that calls its first argument in a worker of `env`."""
    spec = resolve_env(env)
    require_preset(spec.preset)
    with closing(WorkerPool(spec, split, 1)) as pool:

        def call(function, *arguments):
            pool.submit(0, function, *arguments)
            return pool.receive()[1]

        yield call


def locate_agent(frame):
    """The centroid of the green pixels, in cells from the frame's center with y upward."""
    weights = np.clip(frame[..., 1].astype(float) - frame[..., [0, 2]].max(-1), 0, None)
    row, column = (np.indices(weights.shape) * weights).sum((1, 2)) / weights.sum() + 0.5 - len(frame) / 2
    return np.array([column, -row]) / PIXELS_PER_CELL


def test_diverse_maze_matches_real_pointmaze():
    with start_worker("diverse-maze") as call:
        call(worker_checks.check_pointmaze_dynamics)
        call(worker_checks.check_merged_frames)


@pytest.mark.parametrize(
    ("name", "size"),
    [("pointmaze-umaze", 64), ("pointmaze-medium", 88), ("pointmaze-large", 120), ("diverse-maze-large", 104)],
)
def test_frames_show_start_and_goal_at_one_scale(name, size):
    with start_worker(name) as call:
        for seed in range(5):
            info, frame = call(worker_checks.reset_task, seed)
            assert frame.shape == (size, size, 3)
            assert np.allclose(locate_agent(frame), info["position"], atol=0.12)
            assert np.allclose(locate_agent(info["goal"]), info["goal_position"], atol=0.12)
            assert np.linalg.norm(info["position"] - info["goal_position"]) > 0.5


def test_large_preset_trains_on_small_layouts_and_tests_each_band(tmp_path):
    path = write_config(tmp_path, "diverse-maze-large", arguments={"train_layouts": 2})
    with start_worker(path, "train") as call:
        layouts = {episode.layout for episode in call(worker_checks.get_maze_episodes, 6)}
    assert [len(layout) for layout in layouts] == [6, 6]
    with start_worker(path) as call:
        episodes = call(worker_checks.get_maze_episodes, 6)
    assert [(episode.measure_distance() - 5) // 4 for episode in episodes] == [0, 1, 2, 0, 1, 2]


def test_layout_file_sets_start_velocity_and_goal(tmp_path):
    require_preset("diverse-maze")
    episodes = [
        {"map": CORRIDOR, "start": [0.8, 0.8], "goal": [2.8, 0.8]},
        {"map": CORRIDOR, "start": [0.8, 0.8, 0, 4], "goal": [0.8, 2.8]},
    ]
    (tmp_path / "layouts.json").write_text(json.dumps({"source": "a test", "episodes": episodes}))
    path = write_config(tmp_path, "diverse-maze", max_steps=20, arguments={"layout_file": "layouts.json"})
    with open_env(path, workers=1) as env:
        env.reset(0, [0, 1])
        assert np.allclose(env.get_positions(), [[-1.5, 1], [-1.5, 1]])
        while not (step := env.step(torch.zeros(2, 2), torch.arange(2))).done.any():
            pass
        assert step.success.tolist() == [False, True]
        assert np.allclose(env.get_positions(), [[-1.5, 1], [0.02, 1]], atol=0.025)
        with pytest.raises(InputError, match="--trips must be at most 2"):
            env.reset(0, [2])


@pytest.mark.parametrize("maze", ["medium", "large", "giant"])
def test_ogbench_tasks_end_within_goal_radius(maze):
    with start_worker(f"ogbench-pointmaze-{maze}") as call:
        call(worker_checks.check_merged_frames)
        for episode_index in range(5):
            task_id, distances, success = call(worker_checks.follow_ogbench_oracle, episode_index)
            assert task_id == episode_index + 1
            assert success
            assert distances[-1] <= 1.0 + 1e-5 < min(distances[:-1])


@pytest.mark.parametrize(
    ("name", "cell_size", "free_count"), [("pointmaze-medium", 1, 26), ("ogbench-pointmaze-medium", 4, 26)]
)
def test_training_starts_cover_every_cell(name, cell_size, free_count):
    require_preset(name)
    cells = set()
    with open_env(name, workers=1, split="train") as env:
        for start in range(0, 200, 4):
            env.reset(0, range(start, start + 4))
            offset = 0.5 if cell_size == 4 else 0.0  # OGBench puts a cell's center at the origin
            cells |= set(map(tuple, (env.get_positions() / cell_size + offset).floor().tolist()))
    assert len(cells) == free_count
