"""Diffraction through one door, and interference between two."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from engine.physics.wave import (
    GRID_SIZE,
    SCREEN_X,
    SOURCE,
    STEADY_STATE_TIME,
    compute_steady_state,
    find_fringes,
    predict_fringes,
    simulate_wave,
)
from engine.world.geometry import get_cell_centers
from engine.world.room import standard_room
from lab_console.draw.capabilities import TerminalCapabilities
from lab_console.draw.cells import CellBuffer
from lab_console.draw.chart import Chart
from lab_console.draw.colors import CYAN, WHITE
from lab_console.draw.heatmap import Heatmap
from lab_console.draw.scene import Lines, Mark, Scene
from lab_console.explain.controls import ChoiceControl, NumberControl, make_range
from lab_console.explain.explainer import Explainer, ExplainerFrame

SLIT_WIDTH = 1 / 32  # the standard doors are too wide to act as point sources
SOURCE_SIDE_ATTENUATION = 8  # for display only, because the slits transmit little of the wave
STEPS_PER_FRAME = 4
MAX_AMPLITUDE = 2.2  # of the colorbar; the central fringe of two doors has 2
# Braille dots per wavelength, below which crests are not drawn. A cell with dots loses its second pixel, so beyond
# the wall, dense crests would hide the fringes.
MIN_SOURCE_SIDE_DOTS = 3
MIN_FAR_SIDE_DOTS = 12
MIN_PIXELS_PER_FRINGE = 2.5  # with fewer, aliasing shows fringes that do not exist
BAR_COUNT = 400  # of the chart: at least one for each braille column
CELL_CENTERS = get_cell_centers(GRID_SIZE)


@dataclass(frozen=True, eq=False)
class CrestLines(Lines):
    """The wave's crests, drawn only where the terminal can resolve them."""

    wavelength: float = 1
    min_dot_count: int = 1  # braille dots per wavelength

    def draw(self, cells: CellBuffer) -> None:
        if not cells.capabilities.ascii and 4 * cells.rows * self.wavelength >= self.min_dot_count:
            super().draw(cells)


@dataclass(frozen=True, eq=False)
class FringeScene(Scene):
    """If the terminal has too few rows for the fringes, this stretches the middle half of the height over all."""

    fringe_period: float = 1  # in room widths

    def draw(self, columns: int, rows: int, capabilities: TerminalCapabilities) -> CellBuffer:
        cells = super().draw(columns, rows, capabilities)
        left, top, width, height = self.get_plot_area(columns, rows)
        pixels_per_row = 2 if capabilities.color_count > 16 and not capabilities.ascii else 1
        if width > 0 and 0 < pixels_per_row * height * self.fringe_period < MIN_PIXELS_PER_FRINGE:
            heatmap = self.heatmap and replace(self.heatmap, label="")
            margin = height // 2
            scene = Scene(heatmap, self.walls, self.lines, self.marks, aspect=None)
            stretched = scene.draw(width, height + 2 * margin, capabilities)
            cells.paste(stretched.select_rows(margin + np.arange(height)), left, top)
        return cells


def iter_frames(doors: int, apart: float, wavelength: float) -> Iterator[ExplainerFrame]:
    """Animate the wave until its steady state, beside the steady-state intensity on the screen."""
    door_heights = [round(0.5 + sign * apart / 2, 9) for sign in (1, -1)][:doors]
    room = standard_room(*door_heights, gap=SLIT_WIDTH)
    intensity = compute_steady_state(room, wavelength).screen_intensity
    fringes = find_fringes(intensity) if doors == 2 else np.empty(0)
    predicted_fringes = predict_fringes(door_heights, wavelength) if doors == 2 else np.empty(0)
    dark_fringes = predicted_fringes[::2]
    chart = Chart(
        {"": _make_bars(intensity / intensity.max() * doors**2)},
        "height",
        "Light on the far wall",
        x_limits=(0, 1),
        y_limits=(0, 4),
        vertical_lines=[*dark_fringes, *(1 - dark_fringes)],
        vertical_line_label="dark in theory",
    )
    fields = {"first dark at": _format_first_fringe(fringes), "in theory": _format_first_fringe(predicted_fringes)}
    metrics = {
        "fringes": fringes.tolist(),
        "expected_fringes": predicted_fringes.tolist(),
        "intensity": intensity.tolist(),
    }

    can_stretch = doors == 2 and apart < 0.5  # both doors are in the middle half
    fringe_period = wavelength * (SCREEN_X - 0.5) / apart if can_stretch else 1
    screen_line = Lines([(SCREEN_X, 0), (SCREEN_X, 1)], CYAN, "far wall", ascii_fallback="|")
    marks = [Mark(SOURCE, "●", WHITE, "lamp"), *(Mark((0.5, y), "▶", WHITE, "door") for y in door_heights)]
    is_source_side = CELL_CENTERS[..., 0] < 0.5
    attenuation = np.where(is_source_side, SOURCE_SIDE_ATTENUATION, 1)
    sides = (is_source_side, MIN_SOURCE_SIDE_DOTS), (~is_source_side, MIN_FAR_SIDE_DOTS)
    for state in islice(simulate_wave(room, wavelength), STEPS_PER_FRAME, None, STEPS_PER_FRAME):
        if state.time > STEADY_STATE_TIME:
            return
        amplitude = np.sqrt(state.intensity / intensity.max()) * doors / attenuation
        is_crest = (state.current > 0.88 * np.sqrt(2 * state.intensity)) & (amplitude > 0.15)
        crests = [
            CrestLines(
                CELL_CENTERS[is_crest & side][:, None],
                WHITE,
                opacities=0.5,
                wavelength=wavelength,
                min_dot_count=dot_count,
            )
            for side, dot_count in sides
        ]
        heatmap = Heatmap(amplitude, "amplitude", "intensity", (0, MAX_AMPLITUDE), smooth=False)
        scene = FringeScene(heatmap, room.walls, [*crests, screen_line], marks, fringe_period=fringe_period)
        yield ExplainerFrame(scene, chart, {"time": f"{state.time:.2f}"} | fields, metrics)


def _make_bars(intensity: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a curve that fills the area under `intensity`, which is easier to read in few cells than its outline."""
    heights = np.linspace(0, 1, BAR_COUNT)
    tips = np.interp(heights, CELL_CENTERS[:, 0, 1], intensity)
    return heights.repeat(3), np.stack([0 * tips, tips, np.nan * tips], 1).ravel()


def _format_first_fringe(fringes: np.ndarray) -> str:
    return f"{fringes[0]:.3f}" if len(fringes) else "none"


EXPLAINER = Explainer(
    summary="Light through one door or two, and its fringes",
    equation="∂²u/∂t² = ∇²u   dark where the ways differ by (n + 1/2) wavelengths",
    description="Light takes both doors at once. Where the two ways differ by half a wave they cancel, and the far"
    " wall is dark. A planner's routes can never do that.",
    suggestion="Close a door: the dark bands fill with light, and the middle gets a quarter as bright.",
    method="The wave equation, by finite differences on 128 × 128 cells inside an absorbing border. Dotted lines mark"
    f" the dark fringes of two point sources. The lamp's side is drawn {SOURCE_SIDE_ATTENUATION} times weaker. Nothing"
    " is fitted.",
    controls=(
        ChoiceControl("doors", "One door or two.", 2, (1, 2)),
        NumberControl("apart", "The distance between the doors.", 0.25, make_range(0.125, 0.625, 1 / 32)),
        NumberControl("wavelength", "In room widths.", 0.0625, make_range(0.05, 0.2, 0.0125)),
    ),
    iter_frames=iter_frames,
)
