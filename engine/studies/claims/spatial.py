"""The published findings about the spatial model.

The `encoder-*` recipes apply time-similarity as published, and give the verdicts. The `spatial-*` ones are ours.
"""

from collections.abc import Callable
from dataclasses import replace

from engine.statistics import Rate
from engine.studies.claims.common import (
    FAR_DOORS,
    RECIPE_NOTE,
    TRAINED_DOOR,
    VECTOR,
    list_seeded_models,
    list_three_door_rates,
    make_radius_metric,
)
from engine.studies.criteria import (
    Control,
    require_at_least,
    require_at_most,
    require_each,
    require_gain,
    require_increasing,
    require_no_change,
    require_no_gain,
)
from engine.studies.quantities import CrossingAccuracy, ProbeMetric, Quantity, SuccessRate
from engine.studies.study import Curves, Study, Table
from engine.studies.tasks import FULL, ORACLE_BASELINE, RANDOM_BASELINE, ProbeTask, StudySize, TrainedModel
from engine.world.room import NINE_DOORS, THREE_DOORS

DISTANCE_DOORS = (0.2, 0.5, 0.8)
RANGE_CAP = 0.75  # the `range` probe reaches 0.8
SHORT_RANGE_CAP = 0.35  # the `code` probe reaches 0.4
PUBLISHED_RUNS = {
    "encoder-plain": {"code": (2, 2, 4), "walking": (68, 71, 71), "experience": (46, 46, 51)},
    "encoder-ts10": {"code": (62, 55, 47), "walking": (55, 57, 49), "experience": (43, 39, 40)},
    "vector": {"code": (16, 17, 14), "walking": (29, 29, 28), "experience": (26, 27, 24)},
}


def _make_range_metric(model: TrainedModel) -> ProbeMetric:
    return ProbeMetric(ProbeTask(model, "range"), "range of the slope", cap=RANGE_CAP)


def _declare_crossings(size: StudySize) -> Study:
    models = list_seeded_models("spatial-plain", size)
    worst = [CrossingAccuracy(model, NINE_DOORS, worst_door=True) for model in models]
    parts = [part for quantity in worst for part in quantity.split_by_height()]
    always_blocked = replace(worst[0], model=RANDOM_BASELINE)
    return Study(
        "Does a spatial model, trained on one door, predict crossings at every door?",
        {CrossingAccuracy(model, NINE_DOORS): "89–100%" for model in models}
        | dict.fromkeys(worst, "89%")
        | dict.fromkeys(
            [*parts, CrossingAccuracy(RANDOM_BASELINE, NINE_DOORS), CrossingAccuracy(ORACLE_BASELINE, NINE_DOORS)]
        ),
        [
            require_at_least(
                "≥ 89% at all nine doors, in every run",
                0.89,
                *worst,
                control=Control("a wall with no door", [always_blocked]),
            ),
            require_each(
                "Most open and most blocked heights are right at every door",
                lambda fraction: fraction > 0.5,
                *parts,
                control=Control("a wall with no door", always_blocked.split_by_height()),
            ),
        ],
        curves=Curves(
            "door",
            "crossings right",
            {model.title: {door: CrossingAccuracy(model, (door,)) for door in NINE_DOORS} for model in models},
        ),
        note="Training sees the wall rotated and tilted, and 40% of its starts lie at the door. The ablations study "
        "measures what each adds.",
    )


