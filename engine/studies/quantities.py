"""The quantities that a study can show or test. Each lists its tasks, and reads its value from their results."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal, Protocol

from engine.card import classify_door
from engine.statistics import Rate
from engine.strategy import PRIVILEGED_COST_FUNCTIONS
from engine.studies.store import ResultStore
from engine.studies.tasks import (
    ORACLE_BASELINE,
    RANDOM_BASELINE,
    Baseline,
    EnvEvaluationTask,
    EvaluationTask,
    LearnedModel,
    ProbeTask,
    StudyEnv,
    StudyModel,
    StudyTask,
)
from engine.world.catalog import find_room
from engine.world.room import NINE_DOORS, THREE_DOORS, Room, standard_room

type Value = Rate | float
type Locations = tuple[float, ...] | tuple[str, ...]


class Censored(float):
    """A figure at the cap of its probe, and so only a lower bound. No criterion passes on it."""


class Subject(Protocol):
    """What a group of rows is about: a model, or several adaptations of one."""

    @property
    def title(self) -> str: ...


class Quantity(Protocol):
    """One number of a study, about one model."""

    @property
    def model(self) -> Subject: ...

    def list_tasks(self) -> list[StudyTask]: ...

    def format_label(self, store: ResultStore) -> str: ...

    def read_value(self, store: ResultStore) -> Value: ...


def get_numeric_value(value: Value) -> float:
    """A rate's fraction, or the number itself."""
    return value.fraction if isinstance(value, Rate) else float(value)


def format_value(value: Value, unit: str = "") -> str:
    """A rate with its count of `unit` and its interval, or a number to four digits."""
    if isinstance(value, Rate):
        return f"{value.count_text} {unit} ({value.interval_text})" if unit else str(value)
    if isinstance(value, Censored):
        return f"{value:.4g} or more"
    return f"{value:.4g}" if math.isfinite(value) else "undefined"


@dataclass(frozen=True)
class FailedEpisode:
    """An episode that did not reach its goal."""

    evaluation: EvaluationTask | EnvEvaluationTask
    room_name: str  # or the label of the outside environment
    episode_index: int

    @property
    def room(self) -> Room:
        """The built-in room of the episode. One in an outside environment has none."""
        assert isinstance(self.evaluation, EvaluationTask)
        location = self.evaluation.location
        return find_room(self.room_name) if isinstance(location, str) else standard_room(location)


@dataclass(frozen=True)
class SuccessRate:
    """The episodes that reach their goal, pooled over `locations`."""

    model: StudyModel
    locations: Locations
    measure: str = "code"
    planner: str = "cem-reduced"
    episode_count: int = 24  # per room
    grid: int = 32

    def list_evaluations(self) -> list[EvaluationTask]:
        return [
            EvaluationTask(self.model, location, self.episode_count, self.measure, self.planner, self.grid)
            for location in self.locations
        ]

    def list_tasks(self) -> list[StudyTask]:
        return list(self.list_evaluations())

    def format_label(self, store: ResultStore) -> str:
        method = f"{self.measure}*" if self.measure in PRIVILEGED_COST_FUNCTIONS else self.measure
        if self.grid != SuccessRate.grid:
            method += f", grid {self.grid}"
        if self.planner != SuccessRate.planner:
            method += f", {self.planner}"
        if isinstance(self.model, Baseline):
            method = "random pushes" if self.model == RANDOM_BASELINE else f"simulator, {method}"
        return f"{_format_locations(self.model, self.locations, store)}: {method}"

    def read_path_ratios(self, store: ResultStore) -> list[float | None]:
        """The path ratio of each episode, in order. A failure has none."""
        return [ratio for task in self.list_tasks() for episodes in store[task].trips.values() for _, ratio in episodes]

    def read_successes(self, store: ResultStore) -> list[bool]:
        return [ratio is not None for ratio in self.read_path_ratios(store)]

    def read_value(self, store: ResultStore) -> Rate:
        return Rate.of(self.read_successes(store))

    def list_failed_episodes(self, store: ResultStore) -> list[FailedEpisode]:
        return [
            FailedEpisode(task, room_name, index)
            for task in self.list_evaluations()
            for room_name, episodes in store[task].trips.items()
            for index, (_, ratio) in enumerate(episodes)
            if ratio is None
        ]

    @property
    def random_baseline(self) -> "SuccessRate":
        """The same episodes with random actions."""
        return SuccessRate(RANDOM_BASELINE, self.locations, "straight", "random", self.episode_count)

    @property
    def oracle_baseline(self) -> "SuccessRate":
        """The same episodes and planner, with the true dynamics and the true walking distance."""
        return replace(self.random_baseline, model=ORACLE_BASELINE, measure="walking", planner=self.planner)


@dataclass(frozen=True)
class EnvSuccessRate:
    """The episodes that reach their goal in an outside environment."""

    model: LearnedModel
    env: StudyEnv
    episode_count: int
    measure: str = "wavefront"
    planner: str = "greedy"

    @property
    def evaluation(self) -> EnvEvaluationTask:
        return EnvEvaluationTask(self.model, self.env, self.episode_count, self.measure, self.planner)

    def list_tasks(self) -> list[StudyTask]:
        return [self.evaluation]

    def format_label(self, store: ResultStore) -> str:
        return self.env.label

    def read_value(self, store: ResultStore) -> Rate:
        return Rate.of(success for _, success in store[self.evaluation].episodes)

    def list_failed_episodes(self, store: ResultStore) -> list[FailedEpisode]:
        return [
            FailedEpisode(self.evaluation, self.env.label, index)
            for index, (_, success) in enumerate(store[self.evaluation].episodes)
            if not success
        ]


