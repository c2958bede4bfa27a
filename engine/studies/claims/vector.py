"""The published findings about the vector model."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

from engine.statistics import Rate
from engine.studies.claims.common import FAR_DOORS, MOVED_DOOR, TRAINED_DOOR, VECTOR, list_seeded_models
from engine.studies.criteria import Control, require_at_least, require_at_most, require_gain, require_no_gain
from engine.studies.quantities import ProbeMetric, SuccessRate
from engine.studies.study import Curves, Study
from engine.studies.tasks import FULL, ProbeTask, StudySize, TrainedModel

SEVERAL_DOORS = (0.3, 0.5, 0.7)
BETWEEN_DOORS = (0.4, 0.6)
LARGE_EPISODE_COUNT = 72  # per door, where a criterion needs a significant difference
ALL_FIXES = TrainedModel("vector-all-fixes")


def _make_probe_scores(model: TrainedModel) -> list[ProbeMetric]:
    return [ProbeMetric(ProbeTask(model, "code"), f"read-back R² of {axis}") for axis in "xy"]


def _declare_baseline(size: StudySize) -> Study:
    probe_scores = _make_probe_scores(VECTOR)
    trained_door = SuccessRate(VECTOR, TRAINED_DOOR)
    moved_door = SuccessRate(VECTOR, MOVED_DOOR)
    trained_door_large = replace(trained_door, episode_count=LARGE_EPISODE_COUNT)
    moved_door_large = replace(moved_door, episode_count=LARGE_EPISODE_COUNT)
    return Study(
        "Does a vector model map its room, and fail once the door moves?",
        dict.fromkeys(probe_scores, 0.997)
        | {trained_door: Rate(14, 24), moved_door: Rate(7, 24), trained_door_large: None, moved_door_large: None},
        [
            require_at_least(
                "x and y read back at R² ≥ 0.99",
                0.99,
                *probe_scores,
                control=Control("the same network, untrained", _make_probe_scores(TrainedModel("vector-untrained"))),
            ),
            require_at_least(
                "At least 14 of 24 trips at its own door",
                14 / 24,
                trained_door,
                control=Control("random pushes", [trained_door.random_baseline]),
            ),
            require_gain(
                "Significantly fewer at the moved door",
                (trained_door_large, moved_door_large),
                control=Control(
                    "the simulator, which knows both doors",
                    [(trained_door_large.oracle_baseline, moved_door_large.oracle_baseline)],
                ),
            ),
        ],
    )


def _declare_many_doors(size: StudySize) -> Study:
    fixes = {
        "vector-doors": "Several doors",
        "vector-doors-long": "24-step rollouts",
        "vector-doors-long-spread": "Spread within clips",
        "vector-all-fixes": "Inverse dynamics",
    }
    models = [VECTOR, *map(TrainedModel, fixes)]
    steps = [
        (SuccessRate(after, BETWEEN_DOORS), SuccessRate(before, BETWEEN_DOORS)) for before, after in pairwise(models)
    ]
    all_fixes, one_door, other_one_door = (
        SuccessRate(model, BETWEEN_DOORS, episode_count=LARGE_EPISODE_COUNT)
        for model in (ALL_FIXES, *list_seeded_models("vector", FULL)[:2])
    )
    return Study(
        "Do several doors and three fixes teach a vector model the rule?",
        {
            SuccessRate(model, doors): "2–6 of 24" if doors == FAR_DOORS else None
            for model in models
            for doors in (SEVERAL_DOORS, BETWEEN_DOORS, FAR_DOORS)
        }
        | dict.fromkeys([one_door, all_fixes]),
        [
            require_gain(
                "At doors 0.4 and 0.6, the model with every fix beats the one-door model",
                (all_fixes, one_door),
                control=Control("another run of the one-door model", [(other_one_door, one_door)]),
            ),
            require_at_most(
                "At doors 0.1 and 0.9 it stays at 8 of 24 or fewer",
                8 / 24,
                *(SuccessRate(ALL_FIXES, (door,)) for door in FAR_DOORS),
                control=Control("the same model at its training doors", [SuccessRate(ALL_FIXES, SEVERAL_DOORS)]),
            ),
        ],
        [
            require_gain(f"{fix}: a gain at doors 0.4 and 0.6", step)
            for fix, step in zip(fixes.values(), steps, strict=True)
        ],
        Curves(
            "door",
            "goals reached",
            {
                model.recipe: {
                    door: SuccessRate(model, (door,)) for door in sorted(SEVERAL_DOORS + BETWEEN_DOORS + FAR_DOORS)
                }
                for model in models
            },
        ),
        note=(
            "Each model adds one fix to the one before it. In a 24-step rollout, the error of step t after the eighth "
            "has the weight (8/t)², without which the latent drops x. Spread within clips shrinks x at any horizon, "
            "since y satisfies it at less cost in prediction. That model fails validation, so the gain from inverse "
            "dynamics is in part a recovery."
        ),
        miss_reason=(
            "The openings at 0.4 and 0.6 each overlap that at 0.5 by almost half, so the one-door model already "
            "reaches many goals there. The verdict rests on one training run, and runs of this recipe differ widely."
        ),
    )


def _declare_door_input(size: StudySize) -> Study:
    without_input, with_input, spatial = (
        SuccessRate(model, FAR_DOORS)
        for model in (ALL_FIXES, TrainedModel("vector-told-door"), TrainedModel("spatial-ts10"))
    )
    return Study(
        "Does it help to tell the vector model where the door is?",
        {
            replace(success_rate, locations=doors): "2–6 of 24" if doors == FAR_DOORS else None
            for success_rate in (without_input, with_input)
            for doors in (SEVERAL_DOORS, FAR_DOORS)
        },
        [
            require_no_gain(
                "No significant gain at doors 0.1 and 0.9",
                (with_input, without_input),
                control=Control("a spatial model on the same trips, which does gain", [(spatial, without_input)]),
            )
        ],
    )


VECTOR_STUDIES: dict[str, Callable[[StudySize], Study]] = {
    "baseline": _declare_baseline,
    "many-doors": _declare_many_doors,
    "door-input": _declare_door_input,
}
