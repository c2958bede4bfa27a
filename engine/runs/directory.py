"""A run directory: one training, written by one job and read by any process."""

import json
import os
import shlex
import socket
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, Literal

from pydantic import Field

from engine import __version__
from engine.card import MODEL_FILE, RUN_FILE, ValidationMetrics, format_model_name, parse_model_name
from engine.errors import InputError, make_unknown_name_error
from engine.files import TEMPORARY_NAME, expand_user, remove_temporary_files, write_atomic, write_new
from engine.plugins import is_plugin
from engine.results import read_stored_bytes
from engine.runs.code_record import find_changed_files, merge_digests, read_code_record, write_code_record
from engine.runs.failures import format_error
from engine.runs.lock import LOCK_FILE, is_locked, lock_directory
from engine.runs.preflight import check_files, list_code_names, resolve_paths
from engine.schema import Schema, parse_stored_json
from engine.settings import TrainSettings
from engine.trust import (
    CodeIdentity,
    UntrustedCodeError,
    add_token,
    confirm_code,
    find_unconfirmed_code,
    has_token,
    identify_code,
    make_token,
)

FORMAT = 2
RUNS_DIRECTORY = Path("runs")
MAX_SEARCH_DEPTH = 2  # levels below the root in which runs are listed

RunState = Literal["running", "stopped", "dead", "failed", "done"]


class RunConfig(Schema):
    """`run.json`: what was requested. It never changes."""

    format: int = FORMAT
    version: str = __version__
    created: datetime
    settings: TrainSettings
    device: str
    recordings: str | None = None  # the fingerprint of the dataset, environment or room


class RunStatus(Schema):
    """`status.json`: the job's progress."""

    format: int = FORMAT
    state: RunState = "running"
    step: int = 0
    saved: int = 0  # the step that a resumed job starts from
    seconds: float = 0  # spent on the steps so far
    losses: Mapping[str, float | None] = Field(default_factory=dict)
    alarm: str | None = None  # a sign of collapse or divergence during training
    cause: str | None = None  # why the model failed or the job died
    health: ValidationMetrics | None = None
    collected: tuple[int, int] | None = None  # episodes done and in all, while the job collects its dataset
    warnings: tuple[str, ...] = ()  # about the training data
    host: str = ""
    pid: int | None = None
    device: str = ""
    gpu_memory_bytes: int | None = None  # the peak that the job's allocator has reserved


