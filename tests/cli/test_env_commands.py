"""`--env` in eval, compare, plan, field and diagnose.

The outside environment is the built-in room behind Gymnasium, so the built-in commands give the expected values.
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import spearmanr

from engine.card import find_checkpoint
from engine.envs.defaults import find_default_env, find_default_model
from engine.experiments.diagnose.open_loop import compute_effective_rank
from engine.models.checkpoint import load_checkpoint, serialize_checkpoint
from engine.world.camera import render
from engine.world.geometry import get_cell_centers, walking_distance
from engine.world.room import standard_room
from engine.world.trajectories import sample_trajectories

ENV = ("--env", "rooms.py:make_env")
TOY_ENVS = Path(__file__).parents[1] / "engine" / "envs" / "toy_envs.py"
GOAL = (0.8, 0.2)
SOURCE = f"""
import os
from pathlib import Path

from engine.world.gym import TwoRooms


class FixedGoal(TwoRooms):
    reset_count = 0

    def reset(self, *, seed=None, options=None):
        FixedGoal.reset_count += 1
        if Path("crash").exists() and FixedGoal.reset_count > 50:
            os._exit(3)
        return super().reset(seed=seed, options={{"goal": {GOAL}}})


def make_env():
    return FixedGoal(door=0.8)
"""


@pytest.fixture(autouse=True)
def env_file(lab):
    Path("rooms.py").write_text(SOURCE)


def test_eval_has_the_keys_of_a_room_and_pairs_with_the_random_baseline(lab):
    result = lab.json("eval", *ENV, "--trips", 8, "--workers", 1, "--out", "model.json")
    assert result.keys() == lab.json("eval", "--door", 0.5, "--trips", 1).keys()
    assert (result["reached"], result["trips"], result["path_ratio"]) == (8, 8, None)
    assert "can run code" in lab.refusal("compare", "model.json", "spatial")
    comparison = lab.json("compare", "model.json", "spatial", *ENV, "--planner", "random", "--workers", 1)
    assert comparison["paired"]["only_first"] >= 6
    assert comparison["significant"]


def test_crashed_environment_is_named_and_finished_episodes_are_kept(lab):
    Path("crash").touch()
    process = lab("eval", *ENV, "--trips", 100, "--workers", 1, "--out", "part.json")
    assert process.returncode == 2
    assert "rooms.py:make_env" in process.stderr
    saved = json.loads(Path("part.json").read_text())
    assert 0 < saved["reached"] == saved["trips"] < 100
    assert not saved["complete"]


def test_plan_draws_the_frames_and_locates_the_agent(lab):
    episode = lab.json("plan", *ENV, "--save", "episode.gif")
    assert episode["reached"]
    np.testing.assert_allclose(np.array(episode["trail"][-1]) / 32, GOAL, atol=0.08)
    with Image.open("episode.gif") as animation:
        assert animation.n_frames > episode["steps"] / 2


@pytest.mark.parametrize(("measure", "min_correlation"), [("wavefront", 0.95), ("code", 0.5)])
def test_field_over_the_frame_ranks_like_the_walking_distance(lab, measure, min_correlation):
    field = np.array(lab.json("field", "spatial-ts10", *ENV, "--measure", measure)["field"], float)
    expected = walking_distance(standard_room(0.8), get_cell_centers(32).reshape(-1, 2), GOAL).reshape(32, 32)
    is_known = np.isfinite(field) & np.isfinite(expected)
    assert is_known.sum() > 300
    assert spearmanr(field[is_known], expected[is_known]).statistic > min_correlation


def test_diagnose_beats_both_baselines_in_an_environment(lab):
    report = lab.json("diagnose", *ENV)
    assert not report["collapsed"]
    assert [row["horizon"] for row in report["horizons"]] == list(range(1, 17))
    assert all(
        row["error"] < 0.5 * min(row["no_change_error"], row["shuffled_action_error"]) for row in report["horizons"]
    )


def test_diagnose_detects_collapse_from_a_dataset_alone(lab):
    positions, actions = sample_trajectories(standard_room(0.5), 40, 8, torch.Generator().manual_seed(0))
    np.savez("data.npz", frames=render(standard_room(0.5), positions).movedim(2, -1), actions=actions)
    checkpoint = load_checkpoint(find_checkpoint("vector"))
    checkpoint.model.encoder[-1].weight.zero_()
    Path("collapsed.safetensors").write_bytes(serialize_checkpoint(checkpoint))
    assert "COLLAPSED" in lab.text("diagnose", "collapsed.safetensors", "--data", "data.npz")
    report = lab.json("diagnose", "vector", "--data", "data.npz")
    assert not report["collapsed"]
    assert report["horizons"][-1]["error"] < 0.3 * report["horizons"][-1]["no_change_error"]


def test_common_start_is_not_diagnosed_as_collapse(lab):
    positions, actions = sample_trajectories(standard_room(0.5), 40, 8, torch.Generator().manual_seed(0))
    positions[:, :3] = 0.25
    np.savez("data.npz", frames=render(standard_room(0.5), positions).movedim(2, -1), actions=actions)
    assert not lab.json("diagnose", "vector", "--data", "data.npz")["collapsed"]
    assert "own dynamics" in lab.refusal("diagnose", "simulator", "--data", "data.npz")


def test_effective_rank_counts_directions_of_equal_variance():
    latents = torch.cat([torch.eye(8)[:3], -torch.eye(8)[:3]])
    assert compute_effective_rank(latents) == pytest.approx(3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["eval", "--env", f"{TOY_ENVS}:DotEnv"], "does not fit"),
        (["eval", "--env", f"{TOY_ENVS}:DiscreteEnv"], "Discrete"),
        (["plan", "--env", f"{TOY_ENVS}:NoGoalEnv"], "goal"),
        (["eval", "--env", "diverse-maz"], "did you mean 'diverse-maze'"),
        (["eval", *ENV, "--door", "0.5"], "--env"),
        (["plan", *ENV, "--heat", "true"], "needs the built-in room"),
        (["diagnose", "--frames-key", "pixels"], "name it with --data"),
        (["diagnose", *ENV, "--data", "data.npz"], "--env"),
    ],
)
def test_invalid_input_names_the_cause(lab, arguments, cause):
    assert cause in lab.refusal(*arguments)


def test_preset_and_bundled_model_select_each_other():
    assert find_default_model("diverse-maze") == "bundled:keypoint-diverse-maze"
    assert find_default_env("keypoint-diverse-maze") == "diverse-maze"
    assert find_default_model("pendulum") == "bundled:spatial"


def test_checkpoint_cannot_name_an_environment_file(lab):
    checkpoint = load_checkpoint("spatial")
    forged = replace(checkpoint, metadata=checkpoint.metadata.copy_with(env="rooms.py:make_env"))
    Path("forged.safetensors").write_bytes(serialize_checkpoint(forged))
    assert lab.json("plan", "forged.safetensors")["room"] == "door 0.5"
