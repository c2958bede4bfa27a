import math

import pytest

from engine.errors import InputError
from engine.runs.preflight import resolve_paths
from engine.world.catalog import find_room, find_rooms, list_bundled_rooms
from engine.world.maze import generate_maze
from engine.world.room import MAX_WALLS, Room, read_room, standard_room, write_room

ROOM_TOML = "# A café\nwalls = [\n  [0.4, 0.0, 0.5, 1.0],\n]\nstart = [0.0, 0.1, 0.3, 1.0]\n"


def test_standard_room_walls_and_step_limits():
    assert standard_room(0.5).walls == ((0.46875, 0, 0.53125, 0.40625), (0.46875, 0.59375, 0.53125, 1))
    assert standard_room(0.09375).walls == ((0.46875, 0.1875, 0.53125, 1),)
    assert standard_room().walls == ((0.46875, 0, 0.53125, 1),)
    assert (standard_room(0.5).max_steps, find_room("trap").max_steps) == (100, 150)


def test_overlapping_doors_merge():
    assert standard_room(0.6, 0.5).walls == ((0.46875, 0, 0.53125, 0.40625), (0.46875, 0.69375, 0.53125, 1))


@pytest.mark.parametrize("door", [0, -1, 0.95, 1e300, math.nan, math.inf])
def test_door_outside_wall_is_rejected(door):
    with pytest.raises(InputError, match=r"0\.09375\.\.0\.90625"):
        standard_room(door)


@pytest.mark.parametrize(
    "text",
    [
        ROOM_TOML,
        "\ufeff" + ROOM_TOML,
        ROOM_TOML.replace("\n", "\r\n"),
        ROOM_TOML.replace(".0", ""),
        ROOM_TOML.replace(" ", "\t").strip(),
    ],
    ids=["clean", "byte-order mark", "Windows line ends", "whole numbers", "tabs"],
)
def test_room_file_encoding_variants(tmp_path, text):
    path = tmp_path / "pièce [1] b.toml"
    path.write_bytes(text.encode())
    assert find_room(str(path)) == Room(walls=[(0.4, 0, 0.5, 1)], start=(0, 0.1, 0.3, 1), name="pièce [1] b")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "walls is missing"),
        ("wall = []", "unknown key 'wall': did you mean 'walls'"),
        ("walls = []\ndoor = 0.5", "unknown key 'door'"),
        ("walls = [", "not valid TOML"),
        ("walls = [[0.1, 0.1, 0.2]]", r"walls\[0\].*must be \[x0, y0, x1, y1\]"),
        ("walls = [[0.1, 0.1, 0.2, 0.2, 0.3]]", r"walls\[0\].*must be \[x0, y0, x1, y1\]"),
        ("walls = [0.1, 0.1, 0.2, 0.2]", r"walls\[0\].*must be \[x0, y0, x1, y1\]"),
        ("walls = [[0.1, 0.1, 0.2, '0.2']]", r"walls\[0\]\[3\].*number"),
        ("walls = [[0.1, 0.1, 0.2, true]]", r"walls\[0\]\[3\].*number"),
        ("walls = [[0.1, 0.1, 0.2, nan]]", "finite"),
        ("walls = [[0, 0, 1, 1], [15, 0, 17, 32]]", r"walls\[1\].*leaves the room"),
        ("walls = [[0.5, 0.1, 0.4, 0.2]]", "x0 <= x1"),
        ("walls = [[0.5, 0.1, 0.5, 0.2]]", "no thickness"),
        ("walls = []\nstart = [0.2, 0.5]", r"start.*must be \[x0, y0, x1, y1\]"),
        (f"walls = {[[0.1, 0.1, 0.2, 0.2]] * (MAX_WALLS + 1)}", "at most 200"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_room_file_error_names_file_and_cause(tmp_path, text, cause):
    path = tmp_path / "bad.toml"
    path.write_text(text)
    with pytest.raises(InputError, match=rf"bad\.toml.*{cause}"):
        read_room(path)


def test_room_file_round_trip(tmp_path):
    write_room(generate_maze(3), tmp_path / "mine.toml")
    assert read_room(tmp_path / "mine.toml") == generate_maze(3).copy_with(name="mine")


def test_find_rooms_by_name():
    assert [find_room(name).name for name in list_bundled_rooms()] == [
        "four-rooms",
        "near-wall",
        "trap",
        "two-doors",
        "zigzag",
    ]
    assert find_rooms("maze:4-6") == [generate_maze(4), generate_maze(5), generate_maze(6)]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("zigzg", "did you mean 'zigzag'"),
        ("", "unknown room"),
        ("absent.toml", "cannot read absent.toml"),
        ("maze:", "whole numbers"),
        ("maze:-1", "whole numbers"),
        ("maze:1.5", "whole numbers"),
        ("maze:" + "9" * 5000, "whole numbers"),
        ("maze:5-2", "1 to 10,000"),
        ("maze:0-99999999999", "1 to 10,000"),
        ("maze:1-2", "several rooms"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_room_name_is_rejected(name, cause):
    with pytest.raises(InputError, match=cause):
        find_room(name)


def test_directory_does_not_shadow_bundled_room(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trap").mkdir()
    assert len(find_room("trap").walls) == 3


def test_file_named_like_bundled_room_is_ambiguous(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trap").write_text("walls = []")
    with pytest.raises(InputError, match=r"ambiguous: write \./trap"):
        find_room("trap")
    with pytest.raises(InputError, match="ambiguous"):
        resolve_paths({"rooms": ["trap"]}, tmp_path)
    assert find_room("./trap").walls == ()


def test_write_room_replaces_no_file(tmp_path):
    (tmp_path / "mine.toml").write_text("notes")
    with pytest.raises(InputError, match="exists already"):
        write_room(generate_maze(3), tmp_path / "mine.toml")
    assert (tmp_path / "mine.toml").read_text() == "notes"
