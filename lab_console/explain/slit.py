"""Kappen's delayed choice between two slits."""

from collections.abc import Iterator

import numpy as np

from lab_console.draw.chart import Chart
from lab_console.draw.colors import AMBER, CYAN, FOREGROUND, WHITE
from lab_console.draw.scene import Lines, Mark, Scene
from lab_console.explain.controls import SEED_CONTROL, NumberControl, make_range
from lab_console.explain.explainer import Explainer, ExplainerFrame

# The scene shows DURATION from left to right, and x from -X_LIMIT to X_LIMIT from bottom to top.
DURATION = 3.0
X_LIMIT = 2.0
WALL_POSITION = 0.96  # the horizontal scene coordinate at which no time is left
PATH_COUNT = 100
DRAWN_PATH_COUNT = 3


def iter_frames(time_left: float, noise: float, half_width: float, seed: int) -> Iterator[ExplainerFrame]:
    """Yield the single frame: controlled paths, beside the cost-to-go at `time_left`."""
    from engine.physics.slit import DoubleSlit, find_local_minima

    problem = DoubleSlit(noise, half_width)
    x = np.linspace(-X_LIMIT, X_LIMIT, 401)
    cost = problem.compute_cost_to_go(x, time_left)
    minima = find_local_minima(x, cost).round(2) + 0  # adding 0 turns -0.0 into 0.0
    path_times, paths = problem.sample_paths(DURATION, PATH_COUNT, seed)
    passed_count = int((abs(abs(paths[:, -1]) - 1) <= half_width).sum())
    uncontrolled_probability = float(np.exp(problem.compute_log_desirability(np.zeros(1), DURATION))[0])

    curve_times = path_times[:-1:2]
    positive_x = x[len(x) // 2 :]
    minimizers = np.array([positive_x[problem.compute_cost_to_go(positive_x, time).argmin()] for time in curve_times])
    wall_edges = np.array([-X_LIMIT, -1 - half_width, -1 + half_width, 1 - half_width, 1 + half_width, X_LIMIT])
    time_line = _to_scene_points(time_left, np.array([-X_LIMIT, X_LIMIT]))
    drawn_paths = _to_scene_points(path_times[::4], paths[:DRAWN_PATH_COUNT, ::4])
    minimizer_curves = _to_scene_points(curve_times, np.stack([minimizers, -minimizers]))
    slit_marks = [Mark((1, y), "▶", WHITE, "slit") for y in _to_scene_y(np.array([-1, 1]))]
    scene = Scene(
        walls=[(WALL_POSITION, low, 1, high) for low, high in _to_scene_y(wall_edges).reshape(3, 2)],
        lines=[
            Lines(time_line, CYAN, "now", stroke="dotted", ascii_fallback="|"),
            Lines(drawn_paths, FOREGROUND, "steered paths", 0.5, ascii_fallback="."),
            Lines(minimizer_curves, AMBER, "valley floor", stroke="thick"),
        ],
        marks=[Mark((0, 0.5), "●", WHITE), *slit_marks],
    )
    is_plotted = abs(x) <= 1.5
    chart = Chart({"": (x[is_plotted], cost[is_plotted])}, "x", "Cost-to-go now", vertical_lines=minima.tolist())
    fields = {
        "noise × time": f"{noise * time_left:.3g}",
        "splits below": f"{problem.bifurcation_variance:.3f}",
        "valleys": "1, at 0" if len(minima) == 1 else f"2, at ±{minima[-1]:.2f}",
        "paths pass": f"{passed_count} of {PATH_COUNT}",
        "if unsteered": f"{uncontrolled_probability:.1%}",
    }
    metrics = {
        "valleys": minima.tolist(),
        "threshold": problem.bifurcation_variance,
        "paths": PATH_COUNT,
        "passed": passed_count,
        "unsteered_chance": uncontrolled_probability,
    }
    yield ExplainerFrame(scene, chart, fields, metrics)


def _to_scene_points(time_left: np.ndarray | float, x: np.ndarray) -> np.ndarray:
    """Convert broadcastable `time_left` and `x` to points [..., 2] of the scene."""
    return np.stack(np.broadcast_arrays(WALL_POSITION * (1 - time_left / DURATION), _to_scene_y(x)), -1)


def _to_scene_y(x: np.ndarray) -> np.ndarray:
    return 0.5 + x / (2 * X_LIMIT)


EXPLAINER = Explainer(
    summary="Kappen's delayed choice between two slits",
    equation="cost-to-go = −ν ln ψ   ν: noise   ψ: the chance of passing unsteered",
    description="A noisy particle drifts to the right and must pass a slit. Early on it is best to aim between them,"
    " since noise may yet choose for free. Later it must commit.",
    suggestion="Lower the time left until noise × time is under 1: one valley becomes two. With more noise, the choice"
    " comes later.",
    method="The cost-to-go is -noise × ln(the chance of passing unsteered), in closed form, and the paths steer down"
    " its slope. Nothing is fitted.",
    controls=(
        NumberControl("time-left", "Until the slits.", 1.5, make_range(0.1, DURATION, 0.1)),
        NumberControl(
            "noise", "The variance that a unit of time adds.", 1, (0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2, 3, 4)
        ),
        NumberControl("half-width", "Of each slit. They are at -1 and 1.", 0.1, (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5)),
        SEED_CONTROL,
    ),
    iter_frames=iter_frames,
)
