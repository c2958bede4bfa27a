"""The presets with visual nuisances."""

import numpy as np
import pytest

pytest.importorskip("gymnasium")

from engine.envs.factory import make_gymnasium_env
from engine.envs.spec import resolve_env

AGENT = (220, 40, 40)
MARKER = (40, 200, 60)
DISTRACTOR = (30, 60, 240)


def make_env(name, split="test"):
    return make_gymnasium_env(resolve_env(name), split)


def locate_color(frame, color):
    """The centroid (x, y) of the pixels near `color`."""
    rows, columns = np.nonzero(np.linalg.norm(frame - np.array(color), axis=-1) < 90)
    return np.array([columns.mean(), rows.mean()]) + 0.5


def drive_to(env, target):
    """Whether the episode succeeds on a straight line to `target`."""
    return any(env.step(np.clip((target - env.position) / 1.5, -1, 1))[2] for _ in range(33))


def test_goal_is_reached_through_the_door_only():
    env = make_env("point-distractor")
    for seed in range(5):
        goal = env.reset(seed=seed)[1]["goal_position"]
        side = np.sign(env.position[0] - 24)
        blocked_y = 3 if env.door > 24 else 45
        drive_to(env, np.array([24 + 10 * side, blocked_y]))
        assert not drive_to(env, np.array([goal[0], blocked_y]))
        assert 3.5 <= (env.position[0] - 24) * side < 3.9  # half of the wall plus the radius, within one substep
        drive_to(env, np.array([24 + 4 * side, env.door]))
        assert drive_to(env, np.array([24 - 4 * side, env.door])) or drive_to(env, goal)


def test_jpeg_frames_are_noisy_and_show_the_goal():
    env = make_env("point-jpeg")
    frame, info = env.reset(seed=0)
    assert locate_color(frame, AGENT) == pytest.approx(info["position"], abs=1)
    assert locate_color(frame, MARKER) == pytest.approx(info["goal_position"], abs=1)
    assert locate_color(info["goal"], AGENT) == pytest.approx(info["goal_position"], abs=1)
    assert np.abs(env.step(np.zeros(2))[0] - frame.astype(int)).mean() > 2
    assert np.array_equal(env.reset(seed=0)[0], frame)


def test_distractor_moves_without_actions():
    env = make_env("point-distractor")
    start = env.reset(seed=0)[1]["position"]
    positions = []
    for _ in range(100):
        frame = env.step(np.zeros(2))[0]
        positions.append(env.distractor_position)
    assert np.array_equal(env.position, start)
    assert locate_color(frame, DISTRACTOR) == pytest.approx(positions[-1], abs=1)
    assert np.linalg.norm(np.diff(positions, axis=0), axis=1) == pytest.approx(1.2)
    assert np.abs(np.array(positions) - 24).max() <= 22


def test_test_doors_are_unseen():
    assert not set(make_env("point-jpeg", "train").doors) & set(make_env("point-jpeg").doors)
