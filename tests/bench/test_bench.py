"""`lab bench`: the baselines solve the same problem, and each section reports. No time is asserted."""

import math
import subprocess
import sys
from importlib import import_module

import pytest
import torch
from typer.main import get_command

from engine import Agent, BatchAgent
from engine.devices import untuned
from engine.envs.two_rooms import TwoRoomsEnv
from engine.errors import InputError
from engine.world.camera import render
from engine.world.room import standard_room
from lab_console.bench import (
    baselines,
    commands,
    grid,
    learning,
    plans,
    scaling,
    sections,
    sweeps,
    timing,
    training,
    wavefront,
)
from lab_console.bench.maze_problem import MazeProblem
from lab_console.bench.measurement import (
    Measurement,
    compare_scaling,
    compare_to_baseline,
    compare_to_maximum,
    format_value,
)
from lab_console.bench.planning_problem import PlanningProblem
from lab_console.bench.process import run_command
from lab_console.bench.replay import record_episodes
from lab_console.bench.workloads import WORKLOADS
from lab_console.cli.bench import format_measurement
from lab_console.cli.main import app

CPU = torch.device("cpu")


@pytest.fixture
def fast_benchmark(monkeypatch):
    """One repetition per measurement, and no `torch.compile`, which takes a minute."""
    monkeypatch.setattr(timing, "TIME_BUDGET_SECONDS", 1e-9)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


def collect_names(measurements):
    values = {measurement.name: measurement.value for measurement in measurements}
    assert all(0 <= value < math.inf for value in values.values())
    return set(values)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("model_name", ["spatial-ts10", "vector"])
@torch.no_grad()
def test_baseline_gives_same_costs(model_name, compiled):
    problem = PlanningProblem(model_name, CPU, measure="code", planner="cem", samples=50, horizon=5, rounds=2)
    with untuned():
        expected = problem.plan()
    assert expected.std() > 0
    baseline_cost = baselines.make_pytorch_cost(problem.model, problem.view, problem.goal, compiled)
    torch.testing.assert_close(problem.plan(), expected, rtol=0.03, atol=0)
    torch.testing.assert_close(problem.plan(baseline_cost), expected, rtol=0.03, atol=0)


def test_flop_count_of_predictor_step():
    problem = PlanningProblem("spatial", CPU, measure="code", planner="cem")
    assert plans._count_step_flops(problem) == 2 * (256 * (18 * 32 + 32 * 32 + 32 * 18) + 2 * 64)


def test_local_run_does_not_shadow_bundled_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "vector").write_text("not a checkpoint")
    assert PlanningProblem("vector", CPU, measure="code").checkpoint.metadata.design.model == "vector"


def test_plan_sections_compare_each_baseline(fast_benchmark, monkeypatch):
    pytest.importorskip("pytorch_mppi")
    monkeypatch.setattr(plans, "_measure_peak_flops", lambda device: 1e12)
    sizes = {"samples": 50, "horizon": 2, "rounds": 1}
    names = collect_names([*plans.run_benchmarks(CPU, **sizes), *baselines.run_benchmarks(CPU, **sizes)])
    assert {"CEM against eager float32", "CEM against the best plain form", "MPPI against pytorch-mppi"} <= names


def test_missing_compiler_is_reported(fast_benchmark, monkeypatch):
    from torch._dynamo.exc import BackendCompilerFailed

    def fail_to_compile(*_):
        raise BackendCompilerFailed(fail_to_compile, OSError("no g++"), None)

    monkeypatch.setattr(torch, "compile", lambda function, **_: fail_to_compile)
    problem = PlanningProblem("vector", CPU, measure="code", planner="cem", horizon=1, rounds=1)
    _, note = baselines.measure_best_pytorch_time(problem)
    assert "torch.compile failed" in note


@pytest.mark.slow
def test_learning_section(fast_benchmark):
    names = collect_names(learning.run_benchmarks(CPU, step_count=10))
    assert {f"vector: {work} against eager float32" for work in ("a training step", "an adaptation step")} <= names


@pytest.mark.slow
def test_grid_section(fast_benchmark):
    assert "vector, experience, CEM, 500 samples" in collect_names(grid.run_benchmarks(CPU, sample_counts=(500,)))


@pytest.mark.slow
def test_wavefront_section(fast_benchmark):
    measurements = list(wavefront.run_benchmarks(CPU, env_count=2, single_episode_count=1, episodes_per_door=1))
    assert {"a 64 px field against eager float32", "9 episodes after start-up"} <= collect_names(measurements)
    assert measurements[-1].note.endswith("9 and 9 reached")


@pytest.mark.slow
def test_scaling_section(fast_benchmark):
    measurements = list(scaling.run_benchmarks(CPU, image_size=32, episodes_per_door=1, sample_count=48))
    assert len(collect_names(measurements)) == 5
    assert "90 and 9 of keypoint" in measurements[1].note


@pytest.mark.slow
def test_training_section():
    spatial, keypoint, ratio = training.run_benchmarks(CPU, options=("--steps", "20"), episodes_per_door=1)
    assert ratio.value == pytest.approx(spatial.value / keypoint.value)


def test_timed_calls_take_turns_until_each_has_used_its_budget(monkeypatch):
    order = []
    monkeypatch.setattr(timing, "measure_time", lambda function, _: function())
    monkeypatch.setattr(timing, "TIME_BUDGET_SECONDS", 4)
    calls = [
        timing.TimedCall(lambda seconds=seconds: order.append(seconds) or seconds, warm_up=lambda: None)
        for seconds in (1, 2)
    ]
    assert timing.measure_median_times(calls, CPU) == [1, 2]
    assert order == [1, 2, 1, 1, 2, 1]


