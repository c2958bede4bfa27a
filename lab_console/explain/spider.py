"""Kappen's drunken spider: how noise changes the optimal path."""

from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from itertools import count, islice

import numpy as np

from lab_console.draw.chart import Chart
from lab_console.draw.colors import AMBER, BACKGROUND, FOREGROUND, WHITE
from lab_console.draw.heatmap import Heatmap
from lab_console.draw.scene import Lines, Mark, Scene
from lab_console.explain.controls import SEED_CONTROL, ChoiceControl, NumberControl, make_range
from lab_console.explain.explainer import Explainer, ExplainerFrame

WALK_COUNT = 20
DRAWN_WALK_COUNT = 3
CURVE_NOISES = np.geomspace(0.02, 0.15, 20)
TRAJECTORY_STRIDE = 10  # steps between the drawn points of a walk


def iter_frames(noise: float, bridge: str, seed: int) -> Iterator[ExplainerFrame]:
    """Animate controlled random walks, while the chart of the bridge fraction against noise is computed."""
    from engine.physics import spider

    bridge_width = float(Fraction(bridge))
    solution = spider.solve_desirability(noise, bridge_width)
    cost_to_go = -noise * np.log(np.where(solution.desirability > 0, solution.desirability, np.nan))
    heatmap = Heatmap(cost_to_go, "cost-to-go")
    static_marks = [
        Mark(spider.START, "●", WHITE, "start"),
        Mark(spider.GOAL, "◎", WHITE, "home"),
        Mark((0.5, 0.6), "lake", BACKGROUND),
    ]
    walk_steps = spider.simulate_walks(solution, WALK_COUNT, seed)
    drawn_positions = [np.tile(spider.START, (WALK_COUNT, 1))]
    bridge_fractions: list[float] = []
    used_bridge, used_detour = np.zeros((2, WALK_COUNT), bool)
    for frame_index in count():
        new_positions = list(islice(walk_steps, int(1200 * noise)))
        for positions in new_positions:  # a walk's most recent crossing of x = 0.5 decides its class
            is_on_midline = positions[:, 0] == 0.5
            used_detour = np.where(is_on_midline, positions[:, 1] > spider.LAKE_TOP, used_detour)
            used_bridge = (used_bridge | is_on_midline) & ~used_detour
        drawn_positions += new_positions[::-TRAJECTORY_STRIDE][::-1]

        solved_noises = CURVE_NOISES[: len(bridge_fractions)]
        critical_noise = spider.find_critical_noise(solved_noises, bridge_fractions)
        trajectories = Lines(np.stack(drawn_positions, 1)[:DRAWN_WALK_COUNT], FOREGROUND)
        marks = [Mark(position, "×", AMBER, "spider") for position in drawn_positions[-1]]
        scene = Scene(heatmap, spider.get_lake_boxes(bridge_width), [trajectories], marks + static_marks)
        chart = Chart(
            {"": (solved_noises, 100 * np.array(bridge_fractions))},
            "noise",
            "% that take the bridge",
            x_limits=(CURVE_NOISES[0], CURVE_NOISES[-1]),
            y_limits=(0, 100),
            vertical_lines=[noise],
        )
        fields = {
            "theory": f"{solution.bridge_fraction:.1%} by bridge",
            "flips at": "…" if critical_noise is None else f"noise {critical_noise:.3f}",
            "bridge": f"{used_bridge.sum()} of {WALK_COUNT} spiders",
            "long way": f"{used_detour.sum()} of {WALK_COUNT} spiders",
        }
        metrics = {
            "bridge_share": solution.bridge_fraction,
            "flips_at": critical_noise,
            "spiders": {"bridge": int(used_bridge.sum()), "long_way": int(used_detour.sum())},
        }
        yield ExplainerFrame(scene, chart, fields, metrics)

        is_curve_complete = len(bridge_fractions) == len(CURVE_NOISES)
        if is_curve_complete and not new_positions:
            return
        if not is_curve_complete and frame_index % 2:  # one point of the curve takes half a frame interval
            bridge_fractions.append(_compute_bridge_fraction(CURVE_NOISES[len(bridge_fractions)], bridge_width))


@lru_cache(maxsize=256)
def _compute_bridge_fraction(noise: float, bridge_width: float) -> float:
    from engine.physics.spider import solve_desirability

    return solve_desirability(noise, bridge_width).bridge_fraction


EXPLAINER = Explainer(
    summary="A drunken spider: the bridge, or the long way round",
    equation="cost-to-go = −ν ln ψ   ν² ∇²ψ = ψ   ν: noise",
    description="The spider pays for time and for steering, and must stay out of the lake. Keeping to a narrow bridge"
    " takes more steering the more the spider staggers.",
    suggestion="Raise the noise past 0.056: the best way home jumps to the long one. A wider bridge holds out for"
    " longer.",
    method="The linear equation for exp(-cost-to-go / noise), solved on 129 × 129 nodes. The bridge's share is its"
    " part of the flow across the middle. The spiders are random walks, steered by the solution. Nothing is fitted.",
    controls=(
        NumberControl("noise", "The variance that a unit of time adds.", 0.05, make_range(0.02, 0.15, 0.005)),
        ChoiceControl("bridge", "Its width.", "1/16", ("1/32", "3/64", "1/16", "5/64", "3/32", "7/64")),
        SEED_CONTROL,
    ),
    iter_frames=iter_frames,
)
