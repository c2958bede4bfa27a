"""Results go to standard output and progress to standard error. Users' text is never read as markup."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from pydantic_core import to_json
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from lab_console.cli.wrapping import print_text
from lab_console.draw.capabilities import TerminalCapabilities

EXIT_INTERRUPTED = 130  # as a shell reports SIGINT


def get_console(stderr: bool = False) -> Console:
    """A console that prints text as it is."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def print_lines(lines: Iterable[str], ascii: bool) -> None:
    """Print `lines` in the characters that the terminal can show, wrapped to its width."""
    print_text("\n".join(map(TerminalCapabilities.from_console(get_console(), ascii).convert_text, lines)))


def print_json(value: Any) -> None:
    """Print `value`, which may hold settings, dataclasses and paths. NaN and infinity become null."""
    print(json.dumps(json.loads(to_json(value), parse_constant=lambda _: None)))


@contextmanager
def show_progress(label: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """A progress bar, shown on a terminal only. Call what it yields with `completed=` and `note=`."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(24),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    with Progress(*columns, console=get_console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(label, total=total, completed=done, note="")
        yield lambda **changes: bar.update(task, **changes)
