"""Scenes and descriptions of a snapshot of an episode in the built-in room, shared by the CLI and the TUI."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from engine.card import SIMULATOR
from engine.strategy import PLANNERS
from lab_console.draw.colors import CYAN
from lab_console.draw.heatmap import Heatmap
from lab_console.draw.room import build_room_scene
from lab_console.draw.scene import Lines, Scene

if TYPE_CHECKING:
    from engine.experiments.interactive.room_episode import EpisodeSnapshot, IterationMetrics
    from engine.world.geometry import Array


class HeatmapStyle(NamedTuple):
    """How one kind of heatmap is drawn and explained."""

    palette: str
    label: str  # of the colorbar; {measure} is replaced by the cost function's name
    description: str


HEATMAP_STYLES = {
    "measure": HeatmapStyle("distance", "{measure}", "how far the goal is, by the chosen measure"),
    "true": HeatmapStyle("distance", "true time", "the true walking distance to the goal"),
    "difference": HeatmapStyle("signed", "measure − true", "where the measure is too high (orange) or too low (blue)"),
    "error": HeatmapStyle("magma", "model error", "how wrong one imagined push is, from each place"),
    "code": HeatmapStyle("magma", "code", "the latent (code) of the present picture"),
    "none": HeatmapStyle("", "", "no heatmap"),
}
COST_FUNCTION_DESCRIPTIONS = {
    "wavefront": "arrival time, spread through the model's own predictions",
    "code": "distance between latents (codes)",
    "experience": "shortest paths through a real random walk",
    "walking": "true walking distance (privileged)",
    "straight": "true straight-line distance (privileged)",
    "closest": "the closest that a route comes to the goal's latent",
}
PLANNER_DESCRIPTIONS = {
    name: template.format(**PLANNERS[name])
    for name, template in {
        "greedy": "look {horizon} pushes ahead in {samples} directions",
        "cem-reduced": "{samples} routes, refitted to the best {elites}",
        "cem": "{samples} routes, refitted to the best {elites}",
        "mppi": "{samples} routes, averaged by exp(−cost/λ)",
    }.items()
}
DISTRIBUTION_SHIFT_LABELS = {
    "trained": "trained",
    "between": "between trained",
    "beyond": "never trained",
    "unseen": "not trained in",
    "adapted": "adapted to",
}
REVEAL_FRACTIONS = [frame / 40 for frame in range(1, 41)]  # the frames of a wavefront animation
OVERLAP_TOLERANCE = 0.02  # a trajectory this close to the plan would hide it


def build_episode_heatmaps(snapshots: Sequence["EpisodeSnapshot"]) -> list[Heatmap | None]:
    """Return each snapshot's heatmap in its style, or None if it has none. All of them share one color scale.

    Two models' costs have no common unit unless both are in room widths. Each is then divided by its own maximum.
    """
    has_common_unit = len(snapshots) == 1 or all(snapshot.is_cost_in_room_widths for snapshot in snapshots)
    heatmaps = {}
    for snapshot in snapshots:
        if snapshot.heatmap is None:
            continue
        style = HEATMAP_STYLES[snapshot.heatmap_name]
        label = style.label.format(measure=str(snapshot.settings.measure).rpartition(":")[2])
        heatmap = Heatmap(snapshot.heatmap, label, style.palette, smooth=snapshot.heatmap_name != "code")
        if snapshot.heatmap_name == "measure" and not has_common_unit:
            scale = max(map(abs, heatmap.get_limits())) or 1
            heatmap = replace(heatmap, values=heatmap.values / scale, label=f"{label} / its max")
        heatmaps[snapshot] = heatmap
    bounds = [0, *(limit for heatmap in heatmaps.values() for limit in heatmap.get_limits())]
    limits = min(bounds), max(bounds)
    return [
        replace(heatmaps[snapshot], limits=limits).mask_above(snapshot.visible_fraction)
        if snapshot in heatmaps
        else None
        for snapshot in snapshots
    ]


def build_episode_scene(snapshot: "EpisodeSnapshot", title: str = "", trajectory: "Array | None" = None) -> Scene:
    """Build the scene of `snapshot`. `trajectory` replaces the episode's own, to show the plan's actual result."""
    return build_episode_scenes([snapshot], [title], trajectory)[0]


def build_episode_scenes(
    snapshots: Sequence["EpisodeSnapshot"], titles: Sequence[str] = (), trajectory: "Array | None" = None
) -> list[Scene]:
    """Build the scenes of several models in one episode, on one color scale."""
    layers = zip(snapshots, build_episode_heatmaps(snapshots), titles or [""] * len(snapshots), strict=True)
    return [_build_scene(snapshot, heatmap, title, trajectory) for snapshot, heatmap, title in layers]


def _build_scene(snapshot: "EpisodeSnapshot", heatmap: Heatmap | None, title: str, trajectory: "Array | None") -> Scene:
    plan = snapshot.plan
    prediction = snapshot.open_loop_prediction
    if trajectory is None or (plan and _is_overlapping(trajectory, plan.best_trajectory)):
        trajectory = snapshot.trajectory
    scene = build_room_scene(
        snapshot.room,
        heatmap,
        agent_position=tuple(snapshot.trajectory[-1]),
        goal=snapshot.episode.goal,
        predicted_position=None if prediction is None else tuple(prediction[-1]),
        candidates=plan.trajectories if plan else None,
        weights=plan.weights if plan else None,
        plan=plan.best_trajectory if plan else None,
        trajectory=trajectory,
        title=title,
    )
    if prediction is None:
        return scene
    return replace(scene, lines=[Lines(prediction, CYAN, stroke="dotted", ascii_fallback="~"), *scene.lines])


def iter_wavefront_frames(snapshot: "EpisodeSnapshot") -> Iterator["EpisodeSnapshot"]:
    """Yield snapshots that reveal the heatmap from its lowest value up."""
    return (replace(snapshot, plan=None, visible_fraction=fraction) for fraction in REVEAL_FRACTIONS)


def interpolate_snapshots(
    before: "EpisodeSnapshot", after: "EpisodeSnapshot", frame_count: int
) -> Iterator["EpisodeSnapshot"]:
    """Yield `frame_count - 1` snapshots with the agent's position interpolated between two steps."""
    for fraction in np.arange(1, frame_count) / frame_count:
        position = (1 - fraction) * before.trajectory[-1] + fraction * after.trajectory[-1]
        yield replace(before, trajectory=np.vstack([before.trajectory, position]))


