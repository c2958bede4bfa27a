"""Each cause is set up with the oracle model, so that it is the only thing wrong."""

import pytest

from engine.envs.oracle import OracleModel, open_model
from engine.experiments.diagnose.failure_analysis import analyze_episode
from engine.experiments.evaluate.room_runner import RoomRunner
from engine.strategy import PlanSettings
from engine.world.episodes import EpisodeSpec
from engine.world.room import Room, standard_room
from engine.world.simulator import roll

ROOM = standard_room(0.9)
EPISODE = EpisodeSpec((0.3, 0.15), (0.7, 0.15))


def analyze(room=ROOM, **overrides):
    settings = PlanSettings.parse({"measure": "walking", "planner": "cem-reduced"} | overrides)
    *_, analysis = analyze_episode(RoomRunner(open_model("simulator"), room, [EPISODE], settings, 0))
    assert analysis.done
    return analysis


def test_successful_episode_has_no_cause():
    analysis = analyze()
    assert analysis.cause is None
    assert max(plan.max_deviation for plan in analysis.plans) < 1e-6
    assert [plan.step for plan in analysis.plans][:3] == [0, 5, 10]


def test_wrong_door_is_a_prediction_fault(monkeypatch):
    wrong_room = standard_room(0.15)
    monkeypatch.setattr(OracleModel, "rollout", lambda _, view, actions: roll(wrong_room, view.code[:, None], actions))
    analysis = analyze(measure="straight", horizon=15)
    assert analysis.cause == "prediction"
    assert analysis.plans[analysis.representative_index].max_deviation > 0.1


def test_straight_line_cost_is_a_measure_fault():
    assert analyze(measure="straight", horizon=20).cause == "measure"


def test_single_sample_is_a_search_fault():
    assert analyze(samples=1, elites=1, rounds=1, noise=0.01).cause == "search"


@pytest.mark.parametrize(("room", "cause"), [(ROOM, "time"), (standard_room(), "room")])
def test_timeout_and_sealed_room_are_no_fault(monkeypatch, room, cause):
    monkeypatch.setattr(Room, "max_steps", 20)
    assert analyze(room, planner="greedy").cause == cause
