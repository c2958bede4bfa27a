"""Study reports as plain lines."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from textwrap import wrap

from engine.studies.criteria import ControlResult, CriterionResult
from engine.studies.report import REPRODUCED, StudyReport
from engine.studies.tasks import FULL, SHIPPED
from lab_console.formatting.runs import format_duration
from lab_console.formatting.tables import format_table

MIN_WIDTH = 40
MAX_WIDTH = 100
LEGEND = (
    "Ranges are Wilson's, at 95%. Paired tests are McNemar's and unpaired ones Fisher's, both exact. "
    "Nine doors are 0.1, 0.2 .. 0.9, and three are 0.1, 0.5 and 0.9; brackets say how they lie to the trained doors. "
    "The planner is the reduced CEM unless another is named, and greedy in the benchmarks. "
    "A measure with a * is privileged: it sees the true room. "
    'A figure with "or more" is at the cap of its probe, and no criterion passes on it. '
    "A criterion is met only if the same test fails on its control."
)


def format_reports(reports: Sequence[StudyReport], terminal_width: int, has_detail: bool) -> list[str]:
    """A table of the verdicts. If `has_detail`, each report and the legend follow; if not, the count of findings."""
    width = min(max(terminal_width, MIN_WIDTH), MAX_WIDTH)
    verdicts = [
        (report.name, report.verdict, format_met_count(report), format_origin(report) if report.rows else "")
        for report in reports
    ]
    lines = [*format_table(("study", "verdict", "criteria met", "results"), verdicts, "<<<<"), ""]
    if not has_detail:
        return [*lines, *wrap(format_finding_count(reports), width), "For a study's detail, name it: lab report oracle"]
    lines += [line for report in reports for line in (*_format_report(report, width), "")]
    return [*lines, *wrap(LEGEND, width)]


def format_finding_count(reports: Sequence[StudyReport]) -> str:
    """How many of the published findings among `reports` are reproduced. Empty below full size."""
    findings = [report for report in reports if report.is_finding and report.size == FULL.name]
    if not findings:
        return ""
    text = (
        f"Published findings reproduced: {sum(report.verdict == REPRODUCED for report in findings)} of {len(findings)}."
    )
    open_count = sum(not report.criteria for report in findings)
    return f"{text} With no verdict yet: {open_count}." if open_count else text


def format_met_count(report: StudyReport) -> str:
    """For example, "3 of 5". Empty if the report has no verdict."""
    return f"{sum(result.met for result in report.criteria)} of {len(report.criteria)}" if report.criteria else ""


def format_control_outcome(control: ControlResult) -> str:
    """Whether the control fails the test, as it must."""
    return "fails" if control.fails else "does not fail, so the criterion does not count"


def format_origin(report: StudyReport) -> str:
    """Where the report's results are stored."""
    return "shipped" if report.store.directory == SHIPPED else str(report.store.directory.parent)


def format_cpu_time(report: StudyReport) -> str:
    """The CPU time of the study's tasks, or nothing if it has not been run."""
    return format_duration(report.cpu_seconds) if math.isfinite(report.cpu_seconds) else ""


def format_rows(report: StudyReport) -> Iterator[str]:
    """The report's table, with each model's rows under its name."""
    cells = [(row.label, *row.texts) for row in report.rows]
    heading, *lines = format_table(("", "published", "measured"), cells, "<><")
    yield f"  {heading}"
    for model, group in groupby(zip(report.rows, lines, strict=True), lambda pair: pair[0].model):
        yield model
        yield from (f"  {line}" for _, line in group)


def format_criteria(report: StudyReport, width: int) -> Iterator[str]:
    """The criteria with their evidence and controls, then the notes."""
    for result in report.criteria:
        yield from _format_criterion(f"{'✓' if result.met else '✗'} {result.claim}", result, width)
    for result in report.asides:
        yield from _format_criterion(f"· {result.claim}: {'yes' if result.met else 'no'}", result, width)
    for note in report.notes:
        yield from wrap(note, width, break_on_hyphens=False)
    if report.size != FULL.name:
        yield from wrap("This is a small version, with too few trips for a verdict.", width)


def _format_report(report: StudyReport, width: int) -> Iterator[str]:
    yield f"── {report.name}: {report.verdict} ".ljust(width, "─")
    yield from wrap(report.question, width)
    if report.rows:
        yield from ("", *format_rows(report), "")
        yield from format_criteria(report, width)


def _format_criterion(heading: str, result: CriterionResult, width: int) -> Iterator[str]:
    yield from wrap(heading, width, subsequent_indent="  ")
    yield from _format_evidence(result.evidence, width, 4)
    if control := result.control:
        text = f"Control ({control.label}) {format_control_outcome(control)}:"
        yield from wrap(text, width, initial_indent=" " * 4, subsequent_indent=" " * 4)
        yield from _format_evidence(control.evidence, width, 6)


def _format_evidence(evidence: Sequence[str], width: int, indent: int) -> Iterator[str]:
    is_comparison = any(" against " in text for text in evidence)
    for line in evidence if is_comparison else ["; ".join(evidence)]:
        yield from wrap(line, width, initial_indent=" " * indent, subsequent_indent=" " * indent)
