"""Maze layouts: a seeded generator with disjoint training and test sets, and the reader of layout files."""

import json
from collections import deque
from functools import cache
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import AfterValidator, ConfigDict, Field

from engine.envs.presets.catalog import Split
from engine.errors import InputError
from engine.schema import FloatField, Schema
from engine.seeding import derive_seed

Layout = tuple[str, ...]  # rows from the top; WALL marks a wall
Cell = tuple[int, int]  # row, column

WALL = "#"
FREE = "O"
FREE_FRACTION_RANGE = (0.5, 0.75)  # of the interior cells
TRAIN_SET_MODULUS = 4  # one in four symmetry classes is a training layout
MAX_LAYOUT_SIDE = 32
MAX_LAYOUT_FILE_BYTES = 20_000_000
MAX_SAMPLING_ATTEMPTS = 2000
D4RL_CELL_OFFSET = 0.2  # in D4RL's coordinates, the center of cell (i, j) is (i - 0.2, j - 0.2)


class MazeEpisode(NamedTuple):
    """A layout with a start and a goal, in (row, column) coordinates where cell centers are integers."""

    layout: Layout
    start: tuple[float, float]
    goal: tuple[float, float]
    start_velocity: tuple[float, float] = (0.0, 0.0)

    def measure_distance(self) -> int | None:
        """The shortest path from the start's cell to the goal's, in cells, or `None` if there is none."""
        start_cell = (round(self.start[0]), round(self.start[1]))
        if start_cell not in get_free_cells(self.layout):
            return None
        return compute_distances(self.layout, start_cell).get((round(self.goal[0]), round(self.goal[1])))


def get_free_cells(layout: Layout) -> list[Cell]:
    """The cells that are not walls, in row-major order."""
    return [(row, column) for row, text in enumerate(layout) for column, symbol in enumerate(text) if symbol != WALL]


def compute_distances(layout: Layout, source: Cell) -> dict[Cell, int]:
    """Breadth-first search: the distance in cells from `source` to each reachable cell."""
    distances = {source: 0}
    queue = deque([source])
    while queue:
        cell = queue.popleft()
        for neighbor in _get_neighbors(cell):
            if neighbor not in distances and layout[neighbor[0]][neighbor[1]] != WALL:
                distances[neighbor] = distances[cell] + 1
                queue.append(neighbor)
    return distances


def canonicalize_layout(layout: Layout) -> Layout:
    """One representative of the eight rotations and reflections of `layout`."""
    variants = []
    for _ in range(4):
        layout = tuple("".join(column) for column in zip(*reversed(layout), strict=True))
        variants += [layout, layout[::-1]]
    return min(variants)


def get_layout_split(layout: Layout) -> Split:
    """The split of a generated layout. Rotations and reflections share it, since training augments with them."""
    return "train" if derive_seed("layout split", canonicalize_layout(layout)) % TRAIN_SET_MODULUS == 0 else "test"


def generate_layout(rng: np.random.Generator, size: int, split: Split, excluded: frozenset[Layout]) -> Layout:
    """A connected `size`×`size` layout of `split`, whose canonical form is not in `excluded`."""
    while True:
        layout = _grow_layout(rng, size)
        if get_layout_split(layout) == split and canonicalize_layout(layout) not in excluded:
            return layout


def _grow_layout(rng: np.random.Generator, size: int) -> Layout:
    """Open one cell at a time beside the free region, preferring cells that extend a corridor."""
    interior = range(1, size - 1)
    free_count = round(rng.uniform(*FREE_FRACTION_RANGE) * len(interior) ** 2)
    free_cells: set[Cell] = set()
    free_neighbor_counts = {(int(rng.choice(interior)), int(rng.choice(interior))): 1}
    while len(free_cells) < free_count:
        candidates = list(free_neighbor_counts)
        weights = np.array([1.0 if count == 1 else 0.08 for count in free_neighbor_counts.values()])
        cell = candidates[rng.choice(len(candidates), p=weights / weights.sum())]
        free_cells.add(cell)
        del free_neighbor_counts[cell]
        for neighbor in _get_neighbors(cell):
            if neighbor[0] in interior and neighbor[1] in interior and neighbor not in free_cells:
                free_neighbor_counts[neighbor] = free_neighbor_counts.get(neighbor, 0) + 1
    return tuple("".join(FREE if (i, j) in free_cells else WALL for j in range(size)) for i in range(size))


