"""The arrival-time front, and gradient descent on its field."""

import math
from collections.abc import Iterator

import numpy as np

from engine.physics.eikonal import compute_distance_field, descend_field
from engine.world.arrival import arrival_at
from engine.world.geometry import walking_distance
from engine.world.room import BORDER_MARGIN, SUCCESS_RADIUS, Point, standard_room
from lab_console.draw.chart import Chart
from lab_console.draw.heatmap import Heatmap
from lab_console.draw.room import build_room_scene
from lab_console.explain.controls import ChoiceControl, Control, NumberControl, make_range
from lab_console.explain.explainer import ControlValues, Explainer, ExplainerFrame

PROPAGATION_FRAMES = 24
DESCENT_FRAMES = 12


class PointControl(Control):
    """A position in the room. Stepping changes its y."""

    allowed_values = f"X,Y, each from {BORDER_MARGIN} to {1 - BORDER_MARGIN}"

    def convert_text(self, text: str) -> Point:
        x, y = map(float, text.split(","))
        if not all(BORDER_MARGIN <= coordinate <= 1 - BORDER_MARGIN for coordinate in (x, y)):
            raise ValueError
        return x, y

    def step_value(self, value: Point, direction: int) -> Point:
        return _clamp_and_round((value[0], value[1] + 0.05 * direction))

    def format_value(self, value: Point) -> str:
        return f"{value[0]},{value[1]}"


def _clamp_and_round(point: Point) -> Point:
    x, y = (round(min(max(coordinate, 0.05), 0.95), 2) for coordinate in point)
    return x, y


def iter_frames(door: float, measure: str, start: Point, goal: Point, grid: int) -> Iterator[ExplainerFrame]:
    """Animate the front as it propagates from `goal`, and then the descent from `start`."""
    room = standard_room(door)
    room.check_point(start, "start")
    room.check_point(goal, "goal")
    field = compute_distance_field(room, goal, measure, grid)
    max_distance = float(field[np.isfinite(field)].max())
    path = descend_field(field, start)
    reaches_goal = math.dist(path[-1], goal) <= SUCCESS_RADIUS
    path_length = float(np.linalg.norm(np.diff([*path, goal] if reaches_goal else path, axis=0), axis=1).sum())

    # Both distances, at points on the segment from the start to the goal.
    offsets = np.linspace(0, math.dist(start, goal), 101)
    geodesic = walking_distance(room, np.linspace(start, goal, len(offsets)), goal)
    curves = {"walking": (offsets, geodesic), "straight": (offsets, offsets[::-1])}
    chart = Chart(curves, "along the line", "Distance left", y_limits=(0, geodesic[np.isfinite(geodesic)].max()))
    start_arrival_time = float(arrival_at(room, goal, np.array(start), grid))
    fields = {
        "straight line": f"{offsets[-1]:.3f}",
        "walking, exact": f"{geodesic[0]:.3f}",
        "front arrives": f"{start_arrival_time:.3f}",
        "downhill route": f"{path_length:.3f}" if reaches_goal else "stuck",
    }
    metrics = {
        "straight": offsets[-1],
        "walking": geodesic[0],
        "front": start_arrival_time,
        "route": path_length,
        "arrives": reaches_goal,
    }

    for frame_number in range(1, PROPAGATION_FRAMES + DESCENT_FRAMES + 1):
        visible_field = np.where(field <= max_distance * frame_number / PROPAGATION_FRAMES, field, np.nan)
        descent_frame_number = frame_number - PROPAGATION_FRAMES
        visible_path = path[: len(path) * descent_frame_number // DESCENT_FRAMES] if descent_frame_number > 0 else None
        heatmap = Heatmap(visible_field, f"{measure} distance", limits=(0, max_distance))
        scene = build_room_scene(room, heatmap, agent_position=start, goal=goal, plan=visible_path)
        yield ExplainerFrame(scene, chart, fields, metrics)


def handle_click(values: ControlValues, point: Point) -> ControlValues:
    """Move whichever of the start and the goal is nearer to `point`."""
    nearest_key = min(("start", "goal"), key=lambda key: math.dist(values[key], point))
    return {nearest_key: _clamp_and_round(point)}


EXPLAINER = Explainer(
    summary="The ideal cost is light's arrival time from the goal",
    equation="|∇T| = 1   T: arrival time, 0 at the goal   the route follows −∇T",
    description="A front spreads from the goal at a steady speed, around the wall. Its arrival time is the walking"
    " distance, and downhill on it is the shortest way.",
    suggestion="Switch the measure to straight: downhill now leads into the wall and stops. Move the door until it"
    " gets through by luck.",
    method="The lab's own arrival-time field, by fast marching, beside the exact distance from corner to corner. The"
    " grid's error halves when its cells do. Nothing is fitted.",
    controls=(
        NumberControl("door", "The door's height.", 0.8125, make_range(0.09375, 0.90625, 1 / 32)),
        ChoiceControl("measure", "The distance to go down.", "walking", ("walking", "straight")),
        PointControl("start", "Where the dot starts.", (0.15, 0.5)),
        PointControl("goal", "Where the front starts.", (0.85, 0.5)),
        ChoiceControl("grid", "Cells a side.", 128, (32, 64, 128, 256)),
    ),
    iter_frames=iter_frames,
    handle_click=handle_click,
)
