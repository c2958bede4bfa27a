"""Study reports as Markdown, LaTeX, CSV and JSON."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from engine.runs.export import serialize_csv
from engine.statistics import Rate
from engine.studies.benchmark import BenchmarkReport, CaseResult, format_target
from engine.studies.criteria import CriterionResult
from engine.studies.quantities import Censored, get_numeric_value
from engine.studies.report import StudyReport, StudyRow
from engine.studies.tasks import FULL
from lab_console.formatting.runs import format_duration
from lab_console.report.text import (
    LEGEND,
    format_control_outcome,
    format_cpu_time,
    format_finding_count,
    format_met_count,
)

HEADINGS = ("Model", "What", "Published", "Measured")
BENCHMARK_HEADINGS = (
    *("Benchmark", "Trained on", "Reached in each run", "Random", "Straight line", "Published", "Target"),
)
CRITERION_HEADINGS = ("Criterion", "Met", "Evidence", "Control")
RUN_PATTERN = re.compile(r", run (\d+)")  # in a model's title
INTERVAL_PATTERN = re.compile(r" \(\d+–\d+%\)")
LATEX_ESCAPES = {"\\": r"\textbackslash{}", "²": "$^2$", "–": "--", "≥": r"$\geq$", "<": "$<$", "×": r"$\times$"}
LATEX_ESCAPES |= {character: f"\\{character}" for character in "%&#_${}"}


def get_figure_path(report: StudyReport) -> str:
    """The path of the report's figure, relative to the Markdown file."""
    return f"figures/{report.name}.png"


def render_markdown(reports: Sequence[StudyReport]) -> str:
    """A page with a table of the verdicts, a section for each report, and the method."""
    entries = {entry.key: entry for report in reports for entry in report.store.entries.values()}.values()
    backends = sorted({"{device}, {path}".format(**entry.about) for entry in entries if "device" in entry.about})
    cpu_time = format_duration(sum(entry.cpu_seconds for entry in entries))
    verdicts = [
        (f"[{report.name}](#{report.name})", report.verdict, format_met_count(report), format_cpu_time(report))
        for report in reports
    ]
    blocks = [
        "# Results",
        f"`lab report` wrote this page. {format_finding_count(reports)}".rstrip(),
        "\n".join(_format_markdown_table(("Study", "Verdict", "Criteria met", "CPU time"), verdicts)),
        *(
            block
            for report in reports
            if not isinstance(report, BenchmarkReport)
            for block in _iter_section_blocks(report)
        ),
    ]
    if benchmarks := [report for report in reports if isinstance(report, BenchmarkReport)]:
        blocks += ["## Benchmarks", "\n".join(format_benchmark_table(benchmarks))]
        blocks += [block for report in benchmarks for block in _iter_section_blocks(report)]
    blocks += [
        "## Method",
        f"The figures come from the outcome of every trip, at {reports[0].size} size. Trips come from seed 100, and "
        "each run is numbered by its training seed. The floor and the ceiling make the same trips as the models, "
        "unless a note says otherwise.",
        _escape_markdown(LEGEND),
        f"The results took {cpu_time} of CPU time ({'; '.join(backends)}). A study's own time includes the work that "
        "it shares with others.",
    ]
    return "\n\n".join(blocks) + "\n"


def format_benchmark_table(reports: Sequence[StudyReport]) -> list[str]:
    """A Markdown table with a line for each distinct case of the benchmarks among `reports`, if there are any."""
    cases: dict[str, CaseResult] = {}
    for report in reports:
        if isinstance(report, BenchmarkReport):
            for case in report.cases:
                cases.setdefault(case.label, case)
    return _format_markdown_table(BENCHMARK_HEADINGS, list(map(_format_case_cells, cases.values()))) if cases else []


def render_latex(reports: Sequence[StudyReport]) -> str:
    """Tables to `\\input` into a document that loads booktabs."""
    lines = ["% Needs \\usepackage{booktabs}. " + _escape_latex(LEGEND)]
    for report in reports:
        if report.rows:
            caption = _escape_latex(f"{report.question} {report.verdict.capitalize()}.")
            lines += [
                "",
                r"\begin{table}\centering\scriptsize",
                rf"\caption{{{caption}}}\label{{tab:{report.name}}}",
                r"\begin{tabular}{p{0.25\linewidth}lrl}",
                r"\toprule",
                _format_latex_row(HEADINGS),
                r"\midrule",
                *map(_format_latex_row, _iter_row_cells(report)),
                r"\bottomrule",
                r"\end{tabular}",
                r"\end{table}",
            ]
    return "\n".join(lines) + "\n"


def render_csv(reports: Sequence[StudyReport]) -> bytes:
    """One line for each row of each report."""
    return serialize_csv(
        [
            {"study": report.name, "verdict": report.verdict} | _build_row_record(row)
            for report in reports
            for row in report.rows
        ]
    )


