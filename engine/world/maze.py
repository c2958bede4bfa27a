"""Generates seeded mazes by recursive division. They are connected by construction."""

from random import Random

from engine.world.room import BORDER_MARGIN, Box, Room

WALL_THICKNESS = 0.0625
MIN_GAP, MAX_GAP = 0.14, 0.22
MIN_CHAMBER_SIZE = 0.16 + BORDER_MARGIN
MAX_DIVISION_ATTEMPTS = 100


def generate_maze(seed: int) -> Room:
    """Divide the room 2 to 6 times. Each wall has a gap and no later wall ends in one, so all chambers connect."""
    rng = Random(f"maze {seed}")
    division_count = rng.randint(2, 6)
    walls = None
    while walls is None:
        walls = _divide_room(rng, division_count)
    return Room(walls=walls, start=(0.05, 0.05, 0.25, 0.95), goal=(0.75, 0.05, 0.95, 0.95), name=f"maze:{seed}")


def _divide_room(rng: Random, division_count: int) -> tuple[Box, ...] | None:
    """The walls of `division_count` divisions, or None if they did not fit within `MAX_DIVISION_ATTEMPTS`."""
    chambers: list[Box] = [(0.0, 0.0, 1.0, 1.0)]
    walls: list[Box] = []
    gaps: list[Box] = []
    for _ in range(MAX_DIVISION_ATTEMPTS):
        chamber = rng.choice(chambers)
        axis = rng.randrange(2) if gaps else 0  # the wall's normal; the first wall separates the start from the goal
        min_offset = chamber[axis] + MIN_CHAMBER_SIZE
        max_offset = chamber[axis + 2] - MIN_CHAMBER_SIZE - WALL_THICKNESS
        start, stop = chamber[1 - axis], chamber[3 - axis]
        gap_size = rng.uniform(MIN_GAP, MAX_GAP)
        if min_offset > max_offset or stop - start < gap_size + 0.1:
            continue
        low = rng.uniform(min_offset, max_offset)
        high = low + WALL_THICKNESS
        if any(_boxes_intersect(_make_box(axis, low - 0.02, high + 0.02, start, stop), gap) for gap in gaps):
            continue
        gap_start = rng.uniform(max(start, BORDER_MARGIN), min(stop, 1 - BORDER_MARGIN) - gap_size)
        gap_stop = gap_start + gap_size
        gaps.append(_make_box(axis, low, high, gap_start, gap_stop))
        walls.append(_make_box(axis, low, high, start, gap_start))
        walls.append(_make_box(axis, low, high, gap_stop, stop))
        chambers.remove(chamber)
        chambers.append(_make_box(axis, chamber[axis], low, start, stop))
        chambers.append(_make_box(axis, high, chamber[axis + 2], start, stop))
        if len(gaps) == division_count:
            return tuple(walls)
    return None


def _make_box(axis: int, low: float, high: float, start: float, stop: float) -> Box:
    """The box that spans `low`..`high` along `axis`, and `start`..`stop` along the other axis."""
    return (start, low, stop, high) if axis else (low, start, high, stop)


def _boxes_intersect(first: Box, second: Box) -> bool:
    return first[0] <= second[2] and second[0] <= first[2] and first[1] <= second[3] and second[1] <= first[3]
