import numpy as np
import pytest

from engine.physics.eikonal import compute_distance_field, descend_field
from engine.world.episodes import sample_episode
from engine.world.geometry import walking_distance
from engine.world.room import standard_room

START, GOAL = (0.15, 0.5), (0.85, 0.5)


def compute_length(path):
    return np.linalg.norm(np.diff(path, axis=0), axis=1).sum()


@pytest.mark.parametrize("size", [32, 64, 128])
@pytest.mark.parametrize("doors", [(0.1,), (0.33,), (0.5,), (0.9,), (0.27, 0.73)], ids=str)
def test_descent_on_arrival_time_is_shortest_path(doors, size):
    room = standard_room(*doors)
    for episode in (sample_episode(room, 0, index) for index in range(12)):
        path = descend_field(compute_distance_field(room, episode.goal, "walking", size), episode.start)
        assert path[-1] == pytest.approx(episode.goal, abs=1.5 / size)
        exact = walking_distance(room, path[:1], episode.goal)[0]
        assert compute_length([*path, episode.goal]) == pytest.approx(
            exact, abs=5 / size
        )  # two corners, each discretized


def test_descent_from_ridge_picks_one_door():
    path = descend_field(compute_distance_field(standard_room(0.1875, 0.8125), GOAL, "walking"), START)
    assert compute_length(path) == pytest.approx(0.835683, abs=0.02)


def test_descent_on_euclidean_distance_stops_at_wall():
    path = descend_field(compute_distance_field(standard_room(0.8125), GOAL, "straight"), START)
    assert path[-1] == pytest.approx((0.46875, 0.5), abs=0.01)
