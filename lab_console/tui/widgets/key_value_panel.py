"""A panel of labeled values that can be updated many times a second."""

from collections.abc import Mapping, Sequence

from rich.text import Text
from textual import getters
from textual.content import Content
from textual.widgets import Static

from lab_console.draw.colors import MUTED, to_css
from lab_console.tui.base_app import BaseApp

DEFAULT_WIDTH = 200  # before the first layout

type Note = str | Text | list[Text]


class KeyValuePanel(Static):
    """Its text is never parsed as markup. It requests a new layout only when its line count changes."""

    lab = getters.app(BaseApp)

    def __init__(self, title: str = "", *, id: str | None = None) -> None:
        super().__init__(id=id, classes="panel" if title else "", markup=False)
        self.border_title = title
        self.fields: Mapping[str, str | Text] = {}
        self.notes: Sequence[Note] = ()
        self.line_count = 0
        self._text = Text()

    def show(self, fields: Mapping[str, str | Text], *notes: Note) -> None:
        """Show `fields`, whose values wrap within their column, then the `notes`. A list wraps between its items."""
        self.fields = fields
        self.notes = notes
        spell = self.lab.capabilities.spell_styled_symbols
        width = self.size.width or DEFAULT_WIDTH
        labels = [self.lab.capabilities.spell_symbols(label) for label in fields]
        label_width = max(map(len, labels), default=0) + 2
        lines = []
        for label, value in zip(labels, fields.values(), strict=True):
            for index, line in enumerate(self._wrap(spell(value), width - label_width)):
                lines.append(Text.assemble((("" if index else label).ljust(label_width), to_css(MUTED)), line))
        for note in notes:
            if isinstance(note, list):
                lines += _wrap_items([spell(item) for item in note], width)
            else:
                lines += self._wrap(spell(note), width)
        text = Text("\n").join(lines)
        if text != self._text:
            has_auto_height = self.styles.height is None or self.styles.height.is_auto
            self.update(Content.from_rich_text(text), layout=has_auto_height and len(lines) != self.line_count)
            self._text = text
            self.line_count = len(lines)

    def redraw(self) -> None:
        """Lay out the same content again."""
        if self._text:
            self.show(self.fields, *self.notes)

    def on_resize(self) -> None:
        self.redraw()

    def _wrap(self, text: Text, width: int) -> list[Text]:
        fits = text.cell_len <= width and "\n" not in text.plain
        return [text] if fits else list(text.wrap(self.app.console, max(width, 1)))


def _wrap_items(items: list[Text], width: int) -> list[Text]:
    lines: list[Text] = []
    for item in items:
        if lines and len(lines[-1]) + 2 + len(item) <= width:
            lines[-1] = Text.assemble(lines[-1], "  ", item)
        else:
            lines.append(item)
    return lines
