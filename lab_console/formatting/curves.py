"""A run's logged metrics as curves, and the steps at which its loss changes its terms."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

CURVE_POINT_COUNT = 80

type MetricRows = Sequence[Mapping[str, Any]]
type Curve = tuple[NDArray[np.float64], NDArray[np.float64]]  # steps and values


def list_loss_names(rows: MetricRows) -> list[str]:
    """The total and each term that any row has, in the order of their first appearance."""
    return list(dict.fromkeys(name for row in rows for name in row if name not in ("step", "seconds")))


def find_term_changes(rows: MetricRows) -> list[int]:
    """The indices of the rows whose terms differ from those of the row before."""
    return [index for index, (before, after) in enumerate(pairwise(rows), 1) if before.keys() != after.keys()]


def describe_term_changes(rows: MetricRows) -> str:
    """Why the total loss is discontinuous, or an empty string if it always has the same terms."""
    clauses = []
    for index in find_term_changes(rows):
        before, after = rows[index - 1], rows[index]
        added = " and ".join(name for name in after if name not in before)
        removed = " and ".join(name for name in before if name not in after)
        change = f"from {removed} to {added}" if removed else f"as it gains {added}"
        clauses.append(f"at step {after['step']:,}, {change}")
    return f"jumps {'; '.join(clauses)}" if clauses else ""


def smooth_loss(rows: MetricRows, name: str) -> Curve:
    """The term `name`, averaged over ranges of steps because single batches are noisy. No range spans a term change."""
    points = np.array([(row["step"], row.get(name)) for row in rows], float)
    range_starts = {*range(0, len(rows), -(-len(rows) // CURVE_POINT_COUNT)), *find_term_changes(rows)} - {0}
    means = np.array([chunk.mean(0) for chunk in np.split(points, sorted(range_starts))])
    return means[:, 0], means[:, 1]


def compute_throughput(rows: MetricRows) -> Curve:
    """Steps per second over ranges of steps."""
    stride = -(-len(rows) // CURVE_POINT_COUNT)
    steps, seconds = np.array([(0, 0), *((row["step"], row["seconds"]) for row in rows[::-stride][::-1])], float).T
    durations = np.diff(seconds)
    return steps[1:], np.diff(steps) / np.where(durations > 0, durations, np.nan)
