"""The benchmarks' tasks and verdicts, on synthetic results whose right verdict is known."""

import tomllib
from dataclasses import replace

import pytest

from engine.statistics import Rate
from engine.studies.benchmark import CONTROL_TITLE
from engine.studies.benchmarks import BENCHMARKS
from engine.studies.loading import load_reports
from engine.studies.quantities import TrainingTime
from engine.studies.store import ResultEntry, ResultStore
from engine.studies.tasks import FULL, QUICK, EnvAdaptedModel, EnvEvaluationTask, EnvModel, LearnedModel


def make_store(directory, study, failure_counts=None, control_count=5):
    """The models reach every goal but `failure_counts[seed]`; the control `control_count`; random actions 2."""
    store = ResultStore(directory, {})
    for task in study.list_tasks():
        if isinstance(task, LearnedModel):
            values = {
                "about": {"health": {}, "training": task.settings.model_dump(mode="json")},
                "child_cpu_seconds": 45,
            }
        else:
            model_count = task.episode_count - (failure_counts or {}).get(task.model.seed, 0)
            count = {"wavefront": model_count, "straight-line": control_count, "code": 2}[task.measure]
            values = {"episodes": [(10, index < count) for index in range(task.episode_count)]}
        store.entries[task.name] = ResultEntry(name=task.name, key=task.name, cpu_seconds=75, **values)
    return store


@pytest.mark.parametrize(
    ("name", "max_failure_count"),
    [("diverse-maze", 1), ("diverse-maze-large", 1), ("pointmaze", 1), ("swm-tworoom", 1), ("nuisances", 3)],
)
def test_one_episode_in_one_run_flips_the_verdict(tmp_path, name, max_failure_count):
    study = BENCHMARKS[name](FULL)
    reports = [
        study.build_report(name, make_store(tmp_path, study, {102: count}), FULL)
        for count in (max_failure_count, max_failure_count + 1)
    ]
    assert [report.verdict for report in reports] == ["targets met", "targets missed"]
    assert [all(case.met for case in report.cases) for report in reports] == [True, False]


def test_case_has_runs_floor_and_control(tmp_path):
    study = BENCHMARKS["diverse-maze"](FULL)
    report = study.build_report("", make_store(tmp_path, study, {101: 7}), FULL)
    (case,) = report.cases
    assert case.runs == [Rate(100, 100), Rate(93, 100), Rate(100, 100)]
    assert (case.control, case.floor) == (Rate(5, 25), Rate(2, 25))
    assert [(row.model, row.measured) for row in report.rows[-2:]] == [
        (CONTROL_TITLE, case.control),
        ("floor", case.floor),
    ]


@pytest.mark.parametrize(
    ("control_count", "verdict", "has_note"),
    [(22, "targets met", False), (24, "targets met", True), (25, "targets missed", True)],
)
def test_straight_line_near_the_target_is_stated(tmp_path, control_count, verdict, has_note):
    study = BENCHMARKS["diverse-maze"](FULL)
    report = study.build_report("", make_store(tmp_path, study, control_count=control_count), FULL)
    assert (report.verdict, "weak evidence" in report.notes[-1]) == (verdict, has_note)


def test_training_time_excludes_rendering(tmp_path):
    study = BENCHMARKS["diverse-maze"](FULL)
    store = make_store(tmp_path, study)
    assert TrainingTime(study.cases[0].rates[0].model).read_value(store) == 30
    assert not BENCHMARKS["diverse-maze"](QUICK).asides


@pytest.mark.parametrize(
    ("seeds", "verdict"),
    [
        ((100, 101), "targets met (2 of 3 runs made)"),
        ((100, 102), "targets met (1 of 3 runs made)"),
        ((101,), "incomplete"),
    ],
)
def test_partial_results_count_their_runs(tmp_path, seeds, verdict):
    (tmp_path / "full").mkdir()
    make_store(tmp_path / "full", BENCHMARKS["pointmaze"](replace(FULL, training_seeds=seeds))).write()
    assert load_reports(["pointmaze"], FULL, tmp_path)[0].verdict == verdict


def test_task_names_identify_tasks():
    tasks = {task for declare in BENCHMARKS.values() for task in declare(FULL).list_tasks()}
    assert len({task.name for task in tasks}) == len(tasks)
    assert len({task.resolve(FULL).key for task in tasks}) == len(tasks)
    assert not any(".py" in task.name for task in tasks)


def test_maze_benchmarks_share_three_models_of_one_layout():
    names = ("diverse-maze", "diverse-maze-large", "pointmaze")
    models = {task for name in names for task in BENCHMARKS[name](FULL).list_tasks() if isinstance(task, EnvModel)}
    assert sorted(model.seed for model in models) == [100, 101, 102]
    task = models.pop().resolve(FULL)
    settings = task.arguments["settings"]
    assert settings["episodes"] * (settings["episode_steps"] + 1) == 10_000
    assert tomllib.loads(task.inputs[settings["env"]].decode()) == {
        "env": "diverse-maze",
        "arguments": {"train_layouts": 1},
    }


def test_each_run_adapts_to_its_own_colors():
    for case in BENCHMARKS["swm-colors"](FULL).cases:
        assert all(isinstance(rate.model, EnvAdaptedModel) for rate in case.rates)
        assert all(rate.env.arguments == rate.model.env.arguments for rate in case.rates)
        assert [dict(rate.env.arguments)["color_seed"] for rate in case.rates] == [100, 101, 102]


def test_env_episodes_use_the_evaluation_seed():
    tasks = [task for declare in BENCHMARKS.values() for task in declare(FULL).list_tasks()]
    evaluations = [task.resolve(FULL) for task in tasks if isinstance(task, EnvEvaluationTask)]
    assert {task.arguments["settings"]["seed"] for task in evaluations} == {100}
