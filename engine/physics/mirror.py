"""Feynman's mirror: one path from the source to the detector through each strip, and a complex amplitude for each."""

import numpy as np
from numpy.typing import NDArray

STRIP_COUNT = 200
EDGE_STRIP_COUNT = 50  # in the left edge
# The source and the detector are at (∓HALF_SPAN, HEIGHT), above a mirror that spans -0.5..0.5.
# These and the wavelength were fitted to the published totals: 100, 12 and 63.
HALF_SPAN = 0.35
HEIGHT = 0.5
WAVELENGTH = 0.04

STRIP_CENTERS = (np.arange(STRIP_COUNT) + 0.5) / STRIP_COUNT - 0.5
PATH_LENGTHS = np.hypot(STRIP_CENTERS + HALF_SPAN, HEIGHT) + np.hypot(STRIP_CENTERS - HALF_SPAN, HEIGHT)
EXCESS_LENGTHS = PATH_LENGTHS - 2 * np.hypot(HALF_SPAN, HEIGHT)  # relative to the shortest path

type Amplitudes = NDArray[np.complex128]


def compute_light_amplitudes(wavelength: float = WAVELENGTH) -> Amplitudes:
    """Phasors [strips] of equal magnitude, whose phase advances by 2π for each `wavelength` of excess length."""
    return np.exp(2j * np.pi * EXCESS_LENGTHS / wavelength) / STRIP_COUNT


def compute_planner_weights(temperature: float) -> Amplitudes:
    """Boltzmann weights [strips]: the same terms with -1 in place of i, so real, positive and decaying."""
    return np.exp(-EXCESS_LENGTHS / temperature + 0j) / STRIP_COUNT


def get_strip_mask(pattern: str, wavelength: float = WAVELENGTH) -> NDArray[np.bool_]:
    """The reflecting strips. `pattern` is "whole", "edge", or "etched": the edge's strips with a positive real part."""
    is_edge = np.arange(STRIP_COUNT) < EDGE_STRIP_COUNT
    masks = {
        "whole": np.ones(STRIP_COUNT, bool),
        "edge": is_edge,
        "etched": is_edge & (compute_light_amplitudes(wavelength).real > 0),
    }
    return masks[pattern]


def compute_partial_sums(amplitudes: Amplitudes, mask: NDArray[np.bool_]) -> Amplitudes:
    """The cumulative sums [strips + 1] of `amplitudes` within `mask`, scaled so that the whole mirror gives 100."""
    return 100 * np.append(0, np.cumsum(amplitudes * mask)) / abs(amplitudes.sum())
