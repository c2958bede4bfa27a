"""What `lab train` and `lab runs` share: starting a job, following it, and reporting on its run."""

import shlex
from collections.abc import Iterable
from contextlib import closing
from typing import TYPE_CHECKING, Any, BinaryIO

import typer

from engine.errors import InputError
from engine.runs.directory import Run, RunStatus
from engine.runs.failures import find_plugin_location, format_error, is_out_of_memory, is_user_error
from engine.runs.jobs import start_detached_job, treat_signals_as_interrupts
from lab_console.cli.output import EXIT_INTERRUPTED, get_console, print_json, show_progress
from lab_console.cli.wrapping import print_text
from lab_console.formatting.runs import describe_run, format_total_loss, suggest_command
from lab_console.formatting.tables import format_table

if TYPE_CHECKING:
    from engine.experiments.train.protocol import TrainerProtocol


def check_device(device: str) -> None:
    """Refuse a device that is absent, without loading torch for those that are always present."""
    if device not in ("auto", "cpu"):
        from engine.devices import find_device

        find_device(device)


def train_detached(run: Run, lock: BinaryIO, device: str, as_json: bool) -> None:
    """Start the run's job in a process of its own, and say how to follow it."""
    start_detached_job(run, lock, device)
    if as_json:
        print_json(build_run_record(run))
    else:
        print_text(f"{run.directory} is training in process {run.get_status().pid}, and goes on after you log out.")
        print_text(f"Follow it: {shlex.join(['lab', 'runs', 'watch', str(run.directory)])}")


def train_in_foreground(
    run: Run, lock: BinaryIO, device: str, as_json: bool, trainer: "TrainerProtocol | None" = None
) -> None:
    """Train in this process. Exits with 1 if training left no model, and with 130 if it was interrupted."""
    from engine.experiments.train.job import TrainingJob

    try:
        with lock, treat_signals_as_interrupts(), closing(TrainingJob(run).train(trainer, device)) as statuses:
            show_training_progress(run, statuses)
    except KeyboardInterrupt:
        show_run(run, as_json)
        raise typer.Exit(EXIT_INTERRUPTED) from None
    except Exception as error:
        if isinstance(error, BrokenPipeError | InputError) or not is_user_error(error):
            raise
        raise InputError(_add_recovery_advice(run, error)) from None
    show_run(run, as_json)
    if run.get_status().state == "failed" and not run.model_path.exists():
        raise typer.Exit(1)


def _add_recovery_advice(run: Run, error: Exception) -> str:
    if is_out_of_memory(error):
        return format_error(error)
    if find_plugin_location(error) and not isinstance(error, OSError) and run.state_path.exists():
        return f"{format_error(error)}. After a fix, start a new run: {run.directory} was trained with this code"
    return f"{format_error(error)}. Mend that, then: {suggest_command(run, run.get_status())}"


def show_training_progress(run: Run, statuses: Iterable[RunStatus]) -> None:
    """Consume `statuses` under a progress bar. If stderr is no terminal, print a line for each tenth instead."""
    step_count = run.config.settings.steps
    console = get_console(stderr=True)
    with show_progress(str(run.directory), step_count, run.get_status().saved) as update:
        printed_tenths = 0
        printed_warnings: tuple[str, ...] = ()
        for status in statuses:
            if status.warnings != printed_warnings:
                printed_warnings = status.warnings
                for warning in status.warnings:
                    print_text(f"lab: warning: {warning}", stderr=True)
            note = _format_progress_note(status, step_count)
            update(completed=status.step, note=note)
            tenths = 10 * status.step // step_count
            if not console.is_terminal and tenths > printed_tenths:
                seconds_left = run.estimate_seconds_left(status) or 0
                line = f"{run.directory}: step {status.step} of {step_count}, {seconds_left:.0f} s left, {note}"
                console.print(line, soft_wrap=True)
            printed_tenths = tenths


def _format_progress_note(status: RunStatus, step_count: int) -> str:
    if status.collected:
        return "collecting: {} of {} episodes".format(*status.collected)
    if status.step == step_count:
        return "validating"
    return status.alarm or format_total_loss(status.losses)


def build_run_record(run: Run) -> dict[str, Any]:
    """The run as `--json` prints it."""
    status = run.get_status()
    record = {
        "run": run.directory,
        "steps": run.config.settings.steps,
        "seconds_left": run.estimate_seconds_left(status),
        "checkpoint": run.model_path if run.model_path.exists() else None,
        "planning": status.health.get_default_planning()._asdict() if status.health else None,
    }
    return record | run.config.model_dump(exclude={"device"}) | status.model_dump()


def show_run(run: Run, as_json: bool) -> None:
    """Print the run's state, its validation, and the command to run next."""
    if as_json:
        print_json(build_run_record(run))
        return
    status = run.get_status()
    fields = describe_run(run, status) | {"next": suggest_command(run, status)}
    print_text("\n".join(format_table(("run", str(run.directory)), fields.items(), "<<")))
