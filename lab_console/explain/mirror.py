"""Feynman's mirror, and the phasor diagram of its amplitudes."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from engine.physics import mirror
from engine.physics.mirror import HALF_SPAN, STRIP_CENTERS, STRIP_COUNT
from lab_console.draw.colors import AMBER, CYAN, FAINT, FOREGROUND, MUTED, PINK, WHITE
from lab_console.draw.scene import Lines, Mark, Scene
from lab_console.explain.controls import ChoiceControl, Control, NumberControl, make_range
from lab_console.explain.explainer import ControlValues, Explainer, ExplainerFrame

MIRROR_Y = 0.36  # in the scene
BAR_BASELINE_Y = MIRROR_Y / 2 - 0.04
STRIPS_PER_CLICK = 5


class StripSetControl(Control):
    """A set of strip indices, written as 0-9,30. Stepping adds the strip after the last one, or removes the last."""

    allowed_values = f"strips from 0 to {STRIP_COUNT - 1}, such as 0-9,30, or none"

    def convert_text(self, text: str) -> frozenset[int]:
        if text == "none":
            return frozenset()
        indices: set[int] = set()
        for part in text.split(","):
            first, last = map(int, part.split("-") if "-" in part else (part, part))
            if not 0 <= first <= last < STRIP_COUNT:
                raise ValueError
            indices.update(range(first, last + 1))
        return frozenset(indices)

    def step_value(self, value: frozenset[int], direction: int) -> frozenset[int]:
        last = max(value, default=-1)
        return value | {min(last + 1, STRIP_COUNT - 1)} if direction > 0 else value - {last}

    def format_value(self, value: frozenset[int]) -> str:
        # Within a run of consecutive indices, the index minus its rank is constant.
        groups = groupby(enumerate(sorted(value)), lambda pair: pair[1] - pair[0])
        runs = [[index for _, index in group] for _, group in groups]
        return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs) or "none"


def iter_frames(
    strips: str, toggle: frozenset[int], weights: str, wavelength: float, lambda_: float
) -> Iterator[ExplainerFrame]:
    """Yield the single frame: the mirror, beside the sum of its amplitudes."""
    if weights == "light":
        amplitudes = mirror.compute_light_amplitudes(wavelength)
    else:
        amplitudes = mirror.compute_planner_weights(lambda_)
    mask = mirror.get_strip_mask(strips, wavelength) ^ np.isin(np.arange(STRIP_COUNT), list(toggle))
    partial_sums = mirror.compute_partial_sums(amplitudes, mask)
    total = float(abs(partial_sums[-1]))
    fields = {"total": f"{total:.1f}", "whole mirror": "100", "strips kept": f"{mask.sum()} of {STRIP_COUNT}"}
    metrics = {"total": total, "strips_kept": int(mask.sum())}
    yield ExplainerFrame(_build_mirror_scene(amplitudes, mask), _build_phasor_scene(partial_sums), fields, metrics)


def _build_mirror_scene(amplitudes: mirror.Amplitudes, mask: np.ndarray) -> Scene:
    """A few of the paths, and under each reflecting strip a bar for the real part of its amplitude."""
    source = (0.5 - HALF_SPAN, MIRROR_Y + mirror.HEIGHT)
    detector = (0.5 + HALF_SPAN, MIRROR_Y + mirror.HEIGHT)
    x = STRIP_CENTERS[mask] + 0.5
    real_parts = amplitudes.real[mask] * STRIP_COUNT
    paths = [(source, (strip_x, MIRROR_Y), detector) for strip_x in x[len(x) // 12 :: max(len(x) // 5, 1)]]
    bar_bases = np.stack([x, np.full_like(x, BAR_BASELINE_Y)], -1)
    bar_tips = np.stack([x, BAR_BASELINE_Y + BAR_BASELINE_Y * real_parts], -1)
    bars = np.stack([bar_bases, bar_tips], 1)
    strip_ends = [np.stack([x + offset / STRIP_COUNT, np.full_like(x, MIRROR_Y)], -1) for offset in (-0.5, 0.5)]
    return Scene(
        walls=[(0.49, 0.72, 0.51, 1)],  # blocks the direct path
        lines=[
            Lines(paths, FOREGROUND, opacities=0.2, ascii_fallback="."),
            Lines([(0, MIRROR_Y), (1, MIRROR_Y)], FAINT, "scraped", stroke="dotted", ascii_fallback="_"),
            Lines(np.stack(strip_ends, 1), WHITE, "mirror", ascii_fallback="="),
            Lines(bars[real_parts < 0], PINK, "arrow backwards", ascii_fallback="-"),
            Lines(bars[real_parts >= 0], CYAN, "forwards", ascii_fallback="+"),
        ],
        marks=[Mark(source, "●", AMBER, "lamp"), Mark(detector, "◎", WHITE, "eye")],
    )


def _build_phasor_scene(partial_sums: mirror.Amplitudes) -> Scene:
    """The partial sums, rotated so that the total points to the right, and scaled to fill the scene."""
    aspect = 2
    rotated = partial_sums * np.exp(-1j * np.angle(partial_sums[-1]))
    points = np.stack([rotated.real, rotated.imag], -1)
    points = (points - (points.min(0) + points.max(0)) / 2) / (aspect, 1)
    points = 0.5 + points / max(1.1 * np.ptp(points, axis=0).max(), 15)
    return Scene(
        lines=[Lines(points[[0, -1]], MUTED, stroke="dotted", ascii_fallback="-"), Lines(points, AMBER)],
        marks=[Mark(points[0], "○", WHITE), Mark(points[-1], "▶", WHITE)],
        title="The arrows, head to tail",
        aspect=aspect,
    )


def handle_click(values: ControlValues, point: tuple[float, float]) -> ControlValues:
    """Toggle the block of strips under `point`."""
    start = min(int(point[0] * STRIP_COUNT), STRIP_COUNT - 1) // STRIPS_PER_CLICK * STRIPS_PER_CLICK
    return {"toggle": values["toggle"] ^ frozenset(range(start, start + STRIPS_PER_CLICK))}


EXPLAINER = Explainer(
    summary="Feynman's mirror: arrows that turn, and weights that fade",
    equation="light: Σ exp(2π i length/wavelength)   planner: Σ exp(−length/λ)",
    description="Light reaches the eye by every strip of the mirror, each with an arrow that turns with the route's"
    " length. At the edges the arrows curl up and cancel.",
    suggestion="Keep only the edge, then etch it: fewer strips, more light. With the planner's weights, removing"
    " strips only ever lowers the total.",
    method="A sum over 200 strips. The total is an amplitude, not an intensity. The places of lamp and eye, the"
    " wavelength and the width of the edge were fitted to the published 100, 12 and 63. The 12 is fragile: try another"
    " wavelength. The grating works at any.",
    controls=(
        ChoiceControl("strips", "All, the left edge, or that edge as a grating.", "whole", ("whole", "edge", "etched")),
        StripSetControl("toggle", "Strips to scrape away or put back, by hand.", frozenset()),
        ChoiceControl("weights", "Arrows that turn, or weights that fade.", "light", ("light", "planner")),
        NumberControl("wavelength", "Of the light, in mirror widths.", mirror.WAVELENGTH, make_range(0.02, 0.1, 0.002)),
        NumberControl(
            "lambda", "The planner's weights are exp(-detour / lambda).", 0.1, (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)
        ),
    ),
    iter_frames=iter_frames,
    handle_click=handle_click,
)
