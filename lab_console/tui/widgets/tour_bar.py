"""The rows under the tab bar that show the current step of the guided tour."""

from rich.text import Text
from textual.widget import Widget

from lab_console.draw.colors import AMBER, CYAN, to_css
from lab_console.tui.base_app import TourCaption

TOUR_KEYS = {"[": "back", "]": "next", "T": "leave"}


class TourBar(Widget):
    """A heading with the tour's keys, and two lines on what to watch. It is hidden outside the tour."""

    DEFAULT_CSS = "TourBar { display: none; height: 3; padding: 0 1; background: $panel; }"

    def __init__(self) -> None:
        super().__init__()
        self._caption: TourCaption | None = None

    def show(self, caption: TourCaption | None) -> None:
        """Display `caption`, or hide the bar."""
        if caption != self._caption:
            self._caption = caption
            self.display = caption is not None
            self.refresh()

    def render(self) -> Text:
        if self._caption is None:
            return Text()
        keys = Text("  ").join(
            Text.assemble((key, f"bold {to_css(AMBER)}"), f" {description}") for key, description in TOUR_KEYS.items()
        )
        heading = Text.assemble(
            (self._caption.heading.ljust(self.size.width - len(keys)), f"bold {to_css(CYAN)}"), keys
        )
        return Text("\n", no_wrap=True, overflow="crop").join([heading, *map(Text, self._caption.lines)])
