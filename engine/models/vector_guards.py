"""The conditions under which the vector model's kernels may run. `kernel_guards` describes the mechanism."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from engine.models.base import View
from engine.models.kernel_guards import (
    KernelGuard,
    KernelMatch,
    describe_reference,
    get_linear_sizes,
    match_layers,
    sample_normal,
)
from engine.models.kernel_validation import compute_relative_error
from engine.models.kernels import (
    vector_cpu,
    vector_training,
    vector_training_cpu,
)
from engine.models.kernels.ir_builder import LANES
from engine.models.kernels.jit import CpuTarget
from engine.models.vector import GaussianPool, VectorModel


def _match_predictor(model: VectorModel) -> KernelMatch | None:
    if type(model.change) is not nn.Sequential or not len(model.change):
        return None
    input_dim, hidden_dim = get_linear_sizes(model.change[0])
    latent_dim = get_linear_sizes(model.change[-1])[1]
    references = [
        describe_reference(nn.Linear, input_dim, hidden_dim),
        describe_reference(nn.ReLU),
        describe_reference(nn.Linear, hidden_dim, hidden_dim),
        describe_reference(nn.ReLU),
        describe_reference(nn.Linear, hidden_dim, latent_dim),
    ]
    weights = match_layers(list(model.change), references)
    return KernelMatch(weights) if weights and input_dim > latent_dim else None


def _match_cpu_predictor(model: VectorModel) -> KernelMatch | None:
    match = _match_predictor(model)
    if match is None:
        return None
    hidden_dim, input_dim = match.weights[0].shape
    latent_dim = len(match.weights[-1])
    has_kernel_sizes = hidden_dim in vector_cpu.HIDDEN_DIMS and latent_dim in vector_cpu.LATENT_DIMS
    return match if has_kernel_sizes and input_dim == latent_dim + vector_cpu.ACTION_DIM else None


def _match_encoder(model: VectorModel) -> KernelMatch | None:
    if type(model.encoder) is not nn.Sequential or len(model.encoder) != 4:
        return None
    pool, *layers = model.encoder
    taps = pool._buffers.get("taps")
    if type(pool) is not GaussianPool or taps is None or taps.shape not in vector_training_cpu.POOL_SHAPES:
        return None
    references = [
        describe_reference(nn.Linear, *get_linear_sizes(layers[0])),
        describe_reference(nn.SiLU),
        describe_reference(nn.Linear, *get_linear_sizes(layers[2])),
    ]
    weights = match_layers(layers, references)
    return KernelMatch((taps, *weights)) if weights else None


def _compute_rollout_error(
    model: VectorModel, weights: Sequence[Tensor], target: CpuTarget, generator: torch.Generator
) -> float:
    latents = sample_normal(generator, 1, len(weights[-1]))
    actions = sample_normal(generator, 1, LANES, 2, vector_cpu.ACTION_DIM)
    actual = vector_cpu.rollout(target, latents, actions, *weights)
    return compute_relative_error(actual - latents, model.rollout(View(latents, latents[:, :0]), actions) - latents)


def _compute_training_error(
    model: VectorModel, weights: Sequence[Tensor], target: CpuTarget, generator: torch.Generator
) -> float:
    latents = sample_normal(generator, 2, len(weights[-1]))
    actions = sample_normal(generator, 2, 1, 2, weights[0].shape[1] - len(weights[-1]))
    actual = vector_training.rollout(target, latents, actions, *weights)
    expected = model.rollout(View(latents, latents[:, :0]), actions)
    return compute_relative_error(actual - latents[:, None, None], expected - latents[:, None, None])


def _compute_encoder_error(
    model: VectorModel, weights: Sequence[Tensor], target: CpuTarget, generator: torch.Generator
) -> float:
    field_count, side = weights[0].shape
    observations = sample_normal(generator, 1, weights[1].shape[1] // field_count**2, side, side)
    actual = vector_training.encode(target, model.encoder, observations)
    return compute_relative_error(actual, model.encode(observations).code)


ROLLOUT = KernelGuard(
    "the vector rollout",
    VectorModel,
    ("rollout",),
    ("change",),
    _match_cpu_predictor,
    _compute_rollout_error,
)
TRAINING_ROLLOUT = KernelGuard(
    "the vector rollout's gradients",
    VectorModel,
    ("rollout",),
    ("change",),
    _match_predictor,
    _compute_training_error,
    supports_cuda=True,
)
ENCODER = KernelGuard(
    "the vector encoder", VectorModel, ("encode",), ("encoder",), _match_encoder, _compute_encoder_error
)
