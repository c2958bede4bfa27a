"""Line filters for terminals without Unicode or without color, and for a theme other than the dark one."""

from functools import lru_cache

from rich.color import Color as RichColor
from rich.segment import Segment
from rich.style import Style
from textual.color import Color
from textual.filter import LineFilter

from lab_console.draw.capabilities import to_ascii
from lab_console.draw.colors import ColorTheme, to_css

HIGHLIGHT_BRIGHTNESS = 0.25


class AsciiFilter(LineFilter):
    """Converts all text to ASCII."""

    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [Segment(to_ascii(text), style) for text, style, _ in segments]


class NoColorFilter(LineFilter):
    """Removes all colors. A bright background, such as a cursor's, becomes reverse video."""

    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [Segment(text, style and _remove_colors(style)) for text, style, _ in segments]


class ThemeFilter(LineFilter):
    """Translates the color constants in styled text to `theme`. A canvas does that itself, as it draws."""

    def __init__(self, theme: ColorTheme) -> None:
        super().__init__()
        self._replacements = {to_css(old): RichColor.parse(to_css(new)) for old, new in theme.replacements.items()}

    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [Segment(text, style and self._translate(style)) for text, style, _ in segments]

    def _translate(self, style: Style) -> Style:
        color, bgcolor = (old and self._replacements.get(old.name) for old in (style.color, style.bgcolor))
        return style + Style.from_color(color, bgcolor)


@lru_cache(maxsize=1024)
def _remove_colors(style: Style) -> Style:
    is_bright = style.bgcolor is not None and Color.from_rich_color(style.bgcolor).brightness > HIGHLIGHT_BRIGHTNESS
    return Style(bold=style.bold, underline=style.underline, reverse=is_bright or style.reverse, meta=style.meta)
