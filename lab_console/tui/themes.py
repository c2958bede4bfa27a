"""Textual's counterparts of the color themes."""

from textual.theme import Theme

from lab_console.draw import colors
from lab_console.draw.colors import DARK_THEME, ColorTheme, to_css

CURSOR_BACKGROUNDS = {"dark": "#005f87", "light": "#afd7ff"}  # by theme


def build_textual_theme(theme: ColorTheme) -> Theme:
    """Return the theme for the widgets' CSS."""

    def resolve(color: int) -> str:
        return to_css(theme.resolve(color))

    return Theme(
        name=theme.name,
        dark=theme is DARK_THEME,
        primary=resolve(colors.CYAN),
        secondary=resolve(colors.BLUE),
        accent=resolve(colors.AMBER),
        warning=resolve(colors.AMBER),
        error=resolve(colors.RED),
        success=resolve(colors.GREEN),
        foreground=resolve(colors.FOREGROUND),
        background=resolve(colors.BACKGROUND),
        surface=resolve(colors.BACKGROUND),
        panel=resolve(colors.PANEL),
        variables={
            "faint": resolve(colors.FAINT),
            "muted": resolve(colors.MUTED),
            "block-cursor-background": CURSOR_BACKGROUNDS[theme.name],
            "block-cursor-foreground": resolve(colors.WHITE),
            "scrollbar": resolve(colors.FAINT),
            "scrollbar-background": resolve(colors.BACKGROUND),
        },
    )
