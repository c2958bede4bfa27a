"""Scene and description of a failure analysis: a plan's predicted trajectory beside its actual one."""

from dataclasses import replace
from typing import TYPE_CHECKING

from lab_console.draw.colors import AMBER, CYAN, GREEN, RED
from lab_console.draw.room import build_room_scene
from lab_console.draw.scene import Lines, Scene

if TYPE_CHECKING:
    from engine.experiments.diagnose.failure_analysis import FailureAnalysis, PlanAnalysis

CAUSE_DESCRIPTIONS = {
    "prediction": "The model misjudges where its plan, or the true way, leads.",
    "measure": "The model imagines well, but its measure does not lead along the true way.",
    "search": "The measure prefers the true way, but the planner did not find it.",
    "time": "The dot was still getting nearer when its steps ran out.",
    "room": "No way leads to the goal.",
}


def build_plan_scene(analysis: "FailureAnalysis", plan: "PlanAnalysis") -> Scene:
    """Build the scene of `plan`, at the step of the episode at which it was made."""
    x, y = analysis.trajectory[plan.step]
    trajectory = analysis.trajectory[: plan.step + 1]
    scene = build_room_scene(analysis.room, agent_position=(x, y), goal=analysis.goal, trajectory=trajectory)
    lines = [*scene.lines]
    if plan.shortest_path:
        predicted_path, actual_path = plan.shortest_path
        lines.append(Lines(actual_path, GREEN, "true way", ascii_fallback="+"))
        lines.append(Lines(predicted_path, RED, "true way, imagined", stroke="dotted", ascii_fallback="x"))
    lines.append(Lines(plan.actual, AMBER, "plan, in reality", stroke="thick"))
    lines.append(Lines(plan.predicted, CYAN, "plan, imagined", ascii_fallback="'"))
    return replace(scene, lines=lines)


def describe_failure(analysis: "FailureAnalysis") -> str:
    """Describe the episode's outcome and the likely cause of a failure."""
    step_count = len(analysis.trajectory) - 1
    if analysis.cause is None:
        return f"It reached its goal in {step_count} steps."
    return f"Missed in {step_count} steps. Likely cause: {analysis.cause}. {CAUSE_DESCRIPTIONS[analysis.cause]}"
