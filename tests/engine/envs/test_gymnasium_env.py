import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from engine.envs.adapter import derive_reset_seed
from engine.envs.gymnasium_env import open_env
from engine.envs.presets import catalog
from engine.errors import InputError
from tests.engine.envs.helpers import require_preset, write_config
from tests.engine.envs.toy_envs import DotEnv


def write_failing_config(directory, failure, **values):
    arguments = {"failure": failure, "failing_seed": derive_reset_seed(0, 11, "test")}
    return write_config(directory, "FailingEnv", arguments=arguments, **values)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_batch_matches_plain_gymnasium(tmp_path):
    episode_indices = [4, 0, 9, 2, 7]
    references = [DotEnv() for _ in episode_indices]
    resets = [
        env.reset(seed=derive_reset_seed(1, n, "test")) for env, n in zip(references, episode_indices, strict=True)
    ]
    with open_env(write_config(tmp_path, "ModuleCheckEnv"), workers=2) as env:
        result = env.reset(1, episode_indices)
        assert np.array_equal(result.observations, [frame for frame, _ in resets])
        assert np.array_equal(result.goal_observations, [info["goal"] for _, info in resets])
        assert np.array_equal(env.render_goals(), result.goal_observations)
        active = torch.tensor([3, 0, 4, 1])
        while len(active):
            actions = np.array([references[index].goal - references[index].position for index in active], np.float32)
            step = env.step(torch.from_numpy(actions), active)
            expected = [
                references[index].step(action.clip(-1, 1)) for index, action in zip(active, actions, strict=True)
            ]
            assert np.array_equal(step.observations, [values[0] for values in expected])
            assert step.success.tolist() == step.done.tolist() == [values[2] for values in expected]
            active = active[~step.done]
        assert np.allclose(env.get_positions(), [reference.position for reference in references])
        assert np.array_equal(env.render(), [reference.observe() for reference in references])


def test_episode_with_global_noise_is_independent_of_batch(tmp_path):
    def run_last_episode(env, episode_indices):
        planner_seed = env.reset(2, episode_indices).planner_seeds[-1]
        for _ in range(3):
            env.step(torch.zeros(len(episode_indices), 2), torch.arange(len(episode_indices)))
        return planner_seed, env.get_positions()[-1].tolist()

    path = write_config(tmp_path, "DotEnv", arguments={"global_noise": 0.3})
    with open_env(path, workers=1) as first_env, open_env(path, workers=2) as second_env:
        expected = run_last_episode(first_env, [5])
        assert run_last_episode(second_env, [1, 2, 3, 5]) == expected
        assert run_last_episode(first_env, [6]) != expected


@pytest.mark.parametrize(("duration", "expected"), [(30, 30), (350, 350), (10**9, 200)])
def test_undeclared_truncation_overrides_default_limit(tmp_path, duration, expected):
    with open_env(write_config(tmp_path, "CountingEnv", arguments={"duration": duration}), workers=1) as env:
        env.reset(0, [0, 1])
        done = [env.step(torch.zeros(2, 2), torch.arange(2)).done.tolist() for _ in range(expected)]
        assert done == [[False, False]] * (expected - 1) + [[True, True]]
        assert env.max_steps == max(expected, 200)


def test_mujoco_instances_in_one_worker_keep_their_gl_contexts(tmp_path):
    require_preset("pointmaze-umaze")
    with open_env(write_config(tmp_path, "TexturedMujocoEnv"), workers=1) as env:
        for episode_indices in ([0, 1], [2, 3]):
            frames = env.reset(0, episode_indices).observations
            assert not torch.equal(frames[0], frames[1])
            assert torch.equal(env.step(torch.zeros(2, 1), torch.arange(2)).observations, frames)


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ("exception", r"RuntimeError: motor overheated \(toy_envs.py, line \d+\)"),
        ("exit", "exited with code 3"),
        ("signal", "killed by signal 9.*stepping"),
        ("hang", "timed out after 2 s"),
    ],
)
def test_worker_failure_names_episode_and_cause(tmp_path, monkeypatch, capfd, failure, cause):
    monkeypatch.chdir(tmp_path)
    children = set(psutil.Process().children())
    with open_env(write_failing_config(tmp_path, failure, timeout_seconds=2), workers=2) as env:
        env.reset(0, [8, 9, 10, 11, 12, 13])
        with pytest.raises(InputError, match=f"^environment .*env.toml, episode 11: .*{cause}[^\n]*$"):
            env.step(torch.zeros(6, 2), torch.arange(6))
        assert set(psutil.Process().children()) <= children
    assert capfd.readouterr() == ("", "")


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, a worker exits only between requests")
def test_hung_worker_dies_with_parent(tmp_path):
    program = (
        "import sys; from engine.envs.spec import resolve_env; from engine.envs.worker_pool import Worker, WorkerPool;"
        "import os; os.chdir(sys.argv[1]); pool = WorkerPool(resolve_env('env.toml'), 'test', 1);"
        "pool.submit(0, Worker.reset, 0, [0], [11]); pool.receive(); pool.submit(0, Worker.step, [0], [[0, 0]]);"
        "pool.receive()"
    )
    write_failing_config(tmp_path, "hang")
    pid_path = tmp_path / "hanging.pid"
    with subprocess.Popen([sys.executable, "-c", program, tmp_path]) as parent:
        try:
            wait_until(lambda: pid_path.exists() and pid_path.read_text().endswith("\n"))
        finally:
            parent.kill()

    def has_exited():
        try:
            return psutil.Process(int(pid_path.read_text())).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_exited)


def test_missing_preset_package_prints_install_command(monkeypatch):
    monkeypatch.setattr(catalog, "find_spec", lambda name: None if name == "mujoco" else name)
    with pytest.raises(InputError, match="needs mujoco: run pip install mujoco"):
        open_env("diverse-maze")


def test_missing_package_in_worker_prints_install_command(tmp_path):
    Path(tmp_path / "world.py").write_text(
        "import sys\ndef make_env():\n    sys.modules['pygame'] = None\n    import pygame\n"
    )
    with pytest.raises(InputError, match="pygame is not installed: run pip install gymnasium pygame-ce"):
        open_env(f"{tmp_path}/world.py:make_env", workers=1)


def test_missing_renderer_prints_install_command(monkeypatch):
    pytest.importorskip("gymnasium_robotics")
    monkeypatch.setenv("MUJOCO_GL", "disable")
    with pytest.raises(InputError, match=r"cannot render .* apt-get install libosmesa6"):
        open_env("pointmaze-umaze", workers=1)


def test_invalid_worker_count():
    with pytest.raises(InputError, match="workers must be between 1 and 128, got 0"):
        open_env("pendulum", workers=0)
