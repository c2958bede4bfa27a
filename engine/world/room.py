"""Room layouts: the unit square, with x to the right and y up, and axis-aligned rectangular walls."""

from pathlib import Path
from typing import Annotated

import tomli_w
from pydantic import AfterValidator, BeforeValidator, Field, StrictFloat

from engine.errors import InputError
from engine.files import read_toml, write_new
from engine.schema import Schema

STEP_SIZE = 0.05  # the displacement that an action of norm 1 causes
BORDER_MARGIN = 1 / 32  # the agent's minimum distance from the border
SUCCESS_RADIUS = 0.05  # an episode succeeds within this distance of its goal
WALL_LEFT, WALL_RIGHT = 0.46875, 0.53125  # the faces of the standard wall
DOOR_GAP = 0.1875  # the height of the standard door's opening
NINE_DOORS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
THREE_DOORS = (0.1, 0.5, 0.9)
MAX_WALLS = 200
FLOAT32_TOLERANCE = 1e-7  # a free point must still be free after the simulator rounds it to float32

Point = tuple[float, float]
Box = tuple[float, float, float, float]  # x0, y0, x1, y1


def _check_box_length(box: object) -> object:
    if not isinstance(box, list | tuple) or len(box) != 4:
        raise ValueError(f"{box!r:.60} must be [x0, y0, x1, y1]")
    return box


def _check_box_bounds(box: Box) -> Box:
    x0, y0, x1, y1 = box
    if not all(0 <= coordinate <= 1 for coordinate in box):
        raise ValueError(f"{list(box)} leaves the room: each coordinate must lie in 0..1")
    if x0 > x1 or y0 > y1:
        raise ValueError(f"{list(box)} must be [x0, y0, x1, y1] with x0 <= x1 and y0 <= y1")
    return box


def _check_wall_thickness(box: Box) -> Box:
    x0, y0, x1, y1 = box
    if x0 == x1 or y0 == y1:
        raise ValueError(f"{list(box)} has no thickness: a wall needs x0 < x1 and y0 < y1 to be rendered")
    return box


ValidatedBox = Annotated[
    tuple[StrictFloat, StrictFloat, StrictFloat, StrictFloat],
    BeforeValidator(_check_box_length),
    AfterValidator(_check_box_bounds),
]


class Layout(Schema):
    """The contents of a room file: the walls, and the boxes from which starts and goals are sampled."""

    walls: tuple[Annotated[ValidatedBox, AfterValidator(_check_wall_thickness)], ...] = Field(max_length=MAX_WALLS)
    start: ValidatedBox = (0.1, 0.1, 0.4, 0.9)
    goal: ValidatedBox = (0.6, 0.1, 0.9, 0.9)


class Room(Layout):
    """A named layout."""

    name: str = "room"
    door: float | None = None  # the door's height; set only for the standard room with one door

    @property
    def max_steps(self) -> int:
        """The step limit of an episode."""
        return 150 if self.door is None else 100

    def is_free(self, point: Point) -> bool:
        """Whether `point` lies outside all walls and inside the border margin."""
        x, y = point
        return _is_inside_border(point) and not any(
            x0 - FLOAT32_TOLERANCE <= x <= x1 + FLOAT32_TOLERANCE
            and y0 - FLOAT32_TOLERANCE <= y <= y1 + FLOAT32_TOLERANCE
            for x0, y0, x1, y1 in self.walls
        )

    def check_point(self, point: Point, label: str) -> None:
        """Raise an `InputError` that calls `point` by `label`, unless the point is free."""
        if not _is_inside_border(point):
            raise InputError(
                f"the {label} {point} is outside the room: x and y must lie in {BORDER_MARGIN}..{1 - BORDER_MARGIN}"
            )
        if not self.is_free(point):
            raise InputError(f"the {label} {point} is in a wall")


def _is_inside_border(point: Point) -> bool:
    x, y = point
    return BORDER_MARGIN <= x <= 1 - BORDER_MARGIN and BORDER_MARGIN <= y <= 1 - BORDER_MARGIN


def standard_room(*doors: float, gap: float = DOOR_GAP) -> Room:
    """A room with one vertical wall in the middle, and an opening of height `gap` centered on each of `doors`."""
    for door in doors:
        if not gap / 2 <= door <= 1 - gap / 2:
            raise InputError(f"a door at {door:g} does not fit: its height must lie in {gap / 2:g}..{1 - gap / 2:g}")
    edges = [0.0, *(round(door + sign * gap / 2, 9) for door in sorted(doors) for sign in (-1, 1)), 1.0]
    wall_spans = zip(edges[::2], edges[1::2], strict=True)
    return Room(
        walls=tuple((WALL_LEFT, low, WALL_RIGHT, high) for low, high in wall_spans if low < high),
        name="door " + " and ".join(f"{door:g}" for door in doors) if doors else "no door",
        door=doors[0] if len(doors) == 1 else None,
    )


def read_room(path: Path) -> Room:
    """Read the room file at `path`. The room is named after the file's stem."""
    return Room(**Layout.parse(read_toml(path), path).model_dump(), name=path.stem)


def write_room(room: Room, path: Path) -> None:
    """Write the layout of `room` as TOML to `path`, which must not exist."""
    write_new(path, tomli_w.dumps(room.model_dump(include=set(Layout.model_fields))).encode())