@dataclass(frozen=True)
class Run:
    """A run directory with its configuration."""

    directory: Path
    config: RunConfig

    @property
    def model_path(self) -> Path:
        return self.directory / MODEL_FILE

    @property
    def state_path(self) -> Path:
        return self.directory / "state.safetensors"

    @property
    def status_path(self) -> Path:
        return self.directory / "status.json"

    @property
    def metrics_path(self) -> Path:
        return self.directory / "metrics.jsonl"

    @property
    def code_record_path(self) -> Path:
        return self.directory / "code.json"

    @property
    def data_directory(self) -> Path:
        return self.directory / "data"

    @property
    def log_path(self) -> Path:
        return self.directory / "log.txt"

    @property
    def stop_request_path(self) -> Path:
        return self.directory / "stop"

    @property
    def model_name(self) -> str:
        """The run as a MODEL. It includes a plug-in architecture only if the user has confirmed that code."""
        architecture = self.config.settings.model
        with suppress(InputError):  # the file is missing
            if is_plugin(architecture) and not find_unconfirmed_code([architecture]):
                return format_model_name(self.directory, architecture)
        return format_model_name(self.directory)

    def find_unconfirmed_code(self) -> list[CodeIdentity]:
        """The code that `run.json` names and that this user has neither named nor confirmed. This runs none of it."""
        return find_unconfirmed_code(list_code_names(self.config.settings))

    def get_status(self) -> RunStatus:
        """The current status. The lock, not `status.json`, determines whether the job is alive."""
        was_locked = is_locked(self.directory)
        status = self.read_status()
        if status.state in ("done", "failed"):
            return status
        if was_locked or is_locked(self.directory):
            return status.model_copy(update={"state": "running", "cause": None})
        return status.model_copy(update={"state": "dead"}) if status.state == "running" else status

    def read_status(self) -> RunStatus:
        """The content of `status.json`, which a killed job leaves at `running`."""
        if not self.status_path.exists():
            return RunStatus()
        return parse_stored_json(RunStatus, read_stored_bytes(self.status_path), self.status_path, "a run's status")

    def write_status(self, status: RunStatus) -> None:
        write_atomic(self.status_path, status.model_copy(update={"format": FORMAT}).model_dump_json(indent=1).encode())

    def set_owner_pid(self, pid: int) -> RunStatus:
        """Record the process that holds the lock from now on."""
        owner = {"state": "running", "cause": None, "host": socket.gethostname(), "pid": pid}
        status = self.read_status().model_copy(update=owner)
        self.write_status(status)
        return status

    def estimate_seconds_left(self, status: RunStatus) -> float | None:
        if status.state != "running" or not status.step:
            return None
        return status.seconds / status.step * (self.config.settings.steps - status.step)

    def read_metrics(self) -> list[dict[str, Any]]:
        """One row per logged step. A half-written last line is left out."""
        lines = self.metrics_path.read_bytes().split(b"\n")[:-1] if self.metrics_path.exists() else []
        try:
            return json.loads(b"[" + b",".join(lines) + b"]")
        except ValueError:
            raise InputError(f"{self.metrics_path} is damaged: each line must be one JSON object") from None


def create_run(settings: TrainSettings, device: str, directory: Path | None = None) -> tuple[Run, BinaryIO]:
    """A new run and its lock, by default in the next free runs/MODEL-N.

    `settings` must come from the user: the code that they name runs, and counts as confirmed from now on.
    """
    settings = settings.copy_with(**resolve_paths(settings.model_dump(), Path()))
    code = [identify_code(name) for name in list_code_names(settings)]
    config = RunConfig(created=datetime.now(UTC), settings=settings, device=device, recordings=check_files(settings))
    if directory is None:
        directory = _create_next_directory(settings)
    check_directory_is_empty(directory)
    directory.mkdir(parents=True, exist_ok=True)
    run = Run(directory, config)
    lock = lock_directory(directory)
    try:
        check_directory_is_empty(directory)  # another command may have been faster
        write_new(directory / RUN_FILE, config.model_dump_json(indent=1).encode())
        if code:
            confirm_code(code)
            add_token(_make_creator_token(run))
            write_code_record(run.code_record_path, merge_digests(code))
    except BaseException:
        lock.close()
        raise
    return run, lock


def iter_default_directories(settings: TrainSettings) -> Iterator[Path]:
    """runs/MODEL-1, runs/MODEL-2 and so on. A new run takes the first that does not exist."""
    prefix = Path(settings.model.rpartition(":")[2]).name
    return (RUNS_DIRECTORY / f"{prefix}-{index}" for index in count(1))


def _create_next_directory(settings: TrainSettings) -> Path:
    RUNS_DIRECTORY.mkdir(exist_ok=True)
    for directory in iter_default_directories(settings):
        with suppress(FileExistsError):
            directory.mkdir()
            break
    return directory


def _make_creator_token(run: Run) -> str:
    settings = run.config.settings
    return make_token("run", run.config.created.isoformat(), settings.model, settings.losses, settings.env)


def check_directory_is_empty(directory: Path) -> None:
    """Refuse a `directory` that holds anything but what an aborted `create_run` leaves."""
    if (directory / RUN_FILE).exists():
        raise InputError(f"{directory} already holds a run: choose another directory, or use `lab runs resume`")
    names = [path.name for path in directory.iterdir()] if directory.exists() else []
    if any(name != LOCK_FILE and not TEMPORARY_NAME.fullmatch(name) for name in names):
        raise InputError(f"{directory} is not empty: a run needs a directory of its own")


