"""Samples the start and goal positions of episodes."""

import math
from dataclasses import dataclass
from random import Random

from engine.errors import InputError
from engine.seeding import derive_seed
from engine.world.room import SUCCESS_RADIUS, Box, Point, Room

MAX_EPISODE_ATTEMPTS = 100
MAX_POINT_ATTEMPTS = 5000


@dataclass(frozen=True)
class EpisodeSpec:
    """The start and goal of one episode, and its index among the episodes of its seed."""

    start: Point
    goal: Point
    index: int = 0


def sample_episode(
    room: Room, seed: int, index: int, start: Point | None = None, goal: Point | None = None
) -> EpisodeSpec:
    """Sample an episode that depends only on `room`, `seed` and `index`. A given `start` or `goal` is kept."""
    if start is not None:
        room.check_point(start, "start")
    if goal is not None:
        room.check_point(goal, "goal")
    start_rng = Random(derive_seed("trip", "start", room.walls, seed, index))
    goal_rng = Random(derive_seed("trip", "goal", room.walls, seed, index))
    for _ in range(MAX_EPISODE_ATTEMPTS):
        episode = EpisodeSpec(
            start or _sample_free_point(room, room.start, "start", start_rng),
            goal or _sample_free_point(room, room.goal, "goal", goal_rng),
            index,
        )
        if math.dist(episode.start, episode.goal) > SUCCESS_RADIUS:
            return episode
    raise InputError(f"the start is already within {SUCCESS_RADIUS} of the goal")


def _sample_free_point(room: Room, box: Box, label: str, rng: Random) -> Point:
    x0, y0, x1, y1 = box
    for _ in range(MAX_POINT_ATTEMPTS):
        point = (rng.uniform(x0, x1), rng.uniform(y0, y1))
        if room.is_free(point):
            return point
    raise InputError(f"{room.name}: the {label} box {list(box)} is in a wall or in the border margin")
