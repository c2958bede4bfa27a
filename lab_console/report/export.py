"""Saving study reports as a directory of documents and figures."""

from collections.abc import Sequence
from pathlib import Path

from engine.errors import InputError
from engine.files import write_new
from engine.studies.report import StudyReport
from lab_console.report.documents import get_figure_path, render_csv, render_latex, render_markdown
from lab_console.report.figures import render_png


def save_reports(reports: Sequence[StudyReport], directory: Path) -> list[Path]:
    """Write Markdown, LaTeX, CSV and PNG files into `directory`, which must be new or empty."""
    if directory.exists() and any(directory.iterdir()):
        raise InputError(f"{directory} is not empty: a report needs a directory of its own")
    contents = {
        "results.md": render_markdown(reports).encode(),
        "results.tex": render_latex(reports).encode(),
        "results.csv": render_csv(reports),
    }
    contents |= {get_figure_path(report): render_png(report) for report in reports if report.rows}
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        write_new(directory / name, content)
    return [directory / name for name in contents]
