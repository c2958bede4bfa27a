import numpy as np
import pytest

from engine.data.checks import enforce_checks, run_checks
from engine.errors import InputError
from tests.engine.data.synthetic import (
    add_noise,
    compress_frames,
    record_pendulum,
    render_points,
    sample_actions,
    sample_positions,
    save_and_sample,
    simulate_point,
)

RENDERERS = {
    "color": render_points,
    "gray": lambda positions: render_points(positions, size=32, color=(255,), wall=255, floor=0),
    "small-agent": lambda positions: render_points(positions, size=72, radius=0.03),
    "jpeg": lambda positions: compress_frames(render_points(positions)),
    "noise": lambda positions: add_noise(render_points(positions)),
}


def get_problems(directory, frames, actions):
    results = run_checks(save_and_sample(directory, frames, actions))
    return [result for result in results if result.status in ("failed", "warning")]


def seek_goal(positions, velocities):
    return (8 * ([0.3, 0.5] - positions) - 10 * velocities).clip(-1, 1)


@pytest.mark.parametrize("renderer", RENDERERS)
def test_accepts_random_actions(tmp_path, renderer):
    actions = sample_actions(0)
    results = run_checks(save_and_sample(tmp_path, RENDERERS[renderer](simulate_point(actions)), actions))
    assert {result.status for result in results} == {"passed"}


@pytest.mark.parametrize("momentum", [0, 0.6, 0.95])
@pytest.mark.parametrize("delay", [0, 0.5])
@pytest.mark.parametrize("policy", ["random", "correlated", "repeated", "sparse", "expert", "noisy-expert"])
def test_accepts_other_dynamics_and_policies(tmp_path, momentum, delay, policy):
    actions = sample_actions(1, 30, 24, correlation=0.7 if policy == "correlated" else 0)
    if policy == "repeated":
        actions = actions[:, ::4].repeat(4, 1)
    elif policy == "sparse":
        actions *= np.where(np.arange(24) % 7 == 3, 1, 0.03)[:, None]
    elif policy.endswith("expert"):
        actions *= 2 if policy == "noisy-expert" else 0
    speed = 0.2 if policy == "sparse" else 0.06
    positions = simulate_point(actions, speed, momentum, delay, policy=seek_goal if policy.endswith("expert") else None)
    assert get_problems(tmp_path, render_points(positions, size=32), actions) == []


@pytest.mark.parametrize("time_step", [0.05, 0.15])
@pytest.mark.parametrize("correlation", [0, 0.7])
def test_accepts_a_pendulum(tmp_path, time_step, correlation):
    torques = 2 * sample_actions(0, 30, 30, correlation, size=1)
    assert get_problems(tmp_path, record_pendulum(torques, time_step=time_step), torques) == []


def test_accepts_a_goal_marker_that_jumps(tmp_path):
    actions = sample_actions(0)
    markers = sample_positions(np.random.default_rng(1), 120).reshape(60, 2, 2).repeat([7, 6], 1)
    frames = render_points(simulate_point(actions), background=render_points(markers, color=(200, 90, 0)))
    assert get_problems(tmp_path, frames, actions) == []


def test_accepts_a_moving_camera(tmp_path):
    actions = sample_actions(0)
    x, y = (simulate_point(actions)[..., axis, None, None] + np.indices((32, 32))[axis] / 64 for axis in (0, 1))
    assert get_problems(tmp_path, np.sin(20 * x) + np.sin(13 * y + 5 * x), actions) == []


@pytest.mark.parametrize("renderer", RENDERERS)
@pytest.mark.parametrize(
    ("shift", "correlation", "message"), [(-1, 0, "one row early"), (1, 0.7, "one row late"), (-2, 0.5, "2 rows early")]
)
def test_names_shifted_actions(tmp_path, renderer, shift, correlation, message):
    actions = sample_actions(0, correlation=correlation)
    (problem,) = get_problems(tmp_path, RENDERERS[renderer](simulate_point(actions)), np.roll(actions, shift, 1))
    assert (problem.name, problem.status) == ("alignment", "failed")
    assert message in problem.message


