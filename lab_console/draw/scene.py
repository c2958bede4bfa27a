"""A scene: an image, a heatmap, walls, lines and marks, drawn in that order. Coordinates span 0..1, with y up."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from rich.text import Text

from lab_console.draw.capabilities import TerminalCapabilities
from lab_console.draw.cells import SPACE, CellBuffer, RasterRegion, blend_colors, rasterize_paths
from lab_console.draw.colors import BACKGROUND, FAINT, FOREGROUND, MUTED, PANEL, WALL, to_css
from lab_console.draw.heatmap import Heatmap
from lab_console.draw.rgb_image import RgbImage, quantize_colors

STROKE_SAMPLES = {"thin": "⠒⠒", "thick": "⠶⠶", "dotted": "⠂⠂", "faint": "⠔⠊"}  # as shown in a legend
UPPER_HALF_BLOCK = ord("▀")
HEATMAP_ALPHA = 0.5  # over an image
LINE_SHADOW_ALPHA = 0.45  # darkens the cells under a line, which would be invisible on a bright image
MARK_SHADOW_ALPHA = 0.6


@dataclass(frozen=True, eq=False)
class Lines:
    """One or more polylines in the same style."""

    paths: ArrayLike  # [points, 2] or [paths, points, 2]; NaN leaves a gap
    color: int = FOREGROUND
    name: str = ""  # if set, it appears in the scene's legend
    opacities: ArrayLike = 1.0  # up to 1: a scalar, or one for each path
    stroke: str = "thin"  # a key of `STROKE_SAMPLES`; distinguishes lines without color
    ascii_fallback: str = "*"

    def draw(self, cells: CellBuffer) -> None:
        """Draw the lines over `cells` as braille dots."""
        paths = np.asarray(self.paths, float)
        if not paths.size:
            return
        dots = rasterize_paths(paths.reshape(-1, *paths.shape[-2:]), self.opacities, 4 * cells.rows, 2 * cells.columns)
        if self.stroke == "dotted" or (self.stroke == "faint" and cells.capabilities.color_count <= 16):
            # Keep one dot of each 2 × 2 block that the line touches.
            blocks = dots.reshape(2 * cells.rows, 2, cells.columns, 2).max((1, 3))
            dots = np.kron(blocks, [[1, 0], [0, 0]])
        if self.stroke == "thick" and not cells.capabilities.ascii:
            dots[1:] = np.maximum(dots[1:], dots[:-1])
            dots[:, 1:] = np.maximum(dots[:, 1:], dots[:, :-1])
        cells.draw_dots(dots, self.color, self.ascii_fallback)


@dataclass(frozen=True, eq=False)
class Mark:
    """A symbol or a label, centered on a point."""

    point: Sequence[float] | NDArray[np.floating]
    text: str = "●"
    color: int = FOREGROUND
    name: str = ""  # if set, it appears in the scene's legend

    def draw(self, cells: CellBuffer) -> None:
        """Draw the mark over `cells`, unless its point is outside 0..1."""
        x, y = self.point
        if 0 <= x <= 1 and 0 <= y <= 1:
            column = min(int(x * cells.columns), cells.columns - 1)
            row = min(int((1 - y) * cells.rows), cells.rows - 1)
            cells.write(column, row, self.text, self.color, align=0.5)
            if len(self.text) == 1:
                cells.background[row, column] = blend_colors(
                    cells.background[row, column], cells.capabilities.theme.resolve(BACKGROUND), MARK_SHADOW_ALPHA
                )


@dataclass(frozen=True, eq=False)
class Scene:
    """A drawable stack of layers over the unit square."""

    heatmap: Heatmap | None = None
    walls: Sequence[tuple[float, float, float, float]] = ()  # x0, y0, x1, y1
    lines: Sequence[Lines] = ()
    marks: Sequence[Mark] = ()
    title: str = ""
    aspect: float | None = 1  # width divided by height on screen; None fills the available space
    image: RgbImage | None = None

    @classmethod
    def from_image(cls, pixels: NDArray[np.uint8], **layers: Any) -> Self:
        """Build a scene with `pixels` [height, width, 3] as its background, at their aspect ratio."""
        image = RgbImage(pixels)
        return cls(aspect=image.aspect, image=image, **layers)

    def get_plot_area(self, columns: int, rows: int) -> tuple[int, int, int, int]:
        """Return the column, row, width and height of the area between the title and the colorbar."""
        title_rows = 1 if self.title else 0
        colorbar_rows = 1 if self.heatmap and self.heatmap.label else 0
        available_rows = max(rows - title_rows - colorbar_rows, 0)
        width, height = columns, available_rows
        if self.aspect:  # a cell is twice as high as it is wide
            height = min(available_rows, int(columns / (2 * self.aspect)))
            width = round(2 * self.aspect * height)
            if self.image and columns > 0 and available_rows:  # an image of extreme aspect ratio must not vanish
                width = max(width, 1) if height else columns
                height = max(height, 1)
        return (columns - width) // 2, title_rows + (available_rows - height) // 2, width, height

    def draw(self, columns: int, rows: int, capabilities: TerminalCapabilities) -> CellBuffer:
        """Render the scene, centered and as large as fits."""
        cells = CellBuffer(columns, rows, capabilities)
        left, top, width, height = self.get_plot_area(columns, rows)
        if width <= 0 or height <= 0:
            return cells
        cells.paste(self._draw_plot(width, height, capabilities), left, top)
        cells.write(columns // 2, top - 1, self.title, align=0.5)
        if self.heatmap and self.heatmap.label:
            cells.paste(self.heatmap.draw_colorbar(columns, capabilities), 0, top + height)
        return cells

    def build_legend(self, capabilities: TerminalCapabilities) -> list[Text]:
        """Return a sample and the name of each named mark and line."""
        samples = {mark.name: (capabilities.convert_text(mark.text), mark.color) for mark in self.marks}
        for line in self.lines:
            sample = line.ascii_fallback * 2 if capabilities.ascii else STROKE_SAMPLES[line.stroke]
            samples[line.name] = sample, line.color
        return [
            Text.assemble((sample, to_css(color)), (f" {name}", to_css(MUTED)))
            for name, (sample, color) in samples.items()
            if name
        ]

    def _draw_plot(self, width: int, height: int, capabilities: TerminalCapabilities) -> CellBuffer:
        plot = CellBuffer(width, height, capabilities)
        upper_colors, lower_colors = self._draw_background(plot)
        for line in self.lines:
            line.draw(plot)
        if self.image and capabilities.color_count > 16:
            is_line = plot.glyphs != SPACE
            shadow_color = capabilities.theme.resolve(BACKGROUND)
            plot.background[is_line] = blend_colors(plot.background[is_line], shadow_color, LINE_SHADOW_ALPHA)
            plot.raster_regions.append(RasterRegion(0, 0, width, height, partial(self._render_colors, capabilities)))
        for mark in self.marks:
            mark.draw(plot)
        # A cell that is still empty shows two pixels as a half block.
        is_split = (plot.glyphs == SPACE) & (upper_colors != lower_colors)
        plot.glyphs[is_split] = UPPER_HALF_BLOCK
        plot.foreground[is_split] = upper_colors[is_split]
        plot.background[is_split] = lower_colors[is_split]
        return plot

    def _draw_background(self, cells: CellBuffer) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Paint image, heatmap and walls in whole cells. Return the colors of the cells' upper and lower halves."""
        capabilities = cells.capabilities
        wall_color = capabilities.theme.resolve(WALL)
        is_wall = self._rasterize_walls(2 * cells.rows, cells.columns)
        is_upper_wall, is_lower_wall = is_wall[::2], is_wall[1::2]
        if capabilities.color_count > 16 and not capabilities.ascii:
            colors = np.where(is_wall, wall_color, self._render_cell_colors(capabilities, *is_wall.shape))
            cells.background[:] = np.where(is_lower_wall, colors[::2], colors[1::2])
            return colors[::2], colors[1::2]
        if self.image and capabilities.color_count > 16:
            cells.background[:] = self._render_cell_colors(capabilities, cells.rows, cells.columns)
        else:
            if self.heatmap:
                self.heatmap.fill_cells(cells, self.heatmap.resample(cells.rows, cells.columns))
            if self.image:
                self.image.draw_shades(cells)
        wall_glyphs = np.array([ord(character) for character in (" ###" if capabilities.ascii else " ▀▄█")])
        has_wall = is_upper_wall | is_lower_wall
        cells.glyphs[has_wall] = wall_glyphs[is_upper_wall + 2 * is_lower_wall][has_wall]
        cells.foreground[has_wall] = wall_color
        cells.background[has_wall] = capabilities.theme.resolve(FAINT if capabilities.color_count > 16 else BACKGROUND)
        return cells.background, cells.background

    def _render_cell_colors(self, capabilities: TerminalCapabilities, height: int, width: int) -> NDArray[np.int64]:
        colors = self._render_colors(capabilities, height, width)
        return quantize_colors(colors) if self.image else colors

    def _render_colors(self, capabilities: TerminalCapabilities, height: int, width: int) -> NDArray[np.int64]:
        """Return the heatmap composited over the image as colors [height, width]."""
        if self.heatmap is None:
            if self.image is None:
                return np.full(
                    (height, width),
                    blend_colors(capabilities.theme.resolve(BACKGROUND), capabilities.theme.resolve(PANEL), 0.5),
                )
            return self.image.resample(height, width)
        normalized = self.heatmap.resample(height, width)
        heatmap_colors = self.heatmap.to_colors(normalized, capabilities)
        if self.image is None:
            return heatmap_colors
        alpha = np.where(np.isnan(normalized), 0, HEATMAP_ALPHA)
        return blend_colors(self.image.resample(height, width), heatmap_colors, alpha)

    def _rasterize_walls(self, height: int, width: int) -> NDArray[np.bool_]:
        is_wall = np.zeros((height, width), bool)
        for x0, y0, x1, y1 in self.walls:
            is_wall[_get_pixel_range(1 - y1, 1 - y0, height), _get_pixel_range(x0, x1, width)] = True
        return is_wall


def _get_pixel_range(low: float, high: float, size: int) -> slice:
    """Return the pixels whose centers lie in `low`..`high`; if there is none, the pixel that holds the midpoint."""
    start, stop = round(low * size), round(high * size)
    if start < stop:
        return slice(max(start, 0), stop)
    middle = min(int((low + high) / 2 * size), size - 1)
    return slice(middle, middle + 1)
