"""The modal that asks whether the code named by a stored file may run."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from rich.text import Text
from textual.binding import BindingType
from textual.containers import VerticalScroll
from textual.widgets import Static

from engine.trust import CodeIdentity
from lab_console.draw.colors import AMBER, to_css
from lab_console.tui.widgets.modals import Modal, TextModal

MAX_SHOWN_BYTES = 100_000  # of each file


class TrustModal(Modal[bool]):
    """Lists the files and shows their text on request. Only `y` confirms, so a repeated Enter or click cannot."""

    BINDINGS: ClassVar[list[BindingType]] = [("y", "close(True)"), ("n", "close"), ("v", "view_source")]

    def __init__(self, origin: str, unconfirmed_code: Sequence[CodeIdentity]) -> None:
        self._paths = list(dict.fromkeys(path for code in unconfirmed_code for path in code.files))
        locations = dict.fromkeys([*(code.location for code in unconfirmed_code), *map(str, self._paths)])
        text = Text("\n").join(
            [
                Text(f"{_escape_controls(origin)} names Python code that you have not confirmed:\n"),
                *(Text(_escape_controls(location), to_css(AMBER)) for location in locations),
                Text("\nIt would run with your permissions. Press y only if you trust it."),
            ]
        )
        super().__init__("Run this code?", "y run it · v view it · esc cancel", VerticalScroll(Static(text)))

    def action_view_source(self) -> None:
        text = Text("\n").join(_format_source(path) for path in self._paths)
        self.app.push_screen(TextModal("Unconfirmed code", text, "↑↓ scroll · esc back"))


def _format_source(path: Path) -> Text:
    with path.open("rb") as file:
        source = file.read(MAX_SHOWN_BYTES + 1)
    lines = [_escape_controls(line.decode(errors="replace").expandtabs(4)) for line in source.splitlines()]
    text = Text.assemble((_escape_controls(str(path)), f"bold {to_css(AMBER)}"), "\n", "\n".join(lines), "\n")
    if len(source) > MAX_SHOWN_BYTES:
        text.append(f"The file continues after these {MAX_SHOWN_BYTES:,} bytes.\n", to_css(AMBER))
    return text


def _escape_controls(text: str) -> str:
    """Make control characters visible, so that untrusted text cannot hide a line or control the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
