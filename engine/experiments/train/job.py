"""Training into a run directory. Run as a module, this is the process of a detached job."""

import json
import math
import os
import sys
import time
from collections import Counter
from collections.abc import Collection, Generator, Iterator
from contextlib import closing, suppress
from pathlib import Path

import torch

from engine.devices import find_device
from engine.experiments.resumable import StateSaver
from engine.experiments.train.factory import collect_training_data, make_trainer
from engine.experiments.train.protocol import LOG_INTERVAL, NAN_LOSS_ALARM, TrainerProtocol
from engine.files import hash_file, write_atomic
from engine.models.checkpoint import has_finite_weights, serialize_checkpoint
from engine.plugins import is_plugin, list_files_read_by_plugins
from engine.runs.code_record import read_code_record, write_code_record
from engine.runs.directory import Run, RunStatus, check_run_code, open_run
from engine.runs.failures import format_error
from engine.runs.jobs import lower_priority, treat_signals_as_interrupts, wait_for_parent

REPORT_SECONDS = 0.25
SAVE_SECONDS = 5
MAX_METRIC_ROWS = 2000
RESERVED_COLUMNS = ("step", "seconds", "total")


class TrainingJob:
    """One process's share of a run. The caller holds the directory's lock."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.status = run.read_status()
        self.saver: StateSaver | None = None

    def train(self, trainer: TrainerProtocol | None, device: str) -> Generator[RunStatus]:
        """Continue from the last saved step. However this ends, the directory records it and keeps the work."""
        try:
            if trainer is None:
                check_run_code(self.run)
            self.status = self.run.set_owner_pid(os.getpid())
            if trainer is None:
                yield from self._collect_dataset()
                if self.status.state == "stopped":
                    return
                trainer = make_trainer(self.run.config.settings, find_device(device), self.run.data_directory)
            self.saver = StateSaver(trainer, self.run.state_path, SAVE_SECONDS)
            with self.saver:
                yield self._rewind_metrics(trainer)
                yield from self._run_steps(trainer, self.saver)
            if self.status.alarm == NAN_LOSS_ALARM:
                yield self._update_status(state="failed", cause=NAN_LOSS_ALARM)
            elif trainer.step < trainer.settings.steps:
                yield self._end_unfinished(state="stopped")
            else:
                yield self._finish(trainer)
        except (KeyboardInterrupt, GeneratorExit):
            if self.status.state == "running":
                self._end_unfinished(state="stopped")
            raise
        except Exception as error:
            with suppress(OSError):  # the disk may be what failed
                self._end_unfinished(state="dead", cause=format_error(error))
            raise

    def _collect_dataset(self) -> Iterator[RunStatus]:
        with closing(collect_training_data(self.run.config.settings, self.run.data_directory)) as updates:
            for progress in updates:
                yield self._update_status(collected=(progress.episodes_done, progress.episode_count))
                if self.run.stop_request_path.exists():
                    yield self._end_unfinished(state="stopped")
                    return

    def _rewind_metrics(self, trainer: TrainerProtocol) -> RunStatus:
        """Drop the rows of steps that were logged but not saved."""
        rows = [row for row in self.run.read_metrics() if row["step"] <= trainer.step]
        write_atomic(self.run.metrics_path, b"".join(map(_serialize_row, rows)))
        seconds = rows[-1]["seconds"] if rows else 0
        return self._update_status(
            step=trainer.step,
            seconds=seconds,
            alarm=None,
            collected=None,
            device=str(trainer.device),
            warnings=tuple(trainer.warnings),
        )

    def _run_steps(self, trainer: TrainerProtocol, saver: StateSaver) -> Iterator[RunStatus]:
        settings = trainer.settings
        row_interval = LOG_INTERVAL * math.ceil(settings.steps / LOG_INTERVAL / MAX_METRIC_ROWS)
        reported_time = time.monotonic()
        start_time = reported_time - self.status.seconds
        pending_rows = b""
        for record in trainer.run():
            now = time.monotonic()
            has_diverged = record.alarm == NAN_LOSS_ALARM
            is_last = has_diverged or record.step == settings.steps
            labels = label_loss_terms(record.losses, settings.get_loss_weights())
            losses = {labels[name]: value if math.isfinite(value) else None for name, value in record.losses.items()}
            if is_last or record.step % row_interval == 0:
                pending_rows += _serialize_row({"step": record.step, "seconds": round(now - start_time, 3)} | losses)
            if not is_last and now < reported_time + REPORT_SECONDS:
                continue
            with self.run.metrics_path.open("ab") as file:
                file.write(pending_rows)
            pending_rows = b""
            reported_time = now
            if not has_diverged:
                self._record_dynamic_imports()
                saver.take_snapshot()
            yield self._update_status(
                step=record.step,
                seconds=now - start_time,
                losses=losses,
                alarm=record.alarm,
                gpu_memory_bytes=_get_peak_gpu_memory(trainer.device),
            )
            if self.run.stop_request_path.exists():
                return

    def _record_dynamic_imports(self) -> None:
        """Add to the code record the modules that plug-ins have imported under computed names."""
        settings = self.run.config.settings
        names = [name for name in (settings.model, *settings.losses) if is_plugin(name)]
        if names and (recorded := read_code_record(self.run.code_record_path)) is not None:
            paths = {path for path in list_files_read_by_plugins(names) if path.suffix == ".py"} - recorded.keys()
            if paths:
                write_code_record(self.run.code_record_path, recorded | {path: hash_file(path) for path in paths})

    def _finish(self, trainer: TrainerProtocol) -> RunStatus:
        """A model that fails validation is saved too, so that it can be diagnosed. Its metadata says so."""
        checkpoint = trainer.finish(str(self.run.directory))
        health = checkpoint.metadata.health
        if has_finite_weights(checkpoint.model):
            write_atomic(self.run.model_path, serialize_checkpoint(checkpoint))
        return self._update_status(state="failed" if health.failure else "done", cause=health.failure, health=health)

    def _end_unfinished(self, **changes: object) -> RunStatus:
        return self._update_status(step=self._get_saved_step(), **changes)

    def _get_saved_step(self) -> int:
        return self.status.saved if self.saver is None or self.saver.saved_step is None else self.saver.saved_step

    def _update_status(self, **changes: object) -> RunStatus:
        status = self.status.model_copy(update=changes | {"saved": self._get_saved_step()})
        self.run.write_status(status)
        self.status = status
        return status


def label_loss_terms(names: Collection[str], built_in_names: Collection[str]) -> dict[str, str]:
    """A distinct label for each term. A plug-in's is the shortest of `Name`, `file.py:Name` and its full path."""
    labels = {name: name for name in names}
    taken = {*RESERVED_COLUMNS, *built_in_names, *names}
    candidates = {name: (name.rpartition(":")[2], Path(name).name) for name in names if is_plugin(name)}
    counts = Counter(label for options in candidates.values() for label in options)
    for name, options in candidates.items():
        labels[name] = next((label for label in options if counts[label] == 1 and label not in taken), name)
    return labels


def _get_peak_gpu_memory(device: torch.device) -> int | None:
    """The allocator's counter, in bytes. Reading it does not synchronize with the device."""
    return torch.cuda.max_memory_reserved(device) if device.type == "cuda" else None


def _serialize_row(row: dict[str, float | None]) -> bytes:
    return json.dumps(row).encode() + b"\n"


def _run_detached(directory: str, device: str) -> None:
    lower_priority()
    wait_for_parent()
    with treat_signals_as_interrupts(), suppress(KeyboardInterrupt):
        for _ in TrainingJob(open_run(directory)).train(None, device):
            pass


if __name__ == "__main__":
    _run_detached(*sys.argv[1:])
