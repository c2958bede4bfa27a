"""`lab runs`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from engine.errors import InputError
from lab_console.cli.options import Json
from lab_console.cli.wrapping import print_text

app = typer.Typer()
runs_app = typer.Typer(rich_markup_mode=None)
app.add_typer(runs_app, name="runs")

RunName = Annotated[str, Argument(metavar="RUN", help="A run directory, or the name of one in runs/.")]


class ExportFormat(StrEnum):
    """The values of `--format`."""

    csv = "csv"
    tensorboard = "tensorboard"


@runs_app.callback(invoke_without_command=True, epilog="Example: lab runs list")
def list_runs_by_default(context: typer.Context, as_json: Json = False) -> None:
    """List, follow, stop, resume and export training runs."""
    if context.invoked_subcommand is None:
        list_runs(Path(), as_json)


@runs_app.command("list", epilog="Example: lab runs list")
def list_runs(
    directory: Annotated[Path, Argument(help="Look here, and two levels below.")] = Path(), as_json: Json = False
) -> None:
    """List the runs, newest first."""
    from engine.runs.directory import find_runs
    from lab_console.cli.jobs import build_run_record
    from lab_console.cli.output import print_json
    from lab_console.formatting.runs import format_settings, format_state
    from lab_console.formatting.tables import format_table

    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory")
    runs, errors = find_runs(directory)
    for error in errors:
        print_text(f"lab: {error}", stderr=True)
    if as_json:
        print_json([build_run_record(run) for run, _ in runs])
        return
    if not runs:
        print("No runs here. Start one: lab train spatial")
        return
    rows = [
        (
            str(run.directory),
            f"failed ({format_state(run, status)})" if status.state == "failed" else status.state,
            f"{status.step}/{run.config.settings.steps}",
            f"{run.config.created.astimezone():%b %d %H:%M}",
            format_settings(run.config.settings),
        )
        for run, status in runs
    ]
    print_text("\n".join(format_table(("run", "state", "step", "started", "model"), rows, "<<<<<")))


@runs_app.command(epilog="Example: lab runs show runs/spatial-1")
def show(name: RunName, as_json: Json = False) -> None:
    """Show a run's state, settings and validation."""
    from engine.runs.directory import open_run
    from lab_console.cli.jobs import show_run

    show_run(open_run(name), as_json)


@runs_app.command(epilog="Example: lab runs watch runs/spatial-1")
def watch(name: RunName, as_json: Json = False) -> None:
    """Follow a job until it ends. Ctrl-C ends the watching, not the job."""
    from engine.runs.directory import open_run
    from engine.runs.jobs import poll_statuses
    from lab_console.cli.jobs import show_run, show_training_progress

    run = open_run(name)
    show_training_progress(run, poll_statuses(run))
    show_run(run, as_json)


@runs_app.command(epilog="Example: lab runs stop runs/spatial-1")
def stop(name: RunName, as_json: Json = False) -> None:
    """Make a job save its work and end."""
    from engine.runs.directory import open_run
    from engine.runs.jobs import stop_job
    from lab_console.cli.jobs import show_run

    run = open_run(name)
    stop_job(run)
    show_run(run, as_json)


@runs_app.command(epilog="Example: lab runs resume runs/spatial-1 --detach")
def resume(
    name: RunName,
    detach: Annotated[bool, Option("--detach", help="Train in a process that outlives this login.")] = False,
    device: Annotated[str | None, Option(help="auto, cpu or cuda[:N]. By default, as the run began.")] = None,
    trust: Annotated[bool, Option("--trust", help="Run the Python files that the run names. Read them first.")] = False,
    as_json: Json = False,
) -> None:
    """Continue a stopped or dead run from its last saved step."""
    from engine.runs.directory import claim_run, open_run
    from lab_console.cli.jobs import check_device, train_detached, train_in_foreground

    run = open_run(name)
    device = device or run.config.device
    check_device(device)
    train = train_detached if detach else train_in_foreground
    train(run, claim_run(run, trust), device, as_json)


@runs_app.command(epilog="Example: lab runs export runs/spatial-1 --format tensorboard")
def export(
    name: RunName,
    output_path: Annotated[
        Path | None, Option("--out", help="A directory, or a new .csv file. By default the run directory.")
    ] = None,
    export_format: Annotated[ExportFormat | None, Option("--format", help="Write only this one.")] = None,
    as_json: Json = False,
) -> None:
    """Write a run's curves as CSV and as a TensorBoard event file."""
    from engine.files import expand_user
    from engine.runs.directory import open_run
    from engine.runs.export import export_curves
    from lab_console.cli.output import print_json

    formats = [export_format] if export_format else list(ExportFormat)
    paths = export_curves(open_run(name), output_path and expand_user(output_path), formats)
    if as_json:
        print_json(paths)
    else:
        print(*paths.values(), sep="\n")
