import math
from itertools import product

import pytest

from engine.envs.oracle import open_model
from engine.experiments import probes
from engine.experiments.evaluate import evaluation
from engine.experiments.evaluate.room_runner import RoomRunner
from engine.settings import EvalSettings
from engine.world.episodes import sample_episode
from engine.world.room import standard_room


def run_episodes(**settings):
    values = {"measure": "walking", "planner": "cem-reduced", "samples": 32, "horizon": 15, "seed": 1} | settings
    return evaluation.run_evaluation(open_model("simulator"), EvalSettings.parse(values)).outcomes


def test_episode_is_independent_of_its_batch(monkeypatch):
    together = run_episodes(doors=[0.2, 0.8], trips=3)
    monkeypatch.setitem(evaluation.BATCH_SIZES, "cpu", 1)
    assert run_episodes(doors=0.8, trips=2) == together[3:5]


def test_keypoint_episode_is_independent_of_the_rooms_in_its_batch():
    checkpoint = open_model("keypoint")
    settings = EvalSettings(doors=(0.2,), rooms=("maze:1", "trap"), trips=2, seed=1)
    result = evaluation.run_evaluation(checkpoint, settings)
    expected = []
    for room, index in product(result.rooms, range(2)):
        runner = RoomRunner(checkpoint, room, [sample_episode(room, 1, index)], settings, 1)
        runner.run()
        expected.append((room.name, index, int(runner.step_counts), round(runner.compute_path_ratio(0), 4)))
    assert [
        (episode.room, episode.number, episode.steps, episode.path_ratio) for episode in result.outcomes
    ] == expected


def test_path_ratio_in_an_empty_room(tmp_path):
    (tmp_path / "empty.toml").write_text("walls = []")
    (result,) = run_episodes(rooms=str(tmp_path / "empty.toml"), trips=1)
    episode = sample_episode(standard_room().copy_with(walls=()), 1, 0)
    assert result.path_ratio == pytest.approx(0.05 * result.steps / math.dist(episode.start, episode.goal), abs=1e-4)


def test_random_planner_reports_no_flat_cost():
    assert not any(
        episode.flat for episode in run_episodes(doors=0.5, trips=2, planner="random", samples=None, horizon=None)
    )


def test_about_three_percent_of_first_samples_cross():
    counts = probes.measure_cem_iterations(open_model("simulator"), 0.5, trips=12, seed=0)
    assert counts["routes"] == 12 * 512
    assert 0.01 < counts["round 1: routes ending in the goal room"] / counts["routes"] < 0.06
    assert counts["round 1: all kept routes pass, really"] < counts["round 8: all kept routes pass, really"]
