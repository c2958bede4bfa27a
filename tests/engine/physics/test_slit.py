import math

import numpy as np
import pytest

from engine.physics.slit import DoubleSlit, find_local_minima

X = np.linspace(-2, 2, 4001)


@pytest.mark.parametrize(("noise", "time_left"), [(1, 2), (1, 0.5), (0.3, 0.1)])
def test_narrow_slits_match_closed_form(noise, time_left):
    problem = DoubleSlit(noise, 1e-4)
    cost = X**2 / (2 * time_left) - noise * np.log(np.cosh(X / (noise * time_left)))
    assert np.ptp(problem.compute_cost_to_go(X, time_left) - cost) < 1e-4
    np.testing.assert_allclose(
        problem.compute_optimal_control(X, time_left), (np.tanh(X / (noise * time_left)) - X) / time_left, atol=1e-4
    )
    slope = problem.compute_optimal_control(np.array([1e-5]), time_left) / 1e-5
    assert slope == pytest.approx((1 / (noise * time_left) - 1) / time_left, rel=1e-3)


@pytest.mark.parametrize(("time_left", "expected"), [(2, -0.076), (0.5, 0.465), (0.25, 2.087)])
def test_control_equals_mean_velocity_of_passing_uncontrolled_paths(time_left, expected):
    ends = 0.3 + math.sqrt(time_left) * np.random.default_rng(0).standard_normal(1_000_000)
    speeds = (ends[abs(abs(ends) - 1) < 0.1] - 0.3) / time_left
    problem = DoubleSlit(1, 0.1)
    x = np.array([0.3])
    assert problem.compute_optimal_control(x, time_left) == pytest.approx(expected, abs=5e-4)
    assert speeds.mean() == pytest.approx(expected, abs=3 * speeds.std() / math.sqrt(len(speeds)))
    assert np.exp(problem.compute_log_desirability(x, time_left)) == pytest.approx(len(speeds) / len(ends), rel=0.015)


@pytest.mark.parametrize("noise", [0.25, 1, 4])
@pytest.mark.parametrize("half_width", [0.01, 0.1, 0.5])
def test_minimum_bifurcates_at_predicted_variance(noise, half_width):
    problem = DoubleSlit(noise, half_width)
    counts = [
        len(find_local_minima(X, problem.compute_cost_to_go(X, factor * problem.bifurcation_variance / noise)))
        for factor in (1.001, 0.999)
    ]
    assert counts == [1, 2]


def test_bifurcation_variance_matches_published_value():
    assert DoubleSlit(1, 1e-3).bifurcation_variance == pytest.approx(1, abs=1e-6)
    assert DoubleSlit(1, 0.1).bifurcation_variance == pytest.approx(0.997, abs=5e-4)


def test_control_stays_finite_far_from_slits():
    assert DoubleSlit(1, 0.1).compute_optimal_control(np.array([-5.0, 5.0]), 1e-4) == pytest.approx(
        [3.9e4, -3.9e4], rel=1e-3
    )


def test_controlled_paths_are_brownian_bridges_to_slits():
    time_left, paths = DoubleSlit(1, 0.1).sample_paths(3, 2000, seed=0)
    ends = paths[:, -1]
    elapsed_fraction = 1 - time_left[40] / 3
    assert (abs(abs(ends) - 1) < 0.1).mean() > 0.99
    assert (ends > 0).mean() == pytest.approx(0.5, abs=0.04)
    assert paths[:, 40].var() == pytest.approx(elapsed_fraction**2 + elapsed_fraction * time_left[40], rel=0.1)
