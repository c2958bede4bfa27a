"""Saving, resuming and interrupting long work. Training and adaptation share this."""

import time
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Protocol, Self

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from engine.errors import InputError
from engine.files import write_atomic
from engine.runs.failures import is_out_of_memory


class Resumable(Protocol):
    """Work that can continue exactly from a copy of its state."""

    @property
    def step(self) -> int: ...

    def get_state(self) -> dict[str, Tensor]: ...

    def restore(self, state: dict[str, Tensor]) -> None: ...


class StateSaver:
    """A context that restores `work` from `path` on entry, and saves its last snapshot on any exit.

    An interrupt can land in the middle of an update, so only snapshots taken between two updates are saved.
    """

    def __init__(self, work: Resumable, path: Path, interval_seconds: float) -> None:
        self.work = work
        self.path = path
        self.interval_seconds = interval_seconds
        self.saved_step: int | None = None  # known once the state is restored
        self._saved_time = time.monotonic()
        self._snapshot: tuple[int, dict[str, Tensor]] | None = None

    def __enter__(self) -> Self:
        if self.path.exists():
            try:
                self.work.restore(load(self.path.read_bytes()))
            except (SafetensorError, KeyError, RuntimeError) as error:
                if is_out_of_memory(error):
                    raise
                raise InputError(f"{self.path} is damaged or fits another model: delete it to start again") from None
        self.saved_step = self.work.step
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, Exception):
            with suppress(OSError):  # the disk may be what failed, and the first error is the one to report
                self._save()
        else:
            self._save()

    def take_snapshot(self) -> None:
        """Copy the state, between two updates, and save it if `interval_seconds` have passed since the last save."""
        self._snapshot = (self.work.step, self.work.get_state())
        if time.monotonic() >= self._saved_time + self.interval_seconds:
            self._save()

    def _save(self) -> None:
        if self._snapshot is not None:
            step, state = self._snapshot
            write_atomic(self.path, save(state))
            self.saved_step = step
            self._saved_time = time.monotonic()
            self._snapshot = None
