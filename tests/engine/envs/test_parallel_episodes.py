import os

import psutil
import pytest
import torch

from engine.envs.adapter import derive_reset_seed
from engine.envs.parallel_episodes import run_episodes
from engine.envs.spec import resolve_env
from engine.errors import InputError
from tests.engine.envs import batch_functions
from tests.engine.envs.helpers import write_config


def test_processes_give_the_serial_results_in_order(tmp_path):
    spec = resolve_env(write_config(tmp_path, "DotEnv"))
    children = set(psutil.Process().children(recursive=True))
    thread_count = torch.get_num_threads()
    expected = list(run_episodes(spec, batch_functions.step_once, 70, 48, 2, use_processes=False))
    actual = list(run_episodes(spec, batch_functions.step_once, 70, 5, 2, use_processes=True))
    assert [result.episode_index for result in actual] == list(range(70))
    assert [result.position for result in actual] == [result.position for result in expected]
    assert {result.pid for result in expected} == {os.getpid()}
    assert [result.pid == os.getpid() for result in actual] == ([True] * 5 + [False] * 5) * 7
    assert set(psutil.Process().children(recursive=True)) <= children
    assert torch.get_num_threads() == thread_count


def test_crash_under_another_process_keeps_earlier_results(tmp_path):
    arguments = {"failure": "signal", "failing_seed": derive_reset_seed(0, 19, "test")}
    spec = resolve_env(write_config(tmp_path, "FailingEnv", arguments=arguments))
    results = []
    with pytest.raises(InputError, match=r"^environment \S+env.toml, episode 19: .*signal 9"):
        results.extend(run_episodes(spec, batch_functions.step_once, 64, 48, 2, use_processes=True))
    assert [result.episode_index for result in results] == list(range(19))
