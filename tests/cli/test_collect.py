from pathlib import Path

from tests.engine.envs.helpers import TOY_ENVS, write_config


def test_collect_then_extend(lab, tmp_path):
    env = write_config(tmp_path, "FailingEnv", arguments={"failure": "exit", "failing_seed": -1})  # it prints
    arguments = ("collect", "--env", env, "--steps", 249, "--out", "data", "--workers", 1)
    assert "2 episodes (2 new), 500 frames" in lab.text(*arguments, "--episodes", 2)
    result = lab.json(*arguments, "--episodes", 3)
    assert (result["episodes"], result["new_episodes"], result["frames"]) == (3, 1, 750)


def test_invalid_input_leaves_no_directory(lab):
    arguments = ("collect", "--out", "data", "--workers", 1, "--env")
    assert "Discrete(4)" in lab.refusal(*arguments, f"{TOY_ENVS}:DiscreteEnv")
    assert "'Rightward'" in lab.refusal(*arguments, f"{TOY_ENVS}:DotEnv", "--policy", f"{TOY_ENVS}:Rightward")
    assert "policy must be file.py:Name" in lab.refusal(*arguments, "pendulum", "--policy", "expert")
    assert "episodes" in lab.refusal(*arguments, "pendulum", "--episodes", 0)
    assert "exceed the limit" in lab.refusal(*arguments, "pendulum", "--episodes", 10**9)
    assert not Path("data").exists()
