"""The vector model's training passes in few and large calls, in float32.

The batches are so small that a step's time goes to per-call overhead. Autograd records about 25 operations for each
step of a rollout, among them a weight gradient for each layer. `Rollout` computes each weight gradient once for all
steps. The recurrence is a kernel on a CPU, and otherwise 6 PyTorch calls for each step of each pass.

`weights` are the weight and the bias of each of the predictor's three layers.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from engine.models.kernels import vector_training_cpu
from engine.models.kernels.jit import CpuTarget
from engine.models.vector import GaussianPool


def encode(target: CpuTarget, encoder: nn.Sequential, observations: Tensor) -> Tensor:
    """`VectorModel.encoder` of `observations` [n, channels, side, side], which get no gradient."""
    pool, input_layer, activation, output_layer = cast(tuple[GaussianPool, nn.Linear, nn.SiLU, nn.Linear], encoder)
    features = pool.amplify_motion(vector_training_cpu.pool(target, observations, pool.taps))
    return output_layer(activation(input_layer(features)))


def run_forward(latents: Tensor, actions: Tensor, weights: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Roll out `actions` [n, steps, action_size] from `latents` [n, latent].

    Returns the predicted latents [n, steps, latent], and each layer's inputs [n × steps, size].
    """
    weight1, bias1, weight2, bias2, weight3, bias3 = weights
    latent_weight, action_weight = weight1.tensor_split([len(weight3)], 1)
    # Each layer accumulates into its bias. The first layer's includes the action's term.
    hidden1 = nn.functional.linear(actions, action_weight, bias1).contiguous()
    hidden2, predicted = (bias.repeat(*actions.shape[:2], 1) for bias in (bias2, bias3))
    previous = latents
    for first, second, latent in zip(hidden1.unbind(1), hidden2.unbind(1), predicted.unbind(1), strict=True):
        first.addmm_(previous, latent_weight.T).relu_()
        second.addmm_(first, weight2.T).relu_()
        previous = latent.addmm_(second, weight3.T).add_(previous)
    inputs = torch.cat([torch.cat([latents[:, None], predicted[:, :-1]], 1), actions], 2)
    return predicted, [tensor.flatten(0, 1) for tensor in (inputs, hidden1, hidden2)]


def run_backward(
    grad_predicted: Tensor, layer_inputs: Sequence[Tensor], weights: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """The gradients of the initial latents [n, latent], and of each layer's pre-activation [n × steps, size]."""
    weight1, weight2, weight3 = weights[::2]
    # These two start as the ReLUs' derivatives.
    grad1, grad2 = (hidden.sign().unflatten(0, grad_predicted.shape[:2]) for hidden in layer_inputs[1:])
    grad3 = grad_predicted.clone(memory_format=torch.contiguous_format)
    grad_latent = torch.zeros_like(grad3[:, 0])
    for step in reversed(range(grad3.shape[1])):
        third = grad3[:, step].add_(grad_latent)
        second = grad2[:, step].mul_(third @ weight3)
        first = grad1[:, step].mul_(second @ weight2)
        grad_latent = torch.addmm(third, first, weight1[:, : len(weight3)])
    return grad_latent, [tensor.flatten(0, 1) for tensor in (grad1, grad2, grad3)]


def compute_weight_gradients(layer_inputs: Sequence[Tensor], grad_outputs: Sequence[Tensor]) -> list[Tensor]:
    """The gradients of each linear layer's weight and bias, from its inputs [n, in] and output gradients [n, out]."""
    gradients = []
    for inputs, grad_output in zip(layer_inputs, grad_outputs, strict=True):
        gradients += [grad_output.T @ inputs, grad_output.sum(0)]
    return gradients


def rollout(target: CpuTarget | None, latents: Tensor, actions: Tensor, *weights: Tensor) -> Tensor:
    """`VectorModel.rollout` with gradients. `target` is None for tensors on a GPU."""
    batch_size, sample_count = actions.shape[:2]
    kernel_target = target if vector_training_cpu.has_kernel_sizes(weights) else None
    starts = latents if sample_count == 1 else latents.repeat_interleave(sample_count, 0)
    return Rollout.apply(kernel_target, starts, actions.flatten(0, 1), *weights).unflatten(
        0, (batch_size, sample_count)
    )


class Rollout(torch.autograd.Function):
    """`run_forward` with backpropagation through time. With a `target`, both passes are CPU kernels."""

    @staticmethod
    def forward(ctx: Any, target: CpuTarget | None, latents: Tensor, actions: Tensor, *weights: Tensor) -> Tensor:
        with torch.autocast(latents.device.type, enabled=False):
            arguments = latents, actions, weights
            predicted, inputs = (
                vector_training_cpu.run_forward(target, *arguments) if target else run_forward(*arguments)
            )
        ctx.target = target
        ctx.save_for_backward(*inputs, *weights)
        return predicted

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_predicted: Tensor) -> tuple[Tensor | None, ...]:
        saved_tensors = ctx.saved_tensors
        layer_inputs, weights = saved_tensors[:3], saved_tensors[3:]
        arguments = grad_predicted, layer_inputs, weights
        grad_latents, grad_outputs = (
            vector_training_cpu.run_backward(ctx.target, *arguments) if ctx.target else run_backward(*arguments)
        )
        grad_actions = None
        if ctx.needs_input_grad[2]:
            grad_actions = grad_outputs[0].unflatten(0, grad_predicted.shape[:2]) @ weights[0][:, len(weights[-1]) :]
        return None, grad_latents, grad_actions, *compute_weight_gradients(layer_inputs, grad_outputs)
