"""The results of finished tasks, in the `cells/` of a sweep's or the studies' directory."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from engine.card import RUN_FILE
from engine.errors import InputError
from engine.files import remove_temporary_files, write_atomic
from engine.runs.lock import LOCK_FILE, lock_directory
from engine.sweeps.fingerprints import has_fingerprint
from engine.sweeps.task import SweepTask

RESULTS_DIRECTORY = "cells"
LOG_FILE = "workers.log"
READS_SUFFIX = ".reads"  # beside a result: the user's files that its plug-ins turned out to read, with fingerprints


@dataclass(frozen=True)
class TaskStore:
    """The results in `directory` that were computed on devices of one type."""

    directory: Path
    device_type: str

    def get_key(self, task: SweepTask) -> str:
        return sha256(f"{task.key} {self.device_type}".encode()).hexdigest()[:20]

    def get_path(self, task: SweepTask) -> Path:
        """Where the result is, once the task has finished."""
        return self.directory / RESULTS_DIRECTORY / f"{self.get_key(task)}{task.suffix}"

    def has_result(self, task: SweepTask) -> bool:
        """Whether there is a result, and nothing that it was computed from has changed or gone."""
        if not self.get_path(task).exists() or not all(map(self.has_result, task.dependencies)):
            return False
        return all(has_fingerprint(Path(path), fingerprint) for path, fingerprint in self._load_reads(task).items())

    def save_result(self, task: SweepTask, result: bytes, reads: Mapping[str, str]) -> None:
        """Store `result`. It stays valid while the files in `reads`, and those of its dependencies, are unchanged."""
        all_reads = dict(reads)
        for dependency in task.dependencies:
            all_reads |= self._load_reads(dependency)
        if all_reads:
            write_atomic(self._get_reads_path(task), json.dumps(all_reads).encode())
        write_atomic(self.get_path(task), result)

    def remove_result(self, task: SweepTask) -> None:
        """Delete an out-of-date result, if there is one."""
        self.get_path(task).unlink(missing_ok=True)
        self._get_reads_path(task).unlink(missing_ok=True)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Create the directory if need be, and keep other commands out of it."""
        self._check_ownership()
        (self.directory / RESULTS_DIRECTORY).mkdir(parents=True, exist_ok=True)
        with lock_directory(self.directory):
            remove_temporary_files(self.directory / RESULTS_DIRECTORY)
            yield

    def _check_ownership(self) -> None:
        """Results have names that no user chooses, and the lock is never written. Only the log could be a user's."""
        if (self.directory / RUN_FILE).exists():
            raise InputError(f"{self.directory} holds a training run: choose another directory")
        is_in_use = (self.directory / LOCK_FILE).is_file() and (self.directory / RESULTS_DIRECTORY).is_dir()
        if os.path.lexists(self.directory / LOG_FILE) and not is_in_use:
            raise make_foreign_file_error(self.directory / LOG_FILE)

    def _get_reads_path(self, task: SweepTask) -> Path:
        return self.get_path(task).with_suffix(READS_SUFFIX)

    def _load_reads(self, task: SweepTask) -> dict[str, str]:
        path = self._get_reads_path(task)
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (ValueError, TypeError):
            raise InputError(f"{path} is damaged: delete it and {self.get_path(task).name}") from None


def make_foreign_file_error(path: Path) -> InputError:
    """The error for a user's file at a path that the lab would write."""
    return InputError(f"{path} exists already and is not as the lab wrote it: move it, or choose another --out")
