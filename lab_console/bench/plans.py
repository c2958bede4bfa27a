"""One full CEM or MPPI plan with the spatial model, against eager float32 and the device's peak throughput."""

from collections.abc import Iterator

import torch
from torch.utils.flop_counter import FlopCounterMode

from engine.devices import has_bfloat16, untuned
from engine.models.dispatch import get_backend_name
from lab_console.bench.measurement import Measurement, compare_to_baseline
from lab_console.bench.planning_problem import PlanningProblem
from lab_console.bench.timing import measure_time

PEAK_MATRIX_SIDES = {"cpu": 2048, "cuda": 8192}
PEAK_REPETITIONS = 10
MIN_SPEEDUP = {"cpu": 1, "cuda": 20}


def run_benchmarks(device: torch.device, **overrides: int) -> Iterator[Measurement]:
    """`overrides` replace the planners' default sizes."""
    peak_flops = _measure_peak_flops(device)
    dtype_name = "bfloat16" if has_bfloat16(device) else "float32"
    yield Measurement("matrix-product peak", peak_flops / 1e12, "TFLOP/s", note=dtype_name)
    for planner in "cem", "mppi":
        problem = PlanningProblem("spatial-ts10", device, measure="code", planner=planner, **overrides)
        settings = problem.planner_settings
        label = planner.upper()
        seconds = problem.measure_time()
        size = f"{settings.samples:,} samples × {settings.horizon} steps × {settings.rounds} iterations"
        yield Measurement(f"{label} plan", 1000 * seconds, "ms", note=f"{size}; {get_backend_name(problem.model)}")
        flop_count = _count_step_flops(problem) * settings.samples * settings.horizon * settings.rounds
        utilization = 100 * flop_count / seconds / peak_flops
        yield Measurement(f"{label}: share of the peak", utilization, "%", note="the predictor's products only")

        eager_seconds = problem.measure_eager_time()
        yield compare_to_baseline(f"{label} against eager float32", eager_seconds, seconds, MIN_SPEEDUP[device.type])
        with untuned():
            exact_costs = problem.plan(iteration_count=1)
        error = 100 * float(((problem.plan(iteration_count=1) - exact_costs) / exact_costs).abs().median())
        yield Measurement(f"{label}: a sample's cost differs from float32 by", error, "%", note="median")


@torch.no_grad()
def _count_step_flops(problem: PlanningProblem) -> int:
    predict = problem.model.predictor(problem.view.scene)
    with FlopCounterMode(display=False) as counter:
        predict(problem.view.code, torch.zeros(1, 2, device=problem.device))
    return counter.get_total_flops()


def _measure_peak_flops(device: torch.device) -> float:
    """The best throughput of a large square matrix product."""
    side = PEAK_MATRIX_SIDES[device.type]
    matrix = torch.randn(side, side, device=device, dtype=torch.bfloat16 if has_bfloat16(device) else torch.float32)
    return 2 * side**3 / min(measure_time(lambda: matrix @ matrix, device) for _ in range(PEAK_REPETITIONS))
