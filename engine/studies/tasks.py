"""The tasks behind the studies. A task's `name` keys its stored result, so studies that name the same one share it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from engine.card import BUNDLED_PREFIX, SIMULATOR
from engine.entry_points import ADAPT_ENV_TASK, EVAL_TASK, PROBE_TASK, TRAIN_TASK
from engine.envs.presets.catalog import PRESETS, Preset
from engine.envs.spec import resolve_env
from engine.files import get_asset_path
from engine.settings import DEFAULT_EVAL_SEED, AdaptSettings, EvalSettings, TrainSettings
from engine.sources import ENGINE_DIRECTORY
from engine.studies.recipes import RECIPES
from engine.sweeps.model_tasks import CHECKPOINT_SUFFIX, TaskInputs, make_eval_task, make_model_task, make_train_task
from engine.sweeps.task import SweepTask

SHIPPED = get_asset_path("results")
EPISODE_FRAME_COUNT = 50  # of a collected episode
STRAIGHT_LINE = "straight-line"  # stands for a plug-in in task names, which must not depend on paths
PLUGIN_COST_FUNCTIONS = {STRAIGHT_LINE: f"{ENGINE_DIRECTORY / 'planning' / 'straight_line.py'}:StraightLineCost"}


@dataclass(frozen=True)
class StudySize:
    """How much of each study is run."""

    name: str
    training_seeds: tuple[int, ...]
    episode_divisor: int
    trains_models: bool  # or else uses the models that ship with the measured results

    def scale_count(self, episode_count: int) -> int:
        """How many of `episode_count` episodes are run at this size."""
        return math.ceil(episode_count / self.episode_divisor)


FULL = StudySize("full", (100, 101, 102), 1, trains_models=True)
QUICK = StudySize("quick", (100,), 6, trains_models=False)


@dataclass(frozen=True)
class TrainedModel:
    """One of `RECIPES`, trained with one seed."""

    recipe: str
    seed: int = DEFAULT_EVAL_SEED

    @property
    def name(self) -> str:
        return f"{self.recipe}-{self.seed}"

    @property
    def title(self) -> str:
        return f"{self.recipe}, run {self.seed}"

    @property
    def settings(self) -> TrainSettings:
        return TrainSettings.parse(RECIPES[self.recipe] | {"seed": self.seed})

    def matches_recipe(self, training: Mapping[str, Any]) -> bool:
        """Whether a stored model's `training` settings are the recipe's. `env` differs: it is the worker's name."""
        return TrainSettings.parse(dict(training)).model_dump(exclude={"env"}) == self.settings.model_dump(
            exclude={"env"}
        )

    @property
    def shipped_path(self) -> Path:
        return SHIPPED / f"{self.name}{CHECKPOINT_SUFFIX}"

    def resolve(self, size: StudySize) -> SweepTask | str:
        """The task that trains the model, or the path of the shipped one."""
        return self._make_task() if size.trains_models else str(self.shipped_path)

    def _make_task(self) -> SweepTask:
        return make_train_task(self.settings)


@dataclass(frozen=True)
class StudyEnv:
    """A preset as `--env` names it. One with `arguments` has an `alias`, which stands for them in task names."""

    name: str
    alias: str | None = None
    arguments: tuple[tuple[str, int | str], ...] = ()

    @property
    def label(self) -> str:
        return self.alias or self.name

    @property
    def preset(self) -> Preset:
        return PRESETS[str(resolve_env(self.name).preset)]

    def add_to_inputs(self, inputs: TaskInputs) -> str:
        """Make it an input of a task, and return its name on the worker."""
        name = inputs.add_env(self.name)
        if not self.arguments:
            return name
        config_name = f"{self.label}.toml"
        inputs.inputs[config_name] = self.format_config(name)
        return config_name

    def format_config(self, name: str) -> bytes:
        """The TOML file that gives the environment `name` these arguments."""
        return tomli_w.dumps({"env": name, "arguments": dict(self.arguments)}).encode()


