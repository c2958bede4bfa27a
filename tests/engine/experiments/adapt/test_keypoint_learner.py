"""Adaptation of the bundled keypoint model, which has no dataset beside it."""

import pytest

from engine.envs.gymnasium_env import open_env
from engine.experiments.adapt import Adaptation
from engine.experiments.evaluate.env_runner import start_env_episodes
from engine.experiments.evaluate.room_runner import RoomRunner
from engine.models.checkpoint import load_checkpoint, serialize_checkpoint
from engine.models.keypoint.mixture import get_experts
from engine.settings import AdaptSettings
from engine.strategy import PlanSettings
from engine.world.episodes import sample_episode
from engine.world.room import standard_room
from tests.engine.experiments.adapt.changed_envs import write_config

EPISODE_COUNT = 4
# The new floor has the color of the old walls.
NEW_COLORS = {"colors": [[0.8, 0.3], [0, -1]], "floor": [0, 1]}
NEW_AXES = {"axes": [[0, 0.7], [-0.7, 0]]}


def count_old_room_successes(checkpoint):
    room = standard_room(0.3)
    episodes = [sample_episode(room, 1, index) for index in range(EPISODE_COUNT)]
    runner = RoomRunner(checkpoint, room, episodes, PlanSettings(), 1)
    while not runner.done:
        runner.step()
    return int(runner.success.sum())


@pytest.mark.parametrize(
    ("changes", "stage"), [pytest.param(NEW_COLORS, "colors", marks=pytest.mark.slow), (NEW_AXES, "physics")]
)
def test_changed_world_surprises_and_one_walk_mends_it(tmp_path, changes, stage):
    config = write_config(tmp_path / "new.toml", "make_changed_room", **changes)
    original = load_checkpoint("keypoint")
    with open_env(config, 1, "train") as env:
        adaptation = Adaptation(original, env, AdaptSettings(steps=500))
        list(adaptation.run())
    assert f"new {stage}" in adaptation.learner.describe_update()
    (tmp_path / "adapted").write_bytes(serialize_checkpoint(adaptation.checkpoint()))
    adapted = load_checkpoint(tmp_path / "adapted")
    assert adapted.metadata.health.failure is None
    assert adaptation.scores[0].new.fraction < 0.2 < 0.8 < adaptation.scores[-1].new.fraction

    with open_env(config, 1) as env:
        runner = start_env_episodes(original, env, range(EPISODE_COUNT), PlanSettings(), 1)
        for _ in range(8):
            runner.step()
            assert not runner.agent.unreachable.any()
        assert runner.agent.surprised.all()
        runner = start_env_episodes(adapted, env, range(EPISODE_COUNT), PlanSettings(), 1)
        while not runner.done:
            runner.step()
        assert runner.success.all()
    assert count_old_room_successes(adapted) == EPISODE_COUNT


@pytest.mark.slow
def test_without_replay_only_new_expert_is_kept_and_state_restores_it(tmp_path):
    settings = AdaptSettings(steps=150, replay=False)
    with open_env(write_config(tmp_path / "new.toml", "make_changed_room", **NEW_AXES), 1, "train") as env:
        first = Adaptation(load_checkpoint("keypoint"), env, settings)
        list(first.run())
        second = Adaptation(first.original, env, settings)
        second.restore(first.get_state())
    assert len(get_experts(first.adapted.model)) == 1
    assert first.original.digest != first.adapted.digest == second.adapted.digest


@pytest.mark.parametrize(("step_count", "reason"), [(10, "a fit needs 100 steps"), (200, "already predicts")])
def test_model_is_unchanged_in_new_layout(step_count, reason):
    adaptation = Adaptation(load_checkpoint("keypoint"), standard_room(0.8), AdaptSettings(steps=step_count))
    list(adaptation.run())
    adapted = adaptation.checkpoint()
    assert adapted.digest == adaptation.original.digest
    assert adapted.metadata.health.failure is None
    assert reason in adaptation.learner.describe_update()
