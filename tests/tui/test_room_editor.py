import numpy as np
import pytest

from engine.errors import InputError
from engine.world.catalog import find_room
from engine.world.room import MAX_WALLS, standard_room
from lab_console.tui.room_editor import BLOCK_SIZE, RoomEditorState


def test_door_is_clamped_without_drift():
    layout = RoomEditorState()
    for change in [0.05] * 20 + [-0.05] * 8:
        layout = layout.move_door(change)
    assert layout.room == standard_room(0.5)


@pytest.mark.parametrize("door", [0.1, 0.3, 0.35, 0.5, 0.65, 0.7, 0.9])
def test_second_door_is_separate_opening(door):
    layout = RoomEditorState((door,)).toggle_second_door()
    assert len(layout.room.walls) == 3
    assert RoomEditorState.from_room(layout.room) == layout
    assert layout.toggle_second_door() == RoomEditorState((door,))


@pytest.mark.parametrize("doors", [(0.2, 0.8), (0.1, 0.5, 0.9), (0.4, 0.5), (0.09375, 0.90625)])
def test_doors_are_derived_from_walls(doors):
    assert RoomEditorState.from_room(standard_room(*doors).copy_with(name="other")).doors == doors


def test_room_name_is_not_parsed():
    trap = find_room("trap").copy_with(name="door 0.2 and 0.8")
    assert RoomEditorState.from_room(trap).room.walls == trap.walls


def test_removing_part_of_center_wall_keeps_rest():
    layout = RoomEditorState().remove_wall((0.5, 0.9))
    assert layout.room.walls == standard_room(0.5).walls[:1]
    assert layout.room.door is None
    assert layout.remove_wall((0.5, 0.1)).room.walls == ()


def test_edited_room_keeps_regions_and_loses_name():
    trap = find_room("trap")
    layout = RoomEditorState.from_room(trap)
    edited = layout.add_wall((0, 0), (0.1, 0))
    assert layout.to_options() == ["--room", "trap"]
    assert (edited.room.start, edited.room.walls[-1]) == (trap.start, (0, 0, 0.125, 1 / 32))
    with pytest.raises(InputError, match="save it"):
        edited.to_options()


def test_wall_count_is_limited():
    with pytest.raises(InputError, match="at most"):
        RoomEditorState(walls=((0.1, 0.1, 0.2, 0.2),) * (MAX_WALLS - 3)).add_wall((0.3, 0.3), (0.4, 0.3))


@pytest.mark.parametrize("seed", range(5))
def test_block_changes_only_its_own_square(seed):
    rng = np.random.default_rng(seed)
    layout = RoomEditorState.from_room(find_room(f"maze:{seed}")) if seed else RoomEditorState()
    for _ in range(4):
        x0, y0, x1, y1 = layout.room.walls[rng.integers(len(layout.room.walls))]
        wall_center = (x0 + x1) / 2, (y0 + y1) / 2
        center = np.round(32 * np.array(wall_center if rng.random() < 0.5 else rng.uniform(0.1, 0.9, 2))) / 32
        edited = layout.toggle_block(tuple(center.tolist()))
        points = rng.uniform(0.04, 0.96, (400, 2))
        is_inside = np.abs(points - center).max(1) < BLOCK_SIZE / 2
        was_free, is_free = (np.array(list(map(state.room.is_free, points))) for state in (layout, edited))
        assert np.array_equal(is_free[~is_inside], was_free[~is_inside])
        assert len(set(is_free[is_inside])) == 1
        assert edited.room != layout.room
        layout = edited