def describe_success(step_count: int) -> str:
    """Return the sentence for an episode that succeeded after `step_count` steps."""
    return f"Reached the goal in {step_count} {'step' if step_count == 1 else 'steps'}."


def describe_outcome(snapshot: "EpisodeSnapshot") -> str:
    """Describe how the episode ended, or what blocks it. Empty while it progresses normally."""
    distance = snapshot.distances_to_goal[-1]
    if snapshot.success:
        return describe_success(snapshot.steps)
    if snapshot.unreachable:
        return f"The model sees no way to the goal; there is {'one' if math.isfinite(distance) else 'none'}."
    if math.isinf(distance):
        return "The goal is walled off."
    if snapshot.done:
        return f"Missed the goal: {distance:.2f} to go after {snapshot.steps} steps."
    if snapshot.plan and snapshot.plan.is_flat:
        return "The cost is flat: the measure cannot tell routes apart."
    return ""


def describe_room(snapshot: "EpisodeSnapshot") -> str:
    """Return the room's name, with its distribution shift for a learned model."""
    if snapshot.model == SIMULATOR:
        return snapshot.room.name
    return f"{snapshot.room.name} ({DISTRIBUTION_SHIFT_LABELS[snapshot.distribution_shift]})"


def describe_cost_function(snapshot: "EpisodeSnapshot") -> str:
    """Return the cost function's name, and whether it uses privileged state."""
    return f"{snapshot.settings.measure} ({'privileged' if snapshot.privileged else 'label-free'})"


def describe_plan(metrics: "IterationMetrics") -> str:
    """Describe the actual result of an iteration's plan. Crossing is mentioned only where it is defined."""
    if metrics.plan_reaches:
        return "reaches the goal"
    if metrics.plan_crosses is None:
        return "misses the goal"
    return "crosses, but misses the goal" if metrics.plan_crosses else "stays on this side"


def _is_overlapping(trajectory: "Array", plan: "Array") -> bool:
    return trajectory.shape == plan.shape and bool(np.abs(trajectory - plan).max() < OVERLAP_TOLERANCE)
