"""Questions about the spatial model that the write-ups do not answer."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain

from engine.settings import DEFAULT_EVAL_SEED
from engine.studies.claims.common import RECIPE_NOTE, list_seeded_models, list_three_door_rates, make_radius_metric
from engine.studies.criteria import (
    Control,
    Criterion,
    CriterionResult,
    RatePair,
    require_at_least,
    require_at_most,
    require_gain,
    require_pairs,
)
from engine.studies.quantities import CrossingAccuracy, PathRatio, Quantity, SuccessRate
from engine.studies.study import Study, get_target_verdict
from engine.studies.tasks import FULL, StudySize, TrainedModel
from engine.world.room import NINE_DOORS, THREE_DOORS

FIVE_ROOMS = ("four-rooms", "near-wall", "trap", "two-doors", "zigzag")
DATA_ABLATIONS = {
    "Rotation and tilt": "spatial-no-turn",
    "Tilt alone": "spatial-no-tilt",
    "Starts near the door": "spatial-no-door-starts",
}
MIN_CROSSING_GAIN = 0.03
MIN_PATH_RATIO_GAIN = 0.02


def _make_door_rate(model: TrainedModel) -> SuccessRate:
    return SuccessRate(model, NINE_DOORS, "wavefront", "greedy")


def _make_maze_rate(model: TrainedModel, size: StudySize) -> SuccessRate:
    mazes = f"maze:{DEFAULT_EVAL_SEED}-{DEFAULT_EVAL_SEED + size.scale_count(100) - 1}"
    return SuccessRate(model, (mazes,), "wavefront", "greedy", episode_count=4)


def _make_seed_control(recipe: str) -> Control[RatePair]:
    """A gain must not come from the training seed alone."""
    first, *others = list_three_door_rates(recipe, "code", FULL)
    return Control(f"the later runs of {recipe} against its first", [(other, first) for other in others])


def _get_width_verdict(matched: CriterionResult, width: CriterionResult, time_similarity: CriterionResult) -> str:
    has_passing_control = any(result.holds and not result.met for result in (width, time_similarity))
    if has_passing_control or not (matched.met and (width.met or time_similarity.met)):
        return "inconclusive"
    if not time_similarity.met:
        return "width is enough"
    return "width is a part of it" if width.met else "not the width"


def _declare_width_control(size: StudySize) -> Study:
    recipes = [f"{form}-{kind}" for form in ("encoder", "spatial") for kind in ("plain", "blur", "ts10")]
    rates = {recipe: list_three_door_rates(recipe, "code", size) for recipe in recipes}
    radii = {recipe: list(map(make_radius_metric, list_seeded_models(recipe, size))) for recipe in recipes}
    del radii["spatial-plain"]
    rows: list[Quantity] = [*chain(*rates.values()), *chain(*radii.values())]

    def pair_rates(first: str, second: str) -> list[RatePair]:
        return list(zip(rates[first], rates[second], strict=True))

    return Study(
        "Is it the code's width that helps, or something else that time-similarity does?",
        dict.fromkeys(rows),
        [
            require_pairs(
                "The blurred code is as wide, within 10%",
                lambda radius, ts10_radius: abs(radius - ts10_radius) <= 0.1 * ts10_radius,
                *zip(radii["encoder-blur"], radii["encoder-ts10"], strict=True),
                control=Control(
                    "the plain code", list(zip(radii["encoder-plain"], radii["encoder-ts10"], strict=True))
                ),
            ),
            require_gain(
                "Width alone beats the plain code, over all runs",
                *pair_rates("encoder-blur", "encoder-plain"),
                pooled=True,
                control=_make_seed_control("encoder-plain"),
            ),
            require_gain(
                "Time-similarity beats width alone, over all runs",
                *pair_rates("encoder-ts10", "encoder-blur"),
                pooled=True,
                control=_make_seed_control("encoder-blur"),
            ),
        ],
        [
            require_gain("It does so in each run by itself", *pair_rates("encoder-ts10", "encoder-blur")),
            require_gain(
                "Ours: width alone beats the plain code", *pair_rates("spatial-blur", "spatial-plain"), pooled=True
            ),
            require_gain(
                "Ours: time-similarity beats width alone", *pair_rates("spatial-ts10", "spatial-blur"), pooled=True
            ),
        ],
        get_verdict=_get_width_verdict,
        note=f"{RECIPE_NOTE} The blur models have a fixed blur and no time-similarity, and encoder-blur has no "
        "covariance loss, which would undo the blur. The runs share their trips, so "
        "the tests over all runs overstate the evidence a little.",
    )


def _declare_wavefront(size: StudySize) -> Study:
    models = list_seeded_models("spatial", size)
    doors = [_make_door_rate(model) for model in models]
    rooms = [replace(rate, locations=FIVE_ROOMS, episode_count=48) for rate in doors]
    mazes = [_make_maze_rate(model, size) for model in models]
    ratios = [PathRatio(rate) for rate in doors]
    ts10_rate = _make_door_rate(TrainedModel("spatial-ts10"))
    column = {
        recipe: list_three_door_rates(recipe, "wavefront", size)
        for recipe in ("spatial-plain", "spatial-ts10", "vector")
    }
    experience = list_three_door_rates("spatial-plain", "experience", size)
    own_rate = SuccessRate(TrainedModel("spatial-plain"), NINE_DOORS)
    own_label = "spatial-plain with its own distance"
    return Study(
        "Can a model work out the arrival time for itself, with no labels, in rooms that it was not trained in?",
        dict.fromkeys(
            [*doors, *ratios, *rooms, *mazes, ts10_rate, *(rate for runs in column.values() for rate in runs)]
        ),
        [
            require_at_least(
                "At least 215 of 216 at nine doors, in every run",
                215 / 216,
                *doors,
                control=Control(own_label, [own_rate]),
            ),
            require_at_most(
                "A path ratio of at most 1.08", 1.08, *ratios, control=Control(own_label, [PathRatio(own_rate)])
            ),
            *(
                require_at_least(
                    f"At least 98% in the {label}",
                    0.98,
                    *rates,
                    control=Control("random pushes", [rates[0].random_baseline]),
                )
                for label, rates in (("five rooms", rooms), ("mazes", mazes))
            ),
            require_at_least(
                "The weight-10 model reaches at least 205 of 216",
                205 / 216,
                ts10_rate,
                control=Control("the vector model's wavefront, at three doors", column["vector"][:1]),
            ),
        ],
        [require_gain("Plain spatial: it beats experience", *zip(column["spatial-plain"], experience, strict=True))],
        get_verdict=get_target_verdict,
        note="No model trained in the five bundled rooms, but they guided the design. The rows at three "
        "doors are a fourth column for the robustness table. The best published counts at nine doors are 193 "
        "with no labels, and 199 with the true room.",
    )


def _get_ablation_verdict(*results: CriterionResult) -> str:
    parts = {result.claim.partition(":")[0] for result in results}
    useful_parts = {result.claim.partition(":")[0] for result in results if result.met}
    return f"{len(useful_parts)} of {len(parts)} parts help"


def _declare_ablations(size: StudySize) -> Study:
    unablated = TrainedModel("spatial")
    other_run = replace(unablated, seed=FULL.training_seeds[1])
    label = f"run {other_run.seed} in place of the ablated model"

    def pair_rates(model: TrainedModel) -> list[RatePair]:
        return [
            (_make_door_rate(unablated), _make_door_rate(model)),
            (_make_maze_rate(unablated, size), _make_maze_rate(model, size)),
        ]

    def pair_crossings(model: TrainedModel) -> tuple[Quantity, Quantity]:
        return CrossingAccuracy(unablated, NINE_DOORS), CrossingAccuracy(model, NINE_DOORS)

    def require_shorter_routes(
        claim: str, rate: SuccessRate, ablated: SuccessRate, other_rate: SuccessRate
    ) -> Criterion:
        return require_pairs(
            f"{claim} is lower by over {MIN_PATH_RATIO_GAIN}",
            lambda ratio, ablated_ratio: ablated_ratio - ratio > MIN_PATH_RATIO_GAIN,
            (PathRatio(rate), PathRatio(ablated)),
            control=Control(label, [(PathRatio(rate), PathRatio(other_rate))]),
        )

    rows: list[Quantity] = []
    criteria: list[Criterion] = []
    for part, recipe in DATA_ABLATIONS.items():
        model = TrainedModel(recipe)
        rows += [quantity for pair in (pair_crossings(model), *pair_rates(model)) for quantity in pair]
        criteria += [
            require_pairs(
                f"{part}: over {100 * MIN_CROSSING_GAIN:.0f} points more of the crossings are right",
                lambda accuracy, ablated_accuracy: accuracy - ablated_accuracy > MIN_CROSSING_GAIN,
                pair_crossings(model),
                control=Control(label, [pair_crossings(other_run)]),
            ),
            require_gain(
                f"{part}: more trips succeed, at nine doors and in the mazes together",
                *pair_rates(model),
                pooled=True,
                control=Control(label, pair_rates(other_run)),
            ),
            require_shorter_routes(
                f"{part}: the path ratio in the mazes",
                *(_make_maze_rate(run, size) for run in (unablated, model, other_run)),
            ),
        ]
    weighted = SuccessRate(TrainedModel("spatial-ts10"), THREE_DOORS)
    unweighted = replace(weighted, model=TrainedModel("spatial-ts10-no-rim"))
    other_weighted = replace(weighted, model=TrainedModel("spatial-ts10", other_run.seed))
    criteria += [
        require_gain(
            "Border weights: more trips succeed by the model's own distance",
            (weighted, unweighted),
            control=Control(label, [(weighted, other_weighted)]),
        ),
        require_shorter_routes("Border weights: the path ratio of those trips", weighted, unweighted, other_weighted),
    ]
    return Study(
        "Which of our own choices do the spatial model's results rest on?",
        dict.fromkeys([*rows, weighted, unweighted]),
        criteria,
        get_verdict=_get_ablation_verdict,
        note="Each ablated model lacks one part, and has the training seed and the trips of the model that it is "
        "compared with. A part helps if one of its criteria is met. With one run of each, a small effect can "
        "go unnoticed. Nearly all trips succeed either way, so a worse model shows in longer routes; the "
        "criteria on path ratios were set with the figures known.",
    )


EXTENSION_STUDIES: dict[str, Callable[[StudySize], Study]] = {
    "width-control": _declare_width_control,
    "wavefront": _declare_wavefront,
    "ablations": _declare_ablations,
}
