"""What can be tested of CUDA graphs without a GPU: their invalidation, the lock, and the absence of synchronization."""

import threading
import types

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from engine.cuda_graphs import CapturedGraph, CudaGraphFunction, device_lock
from engine.devices import find_device, untuned
from engine.experiments.train.trainer import Trainer
from engine.models.checkpoint import load_checkpoint
from engine.module_snapshot import has_custom_code
from engine.planning.dense_wavefront import DenseWavefront
from engine.planning.measures import LatentDistanceCost, Transition
from engine.planning.wavefront import WavefrontCost
from engine.settings import TrainSettings
from engine.world.camera import render
from engine.world.room import standard_room

# These read a tensor's values on the host, or copy values from the host.
SYNCHRONIZING_OPERATORS = {
    "_local_scalar_dense",
    "nonzero",
    "equal",
    "is_nonzero",
    "masked_select",
    "lift_fresh",
    "_linalg_check_errors",
}
CALLS_UNTIL_REPLAY = CudaGraphFunction.WARMUP_CALLS + 1


class SynchronizationRecorder(TorchDispatchMode):
    """Records each operator that would synchronize a GPU."""

    def __init__(self):
        super().__init__()
        self.operators = set()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        name = function.overloadpacket.__name__
        indices = arguments[1] if name.startswith("index") and isinstance(arguments[1], list) else []
        if name in SYNCHRONIZING_OPERATORS or any(index is not None and index.dtype == torch.bool for index in indices):
            self.operators.add(name)
        return function(*arguments, **options or {})


class FrozenGraphFunction(CudaGraphFunction):
    """Runs the replay logic on a CPU. Like a real graph, a replay runs no Python code: it keeps the captured output."""

    def __call__(self, *inputs):
        return self._run_on_cuda(inputs)

    def _warm_up(self, inputs, is_last):
        return self.function(*inputs)

    def _capture(self, inputs):
        return CapturedGraph(types.SimpleNamespace(replay=lambda: None), list(inputs), self.function(*inputs))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0].register_forward_hook(lambda module, inputs, output: output + 1),
        lambda model: model[0].weight.add_(1),
        lambda model: setattr(model[0], "weight", nn.Parameter(torch.ones(2, 2))),
        lambda model: setattr(model[0].weight, "data", torch.ones(2, 2)),
        lambda model: setattr(model[1], "negative_slope", 0.5),
        lambda model: model.append(nn.Sigmoid()),
        lambda model: setattr(model, "forward", torch.exp),
    ],
)
@torch.no_grad()
def test_graph_is_discarded_when_module_changes(change):
    model = nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU())
    inputs = torch.tensor([[9.0, 9.0], [-9.0, -9.0], [9.0, -9.0], [-9.0, 9.0]])
    function = FrozenGraphFunction(lambda tensor: (model(tensor),), model)
    for _ in range(CALLS_UNTIL_REPLAY):
        (original,) = function(inputs)
    assert function.graphs
    change(model)
    assert not model(inputs).equal(original)
    for _ in range(CALLS_UNTIL_REPLAY + 1):
        assert function(inputs)[0].equal(model(inputs))


def test_hook_runs_on_every_call_until_removed():
    model = nn.Linear(2, 2)
    calls = []
    handle = model.register_forward_hook(lambda *_: calls.append(None))
    function = FrozenGraphFunction(lambda tensor: (model(tensor),), model)
    for _ in range(2 * CALLS_UNTIL_REPLAY):
        function(torch.ones(2))
    assert len(calls) == 2 * CALLS_UNTIL_REPLAY
    handle.remove()
    for _ in range(CALLS_UNTIL_REPLAY):
        function(torch.ones(2))
    assert function.graphs


@torch.no_grad()
def test_function_may_update_its_own_weights():
    model = nn.Linear(2, 2)
    function = FrozenGraphFunction(lambda tensor: (model.weight.add_(tensor),), model)
    for _ in range(CALLS_UNTIL_REPLAY + 1):
        function(torch.ones(2))
    assert function.graphs


def can_enter_lock_from_other_thread(device):
    entered = threading.Event()

    def enter_lock():
        with device_lock(device):
            entered.set()

    thread = threading.Thread(target=enter_lock)
    with device_lock(device), device_lock(device):
        thread.start()
        has_entered = entered.wait(0.2 if device == "cuda" else 30)
    thread.join()
    return has_entered


@pytest.mark.parametrize(("device", "has_cuda"), [("cuda", True), ("cpu", True), ("auto", False)])
def test_lock_excludes_threads_only_on_cuda(device, has_cuda, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    assert can_enter_lock_from_other_thread(device) == (device != "cuda")


def test_recorder_detects_synchronization():
    values = torch.ones(3)
    with SynchronizationRecorder() as recorder:
        values[values > 0].sum().item()
    assert recorder.operators == {"index", "_local_scalar_dense"}


@pytest.mark.parametrize("model", ["spatial", "vector"])
def test_training_step_can_be_captured(model):
    settings = TrainSettings.parse({"model": model, "ts_weight": 1, "inverse": 1, "clips": 4})
    trainer = Trainer(settings, find_device("cpu"))
    update = trainer.updates[True]
    inputs = (*trainer.dataset.get_batch(0), torch.zeros(trainer.latent_batch_shape))
    with untuned():
        update(*inputs)
        with SynchronizationRecorder() as recorder:
            update(*inputs)
    assert not recorder.operators
    assert update.modules == (trainer.modules,)
    assert not has_custom_code(trainer.modules)


@pytest.mark.parametrize(
    ("model_name", "cost_class"),
    [("spatial", LatentDistanceCost), ("spatial", WavefrontCost), ("keypoint", DenseWavefront)],
)
@torch.no_grad()
def test_cost_function_can_be_captured(model_name, cost_class):
    model = load_checkpoint(f"bundled:{model_name}").model
    view, goal = (model.encode(render(standard_room(), torch.tensor([[x, 0.2]]))) for x in (0.2, 0.8))
    env_indices = torch.tensor([0])
    with untuned():
        cost_fn = cost_class(model, goal)
        cost_fn.observe(Transition(env_indices, view, None))
        with SynchronizationRecorder() as recorder:
            cost_fn.rollout_cost(view, torch.zeros(1, 3, 2, 2), env_indices)
    assert recorder.operators <= {"equal"}  # `TensorSnapshot` compares values only on a CPU
