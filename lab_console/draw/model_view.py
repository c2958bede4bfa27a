"""Scenes of a model's latents. A map is drawn as a heatmap, a vector as bars, and a keypoint on its free-space map."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from lab_console.draw.capabilities import TerminalCapabilities
from lab_console.draw.cells import CellBuffer, Drawable, draw_side_by_side
from lab_console.draw.colors import CYAN, FAINT, WHITE
from lab_console.draw.heatmap import Heatmap
from lab_console.draw.scene import Lines, Mark, Scene

if TYPE_CHECKING:
    from engine.experiments.interactive.model_view import KeypointState, LatentSnapshot
    from engine.world.geometry import Array


@dataclass(frozen=True, eq=False)
class KeypointDrawing:
    """A keypoint on the free-space map, above its position and velocity in figures."""

    state: "KeypointState"

    def draw(self, columns: int, rows: int, capabilities: TerminalCapabilities) -> CellBuffer:
        """Render the map, and two rows of text."""
        state = self.state
        row_count, column_count = state.free_space.shape
        heatmap = Heatmap(1 - state.free_space, limits=(0, 1))
        scene = Scene(heatmap, marks=[Mark(state.image_position, "●", WHITE)], aspect=column_count / row_count)
        caption = "position {:5.1f} {:5.1f}\nvelocity {:+5.2f} {:+5.2f}".format(*state.position, *state.velocity)
        return draw_side_by_side([scene], columns, max(rows - 2, 0), capabilities, caption if rows >= 2 else "")


def build_latent_drawings(latents: Sequence["LatentSnapshot"]) -> list[Drawable]:
    """Return a drawing of each of one model's `latents`, all on the same scale."""
    if latents[0].keypoint:
        return [KeypointDrawing(latent.keypoint) for latent in latents if latent.keypoint]
    arrays = [_compute_salience(latent.values) if latent.is_map else latent.values for latent in latents]
    limit = max(_find_largest_magnitude(array) for array in arrays)
    if not latents[0].is_map:
        return [build_vector_scene(array, limit) for array in arrays]
    aspect = arrays[0].shape[1] / arrays[0].shape[0]
    return [Scene(Heatmap(array, "", "magma", (0, limit), smooth=False), aspect=aspect) for array in arrays]


def build_vector_scene(values: "Array", limit: float | None = None, title: str = "") -> Scene:
    """Build a bar for each of `values` [n], on an axis from −`limit` to `limit` (default: the largest magnitude)."""
    xs = (np.arange(len(values)) + 0.5) / len(values)
    tops = 0.5 + 0.5 * values / (limit or _find_largest_magnitude(values))
    bars = np.stack([np.stack([xs, np.full_like(xs, 0.5)], -1), np.stack([xs, tops], -1)], 1)
    axis = Lines([(0, 0.5), (1, 0.5)], FAINT, ascii_fallback="-")
    return Scene(lines=[axis, Lines(bars, CYAN, ascii_fallback="|")], title=title, aspect=None)


def describe_latent(latent: "LatentSnapshot") -> str:
    """Return the kind and the size of `latent`."""
    if latent.keypoint:
        return "position, velocity"
    if latent.is_map:
        return "a {}×{}×{} map".format(*latent.values.shape)
    return f"{len(latent.values):,} numbers"


def _compute_salience(values: "Array") -> "Array":
    """The distance [rows, columns] of each cell of `values` [channels, rows, columns] from the median cell."""
    return np.linalg.norm(values - np.median(values, (1, 2), keepdims=True), axis=0)


def _find_largest_magnitude(values: "Array") -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0)) or 1
