"""Running the tasks of studies, and storing their results."""

import json
from collections import defaultdict
from collections.abc import Generator, Iterable
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from engine.card import read_metadata
from engine.files import hash_file, write_atomic
from engine.results import EvaluationResult
from engine.studies.claims import find_studies
from engine.studies.store import (
    ARCHIVE_PREFIX,
    RESULTS_FILE,
    ResultEntry,
    ResultStore,
    get_archive_index,
    list_archives,
)
from engine.studies.study import Study
from engine.studies.tasks import (
    SHIPPED,
    EnvEvaluationTask,
    EvaluationTask,
    LearnedModel,
    ProbeTask,
    StudySize,
    StudyTask,
)
from engine.sweeps.cluster_settings import ClusterSettings
from engine.sweeps.store import TaskStore, make_foreign_file_error
from engine.sweeps.task import SweepTask

if TYPE_CHECKING:
    from engine.sweeps.executor import TaskResult


class StudySchedule:
    """The tasks of some studies in one directory, in the order in which the studies are given."""

    def __init__(self, studies: Iterable[Study], size: StudySize, directory: Path, cluster: ClusterSettings) -> None:
        self.size = size
        self.directory = directory
        self.cluster = cluster
        self.task_store = TaskStore(directory, cluster.device_type)
        self.study_tasks: dict[str, list[StudyTask]] = defaultdict(list)  # by key: recipes can differ in name alone
        sweep_tasks = {}
        for study_task, source in _resolve_tasks(studies, size).items():
            if isinstance(source, SweepTask):
                sweep_tasks[source.key] = source
                self.study_tasks[source.key].append(study_task)
        self.tasks = list(sweep_tasks.values())

    def estimate_pending_costs(self) -> dict[str, float]:
        """The CPU seconds to expect of each unfinished task, by key: what the shipped one took, scaled to the size."""
        shipped = ResultStore.read(SHIPPED)
        costs = {}
        for task in self.tasks:
            if not self.task_store.has_result(task):
                study_task = self.study_tasks[task.key][-1]
                episode_count = 0 if isinstance(study_task, LearnedModel) else study_task.episode_count
                scale = self.size.scale_count(episode_count) / episode_count if episode_count else 1
                costs[task.key] = scale * shipped[study_task].cpu_seconds if shipped.has_results([study_task]) else 1
        return costs

    def run(self) -> Generator["TaskResult"]:
        """Run the tasks. The store is updated before each is reported, so stopping loses nothing that is done."""
        from engine.sweeps.executor import run_tasks

        studies = find_studies((), self.size).values()
        sources = _resolve_tasks((study for study in studies if study.has_models(self.size)), self.size)
        self._check_model_paths(sources)
        store = None
        with closing(run_tasks(self.tasks, self.directory, self.cluster)) as results:
            for result in results:
                store = store or self._open_store(sources)  # only now is the directory locked
                if not (result.skipped or result.error):
                    key = self.task_store.get_key(result.task)
                    for study_task in self.study_tasks[result.task.key]:
                        _add_entry(store, study_task, key, result.path, result.cpu_seconds, result.child_cpu_seconds)
                    store.write()
                yield result

    def _get_key(self, source: SweepTask | str) -> str:
        return self.task_store.get_key(source) if isinstance(source, SweepTask) else hash_file(Path(source))[:20]

    def _get_result_path(self, source: SweepTask | str) -> Path:
        return self.task_store.get_path(source) if isinstance(source, SweepTask) else Path(source)

    def _check_model_paths(self, sources: dict[StudyTask, SweepTask | str]) -> None:
        """Refuse a file where a model would be stored, unless the store lists it or it is that very model."""
        store = ResultStore.read(self.directory / self.size.name)
        for task, source in sources.items():
            if isinstance(task, LearnedModel) and not store.has_results([task]):
                path = store.get_model_path(task)
                result_path = self._get_result_path(source)
                if path.exists() and not (result_path.exists() and hash_file(path) == hash_file(result_path)):
                    raise make_foreign_file_error(path)

    def _open_store(self, sources: dict[StudyTask, SweepTask | str]) -> ResultStore:
        """The store with every current result of any study. If it has others, it is archived first."""
        previous = ResultStore.read(self.directory / self.size.name)
        keys = {task.name: self._get_key(source) for task, source in sources.items()}
        current_entries = {name: entry for name, entry in previous.entries.items() if entry.key == keys.get(name)}
        if len(current_entries) < len(previous.entries):
            models = [task for task in sources if isinstance(task, LearnedModel)]
            stored_models = [model for model in models if previous.has_results([model])]
            _archive_store(previous, stored_models)
            for model in stored_models:
                if model.name not in current_entries:
                    previous.get_model_path(model).unlink(missing_ok=True)
        store = ResultStore(previous.directory, current_entries)
        store.directory.mkdir(exist_ok=True)
        cpu_times = {
            entry.key: (entry.cpu_seconds - entry.child_cpu_seconds, entry.child_cpu_seconds)
            for entry in current_entries.values()
        }
        for task, source in sources.items():
            is_model = isinstance(task, LearnedModel)
            if (is_model or not store.has_results([task])) and (path := self._get_result_path(source)).exists():
                _add_entry(store, task, keys[task.name], path, *cpu_times.get(keys[task.name], (0, 0)))
        store.write()
        return store


def _resolve_tasks(studies: Iterable[Study], size: StudySize) -> dict[StudyTask, SweepTask | str]:
    tasks = dict.fromkeys(task for study in studies for task in study.list_tasks())
    return {task: task.resolve(size) for task in tasks}


def _archive_store(store: ResultStore, models: Iterable[LearnedModel]) -> None:
    """Copy `store` and its `models` into a new archive, which appears whole or not at all."""
    root = store.directory.parent
    index = 1 + max(map(get_archive_index, list_archives(root)), default=0)
    with TemporaryDirectory(prefix=f".{ARCHIVE_PREFIX}", dir=root) as scratch:
        copy = Path(scratch, "archive", store.directory.name)
        copy.mkdir(parents=True)
        for path in (store.directory / RESULTS_FILE, *map(store.get_model_path, models)):
            if path.exists():
                write_atomic(copy / path.name, path.read_bytes())
        copy.parent.rename(root / f"{ARCHIVE_PREFIX}{index}")


def _add_entry(
    store: ResultStore, task: StudyTask, key: str, path: Path, own_seconds: float, child_seconds: float
) -> None:
    values: dict[str, Any] = {"name": task.name, "key": key}
    values |= {"cpu_seconds": round(own_seconds + child_seconds, 2), "child_cpu_seconds": round(child_seconds, 2)}
    if isinstance(task, EvaluationTask | EnvEvaluationTask):
        result = EvaluationResult.model_validate_json(path.read_bytes())
        values["about"] = result.model_dump(include={"digest", "device", "path", "planner"})
        values["about"] |= result.settings.model_dump(include={"measure", "grid", "walk", "seed"})
        if result.env_identity:
            values["about"]["env_identity"] = result.env_identity
            values["episodes"] = [(episode.steps, episode.reached) for episode in result.outcomes]
        else:
            values["trips"] = {
                room.name: [(episode.steps, episode.path_ratio) for episode in episodes]
                for room, episodes in result.group_by_room()
            }
    elif isinstance(task, ProbeTask):
        values["figures"] = json.loads(path.read_bytes())
    else:
        metadata = read_metadata(path)
        values["about"] = metadata.model_dump(mode="json", include={"training", "doors", "health", "adapted"})
        write_atomic(store.get_model_path(task), path.read_bytes())
    store.entries[task.name] = ResultEntry.parse(values)
