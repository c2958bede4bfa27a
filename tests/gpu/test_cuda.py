"""The tuned path on a CUDA device against eager float32."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from engine import Agent, BatchAgent
from engine.cuda_graphs import CudaGraphFunction
from engine.devices import has_bfloat16, untuned
from engine.experiments.evaluate.room_runner import RoomRunner
from engine.experiments.train.trainer import Trainer
from engine.models import dispatch
from engine.models.checkpoint import load_checkpoint
from engine.models.kernel_validation import GPU_HIDDEN_DIMS, GPU_TOLERANCES, compute_gpu_kernel_error
from engine.settings import TrainSettings
from engine.strategy import PlanSettings
from engine.world import simulator
from engine.world.camera import render
from engine.world.episodes import sample_episode
from engine.world.room import SUCCESS_RADIUS, standard_room

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("require_cuda")]
CALL_COUNT = CudaGraphFunction.WARMUP_CALLS + 2  # the last two calls are replays
ROOM = standard_room(0.5)


@pytest.fixture
def require_bfloat16(device):
    if not has_bfloat16(device):
        pytest.skip("the Triton kernels need bfloat16")


def make_runner(model_name, device, episode_count=2, **settings):
    episodes = [sample_episode(ROOM, 0, index) for index in range(episode_count)]
    return RoomRunner(load_checkpoint(f"bundled:{model_name}", device), ROOM, episodes, PlanSettings(**settings), 0)


def compute_median_error(actual, expected):
    return float(((actual - expected) / expected).abs().median())


@torch.no_grad()
def compute_checked_costs(runner, actions, env_index=0, uses_graph=True):
    """Compute costs often enough to replay a graph, and compare each result with eager float32."""
    controller = runner.agent.controller
    env_indices = runner.active[env_index : env_index + 1]
    results = [controller.compute_costs(env_indices, actions) for _ in range(CALL_COUNT)]
    assert bool(controller._rollout_cost.graphs) == uses_graph
    with untuned():
        expected = controller.compute_costs(env_indices, actions)
    assert max(compute_median_error(costs, expected) for costs in results) < 0.02
    return results[-1]


@pytest.mark.parametrize("hidden_dim", GPU_HIDDEN_DIMS)
@pytest.mark.parametrize("output", GPU_TOLERANCES)
def test_kernel_matches_module(device, require_bfloat16, output, hidden_dim):
    assert compute_gpu_kernel_error(device, hidden_dim, output) < GPU_TOLERANCES[output]


def test_graph_reads_current_tensors_and_copies_outputs(device):
    weight = torch.zeros(3, device=device)
    function = CudaGraphFunction(lambda tensor: (tensor * weight,))
    outputs = []
    for index in range(CALL_COUNT + 2):
        weight.fill_(index)
        outputs.append(function(torch.full((3,), index + 1.0, device=device))[0])
    assert len(function.graphs) == 1
    assert [output.tolist() for output in outputs] == [[index * (index + 1)] * 3 for index in range(CALL_COUNT + 2)]


def test_synchronizing_function_is_not_captured(device):
    function = CudaGraphFunction(lambda tensor: (tensor * tensor.sum().item(),))
    outputs = [function(torch.full((1,), float(index), device=device))[0].item() for index in range(CALL_COUNT)]
    assert outputs == [index**2 for index in range(CALL_COUNT)]
    assert not function.graphs


@pytest.mark.parametrize(
    ("model_name", "cost_name"), [("spatial-ts10", "code"), ("vector", "code"), ("spatial", "straight")]
)
@torch.no_grad()
def test_graph_follows_goal_door_and_weights(device, model_name, cost_name):
    runner = make_runner(model_name, device, measure=cost_name, planner="cem")
    actions = 0.5 * torch.randn(1, 64, 20, 2, device=device)
    original_costs = compute_checked_costs(runner, actions)
    assert not compute_checked_costs(runner, actions, env_index=1).allclose(original_costs, rtol=0.02)
    runner.set_room(standard_room(0.1))
    moved_costs = compute_checked_costs(runner, actions)
    for weight in runner.agent.model.parameters():
        weight.mul_(0.8)
    assert not compute_checked_costs(runner, actions).allclose(moved_costs, rtol=0.02)


# For each change: the function, and whether a CUDA graph may be captured afterward.
MODEL_CHANGES = {
    "forward hook": (lambda model: model.scatter.register_forward_hook(lambda _, __, output: 0 * output), False),
    "diffusion hook": (lambda model: model.diffusion.register_forward_hook(lambda _, __, output: 2 * output), False),
    "patched predictor": (lambda model: setattr(model, "predictor", lambda _: lambda latents, _: 0 * latents), False),
    "wrapped layer": (lambda model: setattr(model, "scatter", nn.Sequential(model.scatter, nn.Hardshrink(1e3))), True),
    "replaced weight": (lambda model: setattr(model.scatter, "weight", nn.Parameter(0 * model.scatter.weight)), True),
    "buffer write": (lambda model: model.diffusion.rim.mul_(2), True),
    "diffusion weight write": (lambda model: model.diffusion.out.bias.sub_(2), True),
}


@pytest.mark.parametrize("change_name", MODEL_CHANGES)
@torch.no_grad()
def test_model_change_after_capture_changes_costs(device, change_name):
    change, uses_graph = MODEL_CHANGES[change_name]
    runner = make_runner("spatial-ts10", device, measure="code", planner="cem")
    actions = 0.5 * torch.randn(1, 64, 20, 2, device=device)
    original_costs = compute_checked_costs(runner, actions)
    change(runner.agent.model)
    assert not compute_checked_costs(runner, actions, uses_graph=uses_graph).allclose(original_costs, rtol=0.02)


@torch.no_grad()
def test_graph_is_valid_after_temporary_hook(device):
    runner = make_runner("spatial-ts10", device, measure="code", planner="cem")
    controller = runner.agent.controller
    actions = 0.5 * torch.randn(1, 64, 20, 2, device=device)
    expected = compute_checked_costs(runner, actions)
    with runner.agent.model.diffusion.register_forward_hook(lambda _, __, output: 2 * output):
        controller.cost_fn.compute_field(controller.view.code, 0)  # replaces the cached smoothing, outside any graph
    assert compute_checked_costs(runner, actions).equal(expected)


@torch.no_grad()
def test_backend_name_follows_hooks(device, require_bfloat16):
    model = load_checkpoint("bundled:spatial", device).model
    view = model.encode(render(ROOM, torch.tensor([[0.2, 0.2]], device=device)))
    dispatch.rollout_latents(model, view, torch.zeros(1, 1, 1, 2, device=device))
    assert dispatch.get_backend_name(copy.deepcopy(model)) == "fused Triton bfloat16"
    with model.mix.register_forward_hook(lambda *_: None):
        assert dispatch.get_backend_name(model) == "eager bfloat16"
    assert dispatch.get_backend_name(model) == "fused Triton bfloat16"


def test_backward_hook_runs_in_every_training_step(device):
    trainer = Trainer(TrainSettings.parse({"model": "spatial", "steps": 20}), device)
    hooked_steps = set()
    trainer.model.mix.register_full_backward_hook(lambda *_: hooked_steps.add(trainer.step))
    list(trainer.run())
    assert hooked_steps == set(range(20))


@pytest.mark.parametrize("model_name", ["spatial", "vector"])
def test_graphed_training_matches_eager_training(device, model_name):
    settings = TrainSettings.parse({"model": model_name, "steps": 60, "ts_weight": 1})
    trainer = Trainer(settings, device)
    actual = list(trainer.run())
    with untuned():
        expected = list(Trainer(settings, device).run())
    assert actual[-1].losses["total"] == pytest.approx(expected[-1].losses["total"], rel=0.2)
    call_counts = [update.call_counts.total() for update in trainer.updates.values() if update.graphs]
    assert sum(call_counts) == settings.steps  # no graph was discarded


def test_wavefront_reaches_goals(device):
    runner = make_runner("spatial", device, episode_count=24)
    runner.run()
    assert runner.success.sum() >= 23


def count_successes(reset, act, episode_count):
    """Run episodes in the simulator, on the CPU, as a user's own environment would."""
    episodes = [sample_episode(ROOM, 0, index) for index in range(episode_count)]
    positions = torch.tensor([episode.start for episode in episodes])
    goals = torch.tensor([episode.goal for episode in episodes])
    success = torch.zeros(episode_count, dtype=torch.bool)
    reset(render(ROOM, goals).numpy())
    for _ in range(ROOM.max_steps):
        actions = act(render(ROOM, positions).numpy())
        assert isinstance(actions, np.ndarray)
        positions = simulator.step(ROOM, positions, torch.from_numpy(actions))
        success |= (positions - goals).norm(dim=1) < SUCCESS_RADIUS
        if success.all():
            break
    return int(success.sum())


@pytest.mark.parametrize("model_name", ["keypoint", "spatial"])
def test_agent_reaches_goal(device, model_name):
    agent = Agent.load(f"bundled:{model_name}", device=str(device))
    assert agent.model.device == device
    assert count_successes(lambda goals: agent.reset(goals[0]), lambda images: agent.act(images[0])[None], 1) == 1


@pytest.mark.parametrize("model_name", ["keypoint", "spatial"])
def test_batch_agent_reaches_goals(device, model_name):
    agent = BatchAgent.load(f"bundled:{model_name}", device=str(device))
    assert agent.model.device == device
    assert count_successes(agent.reset, agent.act, 8) >= 7
