"""The charts of the Runs tab: one for each loss term and one for throughput, each with a curve for each run."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lab_console.draw.chart import Chart
from lab_console.formatting.curves import (
    MetricRows,
    compute_throughput,
    find_term_changes,
    list_loss_names,
    smooth_loss,
)

THROUGHPUT = "steps per second"


@dataclass(frozen=True)
class RunMetrics:
    """What a run has logged."""

    rows: MetricRows
    step_count: int  # of the whole run


def build_run_charts(runs: Mapping[str, RunMetrics]) -> dict[str, Chart]:
    """Return the charts by title, for `runs` by label."""
    all_rows = [row for run in runs.values() for row in run.rows]
    if not all_rows:
        return {}
    x_limits = 0, max(run.step_count for run in runs.values())
    change_steps = [run.rows[index]["step"] for run in runs.values() for index in find_term_changes(run.rows)]
    labels = {label: label if len(runs) > 1 else "" for label in runs}
    no_curve = np.empty(0), np.empty(0)  # keeps each run's color the same in all charts

    charts = {}
    for name in list_loss_names(all_rows):
        curves = {labels[label]: smooth_loss(run.rows, name) if run.rows else no_curve for label, run in runs.items()}
        charts[name] = Chart(
            curves,
            "step",
            name,
            x_limits,
            log_y=not any((values <= 0).any() for _, values in curves.values()),
            vertical_lines=change_steps if name == "total" else (),
            vertical_line_label="new terms",
        )
    curves = {labels[label]: compute_throughput(run.rows) if run.rows else no_curve for label, run in runs.items()}
    highest = max(np.nan_to_num(values).max(initial=0) for _, values in curves.values())
    charts[THROUGHPUT] = Chart(curves, "step", THROUGHPUT, x_limits, (0, highest or 1))
    return charts