@dataclass(frozen=True, kw_only=True)
class EnvModel(TrainedModel):
    """A keypoint model with the default settings, trained on `frame_count` frames that are collected from `env`."""

    env: StudyEnv
    frame_count: int

    @property
    def title(self) -> str:
        return f"keypoint, {self.frame_count:,} frames of {self.env.label}, run {self.seed}"

    @property
    def settings(self) -> TrainSettings:
        sizes = {"episodes": self.frame_count // EPISODE_FRAME_COUNT, "episode_steps": EPISODE_FRAME_COUNT - 1}
        return TrainSettings.parse({"model": "keypoint", "env": self.env.name, "seed": self.seed, **sizes})

    def _make_task(self) -> SweepTask:
        inputs = TaskInputs()
        settings = self.settings.model_dump(mode="json") | {"env": self.env.add_to_inputs(inputs)}
        return inputs.make_task(TRAIN_TASK, {"settings": settings}, CHECKPOINT_SUFFIX)


@dataclass(frozen=True)
class DerivedModel(ABC):
    """A model that a task makes from the trained `model`, such as by adapting it."""

    model: TrainedModel

    @property
    @abstractmethod
    def name(self) -> str:
        """The key of its stored result, and the stem of its checkpoint."""

    @property
    @abstractmethod
    def title(self) -> str:
        """Its heading in a report."""

    @abstractmethod
    def resolve(self, size: StudySize) -> SweepTask:
        """The task that makes the model."""


@dataclass(frozen=True)
class EnvAdaptedModel(DerivedModel):
    """A trained model after adapting to `env`, with its own training seed."""

    model: EnvModel
    env: StudyEnv
    steps: int

    @property
    def name(self) -> str:
        return f"{self.model.name}-{self.env.label}-{self.steps}"

    @property
    def title(self) -> str:
        return f"keypoint, run {self.model.seed}, after {self.steps:,} steps in {self.env.label}"

    def resolve(self, size: StudySize) -> SweepTask:
        """The task that adapts the model."""
        inputs = TaskInputs()
        arguments = {
            "model": inputs.add_model(self.model.resolve(size)),
            "env": self.env.add_to_inputs(inputs),
            "settings": AdaptSettings(steps=self.steps, seed=self.model.seed).model_dump(),
        }
        return inputs.make_task(ADAPT_ENV_TASK, arguments, CHECKPOINT_SUFFIX)


@dataclass(frozen=True)
class Baseline:
    """The oracle model in place of a learned one."""

    title: str
    name = SIMULATOR

    def resolve(self, size: StudySize) -> str:
        """Its name as a MODEL."""
        return BUNDLED_PREFIX + SIMULATOR


RANDOM_BASELINE = Baseline("floor")
ORACLE_BASELINE = Baseline("ceiling")
LearnedModel = TrainedModel | DerivedModel
StudyModel = LearnedModel | Baseline


@dataclass(frozen=True)
class EvaluationTask:
    """One model's episodes at one location."""

    model: StudyModel
    location: float | str  # a door, or rooms as `--room` names them
    episode_count: int
    measure: str
    planner: str
    grid: int

    @property
    def name(self) -> str:
        episodes = f"{self.episode_count} trips at {self.location}"
        return f"{self.model.name}: {episodes} by {self.measure}/{self.grid}, {self.planner}"

    @property
    def settings(self) -> EvalSettings:
        return EvalSettings.parse(
            {
                "rooms" if isinstance(self.location, str) else "doors": self.location,
                "trips": self.episode_count,
                "seed": DEFAULT_EVAL_SEED,
                "measure": PLUGIN_COST_FUNCTIONS.get(self.measure, self.measure),
                "planner": self.planner,
                "grid": self.grid,
            }
        )

    def resolve(self, size: StudySize) -> SweepTask:
        """The task that runs the episodes."""
        settings = self.settings.copy_with(trips=size.scale_count(self.episode_count))
        return make_eval_task(self.model.resolve(size), settings)


@dataclass(frozen=True)
class EnvEvaluationTask:
    """One model's episodes in an outside environment."""

    model: LearnedModel
    env: StudyEnv
    episode_count: int
    measure: str
    planner: str

    @property
    def name(self) -> str:
        return f"{self.model.name}: {self.episode_count} trips in {self.env.label} by {self.measure}, {self.planner}"

    @property
    def settings(self) -> EvalSettings:
        """The settings of the episodes. `env` is the preset's name, without `self.env.arguments`."""
        return EvalSettings.parse(
            {
                "env": self.env.name,
                "trips": self.episode_count,
                "seed": DEFAULT_EVAL_SEED,
                "measure": PLUGIN_COST_FUNCTIONS.get(self.measure, self.measure),
                "planner": self.planner,
            }
        )

    def resolve(self, size: StudySize) -> SweepTask:
        """The task that runs the episodes."""
        inputs = TaskInputs()
        settings = {
            "env": self.env.add_to_inputs(inputs),
            "trips": size.scale_count(self.episode_count),
            "seed": DEFAULT_EVAL_SEED,
            "measure": inputs.add_plugin(PLUGIN_COST_FUNCTIONS.get(self.measure, self.measure)),
            "planner": self.planner,
        }
        model = inputs.add_model(self.model.resolve(size))
        return inputs.make_task(EVAL_TASK, {"model": model, "settings": settings}, ".json")


@dataclass(frozen=True)
class ProbeTask:
    """One of `engine.experiments.tasks.PROBES`, which returns named metrics, on one model."""

    model: StudyModel
    probe: str
    door: float = 0.5
    episode_count: int = 0  # for a probe that runs any

    @property
    def name(self) -> str:
        return f"{self.model.name}: {self.probe} at {self.door}"

    def resolve(self, size: StudySize) -> SweepTask:
        """The task that runs the probe."""
        arguments: dict[str, Any] = {"probe": self.probe, "door": self.door}
        if self.episode_count:
            arguments |= {"trips": size.scale_count(self.episode_count), "seed": DEFAULT_EVAL_SEED}
        return make_model_task(PROBE_TASK, self.model.resolve(size), ".json", **arguments)


EnvTask = EnvModel | EnvAdaptedModel | EnvEvaluationTask
StudyTask = LearnedModel | EvaluationTask | EnvEvaluationTask | ProbeTask


def expand_dependencies(task: StudyTask) -> list[StudyTask]:
    """`task`, after the models that it depends on."""
    if isinstance(task, TrainedModel) or isinstance(task.model, Baseline):
        return [task]
    return [*expand_dependencies(task.model), task]