def _declare_distance(size: StudySize) -> Study:
    models, our_models = (
        [TrainedModel(f"{form}-{weight}") for weight in ("plain", "ts1", "ts10")] for form in ("encoder", "spatial")
    )
    radii = [make_radius_metric(model) for model in models]
    ranges = [_make_range_metric(model) for model in models]
    rates = [SuccessRate(model, DISTANCE_DOORS) for model in models]
    table: Table = {replace(radii[0], key="radius in the picture"): 0.066}
    table |= dict(zip(radii, (0.099, 0.133, 0.159), strict=True))
    table |= dict(zip(ranges, (0.10, 0.15, "over 0.2"), strict=True))
    table |= dict(zip(rates, (Rate(1, 72), Rate(26, 72), Rate(64, 72)), strict=True))
    table[ProbeMetric(ProbeTask(our_models[0], "code"), "radius in the picture")] = None
    for model in our_models:
        short_range = ProbeMetric(ProbeTask(model, "code"), "range of the distance", cap=SHORT_RANGE_CAP)
        rate = SuccessRate(model, DISTANCE_DOORS)
        table |= dict.fromkeys([make_radius_metric(model), _make_range_metric(model), short_range, rate])
    plain_runs = list_seeded_models("encoder-plain", FULL)
    label = "three runs at weight 0"
    separations = [step / 40 for step in range(1, 17)]
    return Study(
        "Does time-similarity widen the code, and so give its distance a slope?",
        table,
        [
            require_increasing(
                "The radius rises with the weight, by 0.01 or more in all",
                *radii,
                min_rise=0.01,
                control=Control(label, [make_radius_metric(model) for model in plain_runs]),
            ),
            require_increasing(
                "So does the range of the distance",
                *ranges,
                min_rise=0.01,
                control=Control(label, [_make_range_metric(model) for model in plain_runs]),
            ),
            require_increasing(
                "The trips rise, by 10 points or more in all",
                *rates,
                min_rise=0.1,
                control=Control(f"{label}, at three doors", list_three_door_rates("encoder-plain", "code", FULL)),
            ),
            require_at_least(
                "Weight 10 reaches at least 55 of 72", 55 / 72, rates[-1], control=Control("weight 0", [rates[0]])
            ),
        ],
        curves=Curves(
            "true separation",
            "code distance",
            {
                model.recipe: {x: ProbeMetric(ProbeTask(model, "code"), f"distance at {x}") for x in separations}
                for model in (*models, *our_models)
            },
        ),
        note=f"{RECIPE_NOTE} The range of the slope is where that falls below a quarter of its steepest, measured "
        "along the wall up to a separation of 0.8. The criterion reads that; with a tenth, weight 10 would be at the "
        'cap. The "range of the distance" is that of '
        "lab diagnose: where it reaches 95% of its largest value up to 0.4.",
    )


def _declare_oracle(size: StudySize) -> Study:
    plain, ts10 = TrainedModel("encoder-plain"), TrainedModel("encoder-ts10")
    our_plain, our_ts10 = TrainedModel("spatial-plain"), TrainedModel("spatial-ts10")
    own, walking = (
        {model: SuccessRate(model, NINE_DOORS, measure) for model in (plain, VECTOR, ts10, our_plain, our_ts10)}
        for measure in ("code", "walking")
    )
    oracle_baseline = walking[plain].oracle_baseline
    table: Table = dict.fromkeys([*own.values(), *walking.values()])
    for model, own_count, walking_count in ((plain, 7, 199), (VECTOR, 59, 87), (ts10, 193, 184)):
        table |= {own[model]: Rate(own_count, 216), walking[model]: Rate(walking_count, 216)}
    table[oracle_baseline] = Rate(216, 216)
    own_control = Control[Quantity]("plain spatial with its own distance", [own[plain]])
    walking_control = Control[Quantity]("plain spatial with walking distance", [walking[plain]])
    return Study(
        "Which fails, a model's predictions or its measure of progress?",
        table,
        [
            require_at_least(
                "The simulator reaches at least 214 of 216",
                214 / 216,
                oracle_baseline,
                control=Control("random pushes", [oracle_baseline.random_baseline]),
            ),
            require_at_most(
                "Plain spatial: at most 45 with its own distance", 45 / 216, own[plain], control=walking_control
            ),
            require_at_least(
                "Plain spatial: at least 199 with walking distance", 199 / 216, walking[plain], control=own_control
            ),
            require_at_most(
                "Vector: at most 130 with walking distance", 130 / 216, walking[VECTOR], control=walking_control
            ),
            require_at_least("Time-similarity: at least 170 with its own", 170 / 216, own[ts10], control=own_control),
        ],
        [require_no_gain("Time-similarity gains nothing from walking distance", (walking[ts10], own[ts10]))],
        note=RECIPE_NOTE,
        miss_reason="The plain model's distance is flat, but the planner's samples still come upon a near goal. With "
        "time-similarity, most failures are at the far doors, where walking distance succeeds with the same "
        "predictions, so the fault lies in its distance.",
    )


