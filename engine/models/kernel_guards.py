"""Guards that admit a module to a fused kernel only if it is exactly what that kernel implements.

A `KernelGuard` covers the part of a model that one kernel replaces. It requires that:

1. the model is of the built-in class, and that part runs no hook, patch or tensor subclass (`ModuleSnapshot`);
2. each layer equals a pristine reference in everything but the values of its weights;
3. on a CPU, the kernel agrees with the model's own method on random weights, which detects edits to the source.

The verdict is cached until the snapshot shows a change, so a call normally costs only that comparison.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from engine.devices import OPTIMIZATIONS_ENABLED
from engine.models.base import WorldModel
from engine.models.kernel_validation import check_kernel, randomize_weights
from engine.models.kernels.jit import CpuTarget, get_cpu_targets
from engine.module_snapshot import ModuleSnapshot

# The relative error allowed for float32 and for bfloat16 products, by `CpuTarget.pack_size`.
CPU_TOLERANCES = {1: 1e-3, 2: 0.03}
_MODULE_STATE = frozenset(vars(nn.Module()))  # hooks, tensors and the training flag, which are checked separately


class KernelMatch(NamedTuple):
    """The tensors of a model that matches a kernel."""

    weights: tuple[Tensor, ...]  # in the order of the kernel's arguments
    constants: tuple[tuple[Tensor, Tensor], ...] = ()  # each buffer that the kernel hard-codes, with its value there


class _Verdict(NamedTuple):
    snapshot: ModuleSnapshot
    match: KernelMatch | None


@dataclass(frozen=True, eq=False)
class KernelGuard:
    """The conditions under which one kernel may replace the methods `entry_points` and the children `child_names`."""

    name: str
    model_class: type[WorldModel]
    entry_points: tuple[str, ...]  # empty if the kernel replaces the `forward` of a child
    child_names: tuple[str, ...]
    match: Callable[[Any], KernelMatch | None]
    # Runs the kernel and the model on random inputs, and returns the relative error.
    compute_error: Callable[[Any, Sequence[Tensor], CpuTarget, torch.Generator], float]
    supports_cuda: bool = False
    child_methods: tuple[str, ...] = ()  # those that the kernel replaces besides `forward`
    _verdicts: WeakKeyDictionary[WorldModel, _Verdict] = field(default_factory=WeakKeyDictionary)
    # Keyed by the weights' shapes and the ids of the code. The values keep that code alive, so its ids stay unique.
    _validated: dict[object, list[object]] = field(default_factory=dict)

    def get_weights(self, model: WorldModel) -> tuple[Tensor, ...] | None:
        """The kernel's float32 weight arguments, or None if `model` itself has to run."""
        if type(model) is not self.model_class or not OPTIMIZATIONS_ENABLED.get():
            return None
        verdict = self._verdicts.get(model)
        if verdict is None or not verdict.snapshot.is_current():
            verdict = self._update_verdict(model)
        if verdict.match is None:
            return None
        for buffer, expected in verdict.match.constants:  # by value: a write through `.data` leaves no other trace
            if not buffer.equal(expected):
                return None
        return verdict.match.weights

    def _update_verdict(self, model: WorldModel) -> _Verdict:
        snapshot = ModuleSnapshot(model, self.child_names, self.entry_points, self.child_methods)
        if snapshot.has_custom_code:
            self._verdicts.pop(model, None)  # a patch may refer to `model`, and a cached one would keep it alive
            return _Verdict(snapshot, None)
        verdict = self._verdicts[model] = _Verdict(snapshot, self._find_match(model, snapshot))
        return verdict

    def _find_match(self, model: WorldModel, snapshot: ModuleSnapshot) -> KernelMatch | None:
        for name in self.child_names:
            child = model._modules.get(name)
            if child is None or getattr(model, name) is not child:  # removed, or shadowed by a plain attribute
                return None
        match = self.match(model)
        if match is None:
            return None
        device = match.weights[0].device
        if any(weight.dtype != torch.float32 or weight.device != device for weight in match.weights):
            return None
        if device.type == "cuda":
            return match if self.supports_cuda else None
        if device.type != "cpu" or not get_cpu_targets() or not all(map(_is_comparable, match.constants)):
            return None
        return match if self._validate(model, match, snapshot) else None

    def _validate(self, model: WorldModel, match: KernelMatch, snapshot: ModuleSnapshot) -> bool:
        key = (tuple(weight.shape for weight in match.weights), frozenset(map(id, snapshot.bindings)))
        target = get_cpu_targets()[0]
        if key not in self._validated and check_kernel(
            f"CPU kernel for {self.name}", lambda: self._run_probe(model, target), CPU_TOLERANCES[target.pack_size]
        ):
            self._validated[key] = snapshot.bindings
        return key in self._validated

    @torch.no_grad()
    def _run_probe(self, model: WorldModel, target: CpuTarget) -> float:
        """Compare on a copy that has only `child_names`, so that a method that uses any other layer raises."""
        probe = copy.copy(model)
        children = {name: copy.deepcopy(model._modules[name]) for name in self.child_names}
        vars(probe).update(_modules=children, _parameters={}, _buffers={})
        generator = torch.Generator("cpu").manual_seed(0)
        randomize_weights(probe, generator)
        match = self.match(probe)
        assert match is not None
        for buffer, expected in match.constants:
            buffer.copy_(expected)
        with torch.autocast("cpu", enabled=False):
            return self.compute_error(probe, match.weights, target, generator)


def _is_comparable(constant: tuple[Tensor, Tensor]) -> bool:
    buffer, expected = constant
    return (
        isinstance(buffer, Tensor)
        and not buffer.requires_grad
        and (buffer.dtype, buffer.shape, buffer.device) == (expected.dtype, expected.shape, expected.device)
    )


@lru_cache(maxsize=64)
def describe_reference(layer_class: type[nn.Module], *arguments: int, **options: int) -> object:
    """Describe a pristine layer. Its weights stay uninitialized, so that no random numbers are drawn."""
    layer = layer_class.__new__(layer_class)
    vars(layer)["reset_parameters"] = lambda: None
    layer_class.__init__(layer, *arguments, **options)
    del vars(layer)["reset_parameters"]
    return _describe_layer(layer)


def _describe_layer(layer: nn.Module) -> object:
    """All that defines `layer`, except its hooks, its training flag and the values of its weights."""
    attributes = {name: repr(value) for name, value in vars(layer).items() if name not in _MODULE_STATE}
    shapes = {name: getattr(weight, "shape", None) for name, weight in layer._parameters.items()}
    return type(layer), attributes, shapes, list(layer._buffers), list(layer._modules)


def match_layers(layers: Sequence[nn.Module], references: Sequence[object]) -> tuple[Tensor, ...] | None:
    """The weights and biases of `layers`, if each is as its reference describes."""
    if list(map(_describe_layer, layers)) != list(references):
        return None
    names = ("weight", "bias")
    return tuple(weight for layer in layers for name in names if (weight := layer._parameters.get(name)) is not None)


def get_linear_sizes(layer: nn.Module) -> tuple[int, int]:
    """The input and output sizes of a linear layer, or (1, 1), which then matches no reference."""
    weight = layer._parameters.get("weight") if type(layer) is nn.Linear else None
    if weight is None or weight.dim() != 2 or not weight.numel():
        return 1, 1
    return weight.shape[1], weight.shape[0]


def sample_normal(generator: torch.Generator, *shape: int) -> Tensor:
    """A probe's random input, whatever the default dtype and device are."""
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
