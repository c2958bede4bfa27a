"""Terminal capabilities (color depth, Unicode support, theme) and conversion of text to ASCII."""

import locale
import os
import re
import sys
import unicodedata
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from lab_console.draw.colors import DARK_THEME, ColorTheme

TRUE_COLOR = 2**24

# Every character and its fallback are one cell wide, so conversion preserves the layout.
_CHARACTERS_BY_FALLBACK = {
    "-": "─━╌╍┄═–—−▔╴╶╸╺",
    "|": "│┃║╎▏▕▎▊▌▐",
    "+": "┌┐└┘├┤┬┴┼╭╮╰╯┏┓┗┛┣┫┳┻╋┡┩╇╔╗╚╝±✚",
    "#": "█▓▉▇■",
    "=": "▅▆▀",
    ":": "▒▄▃",
    ".": "░·•…▂",
    "_": "▁",
    "^": "↑▲▴",
    "v": "↓▼▾✓✔",
    "<": "←◀◂≤",
    ">": "→▶▸≥❯⏎",
    "@": "●",
    "O": "◎◉",
    "o": "○°",
    "x": "×✗✘✕",
    "*": "◆◇★",
    "~": "≈",
    "'": "‘’",
    '"': "“”",
    "L": "λ",
    "s": "σ",
    "n": "ν",
    "Y": "ψ",
    "e": "ε",
    "p": "π",
    "D": "Δ",
}
# In running text, one character is not enough: "^v" reads as Ctrl+V, and "L" names no quantity.
_SPELLINGS = {
    **{"←↑↓→": "arrows", "↑↓": "up/down", "←→": "left/right", "↑": "up", "↓": "down", "←": "left", "→": "right"},
    **{"λ": "lambda", "σ": "sigma", "ν": "nu", "ψ": "psi", "ε": "epsilon", "π": "pi", "Δ": "delta", "Σ": "sum"},
    **{"∇²": "laplacian ", "∇": "grad ", "∂": "d", "√": "sqrt", "²": "^2", "‖": "||", "∝": "~"},
    **{"≤": "<=", "≥": ">=", "±": "+/-"},
}
_SYMBOL_PATTERN = re.compile("|".join(_SPELLINGS))
_ASCII_FALLBACKS = {
    character: fallback for fallback, characters in _CHARACTERS_BY_FALLBACK.items() for character in characters
}


@dataclass(frozen=True)
class TerminalCapabilities:
    """The color depth and character set that output must be limited to, and the theme that it is drawn in."""

    color_count: int = TRUE_COLOR  # or 256, 16 or 0
    ascii: bool = False
    theme: ColorTheme = DARK_THEME

    @classmethod
    def from_console(cls, console: Console, ascii: bool = False) -> Self:
        """Detect the capabilities of the terminal behind `console`. A pipe has no colors."""
        color_count = {"truecolor": TRUE_COLOR, "256": 256, None: 0}.get(console.color_system, 16)
        return cls(0 if console.no_color else color_count, ascii or not is_utf8_locale())

    def convert_text(self, text: str) -> str:
        """Return `text` limited to the terminal's character set."""
        return to_ascii(text) if self.ascii else text

    def spell_symbols(self, text: str) -> str:
        """In ASCII, replace the arrow keys, Greek letters and operators in `text` by words. This changes its width."""
        return _SYMBOL_PATTERN.sub(lambda match: _SPELLINGS[match[0]], text) if self.ascii else text

    def spell_styled_symbols(self, text: str | Text) -> Text:
        """Return `spell_symbols` of `text` as a new `Text`, with the same styles."""
        source = Text.assemble(text)
        if not self.ascii:
            return source
        result = Text()
        position = 0
        for match in _SYMBOL_PATTERN.finditer(source.plain):
            symbol = source[match.start()]
            result += source[position : match.start()]
            word_start = len(result)
            result.append(_SPELLINGS[match[0]])
            for span in symbol.spans:
                result.stylize(span.style, word_start)
            position = match.end()
        return result + source[position:]


def is_utf8_locale() -> bool:
    """Return whether the user's locale declares UTF-8."""
    # Python coerces LANG=C to a UTF-8 locale. Only the utf8_mode flag reveals that.
    is_coerced = sys.flags.utf8_mode and os.environ.get("LANG") in ("C", "POSIX") and not os.environ.get("LC_ALL")
    return not is_coerced and locale.getencoding().lower().replace("-", "") == "utf8"


def to_ascii(text: str) -> str:
    """Convert `text` to ASCII of the same cell width."""
    return text if text.isascii() else "".join(map(_get_ascii_fallback, text))


@lru_cache(maxsize=4096)
def _get_ascii_fallback(character: str) -> str:
    fallback = _ASCII_FALLBACKS.get(character) or unicodedata.normalize("NFKD", character)[0]
    return fallback if fallback.isascii() and cell_len(character) == 1 else "?" * cell_len(character)
