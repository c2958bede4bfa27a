import math

import numpy as np
import pytest
import torch
from scipy.stats import kstest

from engine.errors import InputError
from engine.world.episodes import sample_episode
from engine.world.room import Room, standard_room
from engine.world.simulator import is_free

ROOM = standard_room(0.5)


def test_episode_depends_only_on_room_seed_and_index():
    in_order = [sample_episode(ROOM, 1, index) for index in range(5)]
    assert [sample_episode(ROOM, 1, index) for index in reversed(range(5))] == in_order[::-1]
    others = [sample_episode(ROOM, 2, 0), sample_episode(standard_room(0.6), 1, 0)]
    assert len({episode.start for episode in in_order + others}) == 7
    assert sample_episode(ROOM.copy_with(name="renamed"), 1, 0) == in_order[0]


def test_starts_and_goals_are_uniform_in_their_boxes():
    episodes = [sample_episode(ROOM, 0, index) for index in range(1000)]
    columns = np.array([(*episode.start, *episode.goal) for episode in episodes]).T
    for column, (low, high) in zip(columns, [(0.1, 0.4), (0.1, 0.9), (0.6, 0.9), (0.1, 0.9)], strict=True):
        assert low <= column.min() < column.max() <= high
        assert kstest(column, "uniform", (low, high - low)).pvalue > 0.001


def test_start_is_free_and_away_from_goal():
    room = Room(walls=[(0.05, 0, 0.1, 1)], start=(0, 0, 0.2, 0.1), goal=(0, 0, 0.2, 0.1))
    episodes = [sample_episode(room, 0, index) for index in range(300)]
    assert is_free(room, torch.tensor([(episode.start, episode.goal) for episode in episodes])).all()
    assert min(math.dist(episode.start, episode.goal) for episode in episodes) > 0.05


def test_given_start_leaves_goal_unchanged():
    episode = sample_episode(ROOM, 0, 0, start=(0.2, 0.2))
    assert (episode.start, episode.goal) == ((0.2, 0.2), sample_episode(ROOM, 0, 0).goal)


def test_given_start_needs_no_free_start_box():
    room = Room(walls=[(0, 0, 0.45, 1)])
    assert sample_episode(room, 0, 0, start=(0.5, 0.5)).start == (0.5, 0.5)
    with pytest.raises(InputError, match=r"the start box .* is in a wall"):
        sample_episode(room, 0, 0)


@pytest.mark.parametrize(
    ("endpoints", "cause"),
    [
        ({"start": (0.5, 0.1)}, "start .* is in a wall"),
        ({"goal": (0.46875, 0.1)}, "goal .* is in a wall"),
        ({"goal": (1.0, 0.5)}, "outside the room"),
        ({"start": (math.nan, 0.5)}, "outside the room"),
        ({"start": (0.2, 0.2), "goal": (0.22, 0.2)}, "already within 0.05"),
    ],
)
def test_invalid_endpoints_are_rejected(endpoints, cause):
    with pytest.raises(InputError, match=cause):
        sample_episode(ROOM, 0, 0, **endpoints)
