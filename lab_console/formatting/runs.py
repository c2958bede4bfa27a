"""A run in words, for the command line and the Runs screen."""

import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from engine.card import format_model_name
from engine.envs.presets.catalog import PRESETS
from engine.errors import InputError
from engine.plugins import is_plugin
from engine.runs.directory import Run, RunStatus, format_code_files
from engine.runs.gpus import Gpu
from engine.settings import TrainSettings
from engine.trust import find_unconfirmed_code
from lab_console.formatting.curves import MetricRows, describe_term_changes
from lab_console.formatting.validation import describe_validation


def format_duration(seconds: float) -> str:
    """A duration in its two largest units, such as `3 min 20 s`."""
    minutes, remaining_seconds = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {remaining_seconds} s" if minutes else f"{remaining_seconds} s"


def format_settings(settings: TrainSettings) -> str:
    """The model, and each setting that differs from its default."""
    defaults = TrainSettings.parse(settings.model_dump(include={"model", "data", "env"})).model_dump()
    defaults |= {"data": None, "env": None}
    changed = {key: value for key, value in settings.model_dump(exclude={"steps"}).items() if value != defaults[key]}
    assignments = [f"{key}={format_setting(value)}" for key, value in changed.items()]
    return " ".join([format_setting(settings.model), *assignments])


def format_setting(value: object) -> str:
    """A setting's value as a user would type it. A path loses its directory."""
    if isinstance(value, tuple):
        return ",".join(map(format_setting, value))
    return f"{value:g}" if isinstance(value, float) else Path(str(value)).name


def format_state(run: Run, status: RunStatus) -> str:
    """The state in a word or two. Only an unfinished run has a percentage, and a failed one names its verdict."""
    if status.state == "failed":
        return (status.health.verdict if status.health else "diverged") or "rejected"
    if status.state == "done":
        return status.state
    state = "alarm" if status.alarm and status.state == "running" else status.state
    return f"{state} at {100 * status.step // run.config.settings.steps}%"


def describe_run(run: Run, status: RunStatus) -> dict[str, str]:
    """Labeled lines about the run's progress, and its validation once there is one."""
    rows = []
    with suppress(InputError):  # the status does not depend on the metrics
        rows = run.read_metrics()
    return describe_progress(run, status, rows) | (describe_validation(status.health) if status.health else {})


def describe_progress(run: Run, status: RunStatus, rows: MetricRows) -> dict[str, str]:
    """Labeled lines about the run's state, speed and losses. `rows` are its metrics."""
    state = "trained, but its check failed" if status.state == "failed" and status.health else status.state
    fields = {
        "state": f"{state}: {status.cause}" if status.cause else state,
        "model": format_settings(run.config.settings),
        "step": f"{status.step:,} of {run.config.settings.steps:,} in {format_duration(status.seconds)}",
    }
    if seconds_left := run.estimate_seconds_left(status):
        fields["step"] += f", {format_duration(seconds_left)} left"
    elif status.state in ("stopped", "dead"):
        fields["step"] += f", saved at {status.saved:,}"
    if status.collected:
        fields["collected"] = "{:,} of {:,} episodes".format(*status.collected)
    if status.device:
        fields["device"] = f"{status.device} on {status.host}"
        if rows and rows[-1]["seconds"]:
            fields["device"] += f", {rows[-1]['step'] / rows[-1]['seconds']:,.1f} steps/s"
        if status.gpu_memory_bytes:
            fields["device"] += f", {status.gpu_memory_bytes / 2**20:,.0f} MiB of GPU memory"
    if status.alarm and status.alarm != status.cause:
        fields["alarm"] = status.alarm
    if status.warnings:
        fields["warning"] = "; ".join(status.warnings)
    if losses := [f"{name}={value:.3g}" for name, value in status.losses.items() if value is not None]:
        fields["losses"] = " ".join(losses)
    if term_changes := describe_term_changes(rows):
        fields["total"] = term_changes
    return fields


def format_total_loss(losses: Mapping[str, float | None]) -> str:
    """The total, with the name of a stage or a late term that makes it incomparable with earlier totals."""
    terms = [name for name in losses if name != "total"]
    if not (total := losses.get("total")):
        return ""
    if len(terms) == 1:
        return f"{terms[0]} loss {total:.3g}"
    return f"loss {total:.3g}" + (" with time-similarity" if "time_similarity" in terms else "")


def suggest_command(run: Run, status: RunStatus) -> str:
    """The command to run next. One that would run unconfirmed code comes with a warning that names the files."""
    directory = str(run.directory)
    if status.state == "running":
        return shlex.join(["lab", "runs", "watch", directory])
    is_resumable = status.state in ("stopped", "dead")
    if not is_resumable and not run.model_path.exists():
        return shlex.join(["lab", "runs", "export", directory])
    architecture = run.config.settings.model
    try:
        if is_resumable:
            unconfirmed = run.find_unconfirmed_code()
        else:
            unconfirmed = find_unconfirmed_code(filter(is_plugin, [architecture]))
    except InputError as error:
        return f"restore the run's files: {error}"
    if is_resumable:
        command = shlex.join(["lab", "runs", "resume", directory, *(["--trust"] if unconfirmed else [])])
    else:
        command = _suggest_model_command(run, status)
    if unconfirmed:
        return f"this runs code that you have not confirmed, so first read {format_code_files(unconfirmed)}: {command}"
    return command


def _suggest_model_command(run: Run, status: RunStatus) -> str:
    settings = run.config.settings
    model_name = format_model_name(run.directory, settings.model)
    command = "tui" if status.state == "done" else "diagnose"
    if not settings.is_recorded or settings.env in PRESETS:  # a model remembers its preset
        return shlex.join(["lab", command, model_name])
    if settings.data:
        return f"{shlex.join(['lab', 'eval', model_name])} --env ENV, or in Python engine.Agent.load({model_name!r})"
    return f"{shlex.join(['lab', command, model_name])} --env ENV"


def format_gpu_usage(gpu: Gpu) -> str:
    """A GPU's utilization and free memory."""
    if gpu.free_bytes is None or gpu.total_bytes is None:
        return "use unknown"
    return f"{gpu.busy}% busy, {gpu.free_bytes / 2**30:.1f} of {gpu.total_bytes / 2**30:.0f} GiB free"