def _get_neighbors(cell: Cell) -> list[Cell]:
    row, column = cell
    return [(row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)]


@cache
def generate_train_layouts(size: int, count: int, excluded: frozenset[Layout]) -> tuple[Layout, ...]:
    """The first `count` training layouts. Each has a path of at least 5 cells, so that it contains corners."""
    rng = np.random.default_rng(derive_seed("train layouts", size))
    layouts: dict[Layout, None] = {}
    while len(layouts) < count:
        layout = generate_layout(rng, size, "train", excluded)
        if find_cell_pairs(layout, (5, size * size)):
            layouts[layout] = None
    return tuple(layouts)


def find_cell_pairs(layout: Layout, band: tuple[int, int]) -> list[tuple[Cell, Cell]]:
    """The (start, goal) cells whose distance is within `band`, inclusive."""
    return [
        (start, goal)
        for start in get_free_cells(layout)
        for goal, distance in compute_distances(layout, start).items()
        if band[0] <= distance <= band[1]
    ]


def sample_test_cells(
    rng: np.random.Generator, size: int, band: tuple[int, int], excluded: frozenset[Layout]
) -> tuple[Layout, Cell, Cell]:
    """A test layout, with a start and a goal whose distance is within `band`."""
    for _ in range(MAX_SAMPLING_ATTEMPTS):
        layout = generate_layout(rng, size, "test", excluded)
        if pairs := find_cell_pairs(layout, band):
            return layout, *pairs[rng.integers(len(pairs))]
    raise InputError(f"band {list(band)}: none of {MAX_SAMPLING_ATTEMPTS} {size}×{size} layouts has such a path")


def _validate_layout(rows: Layout) -> Layout:
    if not 3 <= len(rows) <= MAX_LAYOUT_SIDE or not 3 <= len(rows[0]) <= MAX_LAYOUT_SIDE:
        raise ValueError(f"a layout must have 3 to {MAX_LAYOUT_SIDE} rows and columns")
    if any(len(row) != len(rows[0]) for row in rows):
        raise ValueError("the rows of a layout must have equal lengths")
    if set(rows[0] + rows[-1] + "".join(row[0] + row[-1] for row in rows)) != {WALL} or not get_free_cells(rows):
        raise ValueError(f"a layout must have a border of '{WALL}' and a free cell")
    return tuple("".join(WALL if symbol == WALL else FREE for symbol in row) for row in rows)


class _StoredEpisode(Schema):
    model_config = ConfigDict(extra="ignore")

    map: Annotated[Layout, AfterValidator(_validate_layout)]
    start: tuple[FloatField, FloatField] | tuple[FloatField, FloatField, FloatField, FloatField]
    goal: tuple[FloatField, FloatField]


class _StoredLayouts(Schema):
    model_config = ConfigDict(extra="ignore")

    train_maps: tuple[Annotated[Layout, AfterValidator(_validate_layout)], ...] = ()
    episodes: tuple[_StoredEpisode, ...] = Field(default=())


class LayoutFile(NamedTuple):
    """The contents of a layout file."""

    train_layouts: tuple[Layout, ...]
    episodes: tuple[MazeEpisode, ...]


@cache
def read_layout_file(path: str) -> LayoutFile:
    """Read and check a JSON file of `train_maps` and `episodes`, in D4RL's coordinates."""
    if Path(path).stat().st_size > MAX_LAYOUT_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_LAYOUT_FILE_BYTES:,} bytes")
    try:
        values = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold a JSON object with train_maps and episodes")
    stored = _StoredLayouts.parse(values, path)
    episodes = []
    for index, entry in enumerate(stored.episodes):
        row, column, *velocity = entry.start
        episode = MazeEpisode(
            layout=entry.map,
            start=(row + D4RL_CELL_OFFSET, column + D4RL_CELL_OFFSET),
            goal=(entry.goal[0] + D4RL_CELL_OFFSET, entry.goal[1] + D4RL_CELL_OFFSET),
            start_velocity=(velocity[0], velocity[1]) if velocity else (0.0, 0.0),
        )
        if episode.measure_distance() is None:
            raise InputError(f"{path}: episodes[{index}] has no path from start {entry.start} to goal {entry.goal}")
        episodes.append(episode)
    return LayoutFile(stored.train_maps, tuple(episodes))
