"""Whatever changes a module changes the result of every dispatch path, and nothing else disables a kernel."""

import copy
import functools
import gc
import pickle
import random
import shutil
import subprocess
import sys
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.nn.utils import parametrize, prune

from engine import Agent
from engine.card import Design
from engine.devices import untuned
from engine.models import dispatch, heat_diffusion, locator, spatial, spatial_guards
from engine.models.base import View, WorldModel
from engine.models.checkpoint import load_checkpoint
from engine.models.kernels.jit import get_cpu_targets
from engine.models.spatial import SpatialModel
from engine.models.vector import VectorModel
from engine.world.camera import render
from engine.world.room import standard_room

needs_kernels = pytest.mark.skipif(not get_cpu_targets(), reason="no kernel covers this CPU")
SPATIAL_GUARDS = [
    spatial_guards.ROLLOUT,
    spatial_guards.ENCODER,
    spatial_guards.LOCATOR,
    spatial_guards.SMOOTHING,
    spatial_guards.DISTANCES,
]
PREDICTOR_LAYERS = ["context", "gather", "steer", "mix", "scatter"]
SPATIAL_LAYERS = [*PREDICTOR_LAYERS, "look", "sort", "diffusion.hidden", "diffusion.out"]
SPATIAL_MODULES = [*SPATIAL_LAYERS, "halve", "diffusion", "locator"]
VECTOR_LAYERS = ["change.0", "change.2", "change.4"]
VECTOR_MODULES = [*VECTOR_LAYERS, "change", "change.1", "change.3"]


@pytest.fixture(autouse=True)
def use_float32_kernels(monkeypatch):
    """bfloat16 rounding would hide small differences."""
    monkeypatch.setattr("engine.devices.has_bfloat16", lambda device: False)
    targets = tuple(target for target in get_cpu_targets() if target.pack_size == 1)
    monkeypatch.setattr(dispatch, "get_cpu_targets", lambda: targets)


def make_model(name):
    torch.manual_seed(0)
    if name == "vector":
        return VectorModel(Design(model=name, width=12))
    model = SpatialModel(Design(model=name, width=4))
    nn.init.normal_(model.scatter.weight, std=0.2)
    nn.init.normal_(model.diffusion.out.weight, std=0.3)
    nn.init.normal_(model.diffusion.out.bias, std=0.1)
    return model


class Probe:
    """Runs every dispatch path on fixed inputs. Its `LatentDistance` is built before any mutation."""

    def __init__(self, model):
        generator = torch.Generator().manual_seed(1)
        self.model = model
        self.observations = torch.rand(2, 2, 32, 32, generator=generator)
        with torch.no_grad():
            self.view = View(
                *(torch.randn(part.shape, generator=generator) for part in model.encode(self.observations))
            )
        self.actions = torch.randn(2, 2, 2, 2, generator=generator)
        self.distance = dispatch.LatentDistance(model, self.view.scene[:1])

    def run_tuned(self):
        return self._run(self.distance)

    def run_untuned(self):
        with untuned():
            return self._run(dispatch.LatentDistance(self.model, self.view.scene[:1]))

    def _run(self, distance):
        model = self.model
        latents = self.view.code[:, None]
        paths = {
            "encode": lambda: dispatch.encode_observations(model, self.observations).code,
            "rollout": lambda: dispatch.rollout_latents(model, self.view, self.actions) - latents[:, None],
            "locator": lambda: dispatch.predict_positions(model, self.view.code),
            "smoothing": lambda: dispatch.get_smoothing_fn(model, self.view.scene)(latents),
        }
        with torch.no_grad():
            results = {name: path() for name, path in paths.items()}
            results["distances"] = distance.compute_distances(latents[:, None], self.view.code.flip(0))
        for name, path in paths.items():
            output = path()
            if output.requires_grad:
                gradients = torch.autograd.grad(output.square().sum(), list(model.parameters()), materialize_grads=True)
                results[f"{name} gradient"] = torch.cat([gradient.flatten() for gradient in gradients])
        return results


def find_differences(actual, expected):
    return [
        name
        for name in actual | expected
        if name not in actual.keys() & expected.keys()
        or actual[name].shape != expected[name].shape
        or not (actual[name] - expected[name]).norm() <= 2e-3 * expected[name].norm()
    ]


def distort(value):
    if isinstance(value, torch.Tensor):
        return 1.5 * value + 0.25
    if isinstance(value, View):
        return View(*map(distort, value))
    return distort_output(value)


def distort_output(function):
    return functools.wraps(function)(lambda *arguments, **options: distort(function(*arguments, **options)))


