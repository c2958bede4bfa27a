"""A sweep's results as one table. Training seeds are pooled, and their range is given beside the interval."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from engine.card import CheckpointMetadata, read_metadata
from engine.files import write_atomic, write_new
from engine.results import EpisodeResult, EvaluationResult, compute_mean_path_ratio, get_layout_key
from engine.runs.export import serialize_csv
from engine.statistics import Rate
from engine.sweeps.grid import Sweep, SweepModel, Trial
from engine.sweeps.store import TaskStore, make_foreign_file_error
from engine.sweeps.task import SweepTask
from engine.world.room import standard_room

FORMAT = 1
JSON_FILE = "table.json"
CSV_FILE = "table.csv"
ALL_LOCATIONS = "all"


@dataclass(frozen=True)
class SweepRow:
    """One setting at one location. The field names are keys of `table.json` and of `--json`."""

    train: dict[str, Any]  # the model's name, or its settings as the file gives them
    eval: dict[str, Any]  # likewise, with measure and planner always named
    place: float | str | None  # a door, a room, an environment or ALL_LOCATIONS; None if nothing is evaluated
    familiarity: str | None  # the door's distribution shift
    privileged: bool
    reached: int
    trips: int
    interval: tuple[float, float] | None  # 95%, across episodes
    seeds: int  # trained models that the row pools
    seed_range: tuple[float, float] | None  # their lowest and highest success rate
    path_ratio: float | None
    failed_models: int  # those that failed validation
    missing: int  # tasks that left no result
    checkpoints: list[str]  # relative to the sweep's directory


def build_table(sweep: Sweep, store: TaskStore) -> list[SweepRow]:
    """The rows depend only on the sweep file and the stored results, not on the order in which tasks finished."""
    if not sweep.trials:
        return [_build_row(models, [], None, store) for models in _group_by(sweep.models, lambda model: model.labels)]
    rows = []
    for trials in _group_by(sweep.trials, lambda trial: (trial.model.labels, trial.labels)):
        groups = [(group[0].location, group) for group in _group_by(trials, lambda trial: trial.location)]
        if len(groups) > 1:
            groups.append((ALL_LOCATIONS, trials))
        rows += [_build_row([trial.model for trial in group], group, location, store) for location, group in groups]
    return rows


def _group_by[Item](items: Iterable[Item], get_label: Callable[[Item], object]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[repr(get_label(item))].append(item)
    return list(groups.values())


def _build_row(
    models: list[SweepModel], trials: list[Trial], location: float | str | None, store: TaskStore
) -> SweepRow:
    models_by_name = {_get_model_name(model, store): model for model in models}
    metadata = {name: value for name, model in models_by_name.items() if (value := _read_model_metadata(model, store))}
    distinct_trials = {trial.task.key: trial for trial in trials}.values()
    results = [
        (_get_model_name(trial.model, store), EvaluationResult.model_validate_json(path.read_bytes()))
        for trial in distinct_trials
        if (path := store.get_path(trial.task)).exists()
    ]
    episodes_by_model = _pool_episodes(results)
    episodes = [episode for model_episodes in episodes_by_model for episode in model_episodes]
    rates = [Rate.of(episode.reached for episode in model_episodes).fraction for model_episodes in episodes_by_model]
    success_count = sum(episode.reached for episode in episodes)
    # When the file leaves them out, the cost function and the planner follow the model, so seeds can differ in them.
    planning = {
        key: "/".join(sorted({getattr(result.settings, key) for _, result in results}))
        for key in ("measure", "planner")
    }
    distribution_shift = None
    if metadata and isinstance(location, float):
        walls = standard_room(location).walls
        distribution_shift = next(iter(metadata.values())).get_distribution_shift(location, walls)
    return SweepRow(
        train=models[0].labels,
        eval=planning | trials[0].labels if trials else {},
        place=location,
        familiarity=distribution_shift,
        privileged=any(result.privileged for _, result in results),
        reached=success_count,
        trips=len(episodes),
        interval=Rate(success_count, len(episodes)).interval if episodes else None,
        seeds=len(episodes_by_model if trials else metadata),
        seed_range=(min(rates), max(rates)) if len(rates) > 1 else None,
        path_ratio=compute_mean_path_ratio(episodes),
        failed_models=sum(value.health.failure is not None for value in metadata.values()),
        missing=len(distinct_trials) - len(results) if trials else len(models_by_name) - len(metadata),
        checkpoints=[name for name in metadata if isinstance(models_by_name[name].source, SweepTask)],
    )


def _pool_episodes(results: Iterable[tuple[str, EvaluationResult]]) -> list[list[EpisodeResult]]:
    """Each model's episodes. One that several results hold, under whatever names for its layout, counts once."""
    episodes_by_model: dict[str, dict[Hashable, EpisodeResult]] = defaultdict(dict)
    for model_name, result in results:
        for layout, episodes in result.group_by_room():
            layout_key = get_layout_key(layout)
            for episode in episodes:
                episodes_by_model[model_name].setdefault((layout_key, result.settings.seed, episode.number), episode)
    return [list(episodes.values()) for episodes in episodes_by_model.values()]