@pytest.mark.parametrize(("shift", "status"), [(-1, "warning"), (1, "failed")])
def test_names_shifted_actions_with_momentum(tmp_path, shift, status):
    actions = sample_actions(0)
    frames = render_points(simulate_point(actions, speed=0.15, momentum=0.8))
    (problem,) = get_problems(tmp_path, frames, np.roll(actions, shift, 1))
    assert (problem.name, problem.status) == ("alignment", status)


@pytest.mark.parametrize("renderer", RENDERERS)
@pytest.mark.parametrize(("speed", "momentum"), [(0.02, 0), (0.08, 0), (0.1, 0.8)])
def test_names_resets(tmp_path, renderer, speed, momentum):
    actions = sample_actions(0, 40)
    frames = RENDERERS[renderer](simulate_point(actions, speed, momentum, reset_step=6))
    (problem,) = get_problems(tmp_path, frames, actions)
    assert (problem.name, problem.status) == ("resets", "failed")
    assert "step 6" in problem.message


def test_names_episodes_joined_without_terminals(tmp_path):
    actions = sample_actions(0, 12, 100)
    frames = render_points(simulate_point(actions))[:, :-1]
    (problem,) = get_problems(tmp_path, np.concatenate(frames), np.concatenate(actions))
    assert (problem.name, problem.status) == ("resets", "failed")


@pytest.mark.parametrize("renderer", RENDERERS)
@pytest.mark.parametrize(("correlation", "origin", "unit"), [(0, 0, 512), (0.7, 0.5, 2), (0.98, 0, 1)])
def test_names_absolute_targets(tmp_path, renderer, correlation, origin, unit):
    actions = sample_actions(0, correlation=correlation)
    positions = simulate_point(actions)
    problems = get_problems(
        tmp_path, RENDERERS[renderer](positions), (positions[:, :-1] + 0.05 * actions - origin) * unit
    )
    assert (problems[0].name, problems[0].status) == ("absolute-targets", "failed")


@pytest.mark.parametrize("transform", [lambda frames: frames, np.zeros_like, add_noise])
def test_names_a_static_scene(tmp_path, transform):
    actions = sample_actions(0)
    with pytest.raises(InputError, match="nothing moves"):
        enforce_checks(save_and_sample(tmp_path, transform(render_points(simulate_point(0 * actions))), actions))


@pytest.mark.parametrize(("value", "message"), [(0, "all zero"), (np.nan, "NaN or infinity"), (np.inf, "infinity")])
def test_names_a_bad_frame_inside_an_episode(tmp_path, value, message):
    actions = sample_actions(0, 10)
    frames = render_points(simulate_point(actions)).astype(np.float32)
    frames[3, 5] = value
    with pytest.raises(InputError, match=f"{message}.* episode 3, step 5"):
        enforce_checks(save_and_sample(tmp_path, frames, actions))


def test_constant_actions_fail_and_a_constant_axis_warns(tmp_path):
    actions = sample_actions(0) * [1, 0]
    frames = render_points(simulate_point(actions))
    (warning,) = enforce_checks(save_and_sample(tmp_path, frames, actions))
    assert "constant along axes [1]" in warning
    with pytest.raises(InputError, match="every action is"):
        enforce_checks(save_and_sample(tmp_path, frames, 0 * actions + 0.5))


def test_a_failed_check_can_be_ignored_by_name(tmp_path):
    actions = sample_actions(0)
    sample = save_and_sample(tmp_path, render_points(simulate_point(actions)), np.roll(actions, 1, 1))
    with pytest.raises(InputError, match="--ignore-check alignment"):
        enforce_checks(sample, ["resets"])
    with pytest.raises(InputError, match="did you mean 'alignment'"):
        enforce_checks(sample, ["alignmet"])
    assert enforce_checks(sample, ["alignment"]) == []
