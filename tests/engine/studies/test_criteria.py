"""Criteria and their controls, on constant quantities."""

from dataclasses import dataclass
from itertools import product

import pytest

from engine.studies.claims import STUDIES
from engine.studies.criteria import Control, require_at_least, require_increasing, require_no_gain, require_pairs
from engine.studies.quantities import Censored
from engine.studies.tasks import FULL, QUICK

LEVELS = (0, 0.03, 0.5, 1, 10_000)


@dataclass(frozen=True)
class Constant:
    """A number, or the fraction of 72 episodes that succeed."""

    value: float
    random_baseline = None

    def read_value(self, store):
        return self.value

    def read_successes(self, store):
        return [index < 72 * self.value for index in range(72)]


def iter_constant_operands(operands):
    """Operands of the same shape: level, or rising from one operand to the next."""
    for first, second, slope in product(LEVELS, LEVELS, (0, 0.2)):
        yield [
            (Constant(first), Constant(second)) if isinstance(operand, tuple) else Constant(first + slope * index)
            for index, operand in enumerate(operands)
        ]


@pytest.mark.parametrize("name", STUDIES)
def test_every_criterion_can_hold_and_fail(name):
    for criterion in STUDIES[name](FULL).criteria:
        for declared in (criterion.operands, criterion.control.operands):
            outcomes = {
                all(holds for holds, _ in criterion.run_checks(None, operands))
                for operands in iter_constant_operands(declared)
            }
            assert outcomes == {True, False}, criterion.claim


@pytest.mark.parametrize("name", STUDIES)
@pytest.mark.parametrize("size", [FULL, QUICK], ids=lambda size: size.name)
def test_every_criterion_has_a_distinct_control(name, size):
    for criterion in STUDIES[name](size).criteria:
        assert criterion.control, criterion.claim
        assert set(criterion.control.operands) - set(criterion.operands), criterion.claim


@pytest.mark.parametrize(
    ("value", "control_value", "expected"),
    [(0.9, 0.1, (True, True, True)), (0.9, 0.8, (False, True, False)), (0.1, 0.1, (False, False, True))],
)
def test_criterion_is_met_only_if_its_control_fails(value, control_value, expected):
    result = require_at_least("", 0.5, Constant(value), control=Control("", [Constant(control_value)])).evaluate(None)
    assert (result.met, result.holds, result.control.fails) == expected
    assert (result.evidence, result.control.evidence) == ([str(value)], [str(control_value)])


@pytest.mark.parametrize(("control_fraction", "expected"), [(0.9, True), (0.52, False)])
def test_no_gain_needs_a_control_with_a_detected_gain(control_fraction, expected):
    half = Constant(0.5)
    criterion = require_no_gain("", (half, half), control=Control("", [(Constant(control_fraction), half)]))
    assert criterion.evaluate(None).met == expected


@pytest.mark.parametrize("value_type", [float, Censored])
def test_no_check_holds_on_a_censored_value(value_type):
    low, high = Constant(0.1), Constant(value_type(0.38))
    criteria = (
        require_at_least("", 0.2, high),
        require_increasing("", low, high),
        require_pairs("", lambda first, second: first < second, (low, high)),
    )
    assert {criterion.evaluate(None).holds for criterion in criteria} == {value_type is float}


@pytest.mark.parametrize(("values", "expected"), [((1, 2, 4), True), ((1, 2, 3), False), ((1, 5, 5), False)])
def test_increase_is_strict_and_reaches_min_rise(values, expected):
    assert require_increasing("", *map(Constant, values), min_rise=3).evaluate(None).holds == expected
