"""What `lab sweep` and `lab reproduce` share: the cluster's options, and the progress of tasks."""

import sys
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from lab_console.cli.wrapping import print_text

if TYPE_CHECKING:
    from engine.sweeps.cluster_settings import ClusterSettings
    from engine.sweeps.executor import TaskResult

Workers = Annotated[int | None, Option("--workers", help="Local workers. By default one for each GPU, or each core.")]
Threads = Annotated[int | None, Option("--threads", help="Threads a worker. By default its share of the cores.")]
Scheduler = Annotated[
    str | None, Option("--scheduler", help="Join a running dask cluster: its address, or its scheduler file.")
]


def parse_cluster_options(
    workers: int | None, threads: int | None, scheduler: str | None, device: str
) -> "ClusterSettings":
    """The settings of the cluster. A local one must have the `device`."""
    from engine.sweeps.cluster_settings import ClusterSettings
    from lab_console.cli.jobs import check_device

    settings = ClusterSettings.parse({"workers": workers, "threads": threads, "scheduler": scheduler, "device": device})
    if not scheduler:
        check_device(device)
    return settings


def follow_tasks(
    results: Generator["TaskResult"],
    costs: Mapping[str, float],
    unit: str,
    directory: Path,
    get_task_name: Callable[["TaskResult"], str],
) -> list["TaskResult"]:
    """Consume `results` under a progress bar, and report each distinct error. Exits with 130 on an interrupt.

    `costs` has the expected cost in `unit`, by key, of each task that is to do.
    """
    from engine.runs.jobs import treat_signals_as_interrupts
    from lab_console.cli.output import EXIT_INTERRUPTED, show_progress
    from lab_console.formatting.runs import format_duration

    finished: list[TaskResult] = []
    reported_errors = set()
    start_time = perf_counter()
    total_cost = sum(costs.values())
    finished_cost = 0.0
    run_count = 0
    printed_tenths = 0
    try:
        with treat_signals_as_interrupts(), show_progress(unit, round(total_cost)) as update, closing(results):
            for result in results:
                finished.append(result)
                if result.skipped:
                    continue
                run_count += 1
                finished_cost += costs.get(result.task.key, 0)
                note = f"{run_count} of {len(costs)} cells"
                update(completed=finished_cost, note=note)
                tenths = int(10 * finished_cost / total_cost) if total_cost else 0
                if not sys.stderr.isatty() and tenths > printed_tenths:  # a log gets lines instead of a bar
                    print(f"{note} in {format_duration(perf_counter() - start_time)}", file=sys.stderr, flush=True)
                printed_tenths = tenths
                if result.error and result.error not in reported_errors:
                    reported_errors.add(result.error)
                    print_text(f"lab: {get_task_name(result)} failed: {result.error}", stderr=True)
    except KeyboardInterrupt:
        remaining_count = len(costs.keys() - {result.task.key for result in finished if not result.error})
        print_text(
            f"lab: stopped with {remaining_count} cells to do in {directory}: run it again to go on", stderr=True
        )
        raise typer.Exit(EXIT_INTERRUPTED) from None
    return finished
