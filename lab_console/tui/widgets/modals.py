"""Modal dialogs: a list to select from, a line of input, and a text. Escape closes each."""

from collections.abc import Mapping
from typing import ClassVar

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text
from textual import getters
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Vertical, VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen
from textual.widget import Widget
from textual.widgets import Input, OptionList, Static

from lab_console.draw.colors import MUTED, to_css
from lab_console.tui.base_app import BaseApp

MAX_NAME_WIDTH = 24  # a longer option name gets a line of its own


class Modal[Answer](ModalScreen[Answer]):
    """A bordered widget over the screen. It is dismissed with an answer, or with None if canceled."""

    BINDINGS: ClassVar[list[BindingType]] = [("escape,q", "close")]
    lab = getters.app(BaseApp)

    def __init__(self, title: str, hint: str, body: Widget) -> None:
        super().__init__()
        self.body = body
        self.heading = title
        self.hint = hint
        body.add_class("modal")

    def compose(self) -> ComposeResult:
        self.redraw()
        yield self.body

    def redraw(self) -> None:
        """Build the content for the app's capabilities."""
        self.body.border_title = Content(self.lab.capabilities.spell_symbols(self.heading))
        self.body.border_subtitle = Content(self.lab.capabilities.spell_symbols(self.hint))

    def action_close(self, answer: Answer | None = None) -> None:
        if self.is_current:  # a held key repeats before the modal is removed
            self.dismiss(answer)


class SelectModal(Modal[str]):
    """Selects a key of `options`, whose values are descriptions."""

    def __init__(self, title: str, options: Mapping[str, str], current: str | None = None) -> None:
        self.names = list(options)
        self._options = options
        self._list = OptionList(*self.names, markup=False)
        self._list.highlighted = self.names.index(current) if current in self.names else 0
        super().__init__(title, "enter choose · esc close", self._list)

    def redraw(self) -> None:
        width = max((len(name) for name in self.names if len(name) <= MAX_NAME_WIDTH), default=0)
        for index, (name, description) in enumerate(self._options.items()):
            row = Table.grid()
            row.add_column(width=width + 2)
            row.add_column(style=to_css(MUTED), overflow="fold")
            is_long = len(name) > width
            row.add_row(Text("" if is_long else name), self.lab.capabilities.spell_styled_symbols(description))
            self._list.replace_option_prompt_at_index(
                index, Group(Text(name, overflow="fold"), row) if is_long else row
            )
        super().redraw()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.action_close(self.names[event.option_index])


class InputModal(Modal[str]):
    """Prompts for one line of text. An empty line cancels."""

    def __init__(self, title: str, value: str = "") -> None:
        text_input = Input(value, compact=True)
        text_input.cursor_blink = False
        super().__init__(title, "enter accept · esc close", Vertical(text_input))

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.action_close(event.value.strip() or None)


class TextModal(Modal[None]):
    """Displays scrollable text, which is never parsed as markup."""

    BINDINGS: ClassVar[list[BindingType]] = [("question_mark,enter", "close")]

    def __init__(self, title: str, text: RenderableType, hint: str = "esc close") -> None:
        super().__init__(title, hint, VerticalScroll(Static(text, markup=False)))