def _declare_robustness(size: StudySize) -> Study:
    plain, ts10, vector, *ours = (
        {measure: list_three_door_rates(recipe, measure, size) for measure in ("code", "walking", "experience")}
        for recipe in (*PUBLISHED_RUNS, "spatial-plain", "spatial-ts10")
    )
    table: Table = {
        rate: Rate(count, 72)
        for rates, published in zip((plain, ts10, vector), PUBLISHED_RUNS.values(), strict=True)
        for measure, counts in published.items()
        for rate, count in zip(rates[measure], counts, strict=False)
    }
    table |= dict.fromkeys(rate for rates in ours for runs in rates.values() for rate in runs)
    plain_pairs, ts10_pairs = (list(zip(rates["walking"], rates["code"], strict=True)) for rates in (plain, ts10))
    far_rates = [replace(rate, locations=(door,)) for runs in vector.values() for rate in runs for door in FAR_DOORS]
    own_control = Control[Quantity]("plain spatial with its own distance", plain["code"])
    return Study(
        "Does all that hold in three training runs, and can a measure with no labels close the gap?",
        table,
        [
            require_gain(
                "Plain spatial: walking distance beats its own at p < 0.0001",
                *plain_pairs,
                alpha=0.0001,
                control=Control("time-similarity", ts10_pairs),
            ),
            require_at_least(
                "Plain spatial: at least 46 by experience", 46 / 72, *plain["experience"], control=own_control
            ),
            require_at_least("Time-similarity: at least 47 with its own", 47 / 72, *ts10["code"], control=own_control),
            require_no_gain(
                "Time-similarity: walking distance is not significantly better",
                *ts10_pairs,
                control=Control("plain spatial", plain_pairs),
            ),
            require_at_most(
                "Vector: at most 8 of 24 at each far door, by its own distance, walking distance and experience",
                8 / 24,
                *far_rates,
                control=Control("its trained door", [replace(rate, locations=TRAINED_DOOR) for rate in vector["code"]]),
            ),
        ],
        note=RECIPE_NOTE,
        miss_reason="The time-similarity model keeps its accuracy, so at the far doors walking distance beats its own. "
        "Experience can lift the vector model above its bound, since that measure's graph comes from real steps "
        "through the new door.",
    )


def _declare_checks(size: StudySize) -> Study:
    walking = SuccessRate(TrainedModel("spatial-plain"), THREE_DOORS, "walking")
    finer = replace(walking, grid=64)
    straight = replace(walking, measure="straight")
    return Study(
        "Does the decoding grid matter? Does knowing where the wall is?",
        {walking: Rate(68, 72), finer: Rate(67, 72), straight: Rate(41, 72)},
        [
            require_no_change(
                "A finer grid makes no significant change",
                (finer, walking),
                control=Control("straight-line distance", [(straight, walking)]),
            ),
            require_gain(
                "Straight-line distance is significantly worse",
                (walking, straight),
                control=Control("the finer grid", [(walking, finer)]),
            ),
        ],
        note="Where the coarse grid reaches every goal, the first test can show a loss but not a gain.",
    )


def _declare_cem_rounds(size: StudySize) -> Study:
    model = TrainedModel("spatial-ts10")
    probe = ProbeTask(model, "cem_rounds", episode_count=24)
    route_fractions: dict[float, Quantity] = {
        iteration: ProbeMetric(probe, f"round {iteration}: routes ending in the goal room", "routes")
        for iteration in range(1, 9)
    }
    predicted = ProbeMetric(probe, "round 6: all kept routes pass, imagined", "trips")
    actual = ProbeMetric(probe, "round 6: all kept routes pass, really", "trips")
    return Study(
        "How soon does the full CEM find the door?",
        {route_fractions[1]: "3%", route_fractions[6]: None, predicted: "all", actual: None},
        [
            require_each(
                "1–6% of first-round routes end in the goal room",
                lambda fraction: 0.01 <= fraction <= 0.06,
                route_fractions[1],
                control=Control("round 6", [route_fractions[6]]),
            ),
            require_each(
                "By round 6 every kept route passes the door, in most trips",
                lambda fraction: fraction > 0.5,
                predicted,
                control=Control("round 1", [replace(predicted, key="round 1: all kept routes pass, imagined")]),
            ),
        ],
        curves=Curves("round", "routes ending in the goal room", {model.recipe: route_fractions}),
        note="These are first plans, at door 0.5. As published, routes count by where the model imagines them.",
    )


SPATIAL_STUDIES: dict[str, Callable[[StudySize], Study]] = {
    "crossings": _declare_crossings,
    "distance": _declare_distance,
    "oracle": _declare_oracle,
    "robustness": _declare_robustness,
    "checks": _declare_checks,
    "cem-rounds": _declare_cem_rounds,
}
