"""Line charts with axes and a legend."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lab_console.draw.capabilities import TerminalCapabilities
from lab_console.draw.cells import SPACE, CellBuffer
from lab_console.draw.colors import FAINT, MUTED, SERIES_COLORS
from lab_console.draw.scene import STROKE_SAMPLES, Lines

ASCII_MARKERS = "*o+x#%=~"
MIN_GRID_WIDTH, MIN_GRID_HEIGHT = 34, 9  # cells of each chart in a grid
GRID_GAP = 2  # columns


@dataclass(frozen=True, eq=False)
class Chart:
    """A drawable line chart. Limits that are omitted are computed from the data."""

    curves: Mapping[str, tuple[ArrayLike, ArrayLike]]  # name: (xs, ys). NaN and infinity leave gaps
    x_label: str = ""
    title: str = ""
    x_limits: tuple[float, float] | None = None
    y_limits: tuple[float, float] | None = None
    log_y: bool = False
    vertical_lines: Sequence[float] = ()  # x values
    vertical_line_label: str = ""  # for the legend
    baselines: Mapping[str, float] = field(default_factory=dict)  # name: y value, drawn as dotted horizontal lines
    has_curve_legend: bool = True

    def draw(self, columns: int, rows: int, capabilities: TerminalCapabilities) -> CellBuffer:
        """Render the chart. If there is no space for the plot area, only the header is drawn."""
        cells = CellBuffer(columns, rows, capabilities)
        curves = [np.stack([np.asarray(xs, float), self._scale_y(ys)], -1) for xs, ys in self.curves.values()]
        points = np.concatenate([np.empty((0, 2)), *curves])
        x_min, x_max = self.x_limits or _compute_limits(points[:, 0])
        y_min, y_max = _compute_limits(points[:, 1] if self.y_limits is None else self._scale_y(self.y_limits))
        top = self._draw_header(cells)
        height = rows - top - 2
        ticks = {0: y_max, height - 1: y_min}
        if height >= 7:
            ticks[height // 2] = _compute_midpoint(y_min, y_max)
        labels = {row: _format_tick(10**value if self.log_y else value) for row, value in ticks.items()}
        margin = max(4, *map(len, labels.values())) + 1
        if height < 1 or columns - margin < 4:
            return cells

        plot = CellBuffer(columns - margin, height, capabilities)
        origin = np.array([x_min, y_min])
        extent = np.array([x_max - x_min or 1, y_max - y_min or 1])
        for x in self.vertical_lines:
            Lines(([(x, y_min), (x, y_max)] - origin) / extent, MUTED, stroke="dotted", ascii_fallback=":").draw(plot)
        layers = []
        for index, (curve, color) in enumerate(zip(curves, cycle(SERIES_COLORS))):
            marker, stroke = _get_line_style(index, capabilities)
            path = (np.where(np.isfinite(curve), curve, np.nan) - origin) / extent
            layers.append(Lines(path, color, stroke=stroke, ascii_fallback=marker))
        for y in self._scale_y(list(self.baselines.values())):
            path = ([(x_min, y), (x_max, y)] - origin) / extent
            Lines(path, MUTED, stroke="dotted", ascii_fallback=".").draw(plot)
        _draw_interleaved(layers, plot)
        cells.paste(plot, margin, top)

        for row in range(height):
            cells.write(margin - 1, top + row, "┤" if row in labels else "│", FAINT)
            cells.write(margin - 2, top + row, labels.get(row, ""), MUTED, align=1)
        cells.write(margin - 1, rows - 2, "└" + "─" * plot.columns, FAINT)
        cells.write(margin + plot.columns // 2, rows - 1, self.x_label, MUTED, align=0.5)
        cells.write(margin, rows - 1, _format_tick(x_min), MUTED)
        cells.write(columns - 1, rows - 1, _format_tick(x_max), MUTED, align=1)
        return cells

    def _scale_y(self, values: ArrayLike) -> NDArray[np.float64]:
        array = np.asarray(values, float)
        return np.log10(np.where(array > 0, array, np.nan)) if self.log_y else array

    def _draw_header(self, cells: CellBuffer) -> int:
        """Write the title and the legend, and return the number of rows used."""
        title = cells.capabilities.spell_symbols(self.title)
        cells.write(0, 0, title)
        row = 0
        column = len(title) + 2 if title else 0
        for sample, name, color in self._list_legend_entries(cells.capabilities):
            entry = f"{sample} {cells.capabilities.spell_symbols(name)}"
            if column and column + len(entry) > cells.columns:
                row += 1
                column = 0
            cells.write(column, row, entry, color)
            column += len(entry) + 2
        return row + 1 if column else row

    def _list_legend_entries(self, capabilities: TerminalCapabilities) -> list[tuple[str, str, int]]:
        """Return the sample, the name and the color of each named line."""
        entries = []
        for index, (name, color) in enumerate(zip(self.curves, cycle(SERIES_COLORS))):
            marker, stroke = _get_line_style(index, capabilities)
            entries.append((marker if capabilities.ascii else STROKE_SAMPLES[stroke], name, color))
        if not self.has_curve_legend:
            entries.clear()
        entries += [(".." if capabilities.ascii else STROKE_SAMPLES["dotted"], name, MUTED) for name in self.baselines]
        if len(self.vertical_lines):
            entries.append((":" if capabilities.ascii else "⠅", self.vertical_line_label, MUTED))
        return [entry for entry in entries if entry[1]]


@dataclass(frozen=True, eq=False)
class ChartGrid:
    """As many of `charts` as fit legibly, in rows."""

    charts: Sequence[Chart]

    def count_visible(self, columns: int, rows: int) -> int:
        """Return how many charts are drawn in `columns` × `rows` cells."""
        return min(len(self.charts), math.prod(_get_grid_shape(columns, rows)))

    def draw(self, columns: int, rows: int, capabilities: TerminalCapabilities) -> CellBuffer:
        """Render the first `count_visible` charts. A legend that equals the previous chart's is omitted."""
        cells = CellBuffer(columns, rows, capabilities)
        charts = self.charts[: self.count_visible(columns, rows)]
        if not charts:
            return cells
        row_count = math.ceil(len(charts) / _get_grid_shape(columns, rows)[0])
        column_count = math.ceil(len(charts) / row_count)
        width, height = (columns + GRID_GAP) // column_count, rows // row_count
        for index, chart in enumerate(charts):
            row, column = divmod(index, column_count)
            if index and list(chart.curves) == list(charts[index - 1].curves):
                chart = replace(chart, has_curve_legend=False)
            cells.paste(chart.draw(width - GRID_GAP, height, capabilities), column * width, row * height)
        return cells