def distort_all(tensors):
    return tuple(None if tensor is None else distort(tensor) for tensor in tensors)


class Distortion(nn.Module):
    def forward(self, tensor):
        return distort(tensor)


class DistortingTensor(torch.Tensor):
    """Like a quantized weight, it changes the operations that it takes part in."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*arguments, **options or {})
        return distort(result) if function in (nn.functional.linear, nn.functional.conv2d) else result


class Mutations:
    """Each method changes the module `path` of `model`, or something that it uses."""

    def __init__(self, model, monkeypatch, add_finalizer):
        self.model = model
        self.monkeypatch = monkeypatch
        self.add_finalizer = add_finalizer

    def apply(self, name, path):
        getattr(self, name)(path)

    def forward_hook(self, path):
        self.model.get_submodule(path).register_forward_hook(lambda module, inputs, output: distort(output))

    def forward_pre_hook(self, path):
        self.model.get_submodule(path).register_forward_pre_hook(lambda module, inputs: distort(inputs[0]).square())

    def backward_hook(self, path):
        self.model.get_submodule(path).register_full_backward_hook(lambda module, inputs, _: distort_all(inputs))

    def backward_pre_hook(self, path):
        self.model.get_submodule(path).register_full_backward_pre_hook(lambda module, outputs: distort_all(outputs))

    def global_hook(self, path):
        target = self.model.get_submodule(path)
        handle = module_hooks.register_module_forward_hook(
            lambda module, inputs, output: distort(output) if module is target else None
        )
        self.add_finalizer(handle.remove)

    def global_pre_hook(self, path):
        target = self.model.get_submodule(path)
        handle = module_hooks.register_module_forward_pre_hook(
            lambda module, inputs: distort(inputs[0]).square() if module is target else None
        )
        self.add_finalizer(handle.remove)

    def patch_forward(self, path):
        self.patch_instance(f"{path}.forward")

    def patch_class_forward(self, path):
        self.patch_class(f"{path}.forward")

    def patch_instance(self, path):
        owner, name = self._resolve(path)
        setattr(owner, name, distort_output(getattr(owner, name)))

    def patch_class(self, path):
        owner, name = self._resolve(path)
        self.monkeypatch.setattr(type(owner), name, distort_output(getattr(type(owner), name)))

    def delete_method(self, path):
        self.monkeypatch.delattr(type(self.model), path)

    def inherit_method(self, path):
        self.monkeypatch.setattr(type(self.model), path, getattr(WorldModel, path))

    def patch_global(self, path):
        self.monkeypatch.setattr(*path, distort_output(getattr(*path)))

    def swap_class(self, path):
        module = self.model.get_submodule(path)
        module.__class__ = type("Subclass", (type(module),), {"forward": distort_output(type(module).forward)})

    def wrap(self, path):
        self.model.set_submodule(path, nn.Sequential(self.model.get_submodule(path), Distortion()))

    def swap_activation(self, path):
        self.model.set_submodule(path, nn.Tanh())

    def append_activation(self, path):
        self.model.get_submodule(path).append(nn.Tanh())

    def parametrize_weight(self, path):
        parametrize.register_parametrization(self.model.get_submodule(path), "weight", Distortion())

    def prune_weight(self, path):
        prune.l1_unstructured(self.model.get_submodule(path), "weight", 0.5)

    def subclass_weight(self, path):
        layer = self.model.get_submodule(path)
        weight = layer.weight.detach().as_subclass(DistortingTensor)
        layer._parameters["weight"] = weight.requires_grad_()

    def replace_weight(self, path):
        layer = self.model.get_submodule(path)
        layer.weight = nn.Parameter(distort(layer.weight.detach()))

    def toggle_bias(self, path):
        layer = self.model.get_submodule(path)
        layer.bias = nn.Parameter(torch.ones(len(layer.weight))) if layer.bias is None else None

    def pad_circularly(self, path):
        self.model.get_submodule(path).padding_mode = "circular"

    def dilate(self, path):
        layer = self.model.get_submodule(path)
        layer.dilation = layer.padding = (2, 2)

    def shrink_kernel(self, path):
        layer = self.model.get_submodule(path)
        layer.weight.data = layer.weight.data[..., :1, :1]  # the same address and the same parameter
        layer.padding = (0, 0)

    def fix_conductance(self, path):
        self.model.get_submodule(path).fixed_conductance = 2.0

    def replace_tensor(self, path):
        owner, name = self._resolve(path)
        setattr(owner, name, _edit_values(getattr(owner, name)))

    def write_tensor(self, path):
        tensor = getattr(*self._resolve(path))
        with torch.no_grad():
            tensor.copy_(_edit_values(tensor))

    def write_through_numpy(self, path):
        tensor = getattr(*self._resolve(path)).detach()
        tensor.numpy()[...] = _edit_values(tensor).numpy()

    def _resolve(self, path):
        module_path, _, name = path.rpartition(".")
        return self.model.get_submodule(module_path), name


def _edit_values(tensor):
    if tensor.is_floating_point():
        return tensor * torch.linspace(0.5, 2, tensor.numel()).view(tensor.shape)
    return tensor * 7 % 256  # a permutation of the cells


def list_cases(mutation_names, paths):
    return [(name, path) for name in mutation_names.split() for path in paths]


MODULE_MUTATIONS = (
    "forward_hook forward_pre_hook global_hook global_pre_hook patch_forward patch_class_forward swap_class"
)
LAYER_MUTATIONS = "parametrize_weight prune_weight subclass_weight replace_weight toggle_bias"
BUFFERS = ["halve.taps", "diffusion.rim", "diffusion.ends", "locator.moments"]
METHODS = ["encode", "predictor", "rollout", "get_smoothing_fn", "diffusion.conductance", "mix._conv_forward"]
CASES = {
    "spatial": [
        *list_cases(MODULE_MUTATIONS, SPATIAL_MODULES),
        *list_cases(LAYER_MUTATIONS, SPATIAL_LAYERS),
        *list_cases("backward_hook backward_pre_hook", ["mix", "scatter", "sort", "diffusion.out"]),
        *list_cases("wrap", [*SPATIAL_LAYERS, "halve", "diffusion"]),
        *list_cases("pad_circularly dilate shrink_kernel", ["context", "gather", "scatter"]),
        *list_cases("patch_instance patch_class", METHODS),
        *list_cases("replace_tensor write_tensor write_through_numpy", BUFFERS),
        *list_cases("write_tensor write_through_numpy", ["diffusion.out.weight", "mix.weight", "locator.axes"]),
        *list_cases("patch_global", [(spatial, "relu"), (locator, "relu")]),
        *list_cases("patch_global", [(nn.functional, "linear"), (nn.functional, "conv2d")]),
        *list_cases("delete_method inherit_method", ["get_smoothing_fn"]),
        ("fix_conductance", "diffusion"),
    ],
    "vector": [
        *list_cases(f"{MODULE_MUTATIONS} wrap", VECTOR_MODULES),
        *list_cases(LAYER_MUTATIONS, VECTOR_LAYERS),
        *list_cases("swap_activation", ["change.1", "change.3"]),
        *list_cases("patch_instance patch_class", ["predictor", "rollout", "get_smoothing_fn"]),
        ("append_activation", "change"),
        ("patch_global", (nn.functional, "relu")),
    ],
}


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize(
    ("model_name", "mutation", "path"), [(name, *case) for name, cases in CASES.items() for case in cases]
)
def test_mutation_changes_result(model_name, mutation, path, monkeypatch, request):
    probe = Probe(make_model(model_name))
    original = probe.run_tuned()
    Mutations(probe.model, monkeypatch, request.addfinalizer).apply(mutation, path)
    expected = probe.run_untuned()
    assert find_differences(expected, original), "the mutation has no effect"
    assert find_differences(probe.run_tuned(), expected) == []


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("seed", range(40))
def test_random_mutation_sequence_matches_untuned(seed, monkeypatch, request):
    rng = random.Random(seed)
    model_name = rng.choice(["spatial", "spatial", "vector"])
    probe = Probe(make_model(model_name))
    mutations = Mutations(probe.model, monkeypatch, request.addfinalizer)
    # Most mutations assume that their module is still the original, so each top-level child is mutated only once.
    cases_by_child = {str(path).partition(".")[0]: (name, path) for name, path in rng.sample(CASES[model_name], 4)}
    for case in cases_by_child.values():
        mutations.apply(*case)
        probe.model.train(rng.random() < 0.5)
        assert find_differences(probe.run_tuned(), probe.run_untuned()) == []


def test_distance_follows_stateful_hook():
    probe = Probe(make_model("spatial"))
    scale = types.SimpleNamespace(value=1)
    probe.model.diffusion.register_forward_hook(lambda module, inputs, output: scale.value * output)
    original = probe.run_tuned()["distances"]
    scale.value = 2
    torch.testing.assert_close(probe.run_tuned()["distances"], 2 * original)


def test_distance_follows_module_constant(monkeypatch):
    probe = Probe(make_model("spatial"))
    original = probe.run_tuned()
    monkeypatch.setattr(heat_diffusion, "LOGIT_SCALE", 1.0)
    assert "distances" in find_differences(probe.run_tuned(), original)
    assert find_differences(probe.run_tuned(), probe.run_untuned()) == []


@pytest.mark.parametrize("model_name", ["spatial", "vector"])
@torch.no_grad()
def test_float64_weights_reach_no_kernel(model_name):
    probe = Probe(make_model(model_name))
    probe.run_tuned()
    last_layer = probe.model.scatter if model_name == "spatial" else probe.model.change[-1]
    last_layer.weight.data = last_layer.weight.data.double()
    assert dispatch.get_backend_name(probe.model).startswith("eager")
    with pytest.raises(RuntimeError, match=r"(?i)double"):
        dispatch.rollout_latents(probe.model, probe.view, probe.actions)


@torch.no_grad()
def test_input_subclass_reaches_no_kernel():
    probe = Probe(make_model("spatial"))
    seen_functions = []

    class RecordingTensor(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), options=None):
            seen_functions.append(function)
            return super().__torch_function__(function, types, arguments, options)

    dispatch.rollout_latents(probe.model, probe.view, probe.actions.as_subclass(RecordingTensor))
    assert nn.functional.linear in seen_functions


def test_hook_added_after_agent_is_built_changes_actions():
    observations = render(standard_room(), torch.tensor([[0.2, 0.2], [0.8, 0.8]]))
    agent = Agent.load("bundled:spatial", device="cpu")

    def get_first_action():
        agent.reset(observations[1])
        return torch.tensor(agent.act(observations[0]))

    original = get_first_action()
    agent.checkpoint.model.steer.register_forward_pre_hook(lambda module, inputs: -inputs[0])
    assert get_first_action() @ original < 0


def add_and_remove_hook(model):
    handle = model.mix.register_forward_hook(lambda *_: None)
    assert dispatch.get_backend_name(model).startswith("eager")
    handle.remove()
    return model


def load_in_inference_mode(model):
    with torch.inference_mode():
        return load_checkpoint("bundled:spatial").model


@needs_kernels
@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model.requires_grad_(True),
        lambda model: model.train(),
        lambda model: model.double().float(),
        lambda model: model.to(memory_format=torch.channels_last),
        add_and_remove_hook,
        load_in_inference_mode,
    ],
)
def test_harmless_change_keeps_kernels(change):
    model = load_checkpoint("bundled:spatial").model
    assert all(guard.get_weights(model) for guard in SPATIAL_GUARDS)
    model = change(model)
    assert all(guard.get_weights(model) for guard in SPATIAL_GUARDS)


@needs_kernels
def test_reassigning_inherited_method_keeps_kernel(monkeypatch):
    monkeypatch.setattr(SpatialModel, "rollout", SpatialModel.rollout)
    assert spatial_guards.ROLLOUT.get_weights(make_model("spatial"))


@needs_kernels
def test_hook_disables_only_its_own_kernel():
    model = make_model("spatial")
    model.look.register_forward_hook(lambda *_: None)
    assert [guard for guard in SPATIAL_GUARDS if not guard.get_weights(model)] == [spatial_guards.ENCODER]


def test_guards_draw_no_random_numbers_and_keep_no_model_alive():
    model = SpatialModel(Design(model="spatial", width=8))
    generator_state = torch.get_rng_state()
    Probe(model).run_tuned()
    assert torch.get_rng_state().equal(generator_state)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@needs_kernels
@pytest.mark.slow
def test_early_patch_and_source_edit_disable_kernels(tmp_path, pytestconfig):
    shutil.copytree(pytestconfig.rootpath / "engine", tmp_path / "engine", ignore=shutil.ignore_patterns("__pycache__"))
    source = tmp_path / "engine/models/spatial.py"
    source.write_text(source.read_text().replace("relu(self.mix(hidden))", "self.mix(hidden).tanh()"))
    script = """
import functools
from engine.card import Design
from engine.models.spatial import SpatialModel

encode = SpatialModel.encode
SpatialModel.encode = functools.wraps(encode)(lambda self, observations: encode(self, observations))

from engine.models.spatial_guards import ENCODER, LOCATOR, ROLLOUT

model = SpatialModel(Design(model="spatial", width=4))
print(*(bool(guard.get_weights(model)) for guard in (ENCODER, ROLLOUT, LOCATOR)))
"""
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert process.stdout == "False False True\n"
    assert "kernel for the spatial rollout is not used: it differs from the module" in process.stderr
