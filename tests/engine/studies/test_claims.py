"""The verdicts, on synthetic results whose right verdict is known."""

import pytest

from engine.errors import InputError
from engine.statistics import Rate
from engine.studies.benchmarks import BENCHMARKS
from engine.studies.claims import STUDIES, find_studies
from engine.studies.criteria import require_gain, require_increasing, require_no_change, require_no_gain
from engine.studies.quantities import CrossingAccuracy, PathRatio, SuccessRate
from engine.studies.recipes import RECIPES
from engine.studies.store import ResultEntry, ResultStore
from engine.studies.tasks import (
    FULL,
    ORACLE_BASELINE,
    QUICK,
    RANDOM_BASELINE,
    EvaluationTask,
    LearnedModel,
    ProbeTask,
    TrainedModel,
)
from engine.world.room import NINE_DOORS

MODEL = TrainedModel("vector")
PROBE_FIGURES = {
    "crossings": {"open": 7, "open_right": 7, "blocked": 30, "blocked_right": 30},
    "range": {"range of the slope": 0.1},
    "code": dict.fromkeys(["code radius", "radius in the picture", "range of the distance"], 0.1)
    | {f"distance at {step / 40}": 1 for step in range(1, 17)},
}


def make_metadata(model, **health):
    training = model.settings.model_dump(mode="json") if isinstance(model, TrainedModel) else {}
    return {"doors": [0.5], "health": health, "training": training}


class SyntheticStore(ResultStore):
    def add_entry(self, task, **values):
        self.entries[task.name] = ResultEntry(name=task.name, key=task.name, cpu_seconds=1, **values)

    def set_successes(self, rate, count):
        """The first `count` episodes succeed, taking the locations in turn."""
        for index, task in enumerate(rate.list_evaluations()):
            episodes = [
                (20, 1.25 if episode * len(rate.locations) + index < count else None)
                for episode in range(rate.episode_count)
            ]
            self.add_entry(task, trips={str(task.location): episodes})
        return rate

    def fill_published(self, study):
        """Fill in the published counts, and zero elsewhere."""
        for task in study.list_tasks():
            if isinstance(task, EvaluationTask):
                self.add_entry(task, trips={str(task.location): [(100, None)] * task.episode_count})
            elif isinstance(task, ProbeTask):
                self.add_entry(task, figures=PROBE_FIGURES[task.probe])
            elif isinstance(task, LearnedModel):
                self.add_entry(task, about=make_metadata(task))
        for quantity, published in study.table.items():
            if isinstance(published, Rate):
                self.set_successes(quantity, published.k)
        return study


@pytest.fixture
def store(tmp_path):
    return SyntheticStore(tmp_path, {})


@pytest.mark.parametrize("name", ["oracle", "checks"])
def test_published_counts_meet_their_criteria(store, name):
    report = store.fill_published(STUDIES[name](FULL)).build_report(name, store, FULL)
    assert report.verdict == "reproduced"
    assert all(row.measured == row.published for row in report.rows if row.published)


@pytest.mark.parametrize(
    ("model", "measure", "last_good", "first_bad"),
    [
        (ORACLE_BASELINE, "walking", 214, 213),
        (TrainedModel("encoder-plain"), "code", 45, 46),
        (TrainedModel("encoder-plain"), "walking", 199, 198),
        (MODEL, "walking", 130, 131),
        (TrainedModel("encoder-ts10"), "code", 170, 169),
    ],
)
def test_one_episode_across_a_bound_flips_the_verdict(store, model, measure, last_good, first_bad):
    study = store.fill_published(STUDIES["oracle"](FULL))
    verdicts = []
    for count in (last_good, first_bad):
        store.set_successes(SuccessRate(model, tuple(door / 10 for door in range(1, 10)), measure), count)
        verdicts.append(study.build_report("oracle", store, FULL).verdict)
    assert verdicts == ["reproduced", "not reproduced"]


def test_one_bad_seed_fails_a_criterion(store):
    study = store.fill_published(STUDIES["robustness"](FULL))
    assert [result.met for result in study.build_report("", store, FULL).criteria][:4] == [True] * 4
    store.set_successes(SuccessRate(TrainedModel("encoder-ts10", 102), (0.1, 0.5, 0.9), "code"), 46)
    assert [result.met for result in study.build_report("", store, FULL).criteria][:4] == [True, True, False, True]


