import math
from collections import Counter

import pytest

from lab_console.bench.explainers import run_benchmarks


@pytest.mark.slow
def test_explainers_respond_and_animate():
    measurements = list(run_benchmarks("cpu"))
    assert Counter(measurement.unit for measurement in measurements) == {"ms": 7, "frames/s": 4}
    assert all(0 < measurement.value < math.inf for measurement in measurements)
