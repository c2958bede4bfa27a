"""One planner iteration, over both architectures, CEM and MPPI, several sample counts and every cost function."""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec

import torch

from engine.strategy import COST_FUNCTIONS
from lab_console.bench.baselines import measure_best_pytorch_time
from lab_console.bench.measurement import Measurement, format_value
from lab_console.bench.planning_problem import PlanningProblem

MODEL_NAMES = ("spatial-ts10", "vector")


def run_benchmarks(device: torch.device, sample_counts: Sequence[int] = (128, 1024, 16_384)) -> Iterator[Measurement]:
    """Cost functions other than `code` are timed at the middle one of `sample_counts`."""
    for model_name in MODEL_NAMES:
        for planner in "cem", "mppi":
            for sample_count in sample_counts:
                yield _measure_iteration(model_name, device, "code", planner, sample_count)
        for cost_name in COST_FUNCTIONS:
            if cost_name != "code" and (cost_name != "walking" or find_spec("skfmm")):
                yield _measure_iteration(model_name, device, cost_name, "cem", sample_counts[len(sample_counts) // 2])


def _measure_iteration(
    model_name: str, device: torch.device, cost_name: str, planner: str, sample_count: int
) -> Measurement:
    problem = PlanningProblem(model_name, device, measure=cost_name, planner=planner, rounds=1, samples=sample_count)
    seconds = problem.measure_time()
    note = f"{format_value(problem.measure_eager_time() / seconds)}× eager float32"
    if (cost_name, planner) == ("code", "cem"):
        best_seconds, _ = measure_best_pytorch_time(problem)
        note += f", {format_value(best_seconds / seconds)}× the best plain form"
    name = f"{model_name}, {cost_name}, {planner.upper()}, {sample_count:,} samples"
    return Measurement(name, 1000 * seconds, "ms", note=note)
