"""The stored results of study tasks: a directory with a line of JSON for each task, and the models beside it."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from engine import __version__
from engine.card import format_bundled_name
from engine.files import write_atomic
from engine.results import read_stored_bytes
from engine.runs.directory import RUNS_DIRECTORY
from engine.schema import Schema, parse_stored_json
from engine.studies.tasks import Baseline, StudyModel, StudyTask, TrainedModel
from engine.sweeps.model_tasks import CHECKPOINT_SUFFIX

FORMAT = 1
RESULTS_FILE = "measured.jsonl"
STUDIES_DIRECTORY = RUNS_DIRECTORY / "studies"  # holds the task results, and a result store for each size
ARCHIVE_PREFIX = "earlier-"  # earlier-1/full holds what full/ held before the code or the device changed


class ResultEntry(Schema):
    """One line of `measured.jsonl`."""

    format: int = FORMAT
    version: str = __version__
    name: str
    key: str  # of the sweep task that did the work
    cpu_seconds: float
    child_cpu_seconds: float = 0  # the part of `cpu_seconds` in other processes: mostly simulation and rendering
    about: dict[str, Any] = Field({})  # a model's metadata, or all that is needed to repeat an evaluation
    trips: dict[str, list[tuple[int, float | None]]] = Field({})  # by room: steps, and the path ratio of a success
    episodes: list[tuple[int, bool]] = Field([])  # in an outside environment: steps and success
    figures: dict[str, float | None] = Field({})  # a probe's metrics


@dataclass(frozen=True, eq=False)
class ResultStore:
    """The entries of one directory, by task name."""

    directory: Path
    entries: dict[str, ResultEntry]

    @classmethod
    def read(cls, directory: Path) -> Self:
        """The store in `directory`, which is empty if there is none."""
        path = directory / RESULTS_FILE
        lines = read_stored_bytes(path).splitlines() if path.exists() else []
        entries = [parse_stored_json(ResultEntry, line, path, "a record of studies") for line in lines if line.strip()]
        return cls(directory, {entry.name: entry for entry in entries})

    def write(self) -> None:
        lines = (f"{self.entries[name].model_dump_json()}\n" for name in sorted(self.entries))
        write_atomic(self.directory / RESULTS_FILE, "".join(lines).encode())

    def __getitem__(self, task: StudyTask) -> ResultEntry:
        return self.entries[task.name]

    def has_results(self, tasks: Iterable[StudyTask]) -> bool:
        return all(task.name in self.entries for task in tasks)

    def is_outdated(self, task: StudyTask) -> bool:
        """Whether `task` is a stored model that was trained with other settings than its recipe has."""
        if not (isinstance(task, TrainedModel) and task.name in self.entries):
            return False
        return not task.matches_recipe(self[task].about["training"])

    def sum_cpu_seconds(self, tasks: Iterable[StudyTask]) -> float:
        """The CPU time of `tasks`. Work that has two names counts once."""
        return sum({self[task].key: self[task].cpu_seconds for task in tasks}.values())

    def get_model_path(self, model: StudyModel) -> Path:
        return self.directory / f"{model.name}{CHECKPOINT_SUFFIX}"

    def get_model_name(self, model: StudyModel) -> str:
        """The stored `model` as a MODEL."""
        return format_bundled_name(model.name) if isinstance(model, Baseline) else str(self.get_model_path(model))


def list_archives(root: Path) -> list[Path]:
    """The archives in the studies' directory `root`, oldest first."""
    paths = [path for path in root.glob(f"{ARCHIVE_PREFIX}*") if path.name.removeprefix(ARCHIVE_PREFIX).isdecimal()]
    return sorted(paths, key=get_archive_index)


def get_archive_index(path: Path) -> int:
    """The N of the archive `earlier-N`."""
    return int(path.name.removeprefix(ARCHIVE_PREFIX))
