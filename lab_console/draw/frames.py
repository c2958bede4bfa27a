"""Scenes and descriptions of a snapshot of an episode in an outside environment, drawn on its real frames."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lab_console.draw.colors import WHITE
from lab_console.draw.episode import describe_success
from lab_console.draw.heatmap import Heatmap
from lab_console.draw.room import build_trajectory_lines
from lab_console.draw.scene import Mark, Scene

if TYPE_CHECKING:
    from engine.experiments.interactive.frame_episode import FrameSnapshot


def build_frame_scene(snapshot: "FrameSnapshot", title: str = "") -> Scene:
    """Build the scene of the current observation, with the heatmap, plan and trajectory that the snapshot has."""
    height, width = snapshot.model_view.observation.shape[:2]

    def to_scene_coordinates(pixel_positions: ArrayLike) -> NDArray[np.float64]:
        """Convert [..., 2] from (column, row), where the frame spans 0..width and 0..height."""
        return np.asarray(pixel_positions, float) / (width, -height) + (0, 1)

    plan = snapshot.plan
    trajectory = None if snapshot.trajectory is None else to_scene_coordinates(snapshot.trajectory)
    lines = build_trajectory_lines(
        to_scene_coordinates(plan.trajectories) if plan else None,
        plan.weights if plan else None,
        to_scene_coordinates(plan.best_trajectory) if plan else None,
        trajectory,
    )
    return Scene.from_image(
        snapshot.model_view.observation,
        heatmap=None if snapshot.heatmap is None else Heatmap(snapshot.heatmap[::-1], "cost to goal"),
        lines=lines,
        marks=[] if trajectory is None else [Mark(trajectory[-1], "●", WHITE)],
        title=title,
    )


def build_goal_scene(snapshot: "FrameSnapshot", title: str = "") -> Scene:
    """Build the scene of the goal image."""
    return Scene.from_image(snapshot.model_view.goal_image, title=title)


def describe_frame_outcome(snapshot: "FrameSnapshot") -> str:
    """Describe how the episode ended, or what blocks it. Empty while it progresses normally."""
    if snapshot.success:
        return describe_success(snapshot.steps)
    if snapshot.done:
        return f"Missed the goal after {snapshot.steps} steps."
    return "The model sees no way to the goal." if snapshot.unreachable else ""
