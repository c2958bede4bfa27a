"""The widget that displays a scene or a chart."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from rich.segment import Segment
from rich.text import Text
from textual import events, getters
from textual.content import Content
from textual.geometry import Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from lab_console.draw.cells import CellBuffer, Drawable
from lab_console.draw.scene import Scene
from lab_console.tui.base_app import BaseApp

SUBTITLE_MARGIN = 4  # cells that Textual keeps beside a subtitle
MAX_SQUARE_FRACTION = 5 / 8  # of the app's width

type PointerPhase = Literal["press", "drag", "release"]


class Canvas(Widget):
    """Displays a `Drawable`, and repaints only the part of each row that has changed.

    With `square=True` its width follows its height, so that a room fills it and its siblings get the rest.
    """

    ALLOW_SELECT = False
    DEFAULT_CSS = "Canvas { width: 1fr; height: 1fr; }"
    lab = getters.app(BaseApp)

    @dataclass
    class PointerChanged(Message):
        """A mouse button was pressed, dragged or released on a scene."""

        canvas: Canvas
        point: tuple[float, float]  # in the scene's coordinates
        phase: PointerPhase
        button: int

    def __init__(self, title: str = "", *, square: bool = False, id: str | None = None) -> None:
        super().__init__(id=id, classes="panel" if title else "")
        self.is_square = square
        self.drawable: Drawable | None = None
        self._title: str | None = None
        self._legend_entries: list[Text] = []
        self._cells: CellBuffer | None = None
        self._lines: list[list[Segment]] = []  # of `_cells`
        self.set_title(title)

    def show(self, drawable: Drawable | None) -> None:
        """Display `drawable`, or nothing."""
        self.drawable = drawable
        width, height = self.size
        previous = self._cells
        cells = self._cells = (
            drawable.draw(width, height, self.lab.capabilities) if drawable and width * height else None
        )
        if not (cells and previous and _get_format(cells) == _get_format(previous)):
            self._lines = cells.to_segments() if cells else []
            self.refresh()
            return
        rows = cells.find_changed_rows(previous)
        dirty_regions = []
        for row, line in zip(rows.tolist(), cells.select_rows(rows).to_segments(), strict=True):
            if line != self._lines[row]:
                dirty_regions.append(_find_dirty_region(row, self._lines[row], line, width))
                self._lines[row] = line
        if dirty_regions:
            self.refresh(*dirty_regions)

    def redraw(self) -> None:
        """Draw the same content again, for the app's current capabilities."""
        self.show(self.drawable)

    def set_title(self, title: str) -> None:
        """Set the border's title, which is never parsed as markup."""
        if title != self._title:
            self._title = title
            self.border_title = Content(title)

    def show_legend(self, entries: list[Text]) -> None:
        """Show a scene's legend in the bottom border, without its first entries if it is too wide."""
        if entries != self._legend_entries:
            self._legend_entries = entries
            self._fit_legend()

    def _fit_legend(self) -> None:
        entries = self._legend_entries
        while len(entries) > 1 and len(Text(" ").join(entries)) > self.size.width - SUBTITLE_MARGIN:
            entries = entries[1:]
        self.border_subtitle = Text(" ").join(entries)

    def set_square(self, square: bool) -> None:
        """Switch between a width that follows the height and a flexible one."""
        if square != self.is_square:
            self.is_square = square
            self.styles.width = "1fr"
            self.call_after_refresh(self.on_resize)

    def render_line(self, y: int) -> Strip:
        if self._cells and y < self._cells.rows and self._cells.columns == self.size.width:
            return Strip(self._lines[y], self._cells.columns)
        return Strip.blank(self.size.width, self.rich_style)

    def on_resize(self) -> None:
        if self.is_square:
            square_width = 2 * (self.size.height - 1) + self.gutter.width  # one row is left for the colorbar
            self.styles.width = min(square_width, int(self.app.size.width * MAX_SQUARE_FRACTION))
        if self._legend_entries:
            self._fit_legend()
        self.show(self.drawable)

    def on_mouse_down(self, event: events.MouseDown) -> None:
        self.capture_mouse()
        self._post_pointer_event(event, "press")

    def on_mouse_move(self, event: events.MouseMove) -> None:
        if self.app.mouse_captured is self:
            self._post_pointer_event(event, "drag")

    def on_mouse_up(self, event: events.MouseUp) -> None:
        if self.app.mouse_captured is self:
            self.release_mouse()
            self._post_pointer_event(event, "release")

    def _post_pointer_event(self, event: events.MouseEvent, phase: PointerPhase) -> None:
        if not isinstance(self.drawable, Scene):
            return
        left, top, width, height = self.drawable.get_plot_area(*self.size)
        column, row = event.get_content_offset_capture(self)
        if width and height:
            x = min(max((column - left + 0.5) / width, 0), 1)
            y = min(max(1 - (row - top + 0.5) / height, 0), 1)
            self.post_message(self.PointerChanged(self, (x, y), phase, event.button))


def _get_format(cells: CellBuffer) -> tuple[object, ...]:
    return cells.columns, cells.rows, cells.capabilities


def _find_dirty_region(row: int, old_line: list[Segment], new_line: list[Segment], width: int) -> Region:
    """Return the row without its unchanged prefix and suffix."""
    prefix_width = _count_common_cells(old_line, new_line)
    suffix_width = _count_common_cells(reversed(old_line), reversed(new_line))
    return Region(prefix_width, row, width - prefix_width - suffix_width, 1)


def _count_common_cells(old_line: Iterable[Segment], new_line: Iterable[Segment]) -> int:
    common_pairs = takewhile(lambda pair: pair[0] == pair[1], zip(old_line, new_line, strict=False))
    return sum(len(segment.text) for segment, _ in common_pairs)
