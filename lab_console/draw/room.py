"""Scenes of an episode's layers, so that the agent, the goal and trajectories have one style everywhere."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from engine.world.room import BORDER_MARGIN, Point, Room
from lab_console.draw.colors import AMBER, CYAN, FOREGROUND, PINK, RED, WHITE
from lab_console.draw.heatmap import Heatmap
from lab_console.draw.scene import Lines, Mark, Scene


def build_room_scene(
    room: Room,
    heatmap: Heatmap | None = None,
    *,
    agent_position: Point | None = None,
    goal: Point | None = None,
    predicted_position: Point | None = None,  # the model's open-loop prediction of `agent_position`
    candidates: ArrayLike | None = None,  # [candidates, points, 2], predicted trajectories
    weights: ArrayLike | None = None,  # [candidates]
    plan: ArrayLike | None = None,  # [points, 2]
    trajectory: ArrayLike | None = None,  # [points, 2]
    surprise_positions: Sequence[Point] = (),
    title: str = "",
) -> Scene:
    """Build the scene of `room` with the given layers."""
    marks = [Mark(position, "×", RED, "surprise") for position in surprise_positions]
    if goal is not None:
        marks.append(Mark(goal, "◎", WHITE, "goal"))
    if predicted_position is not None:
        marks.append(Mark(predicted_position, "◇", CYAN, "ghost"))
    if agent_position is not None:
        marks.append(Mark(agent_position, "●", WHITE, "dot"))
    lines = build_trajectory_lines(candidates, weights, plan, trajectory)
    return Scene(heatmap and _extend_to_border(heatmap), room.walls, lines, marks, title)


def build_trajectory_lines(
    candidates: ArrayLike | None, weights: ArrayLike | None, plan: ArrayLike | None, trajectory: ArrayLike | None
) -> list[Lines]:
    """Return the line layers that are not None. A candidate's opacity grows with its weight."""
    lines = []
    if candidates is not None:
        opacities: ArrayLike = 0.5
        if weights is not None:
            weight_array = np.asarray(weights, float)
            opacities = np.sqrt(weight_array / weight_array.max(initial=1e-30)).clip(0.01)
        lines.append(Lines(candidates, FOREGROUND, "imagined", opacities, "faint", "+"))
    if plan is not None:
        lines.append(Lines(plan, AMBER, "plan", stroke="thick"))
    if trajectory is not None:
        lines.append(Lines(trajectory, PINK, "real trail", ascii_fallback="o"))
    return lines


def _extend_to_border(heatmap: Heatmap) -> Heatmap:
    """Fields are undefined within `BORDER_MARGIN` of the border. Repeat their edge values over that margin."""
    values = heatmap.values
    margin = round(BORDER_MARGIN * len(values))
    if not margin or np.isfinite(values[:margin]).any():
        return heatmap
    return replace(heatmap, values=np.pad(values[margin:-margin, margin:-margin], margin, "edge"))