def _get_grid_shape(columns: int, rows: int) -> tuple[int, int]:
    return max((columns + GRID_GAP) // MIN_GRID_WIDTH, 1), max(rows // MIN_GRID_HEIGHT, 1)


def _draw_interleaved(curves: Sequence[Lines], plot: CellBuffer) -> None:
    """Draw `curves` so that none hides another. A cell has one color, so shared cells go to their curves in turn."""
    if not curves:
        return
    layers = [CellBuffer(plot.columns, plot.rows, plot.capabilities) for _ in curves]
    for curve, layer in zip(curves, layers, strict=True):
        curve.draw(layer)
    glyphs = np.stack([layer.glyphs for layer in layers])  # [curves, rows, columns]
    is_present = glyphs != SPACE
    owners = is_present.argmax(0)
    cell_counts = is_present.sum((1, 2)).tolist()
    turns: Counter[tuple[int, ...]] = Counter()  # by the curves that share a cell
    for column, row in np.argwhere(is_present.sum(0).T > 1).tolist():
        # The shortest curve goes first, since it may have no other cell.
        indices = tuple(sorted(is_present[:, row, column].nonzero()[0].tolist(), key=cell_counts.__getitem__))
        owners[row, column] = indices[turns[indices] % len(indices)]
        turns[indices] += 1
    for index, layer in enumerate(layers):
        is_owned = is_present[index] & (owners == index)
        plot.glyphs[is_owned] = layer.glyphs[is_owned]
        plot.foreground[is_owned] = layer.foreground[is_owned]


def _get_line_style(index: int, capabilities: TerminalCapabilities) -> tuple[str, str]:
    """Return the ASCII marker and the stroke of curve `index`. Without color, curves differ by stroke."""
    stroke = "thin" if capabilities.color_count or capabilities.ascii else ("thin", "thick", "dotted")[index % 3]
    return ASCII_MARKERS[index % len(ASCII_MARKERS)], stroke


def _compute_limits(values: NDArray[np.float64]) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 1)
    return (low, high) if low < high else (low - 0.5, high + 0.5)


def _compute_midpoint(low: float, high: float) -> float:
    return 0 if abs(low + high) < 0.01 * (high - low) else (low + high) / 2


def _format_tick(value: float) -> str:
    if 100 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    return f"{value + 0:.2g}" if abs(value) < 1 else f"{value:.3g}"  # adding 0 turns -0.0 into 0.0
