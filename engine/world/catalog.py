"""Resolves the value of `--room` to rooms."""

from pathlib import Path

from engine.errors import InputError, make_unknown_name_error
from engine.files import expand_user, get_asset_path
from engine.world.maze import generate_maze
from engine.world.room import Room, read_room

MAX_MAZES = 10_000
MAX_SEED_DIGITS = 18


def list_bundled_rooms() -> list[str]:
    """The names of the bundled rooms, sorted."""
    return sorted(path.stem for path in get_asset_path("rooms").glob("*.toml"))


def find_rooms(name: str) -> list[Room]:
    """Resolve `name`: a room file, a bundled room, `maze:SEED`, or the inclusive range `maze:FIRST-LAST`."""
    if name.startswith("maze:"):
        return [generate_maze(seed) for seed in _parse_maze_seeds(name)]
    path = expand_user(name)
    if name in list_bundled_rooms():
        if path.is_file():
            raise make_ambiguous_room_error(name, path)
        path = get_asset_path("rooms", f"{name}.toml")
    if not (path.is_file() or path.suffix):
        raise make_unknown_name_error("room", name, [*list_bundled_rooms(), "maze:SEED", "FILE.toml"])
    return [read_room(path)]


def find_room(name: str) -> Room:
    """As `find_rooms`, where `name` must resolve to exactly one room."""
    rooms = find_rooms(name)
    if len(rooms) > 1:
        raise InputError(f"'{name}' names several rooms ({len(rooms):,}), but exactly one is required")
    return rooms[0]


def make_ambiguous_room_error(name: str, path: Path) -> InputError:
    """The error for a `name` that means both a bundled room and the file at `path`."""
    return InputError(
        f"the room name '{name}' is ambiguous: write ./{name} for {path.absolute()}, "
        "or rename that file to use the bundled room"
    )


def _parse_maze_seeds(name: str) -> range:
    bounds = name.removeprefix("maze:").split("-")
    if len(bounds) > 2 or not all(bound.isdecimal() and len(bound) <= MAX_SEED_DIGITS for bound in bounds):
        raise InputError(f"{name!r:.60} must be maze:SEED or maze:FIRST-LAST, with whole numbers from 0")
    seeds = range(int(bounds[0]), int(bounds[-1]) + 1)
    if not 0 < len(seeds) <= MAX_MAZES:
        raise InputError(f"'{name}' must span 1 to {MAX_MAZES:,} mazes, got {len(seeds):,}")
    return seeds
