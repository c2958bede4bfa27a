"""The command palette. Unlike Textual's, it searches as each key arrives, so a burst such as `:cem⏎` acts in full."""

import re
from collections.abc import Iterable, Sequence
from typing import ClassVar

from rich.text import Text
from textual.app import SystemCommand
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.widgets import Input, OptionList

from lab_console.draw.colors import MUTED, to_css
from lab_console.tui.widgets.modals import Modal


class PaletteModal(Modal[SystemCommand]):
    """A search field over the matching commands. Before any input, it lists those whose `discover` is set."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(key, f"move_cursor('{action}')", priority=True)
        for key, action in {
            "up": "cursor_up",
            "down": "cursor_down",
            "pageup": "page_up",
            "pagedown": "page_down",
        }.items()
    ]

    def __init__(self, commands: Iterable[SystemCommand]) -> None:
        self._commands = list(commands)
        self.matches: list[SystemCommand] = []
        self._input = Input(placeholder="An action, a value such as cem, or a term", compact=True)
        self._input.cursor_blink = False
        self._list = OptionList()
        self._list.can_focus = False
        super().__init__("Search", "↑↓ choose · enter run · esc close", Vertical(self._input, self._list))

    def redraw(self) -> None:
        spell = self.lab.capabilities.spell_styled_symbols
        self.matches = find_commands(self._commands, self._input.value)
        lines = [spell(Text.assemble(match.title, "  ", (match.help, to_css(MUTED)))) for match in self.matches]
        self._list.set_options(lines or [Text("Nothing on this screen matches.", to_css(MUTED))])
        self._list.highlighted = 0 if lines else None
        super().redraw()

    def on_input_changed(self) -> None:
        self.redraw()

    def on_input_submitted(self) -> None:
        self._list.action_select()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        if self.matches:
            self.action_close(self.matches[event.option_index])

    async def action_move_cursor(self, action: str) -> None:
        await self._list.run_action(action)


def find_commands(commands: Sequence[SystemCommand], query: str) -> list[SystemCommand]:
    """Return the commands that contain each word of `query`, best first. Equally good ones keep their order."""
    words = query.casefold().split()
    if not words:
        return [command for command in commands if command.discover]

    def rank(command: SystemCommand) -> tuple[bool, bool, bool]:
        title = command.title.casefold()
        is_exact = " ".join(words) in (title, title.rpartition(": ")[2])
        starts_words = all(re.search(rf"(?<!\w){re.escape(word)}", title) for word in words)
        return not is_exact, not starts_words, not all(word in title for word in words)

    matches = [
        command for command in commands if all(word in f"{command.title} {command.help}".casefold() for word in words)
    ]
    return sorted(matches, key=rank)
