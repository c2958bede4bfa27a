import math

import numpy as np
import pytest

from engine.physics.packets import (
    compute_distance,
    compute_overlap,
    compute_radius,
    compute_saturation_separation,
    make_packet,
)
from engine.world.geometry import get_cell_centers


def compute_max_error(std, size):
    pairs = np.random.default_rng(0).uniform(0.35, 0.65, (40, 2, 2))
    actual = [((make_packet(first, std, size) - make_packet(second, std, size)) ** 2).sum() for first, second in pairs]
    return abs(actual - compute_distance(np.linalg.norm(pairs[:, 0] - pairs[:, 1], axis=1), std) ** 2).max()


@pytest.mark.parametrize("std", [0.03, 0.05, 0.1])
def test_squared_distance_is_two_minus_twice_overlap(std):
    assert compute_max_error(std, 64) < 1e-6
    inner_product = (make_packet((0.45, 0.5), std) * make_packet((0.55, 0.5), std)).sum()
    assert inner_product == pytest.approx(compute_overlap(np.array(0.1), std), abs=1e-6)


def test_closed_form_fails_below_one_cell():
    assert compute_max_error(0.03, 16) > 0.1


def test_radius_contains_90_percent_of_squared_norm():
    is_inside = np.linalg.norm(get_cell_centers(512) - 0.5, axis=-1) < compute_radius(0.08)
    assert (make_packet((0.5, 0.5), 0.08, 512)[is_inside] ** 2).sum() == pytest.approx(0.9, abs=0.002)
    assert compute_radius(1) == pytest.approx(1.517, abs=5e-4)


def test_distance_saturates_at_three_stds():
    separation = compute_saturation_separation(0.05)
    actual = np.linalg.norm(make_packet((0.4, 0.5), 0.05) - make_packet((0.4 + separation, 0.5), 0.05))
    assert actual == pytest.approx(0.95 * math.sqrt(2))
    assert compute_saturation_separation(1) == pytest.approx(3.05, abs=0.005)
