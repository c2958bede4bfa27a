import numpy as np
import pytest

from engine.experiments.diagnose.metrics import find_flat_separation
from engine.experiments.probes import measure_range
from engine.models.checkpoint import load_checkpoint

SEPARATIONS = np.arange(1, 33) / 40


@pytest.mark.parametrize("scale", [0.05, 0.1, 0.2])
def test_exponential_is_flat_where_its_slope_is_a_quarter(scale):
    expected = SEPARATIONS[0] / 2 + scale * np.log(4)  # the steepest slope is that of the first interval's center
    for count in (24, 32):
        separations = SEPARATIONS[:count]
        assert find_flat_separation(separations, 1 - np.exp(-separations / scale)) == pytest.approx(expected, abs=2e-3)


def test_line_is_never_flat_and_a_constant_always_is():
    assert find_flat_separation(SEPARATIONS, SEPARATIONS) == 0.8
    assert find_flat_separation(SEPARATIONS, 0 * SEPARATIONS) == 0


def test_range_probe_tells_a_narrow_latent_from_a_wide_one():
    narrow, wide = (
        measure_range(load_checkpoint(name), 0.5)["range of the slope"] for name in ("spatial-plain", "spatial-ts10")
    )
    assert narrow < 0.25
    assert wide > 0.4
