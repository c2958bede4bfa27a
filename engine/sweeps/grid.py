"""A sweep file, expanded into its grid of tasks. Every list in it is an axis."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from engine.card import (
    BUNDLED_PREFIX,
    SIMULATOR,
    CheckpointMetadata,
    find_checkpoint,
    format_model_name,
    is_simulator,
    parse_model_name,
    read_metadata,
)
from engine.envs.presets.catalog import PRESETS
from engine.envs.spec import resolve_env
from engine.errors import InputError
from engine.files import read_toml
from engine.plugins import is_plugin, load_plugin
from engine.results import resolve_rooms
from engine.runs.preflight import check_files, resolve_paths
from engine.schema import Schema
from engine.settings import EvalSettings, Names, TrainSettings
from engine.sweeps.model_tasks import make_eval_task, make_train_task
from engine.sweeps.task import SweepTask
from engine.world.room import NINE_DOORS

MAX_TASKS = 10_000
LIST_KEYS = ("doors", "losses", "ignore_checks")  # a training takes a list of each, so only a list of lists is an axis
LOCATION_KEYS = ("doors", "rooms", "env")  # together one axis of an evaluation
NO_ENVIRONMENT = "a model of recorded data cannot be evaluated in our rooms: set `env` in [eval], or pass --env"

Table = dict[str, Any]
Tables = Annotated[tuple[Table, ...], BeforeValidator(lambda value: [value] if isinstance(value, dict) else value)]
type Axes = dict[str, list[Any]]


class SweepFile(Schema):
    """The top-level keys of a sweep file."""

    format: Literal[1] = 1
    models: Names = ()  # that exist already
    train: Tables = ()
    eval: Tables = ()


@dataclass(frozen=True)
class SweepModel:
    """A model of the sweep."""

    labels: Table  # its settings as the file gives them, without the seed
    source: SweepTask | str  # the task that trains it, or its name as a MODEL
    metadata: CheckpointMetadata | None = None  # of a checkpoint that exists already
    is_recorded: bool = False  # trained on a dataset or an outside environment
    env: tuple[str, str] | None = None  # the environment that it was trained in: as written, and resolved
    training: TrainSettings | None = None  # of a model that the sweep trains


@dataclass(frozen=True)
class Trial:
    """One model at one location, with one cost function and planner."""

    model: SweepModel
    labels: Table
    location: float | str  # a door, a room or an environment, as the file gives it
    settings: EvalSettings
    task: SweepTask


@dataclass(frozen=True)
class Sweep:
    """The models and evaluations of a sweep file."""

    models: list[SweepModel]
    trials: list[Trial]

    @property
    def tasks(self) -> list[SweepTask]:
        """Trainings first: they are the longest, so no worker is left with one at the end."""
        trainings = [model.source for model in self.models if isinstance(model.source, SweepTask)]
        return trainings + [trial.task for trial in self.trials]


def read_sweep(path: Path, envs: Sequence[str] = ()) -> Sweep:
    """Read and check a sweep file, so that no mistake shows up hours later. Its paths are relative to its directory.

    `envs` replace the file's evaluation locations, and are trained in by each [train] that has no other data.
    """
    file = SweepFile.parse(read_toml(path), path)
    if not file.train and not file.models:
        raise InputError(f"{path} needs a [train] table, or a list of `models`")
    if envs:
        file = _override_envs(file, resolve_paths({"env": list(envs)}, Path())["env"])
    try:
        return _expand_file(file, path.parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _override_envs(file: SweepFile, envs: list[str]) -> SweepFile:
    trainings = [table if {"data", "room", "doors"} & table.keys() else table | {"env": envs} for table in file.train]
    evaluations = [
        {key: value for key, value in table.items() if key not in LOCATION_KEYS} | {"env": envs}
        for table in file.eval or ({},)
    ]
    return file.model_copy(update={"train": tuple(trainings), "eval": tuple(evaluations)})


def _expand_file(file: SweepFile, directory: Path) -> Sweep:
    has_datasets = any("data" in table for table in file.train)
    if has_datasets and any("env" not in table for table in file.eval):
        raise InputError(NO_ENVIRONMENT)
    train_grids = [_make_axes(table, LIST_KEYS) for table in file.train]
    eval_tables: Sequence[Table] = file.eval or ([] if has_datasets and not file.models else [{}])
    eval_grids = [axes for table in eval_tables for axes in _split_by_location(table)]
    _check_task_count(file, train_grids, eval_grids)

    models = [_open_existing_model(name, directory) for name in dict.fromkeys(file.models)]
    checked_sources: set[str] = set()
    models += [_plan_training(point, directory, checked_sources) for point in _iter_points(train_grids, "train")]
    points = list(_iter_points(eval_grids, "eval"))
    checked_settings: dict[str, EvalSettings] = {}
    trials = []
    for model in models:
        for point in points:
            for location, values in _list_locations(model, point):
                if repr(values) not in checked_settings:
                    checked_settings[repr(values)] = _parse_evaluation(values, directory)
                trials.append(_plan_trial(model, point, location, checked_settings[repr(values)]))
    _check_episodes_differ_by_seed(list(checked_settings.values()))
    return Sweep(models, trials)


def _check_episodes_differ_by_seed(evaluations: list[EvalSettings]) -> None:
    """A layout file has the same episodes under every seed, so pooling seeds would count each several times."""
    seeds_by_env = defaultdict(set)
    for settings in evaluations:
        seeds_by_env[settings.env].add(settings.seed)
    for env, seeds in seeds_by_env.items():
        if env and len(seeds) > 1 and (spec := resolve_env(env)).preset and "layout_file" in spec.arguments:
            raise InputError(f"[eval]: seed={sorted(seeds)} would repeat the episodes of the layout_file of {env}")


def _make_axes(table: Table, list_keys: tuple[str, ...] = ()) -> Axes:
    def is_axis(key: str, value: Any) -> bool:
        return isinstance(value, list) and (key not in list_keys or any(isinstance(item, list) for item in value))

    return {key: value if is_axis(key, value) else [value] for key, value in table.items()}


def _split_by_location(table: Table) -> list[Axes]:
    """A grid for each kind of location in an [eval] table, since doors, rooms and environments are one axis."""
    axes = _make_axes({"temperature" if key == "lambda" else key: value for key, value in table.items()})
    locations = {key: axes.pop(key) for key in LOCATION_KEYS if key in axes}
    return [axes | {key: values} for key, values in locations.items()] or [axes]


def _count_points(axes: Axes) -> int:
    return math.prod(map(len, axes.values()))


def _check_task_count(file: SweepFile, train_grids: list[Axes], eval_grids: list[Axes]) -> None:
    def count_tasks_per_model(default_location_count: int) -> int:
        return 1 + sum(
            _count_points(axes) * (1 if axes.keys() & LOCATION_KEYS else default_location_count) for axes in eval_grids
        )

    task_count = len(file.models) * count_tasks_per_model(len(NINE_DOORS))
    for axes in train_grids:
        task_count += _count_points(axes) * count_tasks_per_model(1 if "env" in axes else len(NINE_DOORS))
    if task_count > MAX_TASKS:
        raise InputError(f"it spans {task_count:,} cells, and the limit is {MAX_TASKS:,}")


def _iter_points(grids: list[Axes], table_name: str) -> Iterator[Table]:
    for axes in grids:
        if empty_keys := [key for key, values in axes.items() if not values]:
            raise InputError(f"[{table_name}]: {empty_keys[0]} is an empty list")
        for values in product(*axes.values()):
            yield dict(zip(axes, values, strict=True))


def _open_existing_model(name: str, directory: Path) -> SweepModel:
    labels = {"checkpoint": name}
    if is_simulator(name, directory):
        return SweepModel(labels, BUNDLED_PREFIX + SIMULATOR)
    checkpoint_name, plugin = parse_model_name(name)
    path = find_checkpoint(checkpoint_name, directory)
    metadata = read_metadata(path)
    if plugin:
        plugin = resolve_paths({"model": plugin}, directory)["model"]
        load_plugin(plugin)
    env = (metadata.env, metadata.env) if metadata.env in PRESETS else None  # no other stored name may run
    return SweepModel(labels, format_model_name(path, plugin), metadata, metadata.intake is not None, env)


def _plan_training(point: Table, directory: Path, checked_sources: set[str]) -> SweepModel:
    settings = TrainSettings.parse(resolve_paths(point, directory), "[train]")
    source = settings.model_dump_json(exclude={"seed", "steps", "rate", "ts_weight", *settings.get_loss_weights()})
    if source not in checked_sources:  # checking a dataset takes a second
        checked_sources.add(source)
        check_files(settings)
    labels = {"model": settings.model} | {key: value for key, value in point.items() if key != "seed"}
    env = (point["env"], settings.env) if settings.env else None
    return SweepModel(labels, make_train_task(settings), is_recorded=settings.is_recorded, env=env, training=settings)


def _list_locations(model: SweepModel, point: Table) -> list[tuple[Any, Table]]:
    """Each location's label, with `point` at it. By default they are the model's environment, or the nine doors."""
    for key in point.keys() & LOCATION_KEYS:
        return [(point[key], point)]
    if model.env:
        label, env = model.env
        return [(label, point | {"env": env})]
    return [(door, point | {"doors": door}) for door in NINE_DOORS]


def _parse_evaluation(values: Table, directory: Path) -> EvalSettings:
    settings = EvalSettings.parse(resolve_paths(values, directory), "[eval]")
    if len(settings.doors) + len(settings.rooms) + bool(settings.env) != 1:
        raise InputError("[eval]: doors, rooms and env must be plain lists")
    for name in filter(is_plugin, (settings.measure or "", settings.planner or "")):
        load_plugin(name)
    resolve_rooms(settings)
    return settings


def _plan_trial(model: SweepModel, point: Table, location: Any, settings: EvalSettings) -> Trial:
    if model.is_recorded and not settings.env:
        raise InputError(NO_ENVIRONMENT)
    labels = {key: value for key, value in point.items() if key not in (*LOCATION_KEYS, "seed")}
    if not settings.env and (settings.doors or not isinstance(location, str)):
        location = (settings.doors or settings.rooms)[0]  # a float, also if the file has an integer or a list of one
    return Trial(model, labels, location, settings, make_eval_task(model.source, settings))
