import pytest
import torch
from scipy.stats import fisher_exact

from engine.physics.oracle_sampling import (
    LOWER_DOOR,
    UPPER_DOOR,
    classify_trajectories,
    rollout_from_start,
    run_planner,
)
from engine.strategy import PlannerSettings
from engine.world.room import standard_room


def compute_outcomes(temperature, door_count, measure="walking", rounds=15, trials=range(30)):
    """The outcomes of the plans after each iteration. No constant was fitted on this seed."""
    room = standard_room(*(UPPER_DOOR, LOWER_DOOR)[:door_count])
    settings = PlannerSettings.parse({"name": "mppi", "temperature": temperature, "rounds": rounds})
    return [
        classify_trajectories(rollout_from_start(room, result.plan))
        for result in run_planner(room, measure, settings, 100, trials)
    ]


def matches_published(outcomes, published):
    count = int(outcomes.sum())
    return fisher_exact([[count, len(outcomes) - count], [published, 30 - published]]).pvalue > 0.05


@pytest.mark.parametrize("trials", [range(30), pytest.param(range(30, 330), marks=pytest.mark.slow)], ids=len)
class TestPublishedCounts:
    def test_walking_distance_crosses_and_straight_line_does_not(self, trials):
        assert matches_published(compute_outcomes(0.3, 1, trials=trials)[-1].crosses_wall, 30)
        assert matches_published(compute_outcomes(0.3, 1, "straight", trials=trials)[-1].crosses_wall, 0)

    def test_low_temperature_picks_either_door(self, trials):
        outcomes = compute_outcomes(0.1, 2, trials=trials)[-1]
        assert matches_published(outcomes.reaches_goal, 30)
        assert matches_published(outcomes.uses_upper_door, 20)
        assert 0.25 < outcomes.uses_upper_door.float().mean() < 0.75

    def test_high_temperature_delays_crossing_with_two_doors(self, trials):
        assert matches_published(compute_outcomes(1, 1, trials=trials)[-1].crosses_wall, 29)
        two_doors = compute_outcomes(1, 2, rounds=30, trials=trials)
        assert matches_published(two_doors[14].crosses_wall, 0)
        assert two_doors[29].crosses_wall.float().mean() > 0.85


def test_classify_trajectories():
    trajectories = [
        [(0.4, 0.8), (0.6, 0.8), (0.85, 0.46), (0.9, 0.1)],
        [(0.4, 0.8), (0.6, 0.2), (0.7, 0.8), (0.8, 0.8)],
        [(0.4, 0.8), (0.6, 0.8), (0.5, 0.8), (0.4, 0.8)],
    ]
    outcomes = classify_trajectories(torch.tensor(trajectories))
    assert outcomes.crosses_wall.tolist() == [True, True, False]
    assert outcomes.reaches_goal.tolist() == outcomes.uses_upper_door.tolist() == [True, False, False]
