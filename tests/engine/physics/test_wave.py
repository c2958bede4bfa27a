import math
from itertools import islice

import numpy as np
import pytest

from engine.physics.wave import compute_steady_state, find_fringes, predict_fringes, simulate_wave
from engine.world.room import Room, standard_room

DOORS = (0.375, 0.625)
WAVELENGTH = 1 / 16
TWO_SLITS = standard_room(*DOORS, gap=1 / 32)
ONE_SLIT = standard_room(DOORS[1], gap=1 / 32)


def test_predicted_fringes_have_half_wavelength_path_differences():
    heights = predict_fringes(DOORS, WAVELENGTH)
    lower, upper = (np.hypot(0.9 - 0.53125, heights - door) for door in DOORS)
    assert (lower - upper) / WAVELENGTH == pytest.approx([0.5, 1, 1.5, 2, 2.5, 3])


@pytest.mark.parametrize(("size", "tolerance"), [(128, 0.012), (256, 0.005)])
def test_simulated_fringes_match_theory(size, tolerance):
    intensity = compute_steady_state(TWO_SLITS, WAVELENGTH, size).screen_intensity
    actual = find_fringes(intensity)[:5]
    assert actual == pytest.approx([0.549, 0.600, 0.657, 0.722, 0.806], abs=tolerance)
    assert intensity[int(actual[0] * size)] < 0.05 * intensity[int(actual[1] * size)]


def test_second_slit_quadruples_central_intensity():
    single_slit = compute_steady_state(ONE_SLIT, WAVELENGTH).screen_intensity
    double_slit = compute_steady_state(TWO_SLITS, WAVELENGTH).screen_intensity
    assert find_fringes(single_slit) == pytest.approx([0.625], abs=0.01)
    assert double_slit[63:65].sum() / single_slit[63:65].sum() == pytest.approx(4, rel=0.02)


def test_absorbing_layer_reflects_little():
    thin, thick = (
        np.sqrt(compute_steady_state(TWO_SLITS, WAVELENGTH, border=border).screen_intensity) for border in (0.25, 0.75)
    )
    assert abs(thin - thick).max() < 0.005 * thick.max()


def test_intensity_is_steady_mean_square_over_period():
    period = list(islice(simulate_wave(TWO_SLITS, WAVELENGTH), 1024, 1040))
    mean_square = np.mean([wave.current[:, 115] ** 2 for wave in period], 0)
    np.testing.assert_allclose(
        compute_steady_state(TWO_SLITS, WAVELENGTH).screen_intensity, mean_square, atol=0.03 * mean_square.max()
    )


def test_intensity_falls_inversely_with_distance():
    center_row = compute_steady_state(Room(walls=()), WAVELENGTH).intensity[64]
    assert center_row[19 + 40] / center_row[19 + 80] == pytest.approx(2, rel=0.03)


def test_wave_has_unit_speed_and_is_blocked_by_wall():
    wave = next(wave for wave in simulate_wave(Room(walls=()), WAVELENGTH) if wave.time >= 0.6)
    excited_columns = np.flatnonzero(abs(wave.current[64]) > 1e-4)
    assert math.isclose(excited_columns[-1] / 128, 0.15 + 0.6, abs_tol=0.02)
    assert compute_steady_state(standard_room(), WAVELENGTH).screen_intensity.max() < 1e-20
