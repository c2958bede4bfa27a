import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from engine.statistics import PairedCounts, Rate, compute_fisher_p_value, format_p_value

quick_settings = settings(max_examples=60, derandomize=True, deadline=None, database=None)
rates = st.integers(1, 300).flatmap(lambda n: st.builds(Rate, st.integers(0, n), st.just(n)))


@pytest.mark.parametrize(
    ("k", "published"), [(2, "1–10%"), (4, "2–13%"), (46, "52–74%"), (62, "76–92%"), (68, "87–98%"), (71, "93–100%")]
)
def test_intervals_match_published_values(k, published):
    assert str(Rate(k, 72)) == f"{k} of 72 ({published})"


@quick_settings
@given(rates)
def test_wilson_interval_matches_scipy(rate):
    assert rate.interval == pytest.approx(stats.binomtest(rate.k, rate.n).proportion_ci(method="wilson"), abs=1e-12)
    assert 0 <= rate.interval[0] <= rate.fraction <= rate.interval[1] <= 1


@quick_settings
@given(rates)
def test_mcnemar_matches_scipy(discordant):
    assert PairedCounts(5, discordant.k, discordant.n - discordant.k, 7).p == pytest.approx(
        stats.binomtest(discordant.k, discordant.n).pvalue
    )


@quick_settings
@given(rates, rates)
def test_fisher_matches_scipy(first, second):
    table = [[rate.k, rate.n - rate.k] for rate in (first, second)]
    assert compute_fisher_p_value(first, second) == pytest.approx(stats.fisher_exact(table).pvalue)


def test_mcnemar_does_not_overflow():
    assert PairedCounts(0, 50_400, 49_600, 0).p == pytest.approx(stats.binomtest(49_600, 100_000).pvalue)


def test_paired_counts_tally_both_agents():
    paired = PairedCounts.of([True, True, True, False], [True, False, False, False])
    assert paired == PairedCounts(both=1, only_first=2, only_second=0, neither=1)
    assert paired.rates == (Rate(3, 4), Rate(1, 4))


def test_empty_sample_is_uninformative():
    assert math.isnan(Rate(0, 0).fraction)
    assert Rate(0, 0).interval == (0, 1)
    assert PairedCounts(9, 0, 0, 3).p == 1


def test_p_value_is_never_formatted_as_zero():
    assert [*map(format_p_value, (0, 0.00012, 0.0496, 0.789))] == ["p < 0.0001", "p = 0.00012", "p = 0.05", "p = 0.79"]
