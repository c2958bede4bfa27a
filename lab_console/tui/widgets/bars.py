"""The tab bar at the top of every screen, and the key bar at the bottom."""

from collections.abc import Mapping
from dataclasses import dataclass

from rich.style import Style
from rich.text import Text
from textual import getters
from textual.events import Click
from textual.message import Message
from textual.widget import Widget

from lab_console.draw.colors import AMBER, BACKGROUND, CYAN, FOREGROUND, MUTED, to_css
from lab_console.formatting.names import elide_middle
from lab_console.tui.base_app import BaseApp
from lab_console.tui.keys import get_active_keys

# Clickable text carries plain style metadata. Textual's `@click` would underline it and repaint on every hover.
SELECTED_STYLE = Style(color=to_css(BACKGROUND), bgcolor=to_css(CYAN), bold=True)
MIN_STATUS_WIDTH = 8
STATUS_SEPARATOR = " · "  # between the model's name and each detail


class TabBar(Widget):
    """The numbered tabs, and a status text at the right."""

    @dataclass
    class TabClicked(Message):
        """The user clicked `tab`."""

        tab: str

    def __init__(self) -> None:
        super().__init__()
        self._titles: Mapping[str, str] = {}
        self._active_tab = ""
        self._status = ""

    def show(self, titles: Mapping[str, str], active_tab: str, status: str) -> None:
        """Set the bar's content. It is repainted only if that has changed."""
        if (titles, active_tab, status) != (self._titles, self._active_tab, self._status):
            self._titles = titles
            self._active_tab = active_tab
            self._status = status
            self.refresh()

    def render(self) -> Text:
        """To fit the model's name, close up the tabs, then drop the details, and only then shorten the name."""
        name = self._status.partition(STATUS_SEPARATOR)[0]
        bar = self._render_tabs(is_padded=True)
        if len(bar) + len(self._status) + 2 > self.size.width:
            bar = self._render_tabs(is_padded=False)
        width = self.size.width - len(bar) - 2
        if width >= MIN_STATUS_WIDTH:
            status = self._status if len(self._status) <= width else elide_middle(name, width)
            bar.append(f" {status:>{width}} ", to_css(MUTED))
        return bar

    def _render_tabs(self, is_padded: bool) -> Text:
        """Unless `is_padded`, neighboring tabs share one space, which the active one owns."""
        bar = Text(no_wrap=True, overflow="crop")
        for number, (tab, title) in enumerate(self._titles.items(), 1):
            target = Style(meta={"tab": tab})
            leading_space = "" if bar.plain.endswith(" ") and not is_padded else " "
            if tab == self._active_tab:
                bar.append(f"{leading_space}{number} {title} ", target + SELECTED_STYLE)
            else:
                bar.append(f"{leading_space}{number} ", target + Style(color=to_css(MUTED)))
                bar.append(f"{title} " if is_padded else title, target + Style(color=to_css(FOREGROUND)))
        return bar

    def on_click(self, event: Click) -> None:
        if tab := event.style.meta.get("tab"):
            self.post_message(self.TabClicked(tab))


class KeyBar(Widget):
    """As many of the active keys as fit, followed by the keys for help and quit."""

    lab = getters.app(BaseApp)

    @dataclass
    class KeyClicked(Message):
        """The user clicked the entry of `key`."""

        key: str

    def on_mount(self) -> None:
        self.screen.bindings_updated_signal.subscribe(self, lambda _: self.refresh())

    def render(self) -> Text:
        bar = Text(no_wrap=True, overflow="crop")
        suffix = _format_entry("?", "help", "question_mark") + _format_entry("q", "quit", "q")
        for key in get_active_keys(self.screen):
            entry = self.lab.capabilities.spell_styled_symbols(_format_entry(key.group_label, key.description, key.key))
            if key.is_in_key_bar and len(bar) + len(entry) + len(suffix) <= self.size.width:
                bar.append(entry)
        bar.pad_right(self.size.width - len(bar) - len(suffix))
        return bar + suffix

    def on_click(self, event: Click) -> None:
        if key := event.style.meta.get("key"):
            self.post_message(self.KeyClicked(key))


def _format_entry(label: str, description: str, key: str) -> Text:
    target = Style(meta={"key": key})
    return Text.assemble((f" {label} ", target + Style(color=to_css(AMBER), bold=True)), (f"{description} ", target))
