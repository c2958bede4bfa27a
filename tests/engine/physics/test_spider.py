import math

import numpy as np
import pytest

from engine.physics.spider import GOAL, find_critical_noise, get_lake_boxes, simulate_walks, solve_desirability

BRIDGE_WIDTH = 1 / 16


def test_solution_satisfies_equation_and_boundary_conditions():
    desirability = solve_desirability(0.06, BRIDGE_WIDTH).desirability
    padded = np.pad(desirability, 1, mode="reflect")
    laplacian = (
        padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:] + padded[1:-1, :-2] - 4 * desirability
    ) * 128**2
    is_land = (desirability > 0) & (desirability < 1)
    np.testing.assert_allclose(0.06**2 * laplacian[is_land], desirability[is_land], rtol=1e-6)
    assert (desirability == 1).sum() == 49
    assert (desirability == 0).sum() == 49 * (97 - 7)


@pytest.mark.parametrize(("noise", "expected"), [(0.04, 0.998), (0.05, 0.88), (0.06, 0.26), (0.08, 0.006)])
def test_bridge_fraction_falls_with_noise(noise, expected):
    assert solve_desirability(noise, BRIDGE_WIDTH).bridge_fraction == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize("cells", [128, 256])
def test_critical_noise_is_independent_of_grid(cells):
    assert (
        solve_desirability(0.0555, BRIDGE_WIDTH, cells).bridge_fraction
        > 0.5
        > solve_desirability(0.0565, BRIDGE_WIDTH, cells).bridge_fraction
    )


def test_critical_noise_is_interpolated():
    noises = np.array([0.05, 0.06])
    assert find_critical_noise(
        noises, [solve_desirability(noise, BRIDGE_WIDTH).bridge_fraction for noise in noises]
    ) == pytest.approx(0.056, abs=0.001)
    assert find_critical_noise(noises, [0.9, 0.6]) is None


def test_desirability_decays_along_bridge_at_closed_form_rate():
    bridge_row = solve_desirability(0.05, BRIDGE_WIDTH).desirability[48]
    assert math.log(bridge_row[72] / bridge_row[56]) * 8 == pytest.approx(
        math.hypot(1 / 0.05, math.pi / BRIDGE_WIDTH), rel=0.02
    )


def test_simulated_walks_avoid_lake_and_match_flux():
    solution = solve_desirability(0.056, BRIDGE_WIDTH, cells=64)
    trajectories = np.array(list(simulate_walks(solution, 1000, seed=0)))
    x, y = trajectories.transpose(2, 0, 1)
    assert not any(
        ((x0 <= x) & (x <= x1) & (y0 <= y) & (y <= y1)).any() for x0, y0, x1, y1 in get_lake_boxes(BRIDGE_WIDTH)
    )
    assert np.linalg.norm(trajectories[-1] - GOAL, axis=1).max() <= 1 / 32
    assert 1 - ((x == 0.5) & (y > 0.75)).any(0).mean() == pytest.approx(solution.bridge_fraction, abs=0.05)
