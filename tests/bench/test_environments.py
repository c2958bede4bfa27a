import pytest

from lab_console.bench.environments import run_benchmarks
from tests.engine.envs.helpers import require_preset


@pytest.mark.slow
def test_section_measures_collection_and_evaluation():
    require_preset("diverse-maze")
    measurements = list(run_benchmarks(None, episode_count=4))
    assert [measurement.name.removeprefix("two workers against one, ") for measurement in measurements] == [
        "collecting 4 episodes",
        "evaluating 2 episodes with the random planner",
        "evaluating 4 episodes with the default planner",
    ]
    assert [measurement.target for measurement in measurements] == [1.6] * 3
