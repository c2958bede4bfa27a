"""Color constants as 0xRRGGBB, shared by all screens and exported images.

The constants are the dark theme's. Drawing code names them in any theme, and `ColorTheme.resolve` translates them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

# The grays are in the xterm 256-color palette, so they need no quantization.
BACKGROUND = 0x121212
PANEL = 0x262626
FAINT = 0x585858
MUTED = 0xA8A8A8
FOREGROUND = 0xE4E4E4

WHITE = 0xFFFFFF
AMBER = 0xFFD75F
ORANGE = 0xFF875F
PINK = 0xFF87D7
RED = 0xFF5F5F
GREEN = 0x87D787
CYAN = 0x5FD7FF
BLUE = 0x87AFFF
SERIES_COLORS = (CYAN, AMBER, PINK, GREEN, ORANGE, BLUE, RED, FOREGROUND)  # for the curves of a chart

WALL = 0xBCBCBC

# Evenly spaced stops, from low to high, whose lightness changes at a steady rate.
PALETTES = {
    # The darker part of viridis, reversed: brightest at the goal, and never too bright for a line drawn over it.
    "distance": (0x35B779, 0x1F9E89, 0x26828E, 0x31688E, 0x3E4A89, 0x482878, 0x40084F),
    "magma": (0x000004, 0x1D1147, 0x51127C, 0x832681, 0xB73779, 0xE75263, 0xFC8961, 0xFEC488, 0xFCFDBF),
    "signed": (0x6FB7F5, 0x3C7DB8, 0x27476A, 0x1C1C1C, 0x6B3627, 0xBA5A38, 0xF7915F),
}
# The 256-color palette has few dark colors, so nearest-color quantization is not monotonic. These ramps are.
PALETTES_256 = {
    "distance": (0x00AFAF, 0x0087AF, 0x005FAF, 0x0000D7, 0x0000AF, 0x000087, 0x00005F),
    "magma": (0x121212, 0x00005F, 0x5F005F, 0x87005F, 0xAF005F, 0xD7005F, 0xFF5F5F, 0xFF875F, 0xFFAF87, 0xFFFFAF),
    "signed": (0x5FAFFF, 0x0087D7, 0x005FAF, 0x000087, 0x1C1C1C, 0x5F0000, 0xAF5F00, 0xD78700, 0xFFAF5F),
}
SHADE_COLOR = 0x008787  # of the shade characters that replace a palette in 16 colors
# A palette in which more light looks lighter, in any theme.
PALETTES["intensity"] = PALETTES["magma"]
PALETTES_256["intensity"] = PALETTES_256["magma"]


@dataclass(frozen=True, eq=False)
class ColorTheme:
    """Replacements for this module's constants, and the heatmaps' palettes."""

    name: str
    replacements: Mapping[int, int] = field(repr=False)  # no value is also a key, so resolving twice changes nothing
    palettes: Mapping[str, tuple[int, ...]] = field(repr=False)
    palettes_256: Mapping[str, tuple[int, ...]] = field(repr=False)

    def resolve(self, color: int) -> int:
        """Return this theme's counterpart of the constant `color`."""
        return self.replacements.get(color, color)


DARK_THEME = ColorTheme("dark", {}, PALETTES, PALETTES_256)
# For projectors. Text has a contrast ratio of at least 4.5, and the palettes are pale enough for dark lines.
LIGHT_THEME = ColorTheme(
    "light",
    {
        BACKGROUND: 0xFEFEFE,
        PANEL: 0xEEEEEE,
        FAINT: 0x6C6C6C,
        MUTED: 0x3A3A3A,
        FOREGROUND: 0x000000,
        WHITE: 0x000000,
        AMBER: 0x875F00,
        ORANGE: 0xAF5F00,
        PINK: 0xAF0087,
        RED: 0xD70000,
        GREEN: 0x005F00,
        CYAN: 0x005FAF,
        BLUE: 0x5F00D7,
        WALL: 0x303030,
    },
    {
        "distance": (0xFBFBC4, 0xD5F2B8, 0xABE6C0, 0x88D6D0, 0x7FC0E0, 0x8FA8E6, 0xA48EDE),
        "magma": (0xFEFEF4, 0xFDEFA8, 0xFDD77C, 0xFDBB5E, 0xFB9B4E, 0xF5774A, 0xE85050, 0xCC2F68, 0xA01C84),
        "signed": (0x4A90D9, 0x86B6E6, 0xC0DAF2, 0xF6F6F6, 0xFAD3B8, 0xF4A578, 0xE5733C),
        "intensity": (0x483C8C, 0x8450A0, 0xBC62A0, 0xE8808C, 0xFCAA88, 0xFED6A0, 0xFEFEE0),
    },
    {
        "distance": (0xFFFFD7, 0xD7FFD7, 0xAFFFD7, 0xAFD7FF, 0x87D7FF, 0xAFAFFF, 0xAF87FF),
        "magma": (0xFFFFFF, 0xFFFFAF, 0xFFD787, 0xFFAF5F, 0xFF875F, 0xFF5F5F, 0xD7005F, 0xAF0087),
        "signed": (0x0087FF, 0x5FAFFF, 0xAFD7FF, 0xEEEEEE, 0xFFD7AF, 0xFFAF5F, 0xFF5F00),
        "intensity": (0x5F0087, 0x875FAF, 0xAF5FAF, 0xD787AF, 0xFFAF87, 0xFFD7AF, 0xFFFFD7),
    },
)
THEMES = {theme.name: theme for theme in (DARK_THEME, LIGHT_THEME)}


def to_css(color: int) -> str:
    """Format `color` as #rrggbb, for Rich and Textual."""
    return f"#{color:06x}"