@pytest.mark.parametrize(
    ("plain", "blur", "ts10", "blur_radius", "answer"),
    [
        ((5, 5, 5), 60, 61, 0.21, "width is enough"),
        ((5, 5, 5), 30, 60, 0.19, "width is a part of it"),
        ((5, 5, 5), 5, 60, 0.2, "not the width"),
        ((5, 5, 5), 30, 60, 0.23, "inconclusive"),
        ((5, 5, 5), 5, 5, 0.2, "inconclusive"),
        ((5, 15, 15), 30, 60, 0.2, "inconclusive"),  # the seed alone gives a gain
    ],
)
def test_width_control_can_give_each_verdict(store, plain, blur, ts10, blur_radius, answer):
    study = store.fill_published(STUDIES["width-control"](FULL))
    for seed in FULL.training_seeds:
        for kind, count, radius in (("plain", plain, 0.1), ("blur", blur, blur_radius), ("ts10", ts10, 0.2)):
            model = TrainedModel(f"encoder-{kind}", seed)
            store.set_successes(SuccessRate(model, (0.1, 0.5, 0.9)), count[seed - 100] if kind == "plain" else count)
            store.add_entry(ProbeTask(model, "code"), figures={"code radius": radius})
    assert study.build_report("", store, FULL).verdict == answer


def test_only_equal_episodes_are_paired(store):
    more = store.set_successes(SuccessRate(MODEL, (0.5,)), 16)
    fewer = store.set_successes(SuccessRate(MODEL, (0.5,), "walking"), 10)
    elsewhere = store.set_successes(SuccessRate(MODEL, (0.8,)), 10)
    paired, unpaired = (require_gain("", (more, other)).evaluate(store) for other in (fewer, elsewhere))
    assert (paired.met, unpaired.met) == (True, False)
    assert paired.evidence[0].endswith(", paired p = 0.031")  # 2 / 2**6
    assert ", unpaired" in unpaired.evidence[0]
    assert [
        test("", (fewer, more)).evaluate(store).met for test in (require_gain, require_no_gain, require_no_change)
    ] == [False, True, False]
    assert [require_increasing("", fewer, second).evaluate(store).met for second in (more, elsewhere)] == [True, False]


def test_rates_and_ratios_come_from_episodes(store):
    rate = store.set_successes(SuccessRate(MODEL, (0.1, 0.9), episode_count=3), 5)
    assert (rate.read_value(store), PathRatio(rate).read_value(store)) == (Rate(5, 6), 1.25)
    assert [(failure.room.door, failure.episode_index) for failure in rate.list_failed_episodes(store)] == [(0.9, 2)]


def test_crossing_accuracy_by_height_and_door(store):
    for model in (MODEL, RANDOM_BASELINE):
        for door, right in ((0.1, 2), (0.9, 6)):
            counts = {"open": 7, "open_right": right, "blocked": 30, "blocked_right": 29}
            store.add_entry(ProbeTask(model, "crossings", door), figures=counts)
    assert CrossingAccuracy(MODEL, (0.1, 0.9)).read_value(store) == Rate(66, 74)
    assert CrossingAccuracy(MODEL, (0.1, 0.9), "open", worst_door=True).read_value(store) == Rate(2, 7)
    always_blocked = CrossingAccuracy(RANDOM_BASELINE, (0.1, 0.9))
    assert always_blocked.read_value(store) == Rate(60, 74)
    assert [part.read_value(store) for part in always_blocked.split_by_height()] == [Rate(0, 14), Rate(60, 60)]


@pytest.mark.parametrize(
    ("missing", "verdict", "row_count"),
    [("random", "reproduced", 4), ("walking/64", "incomplete", 4), ("spatial-plain", "not run", 0)],
)
def test_verdict_needs_the_tasks_of_the_criteria(store, missing, verdict, row_count):
    study = store.fill_published(STUDIES["checks"](FULL))
    del store.entries[next(name for name in store.entries if missing in name)]
    report = study.build_report("checks", store, FULL)
    assert (report.verdict, len(report.rows)) == (verdict, row_count)


