import pytest

from engine.card import CheckpointMetadata, Design, ValidationMetrics
from engine.experiments.train.verdict import add_verdict

METADATA = CheckpointMetadata(design=Design(model="vector", width=128), training={"model": "vector"}, doors=(0.5,))
GOOD_PREDICTIONS = ValidationMetrics(spread=1.1, prediction_error=0.007, shuffled_action_error=1.5, locator_error=0.67)


@pytest.mark.parametrize(
    ("open_right", "blocked_right", "message"),
    [
        (0.524, 0.533, "no better than chance (52% of the open heights and 53% of the blocked ones)"),
        (0.524, 0.478, "dropped one axis"),
        (0.8, 0.55, "no better than chance"),
        (1.0, 0.24, "walking through"),
        (0.0, 1.0, "has not learned the door"),
    ],
)
def test_uninformative_crossings_fail(open_right, blocked_right, message):
    health = add_verdict(GOOD_PREDICTIONS.copy_with(open_right=open_right, blocked_right=blocked_right), METADATA)
    assert health.verdict == "cannot plan"
    assert message in health.failure


@pytest.mark.parametrize(("open_right", "blocked_right"), [(1.0, 0.68), (0.79, 0.97)])
def test_informative_crossings_pass(open_right, blocked_right):
    health = add_verdict(GOOD_PREDICTIONS.copy_with(open_right=open_right, blocked_right=blocked_right), METADATA)
    assert health.verdict == "passed"
