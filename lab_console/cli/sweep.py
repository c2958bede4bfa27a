"""`lab sweep`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from lab_console.cli.cluster import Scheduler, Threads, Workers, follow_tasks, parse_cluster_options
from lab_console.cli.options import Device, Json
from lab_console.cli.wrapping import print_text, wrap_for_stream

if TYPE_CHECKING:
    from engine.sweeps.table import SweepRow

app = typer.Typer()


@app.command(epilog="Example: lab sweep examples/sweep.toml")
def sweep(
    file: Annotated[Path, Argument(help="A TOML file with [train] and [eval] tables. Every list is an axis.")],
    envs: Annotated[
        list[str] | None,
        Option("--env", metavar="ENV", help="Evaluate in this environment, and train in it unless [train] has data."),
    ] = None,
    out: Annotated[Path | None, Option(help="The sweep's directory. By default runs/sweep-NAME.")] = None,
    workers: Workers = None,
    threads: Threads = None,
    scheduler: Scheduler = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Train and evaluate a grid of settings on a cluster. Run again, it skips the finished cells."""
    from engine.files import expand_user
    from engine.runs.directory import RUNS_DIRECTORY
    from engine.sweeps.grid import read_sweep
    from engine.sweeps.preflight import check_models_fit_envs
    from engine.sweeps.store import TaskStore
    from engine.sweeps.table import build_table, check_table_is_replaceable, save_table
    from engine.sweeps.task import sort_topologically
    from lab_console.cli.output import print_json

    cluster_settings = parse_cluster_options(workers, threads, scheduler, device)
    grid = read_sweep(file, envs or ())
    directory = expand_user(out) if out else RUNS_DIRECTORY / f"sweep-{file.stem}"
    check_table_is_replaceable(directory)

    from engine.sweeps.executor import run_tasks

    store = TaskStore(directory, cluster_settings.device_type)
    costs = {task.key: 1 for task in sort_topologically(grid.tasks) if not store.has_result(task)}
    if scheduler is None:  # the environments of another cluster need not be installed here
        check_models_fit_envs(trial for trial in grid.trials if trial.task.key in costs)
    results = follow_tasks(
        run_tasks(grid.tasks, directory, cluster_settings),
        costs,
        "cells",
        directory,
        lambda result: f"cell {result.path.stem}",
    )
    rows = build_table(grid, store)
    save_table(rows, store)
    errors = [result.error for result in results if result.error]
    counts = {"cells": len(results), "skipped": sum(result.skipped for result in results), "failed": len(errors)}
    if as_json:
        print_json({"folder": directory, **counts, "errors": sorted(set(errors)), "rows": rows})
    else:
        _print_table(rows)
        summary = "Cells: {cells} in all, {skipped} finished earlier, {failed} failed.".format(**counts)
        print_text(f"{summary} Saved in {directory}")
    if errors:
        raise typer.Exit(1)


def _print_table(rows: list["SweepRow"]) -> None:
    """Settings that all rows share are printed above the table, and the others above each block of rows."""
    from engine.sweeps.table import ALL_LOCATIONS
    from lab_console.cli.output import get_console
    from lab_console.formatting.tables import format_table

    row_settings = [_merge_settings(row) for row in rows]
    shared = {
        key: value
        for key, value in row_settings[0].items()
        if all(settings.get(key) == value for settings in row_settings)
    }
    headings = ["where", "reached", "trips 95%", "seeds", "path", ""] if rows[0].eval else ["checkpoints", ""]
    heading_line, *lines = format_table(headings, map(_format_cells, rows), "<" * len(headings))
    console = get_console()

    def print_line(line: str, style: str | None = None) -> None:
        console.print(wrap_for_stream(line, console.file), style=style, soft_wrap=True)

    print_line(_format_settings(shared))
    print_line(f"  {heading_line}", "dim")
    previous_settings = shared
    for row, settings, line in zip(rows, row_settings, lines, strict=True):
        if settings not in (shared, previous_settings):
            own_settings = {key: value for key, value in settings.items() if key not in shared}
            print_line(_format_settings(own_settings), "cyan")
        previous_settings = settings
        print_line(f"  {line}", "bold" if row.place == ALL_LOCATIONS else None)


def _merge_settings(row: "SweepRow") -> dict[str, Any]:
    return row.train | {f"eval.{key}" if key in row.train else key: value for key, value in row.eval.items()}


def _format_settings(settings: dict[str, Any]) -> str:
    return " ".join(
        str(value) if key in ("model", "measure", "planner") else f"{key}={value}" for key, value in settings.items()
    )


def _format_cells(row: "SweepRow") -> list[str]:
    if not row.eval:
        return [" ".join(row.checkpoints), _format_remarks(row)]
    return [
        f"{row.place:g} {row.familiarity or ''}" if isinstance(row.place, float) else str(row.place),
        f"{row.reached}/{row.trips}",
        _format_range(row.interval),
        _format_range(row.seed_range),
        "-" if row.path_ratio is None else f"{row.path_ratio:.2f}",
        _format_remarks(row),
    ]


def _format_range(bounds: tuple[float, float] | None) -> str:
    return "-" if bounds is None else f"{100 * bounds[0]:.0f}-{bounds[1]:.0%}"


def _format_remarks(row: "SweepRow") -> str:
    remarks = ["privileged"] if row.privileged else []
    for noun, count in (("failed model", row.failed_models), ("missing cell", row.missing)):
        if count:
            remarks.append(f"{count} {noun}s" if count > 1 else f"1 {noun}")
    return ", ".join(remarks)
