"""The immutable state of a room being edited: sliding doors in the center wall, and drawn walls."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from engine.errors import InputError
from engine.world.room import DOOR_GAP, MAX_WALLS, Box, Point, Room, standard_room

MIN_DOOR_HEIGHT, MAX_DOOR_HEIGHT = 0.1, 0.9
MAX_CENTER_WALL_PARTS = 3  # with two doors
PIXEL_SIZE = 1 / 32  # of the camera, in room widths
WALL_THICKNESS = 2 * PIXEL_SIZE  # of a drawn wall; equal to that of the wall in the training data
BLOCK_SIZE = DOOR_GAP  # of the square that is opened or closed at once


@dataclass(frozen=True)
class RoomEditorState:
    """A room, as the doors of its center wall and a list of other walls."""

    doors: tuple[float, ...] = (0.5,)  # the last one is selected; if empty, there is no center wall
    walls: tuple[Box, ...] = ()  # besides the center wall
    source: Room | None = None  # the room that was loaded or saved
    source_name: str | None = None  # as `--room` takes it

    @classmethod
    def from_room(cls, room: Room, name: str | None = None) -> Self:
        """Make `room` editable. `name` is the value of `--room` that it was loaded by, if any."""
        if room.door is not None:
            return cls((room.door,))
        if name is None and (doors := _find_doors(room)):
            return cls(doors)
        return cls((), room.walls, room, name or room.name)

    @cached_property
    def room(self) -> Room:
        """The room in its edited state."""
        center_room = standard_room(*self.doors)
        if self.doors and not self.walls:
            return center_room
        walls = center_room.walls + self.walls if self.doors else self.walls
        if self.source and self.source.walls == walls:
            return self.source
        return (self.source or center_room).copy_with(walls=walls, name="your own").model_copy(update={"door": None})

    def to_options(self) -> list[object]:
        """Return the command-line options that name this room."""
        if self.room is self.source:
            return ["--room", self.source_name]
        if self.walls or not self.doors:
            raise InputError("a command needs this room in a file: save it with S first")
        return ["--door", ",".join(f"{door:g}" for door in self.doors)]

    def place_door(self, height: float) -> Self:
        """Put the selected door at `height`, clamped to the wall."""
        self._check_has_doors()
        return replace(self, doors=(*self.doors[:-1], round(min(max(height, MIN_DOOR_HEIGHT), MAX_DOOR_HEIGHT), 4)))

    def move_door(self, offset: float) -> Self:
        """Move the selected door up by `offset`."""
        self._check_has_doors()
        return self.place_door(self.doors[-1] + offset)

    def toggle_second_door(self) -> Self:
        """Open a second door well apart from the first, or close all but the first."""
        self._check_has_doors()
        first_door = self.doors[0]
        if len(self.doors) > 1:
            return replace(self, doors=(first_door,))
        if abs(1 - 2 * first_door) > 2 * DOOR_GAP:
            return replace(self, doors=(first_door, round(1 - first_door, 4)))
        return replace(self, doors=(first_door, 0.15 if first_door >= 0.5 else 0.85))

    def select_other_door(self) -> Self:
        """Select the door that is not selected."""
        return replace(self, doors=self.doors[::-1])

    def select_nearest_door(self, height: float) -> Self:
        """Select the door nearest to `height`."""
        return replace(self, doors=tuple(sorted(self.doors, key=lambda door: -abs(door - height))))

    def add_wall(self, corner: Point, opposite_corner: Point) -> Self:
        """Add the wall that covers both corners."""
        return self._replace_walls((*self.walls, make_wall(corner, opposite_corner)))

    def toggle_block(self, point: Point) -> Self:
        """If `point` is in a wall, cut the square around it out of all walls. Otherwise fill that square."""
        offset = (BLOCK_SIZE - WALL_THICKNESS) / 2
        x, y = point
        block = make_wall((x - offset, y - offset), (x + offset, y + offset))
        if not self._find_walls(point):
            return self._replace_walls((*self.walls, block))
        is_center_wall_cut = any(_subtract_box(wall, block) != [wall] for wall in standard_room(*self.doors).walls)
        state = replace(self, doors=(), walls=self.room.walls) if is_center_wall_cut else self
        return state._replace_walls(tuple(part for wall in state.walls for part in _subtract_box(wall, block)))

    def remove_wall(self, point: Point) -> Self:
        """Remove the wall at `point`. If that is part of the center wall, its other parts become ordinary walls."""
        hit_walls = self._find_walls(point)
        if not hit_walls:
            raise InputError("there is no wall here to erase")
        removed_wall = hit_walls[-1]
        state = self if removed_wall in self.walls else replace(self, doors=(), walls=self.room.walls)
        return replace(state, walls=tuple(wall for wall in state.walls if wall != removed_wall))

    def _find_walls(self, point: Point) -> list[Box]:
        x, y = point
        tolerance = WALL_THICKNESS / 4
        return [
            (x0, y0, x1, y1)
            for x0, y0, x1, y1 in self.room.walls
            if x0 - tolerance <= x <= x1 + tolerance and y0 <= y <= y1
        ]

    def _replace_walls(self, walls: tuple[Box, ...]) -> Self:
        if len(walls) > MAX_WALLS - (MAX_CENTER_WALL_PARTS if self.doors else 0):
            raise InputError(f"a room has at most {MAX_WALLS} walls")
        return replace(self, walls=walls)

    def _check_has_doors(self) -> None:
        if not self.doors:
            raise InputError("this room has no door that slides: press e to edit its walls, or l for another room")


def make_wall(corner: Point, opposite_corner: Point) -> Box:
    """Return the box around both corners, padded by half a wall's thickness and aligned to the camera's pixels."""
    (x0, x1), (y0, y1) = (
        sorted(round(value / PIXEL_SIZE) * PIXEL_SIZE for value in pair)
        for pair in zip(corner, opposite_corner, strict=True)
    )
    padding = WALL_THICKNESS / 2
    return max(x0 - padding, 0.0), max(y0 - padding, 0.0), min(x1 + padding, 1.0), min(y1 + padding, 1.0)


def _subtract_box(wall: Box, hole: Box) -> list[Box]:
    """Return the parts of `wall` that lie outside `hole`."""
    x0, y0, x1, y1 = wall
    left, bottom, right, top = max(x0, hole[0]), max(y0, hole[1]), min(x1, hole[2]), min(y1, hole[3])
    if left >= right or bottom >= top:
        return [wall]
    parts = (x0, y0, left, y1), (right, y0, x1, y1), (left, y0, right, bottom), (left, top, right, y1)
    return [part for part in parts if part[0] < part[2] and part[1] < part[3]]


def _find_doors(room: Room) -> tuple[float, ...]:
    """Return the heights of two or more doors that give the standard room the layout of `room`, or an empty tuple."""
    edges = [0.0, *sorted(y for _, y0, _, y1 in room.walls for y in (y0, y1)), 1.0]
    doors: list[float] = []
    for low, high in zip(edges[::2], edges[1::2], strict=True):
        door_count = math.ceil(round((high - low) / DOOR_GAP, 6))  # overlapping doors form one opening
        spacing = max(high - low - DOOR_GAP, 0) / max(door_count - 1, 1)
        doors += [round(low + DOOR_GAP / 2 + index * spacing, 9) for index in range(door_count)]
    if len(doors) < 2 or not room.walls or doors[-1] > 1 - DOOR_GAP / 2:
        return ()
    if standard_room(*reversed(doors)) == room:  # keeps the order of `--door 0.8,0.2`
        return tuple(reversed(doors))
    candidate = standard_room(*doors)
    return (
        tuple(doors)
        if (candidate.walls, candidate.start, candidate.goal) == (room.walls, room.start, room.goal)
        else ()
    )
