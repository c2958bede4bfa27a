"""A full plan against the same plan in the best plain PyTorch and in pytorch-mppi, with the same weights and cost."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from engine.actions import clip_actions
from engine.cuda_graphs import CudaGraphFunction
from engine.devices import enable_autocast
from engine.models.base import View, WorldModel
from engine.planning.sampling import RouteCost
from engine.strategy import PlannerSettings
from lab_console.bench.measurement import Measurement, compare_to_baseline, format_duration
from lab_console.bench.planning_problem import PlanningProblem
from lab_console.bench.timing import measure_median_time

SAMPLES_PER_CHUNK = {"cpu": 128, "cuda": 16_384}  # on a CPU, more would not fit the cache
MIN_SPEEDUP = {"cpu": 1, "cuda": 3}


def run_benchmarks(device: torch.device, **overrides: int) -> Iterator[Measurement]:
    """`overrides` replace the planners' default sizes. The second row needs pytorch-mppi."""
    problem = PlanningProblem("spatial-ts10", device, measure="code", planner="cem", **overrides)
    seconds = problem.measure_time()
    best_seconds, note = measure_best_pytorch_time(problem)
    yield compare_to_baseline("CEM against the best plain form", best_seconds, seconds, MIN_SPEEDUP[device.type], note)
    if find_spec("pytorch_mppi"):
        problem = PlanningProblem("spatial-ts10", device, measure="code", planner="mppi", **overrides)
        yield compare_to_baseline("MPPI against pytorch-mppi", _measure_library_time(problem), problem.measure_time())


@torch.no_grad()
def measure_best_pytorch_time(problem: PlanningProblem) -> tuple[float, str]:
    """The seconds of a plan in plain PyTorch, compiled or not, whichever is faster, and a note on both."""
    from torch._dynamo.exc import BackendCompilerFailed

    make_cost = partial(make_pytorch_cost, problem.model, problem.view, problem.goal)
    uncompiled_seconds = problem.measure_time(make_cost(compiled=False))
    try:
        compiled_seconds = problem.measure_time(make_cost(compiled=True))
    except BackendCompilerFailed:
        return uncompiled_seconds, "UNCOMPILED, since torch.compile failed: it needs a C++ compiler"
    note = f"compiled {format_duration(compiled_seconds)}, uncompiled {format_duration(uncompiled_seconds)}"
    return min(compiled_seconds, uncompiled_seconds), note


@torch.no_grad()
def _measure_library_time(problem: PlanningProblem) -> float:
    settings = problem.planner_settings
    run_iteration = _make_library_mppi(problem.model, problem.view, problem.goal, settings)
    return measure_median_time(lambda: [run_iteration() for _ in range(settings.rounds)], problem.device, run_iteration)


def _make_distance_fn(model: WorldModel, view: View, goal: Tensor) -> Callable[[Tensor], Tensor]:
    smooth = model.get_smoothing_fn(view.scene)
    return lambda latents: smooth((latents - goal)[None])[0].flatten(1).float().norm(dim=1)


def make_pytorch_cost(model: WorldModel, view: View, goal: Tensor, compiled: bool) -> RouteCost:
    """The fastest plain PyTorch: bfloat16, channels last, CUDA graphs and, if `compiled`, `torch.compile`."""
    with enable_autocast(model.device):
        predict = model.predictor(view.scene)
        compute_distances = _make_distance_fn(model, view, goal)

    def predict_with_cost(latents: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        next_latents = predict(latents, actions)
        return next_latents, compute_distances(next_latents)

    if compiled:
        torch.compiler.reset()  # at its recompilation limit, it would silently fall back to eager
    step = torch.compile(predict_with_cost, dynamic=False) if compiled else predict_with_cost
    memory_format = torch.channels_last if view.code.dim() == 4 else torch.contiguous_format

    def rollout_costs(actions: Tensor) -> tuple[Tensor]:
        latents = view.code.repeat_interleave(len(actions), 0)
        costs = []
        with enable_autocast(model.device):
            for step_actions in actions.transpose(0, 1).contiguous():
                latents, step_costs = step(latents.contiguous(memory_format=memory_format), step_actions)
                costs.append(step_costs)
        return (torch.stack(costs, 1),)

    graph_function = CudaGraphFunction(rollout_costs)
    chunk_size = SAMPLES_PER_CHUNK[model.device.type]
    return lambda actions: torch.cat([graph_function(chunk)[0] for chunk in actions[0].split(chunk_size)])[None]


def _make_library_mppi(model: WorldModel, view: View, goal: Tensor, settings: PlannerSettings) -> Callable[[], object]:
    """A function that runs one iteration of unmodified pytorch-mppi, in float32. It draws its own samples."""
    from pytorch_mppi import MPPI

    predict = model.predictor(view.scene)
    compute_distances = _make_distance_fn(model, view, goal)
    shape = (-1, *view.code.shape[1:])
    solver = MPPI(
        lambda latents, actions: predict(latents.reshape(shape), clip_actions(actions)).flatten(1),
        lambda latents, _: settings.cost_scale * compute_distances(latents.reshape(shape)),
        view.code.numel(),
        settings.noise**2 * torch.eye(2),
        settings.samples,
        settings.horizon,
        model.device,
        lambda_=settings.temperature,
    )
    return partial(solver.command, view.code.flatten(), False)
