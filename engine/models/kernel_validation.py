"""Numerical validation of kernels at run time. A kernel is used only after it has agreed with its module."""

import logging
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Literal

import torch
from torch import Tensor, nn

from engine.card import Design
from engine.models.base import View
from engine.models.kernels.convolution_cpu import MAP_SHAPE
from engine.models.spatial import SpatialModel

type GpuKernelOutput = Literal["latents", "distances", "gradients"]

GPU_HIDDEN_DIMS = (16, 32, 64)  # Triton's block sizes are powers of two, and a wider layer spills registers
# Several times bfloat16's rounding error. A gradient also jumps wherever rounding moves a ReLU's input across 0.
GPU_TOLERANCES: dict[GpuKernelOutput, float] = {"latents": 0.03, "distances": 0.03, "gradients": 0.08}
WEIGHT_STD = 0.07
ACTION_WEIGHT_STD = 0.5  # larger, so that the actions have a measurable effect

_gpu_verdicts: dict[tuple[torch.device, int, GpuKernelOutput], bool] = {}


def check_kernel(name: str, compute_error: Callable[[], float], tolerance: float) -> bool:
    """Whether `compute_error()` is below `tolerance`. If it is not, or if it raises, log a warning."""
    try:
        error = compute_error()
        if error < tolerance:
            return True
        cause = f"it differs from the module by {error:.1%}"
    except Exception as exception:  # a compiler can fail in any way, and the module still works
        first_line = str(exception).strip().partition("\n")[0]
        cause = f"{type(exception).__name__}: {first_line}"
    _warn_once(f"the fused {name} is not used: {cause}")
    return False


@cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """The L2 norm of the difference, relative to that of `expected`, which is on the CPU."""
    return float((actual.cpu() - expected).norm() / expected.norm())


@torch.no_grad()
def randomize_weights(model: nn.Module, generator: torch.Generator) -> None:
    """Overwrite the parameters of `model`. Their real values may hide errors: a new predictor outputs zero."""
    for name, weight in model.named_parameters():
        weight.normal_(0, ACTION_WEIGHT_STD if name == "steer.weight" else WEIGHT_STD, generator=generator)


def get_predictor_weights(model: SpatialModel) -> list[Tensor]:
    """The parameters of the predictor, in the order of the rollout kernels' arguments."""
    layers = (model.context, model.gather, model.steer, model.mix, model.scatter)
    return [weight for layer in layers for weight in layer.parameters()]


def is_gpu_kernel_validated(device: torch.device, hidden_dim: int, output: GpuKernelOutput) -> bool:
    """Whether the Triton kernel for `output` may be used. The first call compiles and tests it."""
    key = (device, hidden_dim, output)
    if key not in _gpu_verdicts:
        _gpu_verdicts[key] = (
            hidden_dim in GPU_HIDDEN_DIMS
            and find_spec("triton") is not None
            and check_kernel(f"GPU kernel for {output}", lambda: compute_gpu_kernel_error(*key), GPU_TOLERANCES[output])
        )
    return _gpu_verdicts[key]


def has_used_gpu_kernel(device: torch.device, hidden_dim: int) -> bool:
    """Whether this process has validated a Triton kernel for this `hidden_dim`. This compiles nothing."""
    return any(_gpu_verdicts.get((device, hidden_dim, output)) for output in GPU_TOLERANCES)


@torch.inference_mode(False)
@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def compute_gpu_kernel_error(device: torch.device, hidden_dim: int, output: GpuKernelOutput) -> float:
    """The kernel's relative error on random weights. The module runs on the CPU, which avoids loading cuDNN."""
    from engine.models.kernels import rollout_gpu

    generator = torch.Generator().manual_seed(0)
    with torch.random.fork_rng(devices=[]):
        model = SpatialModel(Design(model="spatial", width=hidden_dim))
    randomize_weights(model, generator)
    latents, contexts = (torch.randn(2, *MAP_SHAPE, generator=generator) for _ in range(2))
    actions = torch.randn(2, 2, 9, 2, generator=generator)
    inputs = [tensor.requires_grad_() for tensor in (latents, contexts, actions, *get_predictor_weights(model))]
    device_inputs = [tensor.detach().to(device).requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        predicted = model.rollout(View(latents, contexts), actions)
    change = predicted - latents[:, None, None]

    if output == "latents":
        return compute_relative_error(rollout_gpu.rollout(*device_inputs).cpu() - latents[:, None, None], change)
    if output == "distances":
        matrix = model.diffusion(contexts[:1])[0].to(torch.bfloat16 if device.type == "cuda" else torch.float32)
        smoothed = model.get_smoothing_fn(contexts[:1])(change.flatten(0, 2)[None])
        actual = rollout_gpu.rollout_distances(device_inputs[0], matrix.to(device), *device_inputs)
        return compute_relative_error(actual, smoothed.view(*actions.shape[:3], -1).norm(dim=-1))
    with torch.enable_grad():
        actual_gradients = torch.autograd.grad(
            rollout_gpu.Rollout.apply(*device_inputs), device_inputs, change.to(device)
        )
    errors = list(map(compute_relative_error, actual_gradients, torch.autograd.grad(predicted, inputs, change)))
    return float(torch.tensor(errors).max())  # unlike the built-in max, this propagates NaN