@pytest.mark.parametrize(("last_range", "verdict"), [(0.7, "reproduced"), (0.8, "not reproduced")])
def test_range_at_the_cap_is_not_reproduced(store, last_range, verdict):
    study = store.fill_published(STUDIES["distance"](FULL))
    for weight, radius, separation in (("ts1", 0.133, 0.15), ("ts10", 0.159, last_range)):
        model = TrainedModel(f"encoder-{weight}")
        store[ProbeTask(model, "code")].figures["code radius"] = radius
        store[ProbeTask(model, "range")].figures["range of the slope"] = separation
    assert study.build_report("distance", store, FULL).verdict == verdict


def test_ablation_counts_the_parts_that_help(store):
    study = store.fill_published(STUDIES["ablations"](FULL))
    assert study.build_report("", store, FULL).verdict == "0 of 4 parts help"
    for model in (TrainedModel("spatial"), TrainedModel("spatial", 101), TrainedModel("spatial-no-tilt")):
        store.set_successes(SuccessRate(model, NINE_DOORS, "wavefront", "greedy"), 216)
    report = study.build_report("", store, FULL)
    assert report.verdict == "2 of 4 parts help"
    assert [result.claim.partition(":")[0] for result in report.criteria if result.met] == [
        "Rotation and tilt",
        "Starts near the door",
    ]


def test_quick_study_has_no_verdict_and_names_failed_models(store):
    study = store.fill_published(STUDIES["checks"](QUICK))
    model = TrainedModel("spatial-plain")
    store.add_entry(model, about=make_metadata(model, failure="the code has collapsed"))
    report = study.build_report("checks", store, QUICK)
    assert report.verdict == "quick: 2 of 2 criteria met"
    assert report.notes[0] == "spatial-plain, run 100 failed its closing check: the code has collapsed."
    assert report.rows[0].label == "three doors (2 beyond): walking*"


# Two studies have no success rate, and the benchmarks have a control instead of an oracle.
@pytest.mark.parametrize("name", sorted(STUDIES.keys() - {"crossings", "cem-rounds", *BENCHMARKS}))
def test_each_success_rate_has_both_baselines(name):
    study = STUDIES[name](FULL)

    def list_episode_sets(quantities):
        return {(rate.locations, rate.episode_count) for rate in quantities if isinstance(rate, SuccessRate)}

    expected = list_episode_sets(study.table)
    assert expected
    for baseline in (RANDOM_BASELINE, ORACLE_BASELINE):
        rows = [quantity for quantity in study.list_row_quantities() if quantity.model == baseline]
        assert list_episode_sets(rows) == expected


def test_crossings_have_both_baselines():
    rows = STUDIES["crossings"](FULL).list_row_quantities()
    assert rows[-2:] == [CrossingAccuracy(RANDOM_BASELINE, NINE_DOORS), CrossingAccuracy(ORACLE_BASELINE, NINE_DOORS)]


@pytest.mark.parametrize("name", STUDIES)
def test_no_study_uses_a_tuning_seed(name):
    seeds = {
        task.settings.seed
        for task in STUDIES[name](FULL).list_tasks()
        if isinstance(task, TrainedModel | EvaluationTask)
    }
    assert min(seeds) >= 100


def test_studies_share_tasks():
    oracle, robustness = (
        {task.resolve(FULL).key for task in STUDIES[name](FULL).list_tasks()} for name in ("oracle", "robustness")
    )
    assert len(oracle & robustness) == 5 + 5 * 2 * 3 + 2 * 3  # models; their measures at three doors; floor and ceiling


def test_recipes_differ_as_declared():
    assert (MODEL.settings.inverse, MODEL.settings.clip_spread, MODEL.settings.ts_weight) == (0, 0, 0)
    assert TrainedModel("spatial-blur").settings.ts_weight == 0
    assert {TrainedModel(recipe).settings.doors for recipe in RECIPES if recipe.startswith("spatial")} == {(0.5,)}


def test_mistyped_study_gets_a_suggestion():
    with pytest.raises(InputError, match="did you mean 'oracle'"):
        find_studies(["orcale"], FULL)
