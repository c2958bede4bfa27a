"""The state and the services that screens and widgets get from the app."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

from textual import events
from textual.app import App
from textual.filter import LineFilter, Monochrome
from textual.widget import Widget

from engine.errors import InputError
from lab_console.draw.capabilities import TerminalCapabilities
from lab_console.draw.colors import THEMES
from lab_console.tui.driver import TerminalDriver
from lab_console.tui.filters import AsciiFilter, NoColorFilter, ThemeFilter
from lab_console.tui.key_queue import KeyQueue
from lab_console.tui.themes import build_textual_theme

if TYPE_CHECKING:
    from engine.world.room import Room

DEFAULT_MODEL = "bundled:spatial"  # as in engine.card, whose imports would delay the first paint
TABS = {
    "door": "Door lab",
    "planner": "Planner",
    "adapt": "Adapt",
    "runs": "Runs",
    "results": "Results",
    "explain": "Explain",
}
ENV_TAB_TITLES = {"door": "Env lab"}  # replace those of `TABS` while an outside environment is open
ERROR_DISPLAY_SECONDS = 8


class TourCaption(NamedTuple):
    """What the tour's bar shows for one step."""

    heading: str
    lines: tuple[str, str]


class BaseApp(App[InputError]):
    """The part of the app that depends on no screen. Its return value is an error in the command line, if any."""

    def __init__(
        self,
        model: str = DEFAULT_MODEL,
        device: str = "auto",
        capabilities: TerminalCapabilities | None = None,
        tab: str = "door",
        room: Room | None = None,
        room_name: str | None = None,
        env: str | None = None,
    ) -> None:
        super().__init__(driver_class=TerminalDriver)
        self.model = model  # the model that a screen starts with when it is first opened
        self.device = device
        self.tab = tab
        self.initial_room = room
        self.initial_room_name = room_name
        self.env = env  # an outside environment as `--env` takes it, or None for the built-in room
        self.has_user_input = tab != "door"  # if False, the first tab shows only what the command line named
        self.tour_caption: TourCaption | None = None  # of the current step, during the tour
        self._key_queue = KeyQueue(self)
        self.exit_messages: list[str] = []  # to be printed after the terminal is restored
        for theme in THEMES.values():
            self.register_theme(build_textual_theme(theme))
        self.set_capabilities(capabilities or TerminalCapabilities())

    def set_capabilities(self, capabilities: TerminalCapabilities) -> None:
        """Draw all screens for `capabilities` from now on. A screen or widget that caches its output has `redraw`."""
        self.capabilities = capabilities
        self.theme = capabilities.theme.name
        self._theme_filters = [ThemeFilter(capabilities.theme)] if capabilities.theme.replacements else []
        self._capability_filters: list[LineFilter] = []
        if capabilities.ascii:
            self._capability_filters.append(AsciiFilter())
        if not capabilities.color_count:
            self._capability_filters.append(NoColorFilter())
        for screen in chain.from_iterable(self._screen_stacks.values()):
            for widget in screen.walk_children(Widget, with_self=True):
                if redraw := getattr(widget, "redraw", None):
                    redraw()
                widget.refresh()

    async def on_event(self, event: events.Event) -> None:
        """Pass each new key through the queue. Keys that are still on their way during shutdown are dropped."""
        if isinstance(event, events.Key) and (
            not self.screen_stack or (not event.is_forwarded and self._key_queue.hold(event))
        ):
            return
        await super().on_event(event)

    def get_tab_titles(self) -> dict[str, str]:
        """Return the title of each tab, in order."""
        return TABS | ENV_TAB_TITLES if self.env else TABS

    def get_line_filters(self) -> Sequence[LineFilter]:
        """Replace Textual's monochrome filter, which still emits grays, by the terminal's own filters."""
        filters = [line_filter for line_filter in super().get_line_filters() if not isinstance(line_filter, Monochrome)]
        # The theme's goes first: Textual's turn a canvas's indexed colors into #rrggbb, like those of text.
        return [*self._theme_filters, *filters, *self._capability_filters]

    def has_pending_output(self) -> bool:
        """Return whether frames that were already drawn are still queued for the terminal."""
        return isinstance(self._driver, TerminalDriver) and self._driver.has_pending_output

    def notify(self, message: str, **options: Any) -> None:  # type: ignore[override]
        """Show `message` in place of the previous one. It may hold user input, so it is never parsed as markup."""
        self.clear_notifications()
        options["markup"] = False
        super().notify(message, **options)

    def show_error(self, error: Exception) -> None:
        """Show `error` as a one-line notification."""
        from engine.runs.failures import format_error

        self.notify(format_error(error), severity="error", timeout=ERROR_DISPLAY_SECONDS)

    @contextmanager
    def handle_input_errors(self, silent: bool = False) -> Iterator[None]:
        """Turn an InputError or OSError into a notification, or ignore it if `silent`."""
        try:
            yield
        except (InputError, OSError) as error:
            if not silent:
                self.show_error(error)

    async def run_action(self, *arguments: Any, **options: Any) -> bool:
        """Run every action inside `handle_input_errors`."""
        self.has_user_input = True
        with self.handle_input_errors():
            return await super().run_action(*arguments, **options)
        return True