def claim_run(run: Run, trust: bool = False) -> BinaryIO:
    """Lock an unfinished run so that it can resume. With `trust`, the user confirms the code that it names."""
    lock = lock_directory(run.directory)
    try:
        if (state := run.read_status().state) in ("done", "failed"):
            raise InputError(f"{run.directory} has finished ({state}): there is nothing to resume")
        check_run_code(run, trust)
        settings = run.config.settings
        if check_files(settings) != run.config.recordings:
            source = settings.data or settings.env or settings.room
            raise InputError(f"{source} has changed since {run.directory} began: restore it, or start a new run")
        run.stop_request_path.unlink(missing_ok=True)
        remove_temporary_files(run.directory)
    except BaseException:
        lock.close()
        raise
    return lock


def check_run_code(run: Run, trust: bool = False) -> None:
    """Refuse code that differs from what the run was trained with, or that this user has not confirmed."""
    code = [identify_code(name) for name in list_code_names(run.config.settings)]
    if not code:
        return
    digests = merge_digests(code)
    recorded = read_code_record(run.code_record_path)
    if run.read_status().cause and not run.state_path.exists():
        # An error ended the job before its first save, so a fix mixes nothing. Its creator has named these files.
        recorded = None
        trust = trust or has_token(_make_creator_token(run))
    if recorded is not None and (changed_paths := find_changed_files(recorded, digests)):
        raise InputError(f"{changed_paths[0]} has changed since {run.directory} began: restore it, or start a new run")
    if trust:
        confirm_code(code)
    elif unconfirmed := [identity for identity in code if not has_token(identity.token)]:
        command = shlex.join(["lab", "runs", "resume", str(run.directory), "--trust"])
        raise UntrustedCodeError(
            f"{run.directory} would run code that you have not confirmed: {format_code_files(unconfirmed)}. "
            f"Read it, and if you trust it: {command}"
        )
    if recorded is None:
        write_code_record(run.code_record_path, digests)


def format_code_files(code: list[CodeIdentity]) -> str:
    """The files of `code` as a list in one line, with control characters escaped."""
    names = dict.fromkeys(str(name) for identity in code for name in (identity.location, *identity.files))
    return ", ".join(name if name.isprintable() else repr(name) for name in names)


def open_run(name: str | Path) -> Run:
    """Open a run directory, or the run of that name in runs/."""
    for directory in (expand_user(name), RUNS_DIRECTORY / name):
        if (path := directory / RUN_FILE).is_file():
            if parse_model_name(str(directory))[1]:
                raise InputError(f"rename {directory}: as a MODEL, its name would run the file after the @")
            return Run(directory, parse_stored_json(RunConfig, read_stored_bytes(path), path, "a run's settings"))
    known_names = [str(directory) for directory in iter_run_directories(Path())]
    if Path(name).exists() or not known_names:
        raise InputError(f"{name} is not a run directory: it holds no {RUN_FILE}")
    raise make_unknown_name_error("run", str(name), known_names[:20])


def find_runs(root: Path) -> tuple[list[tuple[Run, RunStatus]], list[str]]:
    """The runs in `root`, newest first, and an error message for each that cannot be read."""
    runs = []
    errors = []
    for directory in iter_run_directories(root):
        try:
            run = open_run(directory)
            runs.append((run, run.get_status()))
        except (InputError, OSError) as error:
            errors.append(format_error(error))
    return sorted(runs, key=lambda entry: entry[0].config.created.timestamp(), reverse=True), errors


def iter_run_directories(root: Path) -> Iterator[Path]:
    """The run directories in `root`, down to `MAX_SEARCH_DEPTH` levels below it."""
    for directory, subdirectories, file_names in os.walk(root):
        if RUN_FILE in file_names:
            yield Path(directory)
        if len(Path(directory).parts) - len(root.parts) >= MAX_SEARCH_DEPTH:
            subdirectories.clear()
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
