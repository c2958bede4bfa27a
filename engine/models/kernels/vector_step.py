"""The vector model's default losses and their gradients in closed form, on a CPU.

With the rollout fused, autograd's records of the remaining small operations would be a third of a training step.
`jepa_losses` is the definition: `FusedStep` in `engine.models.fused_step` checks this module against it.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from engine.models.base import SequenceBatch
from engine.models.kernels import vector_training, vector_training_cpu
from engine.models.kernels.jit import CpuTarget
from engine.models.vector import GaussianPool


@torch.no_grad()
def compute_gradients(
    target: CpuTarget,
    pool: GaussianPool,
    parameters: Sequence[Tensor],
    batch: SequenceBatch,
    jitter: Tensor,
    loss_weights: Mapping[str, float],
    step_weights: Tensor,
) -> tuple[dict[str, Tensor], list[Tensor]]:
    """The terms of `jepa_losses`, and the gradient of their weighted sum for each of `parameters`.

    `parameters` are the weight and the bias of each of the encoder's two layers, then of the predictor's three.
    `step_weights` [steps] weigh the prediction errors.
    """
    input_weight, input_bias, output_weight, output_bias, *predictor_weights = parameters
    group_count, _, frame_count = batch.observations.shape[:3]
    features = pool.amplify_motion(vector_training_cpu.pool(target, batch.observations.flatten(0, 2), pool.taps))
    preactivations = linear(features, input_weight, input_bias)
    hidden = silu(preactivations)
    latents = linear(hidden, output_weight, output_bias).unflatten(0, (-1, frame_count))
    predicted, layer_inputs = vector_training_cpu.run_forward(
        target, latents[:, 0] + jitter, batch.actions.flatten(0, 1), predictor_weights
    )

    terms, grad_latents, grad_predicted = _compute_losses(latents, predicted, group_count, loss_weights, step_weights)

    grad_starts, grad_outputs = vector_training_cpu.run_backward(
        target, grad_predicted, layer_inputs, predictor_weights
    )
    grad_latents[:, 0].add_(grad_starts)
    grad_latents = grad_latents.flatten(0, 1)
    grad_preactivations = torch.ops.aten.silu_backward(grad_latents @ output_weight, preactivations)
    return terms, vector_training.compute_weight_gradients(
        [features, hidden, *layer_inputs], [grad_preactivations, grad_latents, *grad_outputs]
    )


def _compute_losses(
    latents: Tensor, predicted: Tensor, group_count: int, weights: Mapping[str, float], step_weights: Tensor
) -> tuple[dict[str, Tensor], Tensor, Tensor]:
    """The terms, and the gradients of `latents` [n, steps + 1, size] and `predicted` [n, steps, size]."""
    latent_dim = latents.shape[2]
    errors = predicted.sub_(latents[:, 1:])
    grad_predicted = errors * (step_weights[:, None] * (2 / errors.numel()))
    terms = {"prediction": errors.flatten().dot(grad_predicted.flatten()) / 2}

    terms["spread"], gradient, deviations, variances = _compute_variance_loss(
        latents.view(group_count, -1, latent_dim), weights["spread"]
    )
    grad_latents = gradient.view_as(latents)
    grad_latents[:, 1:].sub_(grad_predicted)
    if weights["clip_spread"]:
        terms["clip_spread"], gradient, *_ = _compute_variance_loss(latents, weights["clip_spread"])
        grad_latents += gradient
    if weights["covariance"]:
        deviations = deviations.flatten(0, 1)
        products = deviations.T @ deviations
        products.diagonal().zero_()
        scale = 1 / (len(deviations) ** 2 * latent_dim)
        terms["covariance"] = products.square().sum() * scale
        grad_latents.view_as(deviations).addmm_(deviations, products, alpha=4 * scale * weights["covariance"])
        terms["time_similarity"] = latents.diff(dim=1).square_().mean() / (variances.mean() + 1e-8)
    return terms, grad_latents, grad_predicted


def _compute_variance_loss(latents: Tensor, weight: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The loss of `latents` [groups, n, size], `weight` times its gradient, and the deviations and the variances."""
    deviations = latents - latents.mean(1, keepdim=True)
    variances = deviations.square().mean(1, keepdim=True)
    stds = (variances + 1e-4).sqrt_()
    shortfalls = (1 - stds).relu_()
    slopes = shortfalls.sign().div_(stds).mul_(-weight / latents.numel())
    return shortfalls.mean(), deviations * slopes, deviations, variances
