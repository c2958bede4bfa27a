"""Success rates with confidence intervals, and exact tests for the difference between two rates.

These are closed forms, because importing scipy.stats would add a tenth to the time of an evaluation.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

Z_95 = 1.959963984540054  # the 97.5th percentile of the standard normal distribution
SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True)
class Rate:
    """A binomial proportion: `k` successes in `n` trials."""

    k: int
    n: int

    @classmethod
    def of(cls, successes: Iterable[bool]) -> Self:
        """Count one success flag for each trial."""
        flags = list(successes)
        return cls(sum(flags), len(flags))

    @property
    def fraction(self) -> float:
        """`k / n`, or NaN if there are no trials."""
        return self.k / self.n if self.n else math.nan

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson score interval."""
        if not self.n:
            return 0.0, 1.0
        center = (self.k + Z_95**2 / 2) / (self.n + Z_95**2)
        half_width = Z_95 * math.sqrt(self.k * (self.n - self.k) / self.n + Z_95**2 / 4) / (self.n + Z_95**2)
        low = center - half_width if self.k else 0.0
        high = center + half_width if self.k < self.n else 1.0
        return low, high

    @property
    def count_text(self) -> str:
        """For example, "46 of 72"."""
        return f"{self.k:,} of {self.n:,}"

    @property
    def interval_text(self) -> str:
        """For example, "52–74%"."""
        low, high = self.interval
        return f"{100 * low:.0f}–{100 * high:.0f}%"

    def __str__(self) -> str:
        return f"{self.count_text} ({self.interval_text})"


@dataclass(frozen=True)
class PairedCounts:
    """The 2 × 2 contingency table of two agents' successes on the same episodes."""

    both: int
    only_first: int
    only_second: int
    neither: int

    @classmethod
    def of(cls, first: Iterable[bool], second: Iterable[bool]) -> Self:
        """Count two sequences of success flags, which are in the same episode order."""
        pairs = list(zip(first, second, strict=True))
        return cls(
            both=pairs.count((True, True)),
            only_first=pairs.count((True, False)),
            only_second=pairs.count((False, True)),
            neither=pairs.count((False, False)),
        )

    @property
    def rates(self) -> tuple[Rate, Rate]:
        """The success rates of the first agent and of the second."""
        episode_count = self.both + self.only_first + self.only_second + self.neither
        return Rate(self.both + self.only_first, episode_count), Rate(self.both + self.only_second, episode_count)

    @property
    def p(self) -> float:
        """McNemar's exact test, two-sided: a binomial test on the discordant pairs."""
        discordant_count = self.only_first + self.only_second
        tail_probability = math.fsum(
            math.exp(_compute_log_binomial(discordant_count, k) - discordant_count * math.log(2))
            for k in range(min(self.only_first, self.only_second) + 1)
        )
        return min(1.0, 2 * tail_probability)


def compute_fisher_p_value(first: Rate, second: Rate) -> float:
    """Fisher's exact test, two-sided, for rates measured on different episodes."""
    success_count = first.k + second.k
    log_table_count = _compute_log_binomial(first.n + second.n, success_count)

    def compute_probability(k: int) -> float:
        log_count = _compute_log_binomial(first.n, k) + _compute_log_binomial(second.n, success_count - k)
        return math.exp(log_count - log_table_count)

    threshold = compute_probability(first.k) * (1 + 1e-7)  # the tolerance keeps ties that rounding would exclude
    probabilities = map(compute_probability, range(max(0, success_count - second.n), min(success_count, first.n) + 1))
    return min(1.0, math.fsum(probability for probability in probabilities if probability <= threshold))


def format_p_value(p_value: float) -> str:
    """Format `p_value` as "p = 0.012", or as an upper bound if it is below 0.0001."""
    if p_value < 0.0001:
        return "p < 0.0001"
    return f"p = {p_value:.2f}" if p_value >= 0.1 else f"p = {p_value:.2g}"


def _compute_log_binomial(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
