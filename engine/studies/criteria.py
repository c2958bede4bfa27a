"""The criteria by which a claim is tested. A criterion counts only if the same test fails on its control."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from engine.statistics import SIGNIFICANCE_LEVEL, PairedCounts, Rate, compute_fisher_p_value, format_p_value
from engine.studies.quantities import Censored, Quantity, SuccessRate, format_value, get_numeric_value, get_unit
from engine.studies.store import ResultStore

type QuantityPair = tuple[Quantity, Quantity]
type RatePair = tuple[SuccessRate, SuccessRate]
type Check = tuple[bool, str]  # whether one part of a test holds, and the evidence


@dataclass(frozen=True)
class ControlResult:
    """The outcome of a criterion's test on its control. The field names are keys of `--json`."""

    label: str
    fails: bool
    evidence: list[str]


@dataclass(frozen=True)
class CriterionResult:
    """A criterion's outcome. The field names are keys of `--json`."""

    claim: str
    met: bool  # the test holds, and fails on the control
    evidence: list[str]
    holds: bool  # the test holds, whatever the control does
    control: ControlResult | None


@dataclass(frozen=True, eq=False)
class Control[Operand]:
    """Operands on which a criterion's test must fail, such as the figures of the model without the change.

    For a claim of no gain or no change they are a pair that does differ, which shows that the test can detect that.
    """

    label: str
    operands: Sequence[Operand]


@dataclass(frozen=True, eq=False)
class Criterion:
    """A claim, and the test that `run_checks` makes of `operands`: quantities, or pairs of them.

    Only an aside, which has no effect on a verdict, may lack a `control`.
    """

    claim: str
    run_checks: Callable[[ResultStore, Sequence[Any]], Iterable[Check]]
    operands: Sequence[Any]
    control: Control[Any] | None

    def list_quantities(self) -> list[Quantity]:
        """The quantities that the test reads, and those of the control."""
        operands = [*self.operands, *(self.control.operands if self.control else ())]
        return [quantity for operand in operands for quantity in (operand if isinstance(operand, tuple) else [operand])]

    def evaluate(self, store: ResultStore) -> CriterionResult:
        """Run the test on the operands and on the control."""
        holds, evidence = self._run_test(store, self.operands)
        if self.control is None:
            return CriterionResult(self.claim, holds, evidence, holds, None)
        control_holds, control_evidence = self._run_test(store, self.control.operands)
        control = ControlResult(self.control.label, not control_holds, control_evidence)
        return CriterionResult(self.claim, holds and control.fails, evidence, holds, control)

    def _run_test(self, store: ResultStore, operands: Sequence[Any]) -> tuple[bool, list[str]]:
        checks = list(self.run_checks(store, operands))
        return all(holds for holds, _ in checks), [evidence for _, evidence in checks]


def require_each(
    claim: str, predicate: Callable[[float], bool], *quantities: Quantity, control: Control[Quantity] | None = None
) -> Criterion:
    """`predicate` holds for each quantity's number, or its rate's fraction."""

    def run_checks(store: ResultStore, operands: Sequence[Quantity]) -> Iterator[Check]:
        for quantity in operands:
            yield _check_quantities(predicate, [quantity], store, "")

    return Criterion(claim, run_checks, quantities, control)


def require_at_least(
    claim: str, bound: float, *quantities: Quantity, control: Control[Quantity] | None = None
) -> Criterion:
    """No quantity is below `bound`."""
    return require_each(claim, lambda value: value >= bound, *quantities, control=control)


def require_at_most(
    claim: str, bound: float, *quantities: Quantity, control: Control[Quantity] | None = None
) -> Criterion:
    """No quantity is above `bound`."""
    return require_each(claim, lambda value: value <= bound, *quantities, control=control)


def require_pairs(
    claim: str,
    predicate: Callable[[float, float], bool],
    *pairs: QuantityPair,
    control: Control[QuantityPair] | None = None,
) -> Criterion:
    """`predicate` holds for each pair."""

    def run_checks(store: ResultStore, operands: Sequence[QuantityPair]) -> Iterator[Check]:
        for pair in operands:
            yield _check_quantities(predicate, pair, store, " against ")

    return Criterion(claim, run_checks, pairs, control)


def require_increasing(
    claim: str, *quantities: Quantity, control: Control[Quantity] | None = None, min_rise: float = 0
) -> Criterion:
    """Each quantity is above the one before it, and the last is at least `min_rise` above the first."""

    def is_increasing(*values: float) -> bool:
        return all(before < after for before, after in pairwise(values)) and values[-1] - values[0] >= min_rise

    def run_checks(store: ResultStore, operands: Sequence[Quantity]) -> Iterator[Check]:
        yield _check_quantities(is_increasing, operands, store, ", then ")

    return Criterion(claim, run_checks, quantities, control)


def require_gain(
    claim: str,
    *pairs: RatePair,
    control: Control[RatePair] | None = None,
    alpha: float = SIGNIFICANCE_LEVEL,
    pooled: bool = False,
) -> Criterion:
    """The first of each pair succeeds significantly more often than the second."""
    run_checks = _make_significance_test(lambda is_higher, p_value: is_higher and p_value < alpha, pooled)
    return Criterion(claim, run_checks, pairs, control)


def require_no_gain(claim: str, *pairs: RatePair, control: Control[RatePair] | None = None) -> Criterion:
    """The first of each pair does not succeed significantly more often than the second."""
    run_checks = _make_significance_test(lambda is_higher, p_value: not is_higher or p_value >= SIGNIFICANCE_LEVEL)
    return Criterion(claim, run_checks, pairs, control)


def require_no_change(claim: str, *pairs: RatePair, control: Control[RatePair] | None = None) -> Criterion:
    """The two of each pair do not differ significantly."""
    return Criterion(claim, _make_significance_test(lambda _, p_value: p_value >= SIGNIFICANCE_LEVEL), pairs, control)


def _check_quantities(
    predicate: Callable[..., bool], quantities: Sequence[Quantity], store: ResultStore, separator: str
) -> Check:
    """No check holds on a censored value."""
    values = [quantity.read_value(store) for quantity in quantities]
    is_measured = not any(isinstance(value, Censored) for value in values)
    evidence = separator.join(map(format_value, values, map(get_unit, quantities)))
    return is_measured and predicate(*map(get_numeric_value, values)), evidence


def _make_significance_test(
    predicate: Callable[[bool, float], bool], pooled: bool = False
) -> Callable[[ResultStore, Sequence[RatePair]], Iterator[Check]]:
    """McNemar's test where both sides ran the same episodes, and Fisher's where they did not."""

    def run_checks(store: ResultStore, pairs: Sequence[RatePair]) -> Iterator[Check]:
        for group in [pairs] if pooled else [[pair] for pair in pairs]:
            first_successes = [success for first, _ in group for success in first.read_successes(store)]
            second_successes = [success for _, second in group for success in second.read_successes(store)]
            first_rate = Rate.of(first_successes)
            second_rate = Rate.of(second_successes)
            is_paired = all(first.random_baseline == second.random_baseline for first, second in group)
            if is_paired:
                p_value = PairedCounts.of(first_successes, second_successes).p
            else:
                p_value = compute_fisher_p_value(first_rate, second_rate)
            test = f"{'paired' if is_paired else 'unpaired'} {format_p_value(p_value)}"
            holds = predicate(first_rate.fraction > second_rate.fraction, p_value)
            yield holds, f"{format_value(first_rate, 'trips')} against {second_rate}, {test}"

    return run_checks
