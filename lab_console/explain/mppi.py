"""MPPI with the simulator as its model: one trial iteration by iteration, then the outcomes of 30 trials."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from engine.strategy import PlannerSettings
from engine.world.room import Room, standard_room
from lab_console.draw.chart import Chart
from lab_console.draw.colors import CYAN
from lab_console.draw.room import build_room_scene
from lab_console.draw.scene import Mark
from lab_console.explain.controls import SEED_CONTROL, ChoiceControl, NumberControl
from lab_console.explain.explainer import Explainer, ExplainerFrame

TRIAL_COUNT = 30
BATCH_SIZE = 6  # trials; one iteration of a batch takes well under a frame interval
DRAWN_CANDIDATE_COUNT = 48  # those with the highest weights; more would be unreadable
TEMPERATURES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 0.5, 1, 2, 3, 10, 100)
FITTED_ITERATION_COUNT = 15  # the published results are shown only at this count
PUBLISHED_RESULTS = {  # by temperature, door count and cost function
    (0.3, 1, "walking"): "30 cross",
    (0.3, 1, "straight"): "0 cross",
    (0.1, 2, "walking"): "30 reach, 20 up",
    (1, 1, "walking"): "29 cross",
    (1, 2, "walking"): "0 cross",
}


def iter_frames(lambda_: float, measure: str, doors: int, rounds: int, seed: int) -> Iterator[ExplainerFrame]:
    """Animate the first trial, and then accumulate the outcomes of all trials on its last frame."""
    from engine.physics.oracle_sampling import LOWER_DOOR, UPPER_DOOR

    room = standard_room(*(UPPER_DOOR, LOWER_DOOR)[:doors])
    settings = PlannerSettings.parse({"name": "mppi", "temperature": lambda_, "rounds": rounds})
    for trial_frame in _iter_trial_frames(room, measure, settings, seed):
        yield trial_frame
    published = PUBLISHED_RESULTS.get((lambda_, doors, measure)) if rounds == FITTED_ITERATION_COUNT else None
    for frame in _iter_outcome_frames(trial_frame, room, measure, settings, seed):
        yield replace(frame, fields=frame.fields | {"published": published}) if published else frame


def _iter_trial_frames(room: Room, measure: str, settings: PlannerSettings, seed: int) -> Iterator[ExplainerFrame]:
    import torch

    from engine.physics.oracle_sampling import GOAL, START, classify_trajectories, rollout_from_start, run_planner

    for result in run_planner(room, measure, settings, seed, [0]):
        trajectories = rollout_from_start(room, torch.cat([result.pushes[0], result.plan]))  # the plan's is last
        outcomes = classify_trajectories(trajectories)
        weights = result.weights[0].numpy()
        crossing_fraction = float(outcomes.crosses_wall[:-1].float().mean())
        effective_sample_size = float(1 / (weights**2).sum())
        if outcomes.reaches_goal[-1]:
            plan_outcome = "reaches"
        elif outcomes.crosses_wall[-1]:
            plan_outcome = "crosses"
        else:
            plan_outcome = "stays left"

        paths = np.insert(trajectories.numpy(), 0, START, axis=1)
        drawn = weights.argsort()[-DRAWN_CANDIDATE_COUNT:]
        scene = build_room_scene(
            room, agent_position=START, goal=GOAL, candidates=paths[drawn], weights=weights[drawn], plan=paths[-1]
        )
        fields = {
            f"round {result.iteration}": f"plan {plan_outcome}",
            "routes": f"{crossing_fraction:.0%} cross",
            "weight on": f"{effective_sample_size:.0f} of {settings.samples} routes",
        }
        metrics = {
            "round": result.iteration,
            "plan": plan_outcome,
            "routes_crossing": crossing_fraction,
            "routes_carrying_weight": effective_sample_size,
        }
        no_percentages = np.full(settings.rounds, np.nan)
        yield ExplainerFrame(scene, _build_chart(no_percentages, no_percentages), fields, metrics)


def _iter_outcome_frames(
    base_frame: ExplainerFrame, room: Room, measure: str, settings: PlannerSettings, seed: int
) -> Iterator[ExplainerFrame]:
    """Add the outcomes of `TRIAL_COUNT` trials to `base_frame`, one batch iteration at a time."""
    from engine.physics.oracle_sampling import classify_trajectories, rollout_from_start, run_planner

    # Each count is indexed by iteration.
    trial_counts, crossing_counts, success_counts, upper_door_counts = np.zeros((4, settings.rounds), int)
    finished_marks: list[Mark] = []
    for start in range(0, TRIAL_COUNT, BATCH_SIZE):
        for index, result in enumerate(run_planner(room, measure, settings, seed, range(start, start + BATCH_SIZE))):
            trajectories = rollout_from_start(room, result.plan)
            outcomes = classify_trajectories(trajectories)
            trial_counts[index] += BATCH_SIZE
            crossing_counts[index] += int(outcomes.crosses_wall.sum())
            success_counts[index] += int(outcomes.reaches_goal.sum())
            upper_door_counts[index] += int(outcomes.uses_upper_door.sum())

            totals = {
                "draws": int(trial_counts[-1]),
                "cross": int(crossing_counts[-1]),
                "reach": int(success_counts[-1]),
                "upper": int(upper_door_counts[-1]),
                "lower": int(crossing_counts[-1] - upper_door_counts[-1]),
            }
            marks = [Mark(position, "+", CYAN, "where plans end") for position in trajectories[:, -1].tolist()]
            denominators = np.where(trial_counts, trial_counts, np.nan)
            yield ExplainerFrame(
                replace(base_frame.scene, marks=[*finished_marks, *marks, *base_frame.scene.marks]),
                _build_chart(100 * crossing_counts / denominators, 100 * success_counts / denominators),
                base_frame.fields | _format_totals(totals),
                base_frame.metrics | {"tally": totals | {"cross_by_round": crossing_counts.tolist()}},
            )
        finished_marks += marks


def _format_totals(totals: dict[str, int]) -> dict[str, str]:
    if not totals["draws"]:
        return {"tally": "working…"}
    return {
        "cross": f"{totals['cross']} of {totals['draws']} plans",
        "reach": f"{totals['reach']} of {totals['draws']} plans",
        "doors": f"{totals['upper']} up, {totals['lower']} down",
    }


def _build_chart(crossing_percentages: np.ndarray, success_percentages: np.ndarray) -> Chart:
    iterations = np.arange(len(crossing_percentages)) + 1
    curves = {"cross": (iterations, crossing_percentages), "reach": (iterations, success_percentages)}
    return Chart(curves, "round", "% of plans that", (1, max(len(iterations), 2)), (0, 100))


EXPLAINER = Explainer(
    summary="The planner's sum over routes, round by round, and a tally of 30",
    equation="plan = Σ w × route / Σ w   w = exp(−cost/λ)",
    description="Each round imagines 512 routes and averages them with weights exp(-cost/lambda). A small lambda"
    " follows the best few; a large one lets bad routes pull too.",
    suggestion="Set lambda to 1 with two doors: routes through both average into the wall. Raise rounds to 30: chance"
    " breaks the tie, so it was only a delay.",
    method="The lab's own sampler, simulator and arrival-time field, with the true dot in place of a model. A plan"
    " crosses if it ends past the wall's middle, and reaches if it passes within 0.05 of the goal. The door's height,"
    " the noise, the cost scale and the 15 rounds were fitted to the published tallies, on other draws than these.",
    controls=(
        NumberControl("lambda", "Routes weigh exp(-cost / lambda).", 0.3, TEMPERATURES),
        ChoiceControl("measure", "The distance that a route's cost adds up.", "walking", ("walking", "straight")),
        ChoiceControl("doors", "One door or two.", 1, (1, 2)),
        NumberControl("rounds", "Rounds of search.", FITTED_ITERATION_COUNT, range(1, 61)),
        SEED_CONTROL,
    ),
    iter_frames=iter_frames,
)