def _get_model_name(model: SweepModel, store: TaskStore) -> str:
    if isinstance(model.source, SweepTask):
        return str(store.get_path(model.source).relative_to(store.directory))
    return model.source


def _read_model_metadata(model: SweepModel, store: TaskStore) -> CheckpointMetadata | None:
    if isinstance(model.source, SweepTask) and (path := store.get_path(model.source)).exists():
        return read_metadata(path)
    return model.metadata


def check_table_is_replaceable(directory: Path) -> None:
    """Refuse a `table.json` that no sweep wrote, and a `table.csv` that is not exactly the same table."""
    json_path = directory / JSON_FILE
    csv_path = directory / CSV_FILE
    expected_csv = None
    if os.path.lexists(json_path):
        try:
            stored = json.loads(json_path.read_bytes())
            if stored.keys() == {"format", "rows"} and all("seed_range" in row for row in stored["rows"]):
                expected_csv = _serialize_rows(stored["rows"]) if stored["rows"] else None
        except (ValueError, TypeError, KeyError, AttributeError, OSError):
            pass
        if expected_csv is None:
            raise make_foreign_file_error(json_path)
    if os.path.lexists(csv_path) and not (csv_path.is_file() and csv_path.read_bytes() == expected_csv):
        raise make_foreign_file_error(csv_path)


def save_table(rows: list[SweepRow], store: TaskStore) -> None:
    """Write `table.json` and `table.csv`, in place of those of an earlier sweep."""
    content = to_json({"format": FORMAT, "rows": rows}, indent=1)
    json_path = store.directory / JSON_FILE
    csv_path = store.directory / CSV_FILE
    with store.lock():
        check_table_is_replaceable(store.directory)
        csv_path.unlink(missing_ok=True)  # first, so that a kill never leaves two files that disagree
        write_file = write_atomic if json_path.exists() else write_new
        write_file(json_path, content)
        write_new(csv_path, _serialize_rows(json.loads(content)["rows"]))


def _serialize_rows(rows: list[dict[str, Any]]) -> bytes:
    settings = dict.fromkeys((part, key) for part in ("train", "eval") for row in rows for key in row[part])
    return serialize_csv([_flatten_row(row, settings) for row in rows])


def _flatten_row(row: dict[str, Any], settings: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """One scalar per column."""
    columns = {f"{part}.{key}": row[part].get(key) for part, key in settings}
    for key, value in row.items():
        if key in ("interval", "seed_range"):
            columns[f"{key}_low"], columns[f"{key}_high"] = value or (None, None)
        elif key not in ("train", "eval"):
            columns[key] = value
    return {key: " ".join(map(str, value)) if isinstance(value, list) else value for key, value in columns.items()}
