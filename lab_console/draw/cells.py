"""The terminal cell buffer, and its primitives: text, braille dots and color arithmetic."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray
from rich.cells import cell_len
from rich.color import Color
from rich.segment import Segment
from rich.style import Style

from lab_console.draw.capabilities import TerminalCapabilities
from lab_console.draw.colors import BACKGROUND, FOREGROUND

SPACE = ord(" ")
BRAILLE_BASE = 0x2800
BRAILLE_BITS = np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]])  # [row, column] within a cell
_CUBE_LEVELS = (0, 95, 135, 175, 215, 255)
_XTERM_COLORS = np.array(
    [(red, green, blue) for red in _CUBE_LEVELS for green in _CUBE_LEVELS for blue in _CUBE_LEVELS]
    + [(8 + 10 * level,) * 3 for level in range(24)]
)  # palette indices 16 to 255


@dataclass(frozen=True)
class RasterRegion:
    """A rectangle of cells whose background can be rendered again at a higher resolution for image export."""

    column: int
    row: int
    columns: int
    rows: int
    render: Callable[[int, int], NDArray[np.int64]]  # (height, width) -> 0xRRGGBB [height, width]


class CellBuffer:
    """A grid of characters with foreground and background colors, row 0 at the top. It is a Rich renderable."""

    def __init__(self, columns: int, rows: int, capabilities: TerminalCapabilities) -> None:
        self.columns = max(columns, 0)
        self.rows = max(rows, 0)
        self.capabilities = capabilities
        self.glyphs = np.full((self.rows, self.columns), SPACE, "<u4")
        self.foreground = np.full((self.rows, self.columns), capabilities.theme.resolve(FOREGROUND), np.int64)
        self.background = np.full((self.rows, self.columns), capabilities.theme.resolve(BACKGROUND), np.int64)
        self.raster_regions: list[RasterRegion] = []

    def write(self, column: int, row: int, text: str, color: int = FOREGROUND, align: float = 0) -> None:
        """Write `text`, shifted to fit. `align` is 0 to start at `column`, 0.5 to center on it, 1 to end at it."""
        text = "".join(
            character if character.isprintable() and cell_len(character) == 1 else "?"
            for character in self.capabilities.convert_text(text)
        )
        text = text[: self.columns]
        if text and 0 <= row < self.rows:
            start = min(max(column - int(align * (len(text) - 1)), 0), self.columns - len(text))
            self.glyphs[row, start : start + len(text)] = [ord(character) for character in text]
            self.foreground[row, start : start + len(text)] = self.capabilities.theme.resolve(color)

    def paste(self, source: "CellBuffer", column: int, row: int) -> None:
        """Copy `source` with its top left corner at (`column`, `row`), cropped to this buffer."""
        for target_plane, source_plane in (
            (self.glyphs, source.glyphs),
            (self.foreground, source.foreground),
            (self.background, source.background),
        ):
            window = target_plane[row : row + source.rows, column : column + source.columns]
            window[:] = source_plane[: window.shape[0], : window.shape[1]]
        self.raster_regions += [
            replace(region, column=region.column + column, row=region.row + row) for region in source.raster_regions
        ]

    def draw_dots(self, opacities: NDArray[np.float64], color: int, ascii_fallback: str) -> None:
        """Draw the nonzero entries of `opacities` [4 × rows, 2 × columns] as braille dots."""
        dot_rows, dot_columns = np.divmod(np.flatnonzero(opacities > 0), 2 * self.columns)
        is_drawn = np.zeros((self.rows, self.columns), bool)
        is_drawn[dot_rows // 4, dot_columns // 2] = True
        blocks = opacities.reshape(self.rows, 4, self.columns, 2).swapaxes(1, 2)[is_drawn]  # [drawn cells, 4, 2]
        bits = ((blocks > 0) * BRAILLE_BITS).sum((1, 2))
        self.glyphs[is_drawn] = ord(ascii_fallback) if self.capabilities.ascii else BRAILLE_BASE + bits
        # With four opacity levels, neighboring cells share escape sequences and a frame stays small.
        levels = np.ceil(blocks.max((1, 2)) * 4) / 4
        alpha = 0.25 + 0.75 * levels if self.capabilities.color_count > 16 else 1
        self.foreground[is_drawn] = blend_colors(
            self.background[is_drawn], self.capabilities.theme.resolve(color), alpha
        )

    def to_segments(self) -> list[list[Segment]]:
        """Return each row as Rich segments, one for each run of equal style."""
        color_count = self.capabilities.color_count
        styles = self.background << 24 | self.foreground
        # A space has no visible foreground, so it joins the run on its left if the background is equal.
        needs_own_style = (self.glyphs != SPACE) | (np.diff(self.background, prepend=-1) != 0)
        style_columns = np.maximum.accumulate(needs_own_style * np.arange(self.columns), 1)
        styles = np.take_along_axis(styles, style_columns, 1) if color_count else np.zeros_like(styles)
        is_run_start = np.diff(styles, prepend=-1) != 0
        lines = []
        for glyphs, row_styles, row_is_run_start in zip(self.glyphs, styles.tolist(), is_run_start, strict=True):
            text = glyphs.tobytes().decode("utf-32-le")
            starts = row_is_run_start.nonzero()[0].tolist()
            spans = zip(starts, [*starts[1:], self.columns], strict=False)
            runs = ((text[start:stop], row_styles[start]) for start, stop in spans)
            lines.append([Segment(run, _build_style(style, color_count, run.isspace())) for run, style in runs])
        return lines

    def select_rows(self, row_indices: NDArray[np.int64]) -> "CellBuffer":
        """Return a buffer of the rows `row_indices` alone."""
        selected = CellBuffer(self.columns, len(row_indices), self.capabilities)
        selected.glyphs = self.glyphs[row_indices]
        selected.foreground = self.foreground[row_indices]
        selected.background = self.background[row_indices]
        return selected

    def find_changed_rows(self, other: "CellBuffer") -> NDArray[np.int64]:
        """Return the indices of the rows that differ from those of `other`, which has the same size."""
        is_changed = (self.glyphs != other.glyphs) | (self.foreground != other.foreground)
        return np.flatnonzero((is_changed | (self.background != other.background)).any(1))

    def __rich_console__(self, *_: object) -> Iterator[Segment]:
        for line in self.to_segments():
            yield from line
            yield Segment.line()

    def __str__(self) -> str:
        return "\n".join(row.tobytes().decode("utf-32-le") for row in self.glyphs)


class Drawable(Protocol):
    """Anything that renders to terminal cells."""

    def draw(self, columns: int, rows: int, capabilities: TerminalCapabilities) -> CellBuffer:
        """Return a buffer of exactly `columns` × `rows` cells."""


def draw_side_by_side(
    drawables: Sequence[Drawable], columns: int, rows: int, capabilities: TerminalCapabilities, caption: str = ""
) -> CellBuffer:
    """Draw `drawables` at equal widths, each `rows` high, with the lines of `caption` below."""
    caption_lines = caption.splitlines()
    cells = CellBuffer(columns, rows + len(caption_lines), capabilities)
    stride = (columns + 2) // len(drawables)
    for index, drawable in enumerate(drawables):
        cells.paste(drawable.draw(stride - 2, rows, capabilities), index * stride, 0)
    for index, line in enumerate(caption_lines):
        cells.write(columns // 2, rows + index, line, align=0.5)
    return cells


def rasterize_paths(paths: NDArray[np.float64], opacities: ArrayLike, height: int, width: int) -> NDArray[np.float64]:
    """Rasterize `paths` [paths, points, 2], with (x, y) in 0..1, to opacities [height, width]. NaN leaves a gap."""
    points = (paths * (1, -1) + (0, 1)).clip(-1, 2) * (width, height)
    if points.shape[1] == 1:
        points = points.repeat(2, 1)
    starts = points[:, :-1].reshape(-1, 2)
    deltas = np.diff(points, axis=1).reshape(-1, 2)
    sample_counts = np.nan_to_num(np.ceil(np.abs(deltas).max(1)) + 1).astype(int)
    segment_indices = np.arange(len(sample_counts)).repeat(sample_counts)
    sample_indices = np.arange(len(segment_indices)) - (sample_counts.cumsum() - sample_counts)[segment_indices]
    fractions = sample_indices / np.maximum(sample_counts[segment_indices] - 1, 1)
    x, y = (starts[segment_indices] + fractions[:, None] * deltas[segment_indices]).T
    is_inside = (x >= 0) & (x <= width) & (y >= 0) & (y <= height)
    path_indices = segment_indices[is_inside] // max(points.shape[1] - 1, 1)
    rows = y[is_inside].astype(int).clip(max=height - 1)
    columns = x[is_inside].astype(int).clip(max=width - 1)
    raster = np.zeros((height, width))
    np.maximum.at(raster, (rows, columns), np.broadcast_to(opacities, len(paths))[path_indices])
    return raster


def unpack_rgb(colors: ArrayLike) -> NDArray[np.int64]:
    """Convert 0xRRGGBB colors [...] to channels [..., 3]."""
    return np.asarray(colors, np.int64)[..., None] >> (16, 8, 0) & 255


def pack_rgb(channels: ArrayLike) -> NDArray[np.int64]:
    """Convert channels [..., 3] in 0..255 to 0xRRGGBB colors [...]."""
    return (np.asarray(channels).round().astype(np.int64) << (16, 8, 0)).sum(-1)


def blend_colors(base: ArrayLike, overlay: ArrayLike, alpha: ArrayLike) -> NDArray[np.int64]:
    """Interpolate from `base` (`alpha` 0) to `overlay` (`alpha` 1)."""
    base_channels = unpack_rgb(base)
    return pack_rgb(base_channels + (unpack_rgb(overlay) - base_channels) * np.asarray(alpha)[..., None])


@lru_cache(maxsize=16384)
def _build_style(packed_colors: int, color_count: int, is_blank: bool) -> Style:
    """`packed_colors` is background << 24 | foreground. A blank run omits the foreground, which halves its bytes."""
    if not color_count:
        return Style()
    foreground = None if is_blank else _to_rich_color(packed_colors & 0xFFFFFF, color_count)
    return Style.from_color(foreground, _to_rich_color(packed_colors >> 24, color_count))


@lru_cache(maxsize=16384)
def _to_rich_color(color: int, color_count: int) -> Color:
    if color_count != 256:
        # Not named #rrggbb, as text colors are: the TUI's theme filter must leave an image's pixels unchanged.
        return Color.parse("rgb({},{},{})".format(*color.to_bytes(3)))
    # Rich quantizes each channel separately, which maps dark colors to black. The nearest color keeps their order.
    return Color.from_ansi(16 + int((((_XTERM_COLORS - unpack_rgb(color)) ** 2) @ (3, 4, 2)).argmin()))
