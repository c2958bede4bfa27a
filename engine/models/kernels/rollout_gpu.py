"""The spatial model's rollout, its latent-distance cost and its gradient as Triton kernels.

One program is one trajectory, whose latent stays in registers. A step is three matrix products over the 256 cells.
`rollout_cpu` gives the equations of a step.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.models.kernels.convolution_gpu import col2im, get_weight_offsets, im2col, matmul

LAUNCH_OPTIONS = {"num_warps": 8, "num_stages": 1, "enable_fp_fusion": True}
SIZE_ARGUMENTS = ["trajectories_per_latent", "trajectories_per_context", "horizon"]
_INPUT_ARGUMENTS = ["initial_latents", "contexts", "actions"]


@triton.jit
def _get_map_offsets():  # type: ignore[no-untyped-def]
    return tl.arange(0, 256)[:, None] + 256 * tl.arange(0, 2)[None, :]


@triton.jit
def _load_matrices(context, gather, mix, scatter, HIDDEN_DIM: tl.constexpr, DTYPE: tl.constexpr):  # type: ignore[no-untyped-def]
    """The weights of the four convolutions, each as [inputs, outputs]."""
    input_offsets, mask = get_weight_offsets(HIDDEN_DIM, 9, 18)
    output_offsets, _ = get_weight_offsets(HIDDEN_DIM, 9 * HIDDEN_DIM, 9)
    units = tl.arange(0, HIDDEN_DIM)
    return (
        tl.load(context + input_offsets, mask, 0.0).to(DTYPE),
        tl.load(gather + input_offsets, mask, 0.0).to(DTYPE),
        tl.load(mix + units[None, :] * HIDDEN_DIM + units[:, None]).to(DTYPE),
        tl.trans(tl.load(scatter + output_offsets, mask, 0.0).to(DTYPE)),
    )


@triton.jit
def _compute_activations(  # type: ignore[no-untyped-def]
    patches, action, context_features, gather_matrix, steer, mix_matrix, bias,
    HIDDEN_DIM: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """The FiLM gain, the features that it multiplies, and the two hidden layers."""
    steer_rows = steer + 2 * tl.arange(0, HIDDEN_DIM)[None, :]
    x, y = tl.load(action), tl.load(action + 1)
    gain = 1 + x * tl.load(steer_rows) + y * tl.load(steer_rows + 1)
    shift = x * tl.load(steer_rows + 2 * HIDDEN_DIM) + y * tl.load(steer_rows + 2 * HIDDEN_DIM + 1)
    features = matmul(patches, gather_matrix, context_features, DTYPE)
    hidden1 = tl.maximum(features * gain + shift, 0.0).to(DTYPE)
    hidden2 = tl.maximum(matmul(hidden1, mix_matrix, None, DTYPE) + bias, 0.0).to(DTYPE)
    return gain, features, hidden1, hidden2


@triton.jit(do_not_specialize=SIZE_ARGUMENTS, do_not_specialize_on_alignment=[*_INPUT_ARGUMENTS, "goals"])
def forward_kernel(  # type: ignore[no-untyped-def]
    context, context_bias, gather, steer, mix, mix_bias, scatter, initial_latents, contexts, actions,
    goals, smoothing_matrix, outputs, trajectories_per_latent, trajectories_per_context, horizon,
    HIDDEN_DIM: tl.constexpr, DTYPE: tl.constexpr, DISTANCES: tl.constexpr,
):  # fmt: skip
    """Write the latent after each action or, if DISTANCES, only its smoothed distance to the goal."""
    trajectory = tl.program_id(0).to(tl.int64)
    units = tl.arange(0, HIDDEN_DIM)[None, :]
    map_offsets = _get_map_offsets()
    context_matrix, gather_matrix, mix_matrix, scatter_matrix = _load_matrices(
        context, gather, mix, scatter, HIDDEN_DIM, DTYPE
    )
    context_patches = im2col(tl.load(contexts + trajectory // trajectories_per_context * 512 + map_offsets), 1, DTYPE)
    context_features = matmul(context_patches, context_matrix, None, DTYPE) + tl.load(context_bias + units)
    bias = tl.load(mix_bias + units)
    latent = tl.load(initial_latents + trajectory // trajectories_per_latent * 512 + map_offsets)
    goal = tl.load(goals + trajectory // trajectories_per_latent * 512 + map_offsets)

    # A matrix product needs 16 columns, so the distances of 8 steps are computed together.
    for first_step in range(0, horizon, 8):
        differences = tl.zeros((256, 8, 2), DTYPE)
        for step in range(first_step, tl.minimum(first_step + 8, horizon)):
            flat_step = trajectory * horizon + step
            patches = im2col(latent, 1, DTYPE)
            _, _, _, hidden2 = _compute_activations(
                patches, actions + 2 * flat_step, context_features, gather_matrix, steer, mix_matrix, bias,
                HIDDEN_DIM, DTYPE,
            )  # fmt: skip
            latent += col2im(matmul(hidden2, scatter_matrix, None, DTYPE), 1, DTYPE)
            if DISTANCES:
                is_this_step = tl.arange(0, 8)[None, :, None] == step - first_step
                differences = tl.where(is_this_step, (latent - goal).to(DTYPE)[:, None, :], differences)
            else:
                tl.store(outputs + flat_step * 512 + map_offsets, latent)
        if DISTANCES:
            steps = first_step + tl.arange(0, 8)
            columns = tl.reshape(differences, (256, 16))
            squared_norms = tl.zeros((16,), tl.float32)
            for first_row in range(0, 256, 128):
                rows = tl.load(
                    smoothing_matrix + (first_row + tl.arange(0, 128))[:, None] + 256 * tl.arange(0, 256)[None, :]
                )
                smoothed = matmul(rows, columns, None, DTYPE)
                squared_norms += tl.sum(smoothed * smoothed, 0)
            addresses = outputs + trajectory * horizon + steps
            tl.store(addresses, tl.sqrt(tl.sum(tl.reshape(squared_norms, (8, 2)), 1)), steps < horizon)


@triton.jit(do_not_specialize=SIZE_ARGUMENTS, do_not_specialize_on_alignment=_INPUT_ARGUMENTS)
def backward_kernel(  # type: ignore[no-untyped-def]
    context, context_bias, gather, steer, mix, mix_bias, scatter, initial_latents, contexts, actions,
    latents, grad_latents, grad_initial_latents, grad_contexts, grad_film, grad_weights,
    trajectories_per_latent, trajectories_per_context, horizon, HIDDEN_DIM: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """Backpropagate through time. Weight gradients are written per trajectory, so that their sum is deterministic."""
    trajectory = tl.program_id(0).to(tl.int64)
    units = tl.arange(0, HIDDEN_DIM)
    map_offsets = _get_map_offsets()
    context_matrix, gather_matrix, mix_matrix, scatter_matrix = _load_matrices(
        context, gather, mix, scatter, HIDDEN_DIM, DTYPE
    )
    context_patches = im2col(tl.load(contexts + trajectory // trajectories_per_context * 512 + map_offsets), 1, DTYPE)
    context_features = matmul(context_patches, context_matrix, None, DTYPE) + tl.load(context_bias + units)[None, :]
    bias = tl.load(mix_bias + units)[None, :]

    grad_latent = tl.zeros((256, 2), tl.float32)
    grad_context_features = tl.zeros((256, HIDDEN_DIM), tl.float32)
    grad_gather = tl.zeros((32, HIDDEN_DIM), tl.float32)
    grad_scatter = tl.zeros((32, HIDDEN_DIM), tl.float32)
    grad_mix = tl.zeros((HIDDEN_DIM, HIDDEN_DIM), tl.float32)
    grad_mix_bias = tl.zeros((HIDDEN_DIM,), tl.float32)
    for reverse_step in range(horizon):
        flat_step = (trajectory + 1) * horizon - 1 - reverse_step
        input_latent = (
            initial_latents + trajectory // trajectories_per_latent * 512
            if reverse_step == horizon - 1
            else latents + (flat_step - 1) * 512
        )
        patches = im2col(tl.load(input_latent + map_offsets), 1, DTYPE)
        gain, features, hidden1, hidden2 = _compute_activations(
            patches, actions + 2 * flat_step, context_features, gather_matrix, steer, mix_matrix, bias,
            HIDDEN_DIM, DTYPE,
        )  # fmt: skip
        grad_latent += tl.load(grad_latents + flat_step * 512 + map_offsets)
        grad_columns = im2col(grad_latent, -1, DTYPE)
        grad_scatter = matmul(tl.trans(grad_columns), hidden2, grad_scatter, DTYPE)
        grad_mixed = tl.where(hidden2 > 0, matmul(grad_columns, tl.trans(scatter_matrix), None, DTYPE), 0.0)
        grad_mix = matmul(tl.trans(grad_mixed), hidden1, grad_mix, DTYPE)
        grad_mix_bias = grad_mix_bias + tl.sum(grad_mixed, 0)
        grad_modulated = tl.where(hidden1 > 0, matmul(grad_mixed, tl.trans(mix_matrix), None, DTYPE), 0.0)
        tl.store(grad_film + flat_step * 2 * HIDDEN_DIM + units, tl.sum(grad_modulated * features, 0))
        tl.store(grad_film + flat_step * 2 * HIDDEN_DIM + HIDDEN_DIM + units, tl.sum(grad_modulated, 0))
        grad_features = grad_modulated * gain
        grad_context_features += grad_features
        grad_gather = matmul(tl.trans(patches), grad_features, grad_gather, DTYPE)
        grad_latent += col2im(matmul(grad_features, tl.trans(gather_matrix), None, DTYPE), -1, DTYPE)

    tl.store(grad_initial_latents + trajectory * 512 + map_offsets, grad_latent)
    tl.store(
        grad_contexts + trajectory * 512 + map_offsets,
        col2im(matmul(grad_context_features, tl.trans(context_matrix), None, DTYPE), -1, DTYPE),
    )
    input_offsets, mask = get_weight_offsets(HIDDEN_DIM, 9, 18)
    output_offsets, _ = get_weight_offsets(HIDDEN_DIM, 9 * HIDDEN_DIM, 9)
    base = grad_weights + trajectory * (56 + HIDDEN_DIM) * HIDDEN_DIM  # all weights but `steer`, concatenated
    tl.store(base + input_offsets, matmul(tl.trans(context_patches), grad_context_features, None, DTYPE), mask)
    tl.store(base + 18 * HIDDEN_DIM + units, tl.sum(grad_context_features, 0))
    tl.store(base + 19 * HIDDEN_DIM + input_offsets, grad_gather, mask)
    tl.store(base + (37 + units[:, None]) * HIDDEN_DIM + units[None, :], grad_mix)
    tl.store(base + (37 + HIDDEN_DIM) * HIDDEN_DIM + units, grad_mix_bias)
    tl.store(base + (38 + HIDDEN_DIM) * HIDDEN_DIM + output_offsets, grad_scatter, mask)


def _launch(kernel: Any, inputs: tuple[Tensor, ...], *extra_tensors: Tensor, **constants: bool) -> None:
    initial_latents, contexts, actions, *weights = inputs
    batch_size, sample_count, horizon, _ = actions.shape
    program_count = batch_size * sample_count
    tensors = [
        tensor.detach().contiguous() for tensor in (*weights, initial_latents, contexts, actions, *extra_tensors)
    ]
    sizes = (sample_count, program_count // len(contexts), horizon)
    dtype = tl.bfloat16 if actions.is_cuda else tl.float32  # Triton's interpreter cannot multiply bfloat16
    with torch.cuda.device_of(actions):
        kernel[(program_count,)](*tensors, *sizes, len(weights[0]), dtype, **constants, **LAUNCH_OPTIONS)


def rollout(initial_latents: Tensor, contexts: Tensor, actions: Tensor, *weights: Tensor) -> Tensor:
    """`SpatialModel.rollout` without gradients. The arguments are those of `rollout_cpu.rollout`."""
    latents = initial_latents.new_empty(*actions.shape[:3], *initial_latents.shape[1:])
    unused = latents  # stands for the goals and the smoothing matrix
    _launch(forward_kernel, (initial_latents, contexts, actions, *weights), unused, unused, latents, DISTANCES=False)
    return latents


def rollout_distances(goals: Tensor, smoothing_matrix: Tensor, *inputs: Tensor) -> Tensor:
    """The distances [n, samples, steps] from `rollout(*inputs)` to `goals` [n, 2, 16, 16], without storing latents.

    `smoothing_matrix` [256, 256] is applied to each difference.
    """
    actions = inputs[2]
    distances = actions.new_empty(actions.shape[:3])
    _launch(forward_kernel, inputs, goals, smoothing_matrix, distances, DISTANCES=True)
    return distances


class Rollout(torch.autograd.Function):
    """`rollout` with gradients."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        latents = rollout(*inputs)
        ctx.save_for_backward(latents, *inputs)
        return latents

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_latents: Tensor) -> tuple[Tensor | None, ...]:
        latents, *inputs = ctx.saved_tensors
        initial_latents, contexts, actions, *weights = inputs
        trajectory_count = actions.shape[:2].numel()
        steer_weight = weights[3]
        other_weights = weights[:3] + weights[4:]
        sizes = [weight.numel() for weight in other_weights]
        grad_initial_latents, grad_contexts = latents.new_empty(2, trajectory_count, *initial_latents.shape[1:])
        grad_film = latents.new_empty(actions.shape[:3].numel(), len(steer_weight))
        grad_weights = latents.new_empty(trajectory_count, sum(sizes))
        outputs = (grad_initial_latents, grad_contexts, grad_film, grad_weights)
        _launch(backward_kernel, tuple(inputs), latents, grad_latents, *outputs)

        grad_other_weights = [
            gradient.view_as(weight)
            for gradient, weight in zip(grad_weights.sum(0).split(sizes), other_weights, strict=True)
        ]
        return (
            grad_initial_latents.unflatten(0, (len(initial_latents), -1)).sum(1),
            grad_contexts.unflatten(0, (len(contexts), -1)).sum(1),
            (grad_film @ steer_weight).view_as(actions) if ctx.needs_input_grad[2] else None,
            *grad_other_weights[:3],
            grad_film.T @ actions.reshape(-1, 2),
            *grad_other_weights[3:],
        )
