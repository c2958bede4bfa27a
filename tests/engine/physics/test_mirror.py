import math

import numpy as np
import pytest

from engine.physics.mirror import (
    compute_light_amplitudes,
    compute_partial_sums,
    compute_planner_weights,
    get_strip_mask,
)

HEIGHT = 0.5
PATH_HALF_LENGTH = math.hypot(0.35, HEIGHT)


def compute_totals(amplitudes, wavelength=0.04):
    return [
        abs(compute_partial_sums(amplitudes, get_strip_mask(pattern, wavelength))[-1])
        for pattern in ("whole", "edge", "etched")
    ]


def test_totals_match_published_values():
    assert compute_totals(compute_light_amplitudes()) == pytest.approx([100, 12, 63], abs=1)
    assert get_strip_mask("etched").sum() == 28


@pytest.mark.parametrize("wavelength", np.linspace(0.036, 0.044, 9))
def test_grating_works_at_other_wavelengths(wavelength):
    _, edge, etched = compute_totals(compute_light_amplitudes(wavelength), wavelength)
    assert edge < 14
    assert 53 < etched < 71


def test_total_matches_stationary_phase():
    assert abs(compute_light_amplitudes().sum()) == pytest.approx(
        math.sqrt(0.04 * PATH_HALF_LENGTH**3 / (2 * HEIGHT**2)), rel=0.04
    )


def test_planner_total_matches_laplace_approximation():
    assert compute_planner_weights(0.01).sum() == pytest.approx(
        math.sqrt(math.pi * 0.01 * PATH_HALF_LENGTH**3 / HEIGHT**2), rel=0.005
    )


def test_removing_strips_lowers_planner_total():
    amplitudes = compute_planner_weights(0.1)
    order = np.random.default_rng(0).permutation(200)
    assert compute_totals(amplitudes) == pytest.approx([100, 10.9, 6.3], abs=0.05)
    assert (
        np.diff([abs(compute_partial_sums(amplitudes, order >= removed_count)[-1]) for removed_count in range(201)]) < 0
    ).all()
