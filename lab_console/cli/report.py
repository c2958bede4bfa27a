"""`lab report`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from lab_console.cli.options import Ascii, Json
from lab_console.cli.wrapping import print_text

if TYPE_CHECKING:
    from engine.studies.report import StudyReport

app = typer.Typer()

StudyNames = Annotated[
    list[str] | None,
    Argument(
        metavar="[STUDY]...",
        help="baseline, many-doors, door-input, adapt, crossings, distance, oracle, robustness, checks, cem-rounds, "
        "width-control, wavefront or ablations; or a benchmark: keypoint-rooms, diverse-maze, diverse-maze-large, "
        "pointmaze, ogbench, swm-tworoom, swm-colors, nuisances or training-frames. By default all.",
    ),
]


@app.command(epilog="Example: lab report oracle --out report")
def report(
    names: StudyNames = None,
    quick: Annotated[bool, Option("--quick", help="Report on what lab reproduce --quick found.")] = False,
    source: Annotated[Path | None, Option("--from", help="Read only this directory of lab reproduce.")] = None,
    out: Annotated[Path | None, Option(help="A new directory for Markdown, CSV, LaTeX and PNG figures.")] = None,
    ascii: Ascii = False,
    as_json: Json = False,
) -> None:
    """List each study's verdict. For a named study, set the published figures beside the measured ones.

    It reads runs/studies, and the shipped results for the studies that have not been run there.
    """
    from engine.files import expand_user
    from engine.studies.loading import load_reports
    from engine.studies.tasks import FULL, QUICK

    reports = load_reports(names or (), QUICK if quick else FULL, source and expand_user(source))
    saved_paths = []
    if out:
        from lab_console.report.export import save_reports

        saved_paths = save_reports(reports, expand_user(out))
    print_reports(reports, bool(names), ascii, as_json, {"saved": saved_paths})
    if not as_json:
        print_text(f"Saved {len(saved_paths)} files in {out}" if out else "To save it with figures, add --out report")


def print_reports(
    reports: Sequence["StudyReport"], has_detail: bool, ascii: bool, as_json: bool, json_fields: Mapping[str, Any]
) -> None:
    """Print `reports` as text, or as JSON together with `json_fields`."""
    from lab_console.cli.output import get_console, print_json, print_lines
    from lab_console.report.documents import build_report_record
    from lab_console.report.text import format_reports

    if as_json:
        print_json({"studies": [build_report_record(report) for report in reports], **json_fields})
    else:
        print_lines(format_reports(reports, get_console().width, has_detail), ascii)
