"""The result of an evaluation, and its form on disk. Reading it needs no torch."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import chain, count
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from pydantic import Field

from engine import __version__
from engine.card import classify_door
from engine.errors import InputError
from engine.files import read_limited
from engine.schema import Schema, parse_stored_json
from engine.settings import MAX_EPISODES, EvalSettings
from engine.statistics import Rate
from engine.world.catalog import find_rooms
from engine.world.room import Room, standard_room

FORMAT = 2  # adds `trained_rooms`, `env_identity` and `settings.env`
MAX_BYTES = 200_000_000  # a million episodes take about 130 MB


class EpisodeResult(Schema):
    """One episode. Its room, its number and the result's seed determine its start and its goal."""

    room: str  # or the outside environment's name
    door: float | None
    number: int = Field(ge=0)
    reached: bool
    steps: int = Field(ge=0)
    path_ratio: float | None = None  # of a successful episode whose shortest path is known
    unreachable: bool = False  # the cost function found no path to the goal
    flat: bool = False  # in some iteration of the planner, all action sequences had the same cost


class EnvRecord(NamedTuple):
    """An outside environment, where a result would otherwise list a room."""

    name: str
    identity: str
    door: None = None


class EvaluationResult(Schema):
    format: int = FORMAT
    version: str = __version__
    model: str
    digest: str  # of the weights
    failure: str | None = None  # why the model failed validation
    trained_doors: tuple[float, ...]
    trained_rooms: tuple[str, ...] = ()  # those of `rooms` that it was trained in, besides the standard room
    adapted_rooms: tuple[str, ...] = ()  # those of `rooms` that the model has been fine-tuned in
    device: str
    path: str  # the backend that ran
    privileged: bool
    settings: EvalSettings  # with measure and planner named
    planner: dict[str, float | int | str]  # every setting of the planner
    seconds: float
    rooms: tuple[Room, ...]  # empty for an outside environment
    env_identity: str | None = None  # equal for two results only if their environments run the same episodes
    outcomes: tuple[EpisodeResult, ...]  # room by room

    @property
    def reached(self) -> int:
        return compute_success_rate(self.outcomes).k

    @property
    def layouts(self) -> Sequence[Room | EnvRecord]:
        """The rooms, or the one outside environment."""
        return self.rooms if self.env_identity is None else [EnvRecord(str(self.settings.env), self.env_identity)]

    @property
    def planned_episode_count(self) -> int:
        return len(self.layouts) * self.settings.trips

    @property
    def complete(self) -> bool:
        """False if the evaluation was interrupted."""
        return len(self.outcomes) == self.planned_episode_count

    def get_distribution_shift(self, layout: Room | EnvRecord) -> str | None:
        """How a room stands to those that the model was trained on. None for an outside environment."""
        if isinstance(layout, EnvRecord):
            return None
        if layout.name in self.trained_rooms:
            return "trained"
        if layout.door is None and layout.name in self.adapted_rooms:
            return "adapted"
        return classify_door(self.trained_doors, layout.door)

    def group_by_room(self) -> list[tuple[Room | EnvRecord, Sequence[EpisodeResult]]]:
        """Each layout that has finished episodes, with them."""
        size = self.settings.trips
        groups = (self.outcomes[start : start + size] for start in range(0, len(self.outcomes), size))
        return list(zip(self.layouts, groups, strict=False))

    def to_summary(self) -> dict[str, Any]:
        """The totals, those of each room, and then the result itself. This is what is printed as JSON, and saved."""
        by_room = [
            {"room": layout.name, "door": layout.door, "familiarity": self.get_distribution_shift(layout)}
            | summarize_episodes(episodes)
            for layout, episodes in self.group_by_room()
        ]
        return summarize_episodes(self.outcomes) | {"complete": self.complete, "by_room": by_room} | self.model_dump()


def get_layout_key(layout: Room | EnvRecord) -> Hashable:
    """Equal for two layouts whose episodes have the same walls, starts and goals, whatever their names."""
    return layout.identity if isinstance(layout, EnvRecord) else (layout.walls, layout.start, layout.goal)


def resolve_rooms(settings: EvalSettings) -> list[Room]:
    """The rooms that `settings` names. Each layout is kept once, since a repeat would count its episodes twice.

    Results refer to a room by its name, so equally named layouts, such as a/room.toml and b/room.toml, are numbered.
    """
    rooms: dict[Hashable, Room] = {}
    for room in (*map(standard_room, settings.doors), *(room for name in settings.rooms for room in find_rooms(name))):
        rooms.setdefault(get_layout_key(room), room)
    if len(rooms) * settings.trips > MAX_EPISODES:
        raise InputError(f"{len(rooms):,} rooms × {settings.trips:,} trips is over the limit of {MAX_EPISODES:,} trips")
    rooms_by_name: dict[str, Room] = {}
    for room in rooms.values():
        candidates = chain([room.name], (f"{room.name} ({index})" for index in count(2)))
        name = next(name for name in candidates if name not in rooms_by_name)
        rooms_by_name[name] = room.model_copy(update={"name": name})
    return list(rooms_by_name.values())


def compute_success_rate(episodes: Iterable[EpisodeResult]) -> Rate:
    """The successes among `episodes`."""
    return Rate.of(episode.reached for episode in episodes)


def compute_mean_path_ratio(episodes: Iterable[EpisodeResult]) -> float | None:
    """The mean over the episodes that have a path ratio, or None if none has."""
    ratios = [episode.path_ratio for episode in episodes if episode.path_ratio is not None]
    return fmean(ratios) if ratios else None


def summarize_episodes(episodes: Sequence[EpisodeResult]) -> dict[str, Any]:
    """The totals, under the keys of `--json`."""
    success_rate = compute_success_rate(episodes)
    return {
        "reached": success_rate.k,
        "trips": success_rate.n,
        "interval": success_rate.interval,
        "path_ratio": compute_mean_path_ratio(episodes),
        "unreachable": sum(episode.unreachable for episode in episodes),
        "flat": sum(episode.flat for episode in episodes),
    }


def read_result(path: Path) -> EvaluationResult:
    """Read what `lab eval --out` saved."""
    result = parse_stored_json(EvaluationResult, read_stored_bytes(path), path, "a result of lab eval")
    if not 0 < len(result.outcomes) <= result.planned_episode_count:
        raise InputError(
            f"{path} holds {len(result.outcomes):,} trips, which does not fit its rooms: "
            f"they allow 1 to {result.planned_episode_count:,}"
        )
    return result


def read_stored_bytes(path: Path) -> bytes:
    """The content of a file that the lab stored, up to `MAX_BYTES`."""
    return read_limited(path, MAX_BYTES)
