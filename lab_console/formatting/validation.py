"""Validation results as labeled lines, for the command line and the TUI."""

from engine.card import ValidationMetrics


def describe_validation(health: ValidationMetrics) -> dict[str, str]:
    """One line per valid metric, by label. The last names the default cost function and planner, and why."""
    lines = {}
    if health.clips_bumping is not None:
        lines["clips"] = describe_collisions(health.clips_bumping, health.clips_crossing)
    if health.spread is None and health.prediction_error is None:
        return lines

    if health.spread is not None:
        lines["code"] = f"spread {health.spread:.2f}"
    if health.prediction_error is not None:
        lines["prediction"] = f"error {health.prediction_error:.1%} of predicting no change"
        if health.shuffled_action_error is not None:
            lines["prediction"] += f"; {health.shuffled_action_error:.0%} with shuffled actions"
    if health.planning_error is not None:
        lines["ranking"] = f"{health.planning_error / 2:.1%} of wrong plans score better than the right one; chance 50%"
    if health.open_right is not None and health.blocked_right is not None:
        lines["wall"] = f"right on {health.blocked_right:.0%} of blocked runs, {health.open_right:.0%} of open"
    elif health.bumps_foreseen is not None and health.can_locate:
        lines["wall"] = f"it foresees {health.bumps_foreseen:.0%} of bumps"
    if health.locator_error is not None:
        lines["locator"] = f"off by {health.locator_error:.2f} of a push" + ("" if health.can_locate else ", so unused")
    measure, planner, reason = health.get_default_planning()
    lines["plans with"] = f"measure {measure}, planner {planner}: {reason}"
    return lines


def describe_collisions(collision_rate: float, crossing_rate: float | None) -> str:
    """The fractions of training sequences that have a collision and that cross the wall."""
    text = f"{collision_rate:.0%} bump" if collision_rate else "none bump, so the model cannot learn a wall"
    if crossing_rate is None:
        return text
    if not crossing_rate:
        return f"{text}, none cross, so it cannot learn the door"
    return f"{text}, {crossing_rate:.1%} cross the wall"