def test_replay_repeats_the_recorded_decisions():
    agent = BatchAgent.load("bundled:keypoint", device="cpu")
    episodes = record_episodes(agent, TwoRoomsEnv([standard_room(0.5)]), 2)
    assert episodes.success_count == 2
    call_sizes = []
    act = agent.act
    agent.act = lambda observations, *indices: call_sizes.append(len(observations)) or act(observations, *indices)
    episodes.replay_as_batch(agent)
    assert (sum(call_sizes), max(call_sizes)) == (episodes.action_count, 2)
    call_sizes.clear()
    episodes.replay_separately(Agent(agent))
    assert call_sizes == [1] * episodes.action_count
    assert not agent.surprised.any()


def test_maze_frame_matches_the_camera():
    problem = MazeProblem(32, CPU)
    expected = render(problem.room, torch.tensor([problem.episode.start]))
    torch.testing.assert_close(problem.frame, expected)


def test_every_command_has_a_workload():
    other_commands = set(get_command(app).commands) - {workload.command for workload in WORKLOADS}
    assert other_commands == {"bench", "tui"}  # `measure_tui_commands` times the TUI


@pytest.mark.slow
@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: f"{workload.command}, {workload.size}")
def test_workload_runs_through_each_interface(workload):
    names = collect_names(commands.measure_workload(workload, CPU, thread_count=1))
    assert len(names) == (2 if workload.run_in_python else 1)


@pytest.mark.slow
def test_sweeps_section():
    names = collect_names(sweeps.run_benchmarks(CPU, step_counts=(10, 20), empty_task_count=4))
    assert {"two workers against one, on two trainings of 20 steps", "scheduling each of 4 cells"} <= names


@pytest.mark.slow
def test_command_time_and_memory():
    result = run_command("eval", "bundled:spatial", "--doors", 0.5, "--trips", 2, "--device", "cpu")
    assert len(result.output["outcomes"]) == 2
    assert result.seconds > result.output["seconds"]
    assert 100 < result.peak_megabytes < 2000


@pytest.mark.parametrize(
    ("measurement", "expected_words"),
    [
        (compare_to_maximum("field", 61, "ms", 60), "field 61.0 ms 60: MISSED"),
        (compare_to_baseline("plan", 4, 0.5, 5), "plan 8.00× 5: met 500 ms against 4.00 s"),
        (compare_scaling("pixels", 1, 12, "late"), "pixels 12.0× as long 11: MISSED 12.0 s against 1.00 s; late"),
        (Measurement("long name " * 9, 0, "%"), "long name " * 9 + "0%"),
    ],
)
def test_row_shows_verdict_within_80_columns(measurement, expected_words):
    text = format_measurement(measurement)
    assert text.split() == expected_words.split()
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize(("value", "expected"), [(12345.6, "12,346"), (0.0123456, "0.0123"), (math.inf, "inf")])
def test_format_value(value, expected):
    assert format_value(value) == expected


@pytest.mark.parametrize("name", sections.SECTIONS)
def test_registered_section_exists(name):
    for module in sections.SECTIONS[name].required_modules:
        pytest.importorskip(module)
    assert callable(import_module(f"lab_console.bench.{name}").run_benchmarks)


def test_command_runs_only_named_sections(lab, monkeypatch):
    monkeypatch.setattr(wavefront, "run_benchmarks", lambda device: [compare_to_maximum("a field", 20, "ms", 60)])
    output = lab.json("bench", "wavefront", "--device", "cpu")
    assert output["sections"] == {
        "wavefront": [{"name": "a field", "value": 20, "unit": "ms", "target": 60, "met": True, "note": ""}]
    }
    assert torch.__version__ in output["hardware"]
    assert "60: met" in lab.text("bench", "wavefront", "--device", "cpu")


@pytest.mark.parametrize(("options", "stream"), [((), "stdout"), (("--json",), "stderr")])
def test_row_is_printed_before_the_next_is_measured(lab, monkeypatch, options, stream):
    def run_benchmarks(device):
        yield Measurement("first row", 1, "s")
        raise InputError("the second row failed")

    monkeypatch.setattr(wavefront, "run_benchmarks", run_benchmarks)
    assert "first row" in getattr(lab("bench", "wavefront", "--device", "cpu", *options), stream)


def test_bad_input_is_refused(lab, monkeypatch):
    assert "did you mean 'wavefront'" in lab.refusal("bench", "wavefrnt")
    assert "absent" in lab.refusal("bench", "--device", "cuda:99")
    monkeypatch.setattr(sections, "find_spec", lambda module: None)
    assert "the terminal section needs pyte" in lab.refusal("bench", "terminal")


def test_gpu_tests_and_sections_import_on_gpu_images(pytestconfig):
    absent_modules = ["textual", "skfmm", "dask", "distributed", "gymnasium", "h5py", "psutil", "tensorboardX", "pyte"]
    absent_modules += ["llvmlite", "stable_worldmodel"]
    script = f"""
import pathlib, runpy, sys
sys.modules.update(dict.fromkeys({absent_modules}))
import lab_console.cli.main
from lab_console.bench import baselines, learning, plans, scaling, training, wavefront
for path in sorted(pathlib.Path("tests/gpu").glob("*.py")):
    runpy.run_path(path)
"""
    subprocess.run([sys.executable, "-c", script], cwd=pytestconfig.rootpath, check=True)
