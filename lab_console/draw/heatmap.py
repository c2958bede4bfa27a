"""Heatmaps and their colorbars."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lab_console.draw.capabilities import TerminalCapabilities
from lab_console.draw.cells import CellBuffer, blend_colors
from lab_console.draw.colors import BACKGROUND, MUTED, SHADE_COLOR

LEVEL_COUNT = 17  # odd, so that a signed map has a level for zero; small, so that contours show and frames compress


@dataclass(frozen=True, eq=False)
class Heatmap:
    """A scalar field over a whole scene."""

    values: NDArray[np.floating]  # [rows, columns], row 0 at the bottom; NaN and ±inf are not drawn
    label: str = ""  # if set, the scene gets a colorbar
    palette: str = "distance"  # a key of `PALETTES`
    limits: tuple[float, float] | None = None  # default: the range of `values`, symmetric around 0 for "signed"
    smooth: bool = True

    def get_limits(self) -> tuple[float, float]:
        """Return the values that map to the first and the last color."""
        finite = self.values[np.isfinite(self.values)]
        if self.limits or not finite.size:
            return self.limits or (0, 1)
        if self.palette == "signed":
            magnitude = float(np.abs(finite).max())
            return -magnitude, magnitude
        return float(finite.min()), float(finite.max())

    def mask_above(self, fraction: float) -> Self:
        """Hide the values above `fraction` of the range. A growing `fraction` animates a wavefront."""
        low, high = self.get_limits()
        is_visible = (self.values <= low + fraction * (high - low)) | (fraction >= 1)
        return replace(self, values=np.where(is_visible, self.values, np.nan), limits=(low, high))

    def resample(self, height: int, width: int) -> NDArray[np.floating]:
        """Return the values normalized to 0..1 as [height, width], with row 0 at the top."""
        low, high = self.get_limits()
        is_finite = np.isfinite(self.values)
        if high > low:
            normalized = (np.where(is_finite, self.values, low) - low) / (high - low)
        else:
            normalized = np.full(is_finite.shape, 0.5)
        method = Image.Resampling.BILINEAR if self.smooth else Image.Resampling.NEAREST
        total, weight = (
            np.asarray(Image.fromarray(plane[::-1].astype(np.float32)).resize((width, height), method))
            for plane in (normalized.clip(0, 1) * is_finite, is_finite)
        )
        return np.where(weight > 0.01, total / weight.clip(0.01), np.nan)

    def to_colors(self, normalized: NDArray[np.floating], capabilities: TerminalCapabilities) -> NDArray[np.int64]:
        """Map values in 0..1 to palette colors, and NaN to the background color."""
        theme = capabilities.theme
        if capabilities.color_count == 256:
            return _look_up(np.array([*theme.palettes_256[self.palette], theme.resolve(BACKGROUND)]), normalized)
        stops = np.array(theme.palettes[self.palette])
        positions = np.linspace(0, len(stops) - 1, LEVEL_COUNT)
        indices = positions.astype(int).clip(max=len(stops) - 2)
        colors = blend_colors(stops[indices], stops[indices + 1], positions - indices)
        return _look_up(np.append(colors, theme.resolve(BACKGROUND)), normalized)

    def fill_cells(self, cells: CellBuffer, normalized: NDArray[np.floating]) -> None:
        """Paint one value of `normalized` in each cell: a color, or a shade character with 16 colors or fewer."""
        if cells.capabilities.color_count > 16:
            cells.background[:] = self.to_colors(normalized, cells.capabilities)
        else:
            cells.glyphs[:] = self._to_glyphs(normalized, cells.capabilities)
            cells.foreground[:] = SHADE_COLOR

    def draw_colorbar(self, columns: int, capabilities: TerminalCapabilities) -> CellBuffer:
        """Return one row with the label, and the colors between the two limits."""
        low, high = (_format_limit(limit) for limit in self.get_limits())
        text_width = len(f"{self.label}  {low}  {high}")
        bar_width = min(max(columns - text_width, 5), LEVEL_COUNT)
        prefix = f"{self.label}  {low} " if text_width + bar_width <= columns else f"{low} "
        start = max(columns - len(prefix) - bar_width - len(high) - 1, 0) // 2
        cells = CellBuffer(columns, 1, capabilities)
        cells.write(start, 0, f"{prefix}{' ' * bar_width} {high}", MUTED)
        bar = CellBuffer(bar_width, 1, capabilities)
        self.fill_cells(bar, np.linspace(0, 1, bar_width)[None])
        cells.paste(bar, start + len(prefix), 0)
        return cells

    def _to_glyphs(self, normalized: NDArray[np.floating], capabilities: TerminalCapabilities) -> NDArray[np.int64]:
        ramp = " .,:;=" if capabilities.ascii else " ·:░▒"
        if self.palette == "signed":
            ramp = "=-- ++%"
        elif self.palette == "distance":
            ramp = ramp[:0:-1]
        return _look_up(np.array([ord(character) for character in ramp + " "]), normalized)


def _format_limit(limit: float) -> str:
    return f"{limit:.3g}" if abs(limit) >= 100 else f"{round(limit, 3) + 0:.3g}"


def _look_up(table: NDArray[np.int64], normalized: NDArray[np.floating]) -> NDArray[np.int64]:
    """The last entry of `table` is for NaN. The others divide 0..1 equally."""
    count = len(table) - 1
    return table[np.nan_to_num((normalized * count).clip(0, count - 1), nan=count).astype(int)]