@dataclass(frozen=True)
class TrainingTime:
    """The CPU seconds of training or adapting a model, without those of the environment's processes."""

    model: LearnedModel

    def list_tasks(self) -> list[StudyTask]:
        return [self.model]

    def format_label(self, store: ResultStore) -> str:
        return "CPU seconds of learning"

    def read_value(self, store: ResultStore) -> float:
        entry = store[self.model]  # one that was rebuilt from a task's result has no time
        return round(entry.cpu_seconds - entry.child_cpu_seconds, 1) if entry.cpu_seconds else math.nan


@dataclass(frozen=True)
class PathRatio:
    """The mean path ratio of the successful episodes."""

    success_rate: SuccessRate

    @property
    def model(self) -> StudyModel:
        return self.success_rate.model

    def list_tasks(self) -> list[StudyTask]:
        return self.success_rate.list_tasks()

    def format_label(self, store: ResultStore) -> str:
        return "path ratio of those trips"

    def read_value(self, store: ResultStore) -> float:
        ratios = [ratio for ratio in self.success_rate.read_path_ratios(store) if ratio is not None]
        return fmean(ratios) if ratios else math.nan


@dataclass(frozen=True)
class CrossingAccuracy:
    """The heights at which the model predicts correctly on which side of the wall the agent ends."""

    model: StudyModel
    doors: tuple[float, ...]
    heights: Literal["all", "open", "blocked"] = "all"
    worst_door: bool = False  # instead of pooling the doors

    def split_by_height(self) -> list["CrossingAccuracy"]:
        return [replace(self, heights="open"), replace(self, heights="blocked")]

    def list_tasks(self) -> list[StudyTask]:
        return [ProbeTask(self.model, "crossings", door) for door in self.doors]

    def format_label(self, store: ResultStore) -> str:
        locations = "worst door" if self.worst_door else _format_locations(self.model, self.doors, store)
        if self.model == RANDOM_BASELINE:
            return f"{locations}: always blocked"
        return f"{locations}: crossings" if self.heights == "all" else f"{locations}: {self.heights} heights"

    def read_value(self, store: ResultStore) -> Rate:
        total_keys: list[str] = ["open", "blocked"] if self.heights == "all" else [self.heights]
        correct_keys = [f"{key}_right" for key in total_keys]
        if self.model == RANDOM_BASELINE:  # it predicts that every height is blocked
            correct_keys = [key for key in total_keys if key == "blocked"]

        def sum_counts(task: StudyTask, keys: list[str]) -> int:
            return sum(int(store[task].figures[key] or 0) for key in keys)

        rates = [Rate(sum_counts(task, correct_keys), sum_counts(task, total_keys)) for task in self.list_tasks()]
        if self.worst_door:
            return min(rates, key=get_numeric_value)
        return Rate(sum(rate.k for rate in rates), sum(rate.n for rate in rates))


@dataclass(frozen=True)
class ProbeMetric:
    """One of a probe's metrics, or the rate of one count out of another."""

    probe: ProbeTask
    key: str
    total_key: str | None = None
    cap: float = math.inf  # from here on, the probe cannot tell values apart

    @property
    def model(self) -> StudyModel:
        return self.probe.model

    def list_tasks(self) -> list[StudyTask]:
        return [self.probe]

    def format_label(self, store: ResultStore) -> str:
        return self.key

    def read_value(self, store: ResultStore) -> Value:
        metrics = store[self.probe].figures
        if (value := metrics[self.key]) is None:
            return math.nan
        if self.total_key:
            return Rate(int(value), int(metrics[self.total_key] or 0))
        return Censored(value) if value >= self.cap else value


def get_unit(quantity: Quantity) -> str:
    """What the rate of `quantity` counts, as a plural noun. Empty for other quantities."""
    if isinstance(quantity, SuccessRate | EnvSuccessRate):
        return "trips"
    if isinstance(quantity, ProbeMetric):
        return quantity.total_key or ""
    return "heights" if isinstance(quantity, CrossingAccuracy) else getattr(quantity, "unit", "")


def _format_locations(model: StudyModel, locations: Locations, store: ResultStore) -> str:
    doors = [location for location in locations if not isinstance(location, str)]
    if not doors:
        return f"{len(locations)} bundled rooms" if len(locations) > 1 else str(locations[0])
    if locations in (NINE_DOORS, THREE_DOORS):
        text = "nine doors" if locations == NINE_DOORS else "three doors"
    else:
        text = f"{'doors' if len(doors) > 1 else 'door'} {', '.join(map(str, doors))}"
    if isinstance(model, Baseline):
        return text
    shifts = Counter(classify_door(store[model].about["doors"], door) for door in doors)
    if len(shifts) == 1:
        return f"{text} ({next(iter(shifts))})"
    return f"{text} ({', '.join(f'{count} {shift}' for shift, count in shifts.items() if shift != 'trained')})"
