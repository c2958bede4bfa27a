"""`lab reproduce`."""

import sys
from collections.abc import Mapping
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from lab_console.cli.cluster import Scheduler, Threads, Workers, follow_tasks, parse_cluster_options
from lab_console.cli.options import Ascii, Device, Json
from lab_console.cli.report import StudyNames, print_reports
from lab_console.cli.wrapping import print_text

if TYPE_CHECKING:
    from engine.studies.reproduce import StudySchedule
    from engine.studies.study import Study
    from engine.studies.tasks import StudySize

app = typer.Typer()


@app.command(epilog="Example: lab reproduce oracle checks --quick")
def reproduce(
    names: StudyNames = None,
    quick: Annotated[bool, Option("--quick", help="A sixth of the trips, on one shipped model of each kind.")] = False,
    estimate: Annotated[bool, Option("--estimate", help="Only say how long it would take.")] = False,
    out: Annotated[Path | None, Option(help="The studies' directory. By default runs/studies.")] = None,
    workers: Workers = None,
    threads: Threads = None,
    scheduler: Scheduler = None,
    device: Device = "auto",
    ascii: Ascii = False,
    as_json: Json = False,
) -> None:
    """Train and measure what the studies need, and report. Run again, it skips the finished cells."""
    from engine.files import expand_user
    from engine.studies.claims import find_studies
    from engine.studies.loading import load_reports
    from engine.studies.reproduce import StudySchedule
    from engine.studies.store import STUDIES_DIRECTORY
    from engine.studies.tasks import FULL, QUICK

    cluster_settings = parse_cluster_options(workers, threads, scheduler, device)
    size = QUICK if quick else FULL
    directory = expand_user(out) if out else STUDIES_DIRECTORY
    studies = find_studies(names or (), size)
    skipped_studies = _skip_unavailable_studies(studies, size, is_local=not scheduler)
    runnable_studies = [study for name, study in studies.items() if name not in skipped_studies]
    schedule = StudySchedule(runnable_studies, size, directory, cluster_settings)
    costs = schedule.estimate_pending_costs()
    _print_estimate(schedule, costs, is_result=estimate, as_json=as_json)
    if estimate:
        return
    summary = _run_schedule(schedule, costs) | {"skipped_studies": skipped_studies}
    reports = load_reports(names or (), size, directory, use_archives=False)
    print_reports(reports, bool(names), ascii, as_json, summary)
    if summary["failed"]:
        raise typer.Exit(1)


def _skip_unavailable_studies(studies: Mapping[str, "Study"], size: "StudySize", is_local: bool) -> dict[str, str]:
    """Report the studies that lack a package or a shipped model, and return the command that each needs.

    It refuses if that is all of `studies`. Packages are checked only if `is_local`, since a cluster has its own.
    """
    from engine.errors import InputError

    commands = {}
    for name, study in studies.items():
        if is_local and (install_commands := study.list_install_commands()):
            commands[name] = " && ".join(install_commands)
        elif not study.has_models(size):
            commands[name] = f"lab reproduce {name} (its models are not shipped, so it has no quick size)"
    messages = [f"the study {name} needs: {command}" for name, command in commands.items()]
    if len(commands) == len(studies):
        raise InputError("; ".join(messages))
    for message in messages:
        print_text(f"lab: skipped, since {message}", stderr=True)
    return commands


def _print_estimate(schedule: "StudySchedule", costs: Mapping[str, float], is_result: bool, as_json: bool) -> None:
    """To standard output if it `is_result`, and otherwise to standard error, as progress."""
    from dask.system import CPU_COUNT

    from lab_console.cli.output import print_json
    from lab_console.formatting.runs import format_duration

    core_count = min(schedule.cluster.workers or CPU_COUNT, CPU_COUNT)
    cpu_seconds = sum(costs.values())
    seconds = cpu_seconds / core_count
    if is_result and as_json:
        print_json({"cells": len(schedule.tasks), "to_do": len(costs), "cpu_seconds": cpu_seconds, "seconds": seconds})
        return
    line = f"{len(costs)} of {len(schedule.tasks)} cells are to do at {schedule.size.name} size"
    if costs:
        line += f": about {format_duration(seconds)} on {core_count} CPU {'cores' if core_count > 1 else 'core'}"
    print(f"{line}.", file=sys.stdout if is_result else sys.stderr, flush=True)


def _run_schedule(schedule: "StudySchedule", costs: Mapping[str, float]) -> dict[str, Any]:
    """Run the tasks, and return their summary for `--json`. Progress counts CPU time, since tasks differ widely."""
    from lab_console.formatting.runs import format_duration

    start_time = perf_counter()
    results = follow_tasks(
        schedule.run(),
        costs,
        "CPU seconds",
        schedule.directory,
        lambda result: schedule.study_tasks[result.task.key][0].name,
    )
    seconds = perf_counter() - start_time
    cpu_seconds = sum(result.cpu_seconds + result.child_cpu_seconds for result in results)
    run_count = sum(not result.skipped for result in results)
    errors = [result.error for result in results if result.error]
    print_text(
        f"{run_count} cells took {format_duration(seconds)}, and {format_duration(cpu_seconds)} of CPU time. "
        f"They are kept in {schedule.directory}.",
        stderr=True,
    )
    return {
        "folder": schedule.directory,
        "errors": sorted(set(errors)),
        "cells": len(schedule.tasks),
        "skipped": len(schedule.tasks) - run_count,
        "failed": len(errors),
        "seconds": seconds,
        "cpu_seconds": cpu_seconds,
    }
