"""The help modal: what a screen shows and its keys, and on a second page the glossary."""

from typing import ClassVar

from rich.console import Group
from rich.table import Table
from rich.text import Text
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.screen import Screen
from textual.widgets import Static

from lab_console.draw.colors import AMBER, CYAN, to_css
from lab_console.formatting.glossary import INTRODUCTION, TERMS
from lab_console.tui.keys import get_active_keys
from lab_console.tui.widgets.modals import Modal

GLOBAL_KEYS = {
    "1 to 6": "Go to a tab",
    "T": "Start or leave the guided tour; [ and ] go to its previous and next step",
    "!": "Show the command that does the same from a shell",
    ": ctrl+p": "Search all actions, values and terms",
    "L": "Switch between the light and the dark theme",
    "q ctrl+c": "Quit",
}


class HelpModal(Modal[None]):
    """The screen's `HELP` with a table of its keys and the global ones, or the glossary."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("question_mark,enter", "close"),
        Binding("g,tab", "toggle_glossary", priority=True),
    ]

    def __init__(self, title: str, screen: Screen) -> None:
        self.is_glossary = False
        self._screen_title = title
        self._paragraphs = [" ".join(text.split()) for text in (screen.HELP or "").split("\n\n") if text.strip()]
        self._labels_by_tooltip: dict[str, list[str]] = {}
        for key in get_active_keys(screen):
            self._labels_by_tooltip.setdefault(key.tooltip, []).append(key.label)
        self._page = Static()
        super().__init__(title, "", VerticalScroll(self._page))

    def redraw(self) -> None:
        spell = self.lab.capabilities.spell_styled_symbols
        if self.is_glossary:
            paragraphs = [INTRODUCTION]
            rows = [
                (term.name, Text.assemble((f"{term.standard_name}. ", to_css(CYAN)), term.meaning)) for term in TERMS
            ]
        else:
            paragraphs = self._paragraphs
            rows = [(" ".join(dict.fromkeys(labels)), Text(tip)) for tip, labels in self._labels_by_tooltip.items()]
            rows += [("", Text()), *((label, Text(tooltip)) for label, tooltip in GLOBAL_KEYS.items())]
        table = Table.grid(padding=(0, 2))
        table.add_column(style=f"bold {to_css(AMBER)}", justify="right", no_wrap=True)
        for label, description in rows:
            table.add_row(spell(label), spell(description))
        self._page.update(Group(*(spell(f"{paragraph}\n") for paragraph in paragraphs), table))
        self.heading = "Glossary" if self.is_glossary else self._screen_title
        self.hint = f"g {'keys' if self.is_glossary else 'glossary'} · ↑↓ scroll · esc close"
        super().redraw()

    def action_toggle_glossary(self) -> None:
        self.is_glossary = not self.is_glossary
        self.redraw()
        self.body.scroll_home(animate=False)