def build_report_record(report: StudyReport) -> dict[str, Any]:
    """The report as `--json` prints it."""
    fields = {key: value for key, value in vars(report).items() if key != "store"}
    return fields | {"record": report.store.directory, "rows": [_build_row_record(row) for row in report.rows]}


def _build_row_record(row: StudyRow) -> dict[str, Any]:
    value = row.measured
    record = {"model": row.model, "what": row.label, "published": row.texts[0] or None}
    rate_fields = dict.fromkeys(("k", "n", "low", "high"))
    if isinstance(value, Rate):
        rate_fields = dict(zip(rate_fields, (value.k, value.n, *value.interval), strict=True))
    return {**record, "value": get_numeric_value(value), **rate_fields, "censored": isinstance(value, Censored)}


def _format_case_cells(case: CaseResult) -> tuple[str, ...]:
    runs = _join_texts([str(rate) for rate in case.runs])
    target = f"{format_target(case.target)}: {'met' if case.met else 'missed'}"
    if len(case.runs) < len(FULL.training_seeds):
        target += f" ({len(case.runs)} of {len(FULL.training_seeds)} runs made)"
    baselines = case.floor.count_text, case.control.count_text
    return case.label, case.training_data, runs, *baselines, case.published or "", target


def _iter_row_cells(report: StudyReport) -> Iterator[tuple[str, ...]]:
    for model, rows in groupby(report.rows, lambda row: row.model):
        for index, row in enumerate(rows):
            yield "" if index else model, row.label, *row.texts


def _iter_section_blocks(report: StudyReport) -> Iterator[str]:
    """The verdict, the criteria and the notes, and then the rows and the figure, folded."""
    yield f"## {report.name}"
    yield f"{report.question} **{report.verdict.capitalize()}.**"
    if not report.rows:
        return
    case_count = len(report.cases) if isinstance(report, BenchmarkReport) else 0  # the benchmarks' table has those
    criteria = [_format_criterion_cells(result, "") for result in report.criteria[case_count:]]
    criteria += [_format_criterion_cells(result, "Aside: ") for result in report.asides]
    if criteria:
        yield "\n".join(_format_markdown_table(CRITERION_HEADINGS, criteria))
    yield from report.notes
    yield "<details><summary>All figures</summary>"
    yield "\n".join(_format_markdown_table(HEADINGS, _iter_merged_row_cells(report)))
    yield f"![{report.name}]({get_figure_path(report)})"
    yield "</details>"


def _iter_merged_row_cells(report: StudyReport) -> Iterator[tuple[str, ...]]:
    """The rows, with the training runs of one model on one line where they have the same rows."""
    groups: dict[tuple[str, tuple[str, ...]], list[list[StudyRow]]] = {}
    for model, group in groupby(report.rows, lambda row: row.model):
        rows = list(group)
        groups.setdefault((RUN_PATTERN.sub("", model), tuple(row.label for row in rows)), []).append(rows)
    for (name, labels), runs in groups.items():
        seeds = [seed for rows in runs for seed in RUN_PATTERN.findall(rows[0].model)]
        title = f"{name}, runs {', '.join(seeds)}" if len(seeds) > 1 else runs[0][0].model
        for index, label in enumerate(labels):
            published, measured = zip(*(rows[index].texts for rows in runs), strict=True)
            published_text = published[0] if len(set(published)) == 1 else "; ".join(published)
            yield "" if index else title, label, published_text, _join_texts(measured)


def _format_criterion_cells(result: CriterionResult, prefix: str) -> tuple[str, ...]:
    """The evidence has no intervals, which the rows give."""
    control_text = ""
    if control := result.control:
        control_text = f"{control.label}: {_join_texts(control.evidence)} ({format_control_outcome(control)})"
    cells = prefix + result.claim, "yes" if result.met else "no", _join_texts(result.evidence), control_text
    return tuple(INTERVAL_PATTERN.sub("", cell) for cell in cells)


def _join_texts(texts: Sequence[str]) -> str:
    """Equal texts are given once."""
    return f"{texts[0]} in all {len(texts)}" if len(texts) > 1 and len(set(texts)) == 1 else "; ".join(texts)


def _format_markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    return [f"| {' | '.join(map(_escape_markdown, row))} |" for row in (headings, ["---"] * len(headings), *rows)]


def _format_latex_row(cells: Sequence[str]) -> str:
    return " & ".join(map(_escape_latex, cells)) + r" \\"


def _escape_markdown(text: str) -> str:
    return re.sub(r"[*|]", r"\\\g<0>", text)


def _escape_latex(text: str) -> str:
    return "".join(LATEX_ESCAPES.get(character, character) for character in text)
