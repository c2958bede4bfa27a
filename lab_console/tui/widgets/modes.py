"""The first tab's input modes. Each is an invisible widget whose bindings take precedence while it has the focus."""

from dataclasses import dataclass, replace
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.message import Message
from textual.widget import Widget

from engine.envs.maze_editing import Cell, Maze
from engine.world.room import BORDER_MARGIN, Point
from lab_console.draw.colors import AMBER
from lab_console.draw.scene import Mark, Scene
from lab_console.tui.room_editor import PIXEL_SIZE, make_wall

ARROW_DIRECTIONS = {"up": (0, 1), "down": (0, -1), "left": (-1, 0), "right": (1, 0)}


def _make_arrow_bindings(action: str, description: str, tooltip: str) -> list[Binding]:
    return [
        Binding(
            key,
            f"{action}{direction}",
            description,
            key_display="←↑↓→" if key == "up" else None,
            tooltip=f"{tooltip} {key}",
        )
        for key, direction in ARROW_DIRECTIONS.items()
    ]


class Mode(Widget):
    """The base class of the modes."""

    DEFAULT_CSS = "Mode { width: 0; height: 0; }"
    HINT = ""

    class Exited(Message):
        """The user left the mode."""

    class OverlayChanged(Message):
        """The mode's own layers changed."""

    def add_overlay(self, scene: Scene) -> Scene:
        """Return `scene` with the mode's own layers."""
        return scene

    def action_exit_mode(self) -> None:
        self.post_message(self.Exited())


class DriveMode(Mode):
    """The arrow keys choose the agent's actions."""

    HINT = "The arrows push the dot. The model follows blind, as the ghost."
    BINDINGS: ClassVar[list[BindingType]] = [
        *_make_arrow_bindings("choose_action", "push", "Push the dot"),
        Binding("escape,d", "exit_mode", "done", tooltip="Stop driving"),
    ]

    @dataclass
    class ActionChosen(Message):
        """The user chose the agent's next action."""

        action: Point

    def action_choose_action(self, x: float, y: float) -> None:
        self.post_message(self.ActionChosen((x, y)))


class EditMode(Mode):
    """A cursor draws and erases walls, and places the start and the goal."""

    HINT = "b opens or closes a block. Space draws a wall, and x erases one."
    BINDINGS: ClassVar[list[BindingType]] = [
        *_make_arrow_bindings("move_cursor", "cursor", "Move the cursor"),
        Binding(
            "b", "toggle_block", "block", tooltip="Cut an opening into the wall at the cursor, or put a block there"
        ),
        Binding("space,enter", "mark_corner", "wall", tooltip="Begin a wall at the cursor, or end it there"),
        Binding("x", "erase_wall", "erase", tooltip="Erase the wall at the cursor"),
        Binding("s", "place_endpoint('start')", "start", tooltip="Put the start at the cursor"),
        Binding("g", "place_endpoint('goal')", "goal", tooltip="Put the goal at the cursor"),
        Binding("escape,e", "exit_mode", "done", tooltip="Drop the unfinished wall, or stop editing"),
        Binding("u", "undo", "undo", tooltip="Take back the last edit"),
    ]

    @dataclass
    class WallDrawn(Message):
        """The user marked both corners of a wall."""

        corner: Point
        opposite_corner: Point

    @dataclass
    class WallErased(Message):
        """The user erased the wall at `point`."""

        point: Point

    @dataclass
    class BlockToggled(Message):
        """The user opened or closed the square around `point`."""

        point: Point

    @dataclass
    class EndpointPlaced(Message):
        """The user placed the episode's `endpoint`, "start" or "goal"."""

        endpoint: str
        point: Point

    class UndoRequested(Message):
        """The user asked to undo the last edit."""

    def __init__(self) -> None:
        super().__init__(id="edit")
        self.cursor: Point = (0.25, 0.75)
        self.first_corner: Point | None = None  # of the unfinished wall

    def add_overlay(self, scene: Scene) -> Scene:
        """Add the cursor and the unfinished wall."""
        walls = [*scene.walls, make_wall(self.first_corner, self.cursor)] if self.first_corner else scene.walls
        return replace(scene, walls=walls, marks=[*scene.marks, Mark(self.cursor, "✚", AMBER)])

    def set_cursor(self, point: Point) -> None:
        """Move the cursor to the grid point nearest to `point`."""
        x, y = (min(max(round(value / PIXEL_SIZE) * PIXEL_SIZE, BORDER_MARGIN), 1 - BORDER_MARGIN) for value in point)
        self.cursor = x, y
        self.post_message(self.OverlayChanged())

    def action_move_cursor(self, x: float, y: float) -> None:
        self.set_cursor((self.cursor[0] + x * PIXEL_SIZE, self.cursor[1] + y * PIXEL_SIZE))

    def action_mark_corner(self) -> None:
        if self.first_corner:
            self.post_message(self.WallDrawn(self.first_corner, self.cursor))
            self.first_corner = None
        else:
            self.first_corner = self.cursor
        self.post_message(self.OverlayChanged())

    def action_erase_wall(self) -> None:
        self.post_message(self.WallErased(self.cursor))

    def action_toggle_block(self) -> None:
        self.post_message(self.BlockToggled(self.cursor))

    def action_place_endpoint(self, endpoint: str) -> None:
        self.post_message(self.EndpointPlaced(endpoint, self.cursor))

    def action_undo(self) -> None:
        self.post_message(self.UndoRequested())

    def action_exit_mode(self) -> None:
        self.post_message(self.OverlayChanged() if self.first_corner else self.Exited())
        self.first_corner = None


class MazeEditMode(Mode):
    """A cursor opens and closes the cells of a maze preset."""

    HINT = "Space opens or closes the cell at the cursor. Esc goes on."
    BINDINGS: ClassVar[list[BindingType]] = [
        *_make_arrow_bindings("move_cursor", "cursor", "Move the cursor"),
        Binding("space,enter,b", "toggle_cell", "open/close", tooltip="Open or close the cell at the cursor"),
        Binding("escape,e", "exit_mode", "done", tooltip="Stop editing"),
    ]

    @dataclass
    class CellToggled(Message):
        """The user opened or closed `cell`."""

        cell: Cell

    def __init__(self) -> None:
        super().__init__(id="edit")
        self.maze: Maze | None = None  # the one on screen
        self.cursor: Cell = (1, 1)

    def add_overlay(self, scene: Scene) -> Scene:
        """Add the cursor."""
        marks = [Mark(self.maze.get_cell_center(self.cursor), "✚", AMBER)] if self.maze else []
        return replace(scene, marks=[*scene.marks, *marks])

    def action_move_cursor(self, x: int, y: int) -> None:
        if self.maze:
            row, column = self.cursor
            row_count, column_count = self.maze.shape
            self.cursor = min(max(row - y, 1), row_count - 2), min(max(column + x, 1), column_count - 2)
            self.post_message(self.OverlayChanged())

    def action_toggle_cell(self) -> None:
        self.post_message(self.CellToggled(self.cursor))
