"""A study report as a figure: each rate with its interval beside the published one, and the study's curves."""

import io
from itertools import cycle

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from engine.statistics import Rate
from engine.studies.benchmark import CONTROL_TITLE
from engine.studies.report import StudyReport
from engine.studies.tasks import ORACLE_BASELINE, RANDOM_BASELINE

MEASURED_COLOR = "#0072b2"
BASELINE_COLOR = "#999999"
PUBLISHED_COLOR = "#d55e00"
BASELINE_TITLES = (RANDOM_BASELINE.title, ORACLE_BASELINE.title, CONTROL_TITLE)
ROW_HEIGHT_INCHES = 0.22
CURVES_HEIGHT_INCHES = 2.8


def render_png(report: StudyReport) -> bytes:
    """The report's figure, as the content of a PNG file."""
    rate_count = sum(isinstance(row.measured, Rate) for row in report.rows)
    heights = [ROW_HEIGHT_INCHES * rate_count + 0.3]
    if report.curves:
        heights.append(CURVES_HEIGHT_INCHES)
    figure = Figure((10, sum(heights) + 1.3), layout="constrained")
    figure.suptitle(f"{report.name}: {report.verdict}\n{report.question}", fontsize=11)
    panels = [
        subfigure.subplots()
        for subfigure in figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    ]
    _plot_rates(panels[0], report)
    if report.curves:
        _plot_curves(panels[1], report)
    for axes in panels:
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    buffer = io.BytesIO()
    figure.savefig(buffer, dpi=110)
    return buffer.getvalue()


def _plot_rates(axes: Axes, report: StudyReport) -> None:
    rows = [(row, row.measured) for row in report.rows if isinstance(row.measured, Rate)]
    legend_handles: dict[str, Artist] = {}
    for index, (row, rate) in enumerate(rows):
        color = BASELINE_COLOR if row.model in BASELINE_TITLES else MEASURED_COLOR
        axes.hlines(index, *rate.interval, color)
        (marker,) = axes.plot(rate.fraction, index, "o", color=color, markersize=5)
        legend_handles.setdefault("measured, with its 95% range", marker)
        axes.text(1.04, index, rate.count_text, fontsize=8, verticalalignment="center")
        if isinstance(row.published, Rate):
            (legend_handles["published"],) = axes.plot(
                row.published.fraction, index, "D", color=PUBLISHED_COLOR, fillstyle="none"
            )
    axes.set_yticks(range(len(rows)), [f"{row.model} · {row.label}" for row, _ in rows])
    axes.set(xlim=(-0.02, 1.02), ylim=(max(len(rows), 1) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="x", alpha=0.3)
    axes.legend(
        legend_handles.values(),
        legend_handles,
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=2,
        frameon=False,
        fontsize=8,
    )


def _plot_curves(axes: Axes, report: StudyReport) -> None:
    for (name, points), marker in zip(report.curves.items(), cycle("osD^v<")):
        axes.plot(list(points), list(points.values()), marker=marker, markersize=4, label=name)
    axes.set(xlabel=report.axes[0], ylabel=report.axes[1], ylim=(0, 1.03))
    axes.grid(alpha=0.3)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=8)
