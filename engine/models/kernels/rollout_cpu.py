"""The spatial model's rollout as one CPU kernel, and backpropagation through time as another.

One job is one trajectory. All its steps stay in one core's cache, and its result is independent of the batch and of
the thread count. Products use the target's fastest precision; sums and latents are float32.

Weights are named after the layers of `SpatialModel`. One step is:

    features = gather(latent) + context(context_map)
    hidden1 = relu(features * gain + shift)     # FiLM: gain and shift are steer(action)
    hidden2 = relu(mix(hidden1))
    latent += scatter(hidden2)
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from engine.models.kernels.convolution_cpu import (
    CHANNEL_BLOCK,
    MAP_CHANNELS,
    MAP_SHAPE,
    MAP_SIDE,
    ConvolutionBuilder,
    Tile,
)
from engine.models.kernels.ir_builder import FLOAT, VECTOR, Array, IRBuilder, Value
from engine.models.kernels.jit import CpuTarget, Kernel

HIDDEN_DIMS = range(CHANNEL_BLOCK, 65, CHANNEL_BLOCK)  # wider layers overflow the cache, and then a thread's stack
ACTION_DIM = 2
STEPS_PER_CHUNK = 32
CONVOLUTION_WEIGHTS = 9 * MAP_CHANNELS  # per hidden channel, in each of `context`, `gather` and `scatter`


class _PredictorBuilder:
    """What both kernels share: their leading arguments, and the predictor up to its last layer."""

    def __init__(self, target: CpuTarget, hidden_dim: int) -> None:
        builder = self.builder = IRBuilder()
        convolution = self.convolution = ConvolutionBuilder(builder, target)
        self.hidden_dim = hidden_dim
        self.context_weight = builder.add_tensor_argument(FLOAT, hidden_dim, MAP_CHANNELS, 3, 3)
        self.context_bias = builder.add_tensor_argument(FLOAT, hidden_dim)
        self.gather_weight = builder.add_tensor_argument(FLOAT, hidden_dim, MAP_CHANNELS, 3, 3)
        self.steer_weight = builder.add_tensor_argument(FLOAT, 2 * hidden_dim, ACTION_DIM)
        self.mix_weight = builder.add_tensor_argument(FLOAT, hidden_dim, hidden_dim)
        self.mix_bias = builder.add_tensor_argument(FLOAT, hidden_dim)
        self.scatter_weight = builder.add_tensor_argument(FLOAT, MAP_CHANNELS, hidden_dim, 3, 3)
        self.initial_latents = builder.add_tensor_argument(VECTOR, 0, MAP_CHANNELS, MAP_SIDE)
        self.contexts = builder.add_tensor_argument(VECTOR, 0, MAP_CHANNELS, MAP_SIDE)
        self.actions = builder.add_tensor_argument(FLOAT, 0, ACTION_DIM)
        self.latents = builder.add_tensor_argument(VECTOR, 0, MAP_CHANNELS, MAP_SIDE)
        self.trajectories_per_latent = builder.add_int_argument()
        self.trajectories_per_context = builder.add_int_argument()
        self.horizon = builder.add_int_argument()

        self.packed_context = convolution.pack_latent_to_hidden(hidden_dim, lambda *index: self.context_weight[index])
        self.packed_gather = convolution.pack_latent_to_hidden(hidden_dim, lambda *index: self.gather_weight[index])
        self.packed_mix = convolution.pack_weights(
            hidden_dim, 1, hidden_dim, lambda row, _, column: self.mix_weight[row, column]
        )
        self.shifted_input = convolution.allocate_padded_map(3 * MAP_CHANNELS)
        self.hidden1 = convolution.allocate_padded_map(hidden_dim)
        self.hidden2 = convolution.allocate_padded_map(hidden_dim)
        self.context_features = builder.allocate(VECTOR, MAP_SIDE, hidden_dim)
        self.film = builder.allocate(FLOAT, 2 * hidden_dim)  # the gains, then the shifts

    def emit_context_features(self, context: Array) -> None:
        """Fill `context_features`."""
        self.convolution.store_shifted(self.shifted_input, context)
        for tile in self.convolution.convolve(self.shifted_input, self.packed_context, self.context_bias):
            _store_unpacked(self.context_features, tile)

    def emit_features(self, latent: Array) -> Iterator[Tile]:
        """Loop over the tiles of `gather(latent)` plus the context features."""
        self.convolution.store_shifted(self.shifted_input, latent)
        return self.convolution.convolve(self.shifted_input, self.packed_gather, self.context_features)

    def emit_film_parameters(self, action: Array) -> None:
        """Fill `film`."""
        builder = self.builder
        x, y = action[0], action[1]
        for channel in builder.loop(self.hidden_dim):
            for index, constant in (channel, 1), (channel + self.hidden_dim, 0):
                self.film[index] = builder.fma(
                    x,
                    self.steer_weight[index, 0],
                    builder.fma(y, self.steer_weight[index, 1], builder.cast(constant, FLOAT)),
                )

    def emit_hidden1(self, features: Tile) -> Tile:
        """Apply FiLM to `features`, store its ReLU in `hidden1`, and return the pre-activation."""
        vectors = [
            self.builder.fma(vector, self.film[channel], self.film[channel + self.hidden_dim])
            for channel, vector in zip(features.channels, features.vectors, strict=True)
        ]
        preactivation = features._replace(vectors=vectors)
        self.convolution.store_tile(self.hidden1, preactivation, relu=True)
        return preactivation

    def emit_mix(self) -> Iterator[Tile]:
        """Loop over the tiles of `mix(hidden1)`."""
        return self.convolution.convolve(self.hidden1, self.packed_mix, self.mix_bias)

    def get_input_latent(self, trajectory: Value, step: Value) -> Array:
        """The latent that `step` starts from."""
        previous = self.latents.get_address(trajectory * self.horizon + step - 1)
        is_later_step = step.compare("ne", 0)
        initial = self.initial_latents.get_address(trajectory // self.trajectories_per_latent)
        return Array(is_later_step.select(previous, initial), VECTOR, (MAP_CHANNELS, MAP_SIDE))


def _store_unpacked(feature_map: Array, tile: Tile) -> None:
    """`feature_map` is [rows, channels]."""
    for channel, vector in zip(tile.channels, tile.vectors, strict=True):
        feature_map[tile.row, channel] = vector


@cache
def compile_forward_kernel(target: CpuTarget, hidden_dim: int) -> Kernel:
    """Write the latent after each action."""
    predictor = _PredictorBuilder(target, hidden_dim)
    builder = predictor.builder
    convolution = predictor.convolution
    packed_scatter = convolution.pack_hidden_to_latent(
        hidden_dim, lambda hidden, latent, dy, dx: predictor.scatter_weight[latent, hidden, dy, dx]
    )
    initial_features = builder.allocate(VECTOR, MAP_SIDE, hidden_dim)  # shared by the trajectories of one latent
    for trajectory in builder.parallel_loop():
        context_index = trajectory // predictor.trajectories_per_context
        latent_index = trajectory // predictor.trajectories_per_latent
        with builder.if_changed(context_index):
            predictor.emit_context_features(predictor.contexts.get_subarray(context_index))
        with builder.if_changed(latent_index):
            for tile in predictor.emit_features(predictor.initial_latents.get_subarray(latent_index)):
                _store_unpacked(initial_features, tile)
        for step in builder.loop(predictor.horizon):
            flat_step = trajectory * predictor.horizon + step
            latent = predictor.get_input_latent(trajectory, step)
            predictor.emit_film_parameters(predictor.actions.get_subarray(flat_step))
            with builder.if_then(step.compare("eq", 0)):
                for channels, row in convolution.loop_over_tiles(hidden_dim):
                    vectors = [initial_features[row, channel] for channel in channels]
                    predictor.emit_hidden1(Tile(channels, row, vectors))
            with builder.if_then(step.compare("ne", 0)):
                for tile in predictor.emit_features(latent):
                    predictor.emit_hidden1(tile)
            for tile in predictor.emit_mix():
                convolution.store_tile(predictor.hidden2, tile, relu=True)
            for channel, row, residual in convolution.convolve_to_latent(predictor.hidden2, packed_scatter):
                predictor.latents[flat_step, channel, row] = latent[channel, row] + residual
    return Kernel(builder, target)


@cache
def compile_backward_kernel(target: CpuTarget, hidden_dim: int) -> Kernel:
    """Backpropagate through each trajectory, recomputing the hidden activations of each step.

    The input gradient of a convolution is a convolution with the transposed, flipped weights. Weight gradients are
    written per trajectory, so that their sum does not depend on the assignment of jobs to threads.
    """
    predictor = _PredictorBuilder(target, hidden_dim)
    builder = predictor.builder
    convolution = predictor.convolution
    weight_count = sum(_get_weight_group_sizes(hidden_dim))
    grad_latents = builder.add_tensor_argument(VECTOR, 0, MAP_CHANNELS, MAP_SIDE)
    grad_initial_latents = builder.add_tensor_argument(VECTOR, 0, MAP_CHANNELS, MAP_SIDE)
    grad_contexts = builder.add_tensor_argument(VECTOR, 0, MAP_CHANNELS, MAP_SIDE)
    grad_film = builder.add_tensor_argument(FLOAT, 0, 2 * hidden_dim)
    grad_weights = builder.add_tensor_argument(FLOAT, 0, weight_count)

    transposed_scatter = convolution.pack_latent_to_hidden(
        hidden_dim, lambda hidden, latent, dy, dx: predictor.scatter_weight[latent, hidden, 2 - dy, 2 - dx]
    )
    transposed_mix = convolution.pack_weights(
        hidden_dim, 1, hidden_dim, lambda row, _, column: predictor.mix_weight[column, row]
    )
    transposed_gather = convolution.pack_hidden_to_latent(
        hidden_dim, lambda hidden, latent, dy, dx: predictor.gather_weight[hidden, latent, 2 - dy, 2 - dx]
    )
    transposed_context = convolution.pack_hidden_to_latent(
        hidden_dim, lambda hidden, latent, dy, dx: predictor.context_weight[hidden, latent, 2 - dy, 2 - dx]
    )
    # These are unpacked float32. The predictor's packed maps are reused for the gradients that are convolved.
    features = builder.allocate(VECTOR, MAP_SIDE, hidden_dim)
    # The extra row keeps the channels of a map from aliasing in the cache.
    hidden2, grad_mixed, grad_features, grad_context_features = (
        builder.allocate(VECTOR, hidden_dim, MAP_SIDE + 1) for _ in range(4)
    )
    hidden1 = convolution.allocate_padded_map(hidden_dim, packed=False)
    shifted_map = convolution.allocate_padded_map(3 * MAP_CHANNELS, packed=False)
    # Gradients are accumulated per lane, and reduced when they are written.
    film_sums = builder.allocate(VECTOR, 2 * hidden_dim)
    weight_sums = builder.allocate(VECTOR, weight_count)
    convolution_size = hidden_dim * CONVOLUTION_WEIGHTS
    context_sums, gather_sums, scatter_sums = (
        Array(weight_sums.get_address(index * convolution_size), VECTOR, (hidden_dim, 3, 3 * MAP_CHANNELS))
        for index in range(3)
    )
    bias_sums = Array(weight_sums.get_address(3 * convolution_size), VECTOR, (2, hidden_dim))  # `context`, `mix`
    mix_sums = Array(bias_sums.get_address(2), VECTOR, (hidden_dim, 1, hidden_dim))

    for trajectory in builder.parallel_loop():
        context = predictor.contexts.get_subarray(trajectory // predictor.trajectories_per_context)
        grad_latent = grad_initial_latents.get_subarray(trajectory)
        predictor.emit_context_features(context)
        for accumulator in weight_sums, grad_context_features, grad_latent:
            accumulator.clear()
        for reverse_step in builder.loop(predictor.horizon):
            # Recompute the activations.
            step = predictor.horizon - 1 - reverse_step
            flat_step = trajectory * predictor.horizon + step
            latent = predictor.get_input_latent(trajectory, step)
            predictor.emit_film_parameters(predictor.actions.get_subarray(flat_step))
            for tile in predictor.emit_features(latent):
                _store_unpacked(features, tile)
                channels, row, vectors = predictor.emit_hidden1(tile)
                for channel, vector in zip(channels, vectors, strict=True):
                    hidden1[channel, row + 1] = vector.relu()
            for channels, row, vectors in predictor.emit_mix():
                for channel, vector in zip(channels, vectors, strict=True):
                    hidden2[channel, row] = vector.relu()
            for channel in builder.loop(MAP_CHANNELS):
                for row in builder.loop(MAP_SIDE):
                    grad_latent[channel, row] += grad_latents[flat_step, channel, row]

            # Backpropagate through `scatter`.
            convolution.store_shifted(shifted_map, grad_latent, packed=False)
            convolution.accumulate_correlation(scatter_sums, hidden2, shifted_map)
            convolution.store_shifted(predictor.shifted_input, grad_latent)
            for channels, row, vectors in convolution.convolve(predictor.shifted_input, transposed_scatter):
                gradients = [
                    vector.where_positive(hidden2[channel, row])
                    for channel, vector in zip(channels, vectors, strict=True)
                ]
                convolution.store_tile(predictor.hidden2, Tile(channels, row, gradients))
                for channel, gradient in zip(channels, gradients, strict=True):
                    grad_mixed[channel, row] = gradient
                    bias_sums[1, channel] += gradient

            # Backpropagate through `mix` and FiLM.
            convolution.accumulate_correlation(mix_sums, grad_mixed, hidden1)
            film_sums.clear()
            for channels, row, vectors in convolution.convolve(predictor.hidden2, transposed_mix):
                gradients = []
                for channel, vector in zip(channels, vectors, strict=True):
                    gradient = vector.where_positive(hidden1[channel, row + 1])
                    film_sums[channel] = builder.fma(gradient, features[row, channel], film_sums[channel])
                    film_sums[channel + hidden_dim] += gradient
                    gradients.append(gradient * predictor.film[channel])
                    grad_features[channel, row] = gradients[-1]
                    grad_context_features[channel, row] += gradients[-1]
                convolution.store_tile(predictor.hidden1, Tile(channels, row, gradients))
            for index in builder.loop(2 * hidden_dim):
                grad_film[flat_step, index] = film_sums[index].sum_lanes()

            # Backpropagate through `gather`.
            convolution.store_shifted(shifted_map, latent, packed=False)
            convolution.accumulate_correlation(gather_sums, grad_features, shifted_map)
            for map_channel, row, gradient in convolution.convolve_to_latent(predictor.hidden1, transposed_gather):
                grad_latent[map_channel, row] += gradient

        # Backpropagate through `context`, once for all steps.
        convolution.store_shifted(shifted_map, context, packed=False)
        convolution.accumulate_correlation(context_sums, grad_context_features, shifted_map)
        for channels, row in convolution.loop_over_tiles(hidden_dim):
            gradients = [grad_context_features[channel, row] for channel in channels]
            convolution.store_tile(predictor.hidden1, Tile(channels, row, gradients))
            for channel in channels:
                bias_sums[0, channel] += grad_context_features[channel, row]
        for map_channel, row, gradient in convolution.convolve_to_latent(predictor.hidden1, transposed_context):
            grad_contexts[trajectory, map_channel, row] = gradient
        for index in builder.loop(weight_count):
            grad_weights[trajectory, index] = weight_sums[index].sum_lanes()
    return Kernel(builder, target)


def _get_weight_group_sizes(hidden_dim: int) -> list[int]:
    """The layout of one trajectory's weight gradients: the three 3×3 convolutions, the two biases, and `mix`."""
    return [3 * CONVOLUTION_WEIGHTS * hidden_dim, 2 * hidden_dim, hidden_dim * hidden_dim]


def rollout(target: CpuTarget, initial_latents: Tensor, contexts: Tensor, actions: Tensor, *weights: Tensor) -> Tensor:
    """`SpatialModel.rollout` without gradients. `weights` are the predictor's parameters in their order of definition.

    `initial_latents` is [n, 2, 16, 16], `contexts` [n or 1, 2, 16, 16] and `actions` [n, samples, steps, 2].
    """
    batch_size, sample_count, horizon, _ = actions.shape
    job_count = batch_size * sample_count
    latents = initial_latents.new_empty(batch_size, sample_count, horizon, *MAP_SHAPE)
    sizes = (sample_count, job_count // len(contexts), horizon)
    kernel = compile_forward_kernel(target, len(weights[0]))
    chunk_size = max(1, STEPS_PER_CHUNK // horizon)
    kernel(*weights, initial_latents, contexts, actions, latents, *sizes, job_count=job_count, chunk_size=chunk_size)
    return latents


class Rollout(torch.autograd.Function):
    """`rollout` with gradients."""

    @staticmethod
    def forward(ctx: Any, target: CpuTarget, *inputs: Tensor) -> Tensor:
        latents = rollout(target, *inputs)
        ctx.target = target
        ctx.save_for_backward(latents, *inputs)
        return latents

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_latents: Tensor) -> tuple[Tensor | None, ...]:
        latents, initial_latents, contexts, actions, *weights = ctx.saved_tensors
        batch_size, sample_count, horizon, _ = actions.shape
        job_count = batch_size * sample_count
        hidden_dim = len(weights[0])
        steer_weight = weights[3]
        group_sizes = _get_weight_group_sizes(hidden_dim)
        grad_initial_latents, grad_contexts = latents.new_empty(2, job_count, *MAP_SHAPE)
        grad_film = latents.new_empty(job_count * horizon, 2 * hidden_dim)
        grad_weights = latents.new_empty(job_count, sum(group_sizes))
        compile_backward_kernel(ctx.target, hidden_dim)(
            *(*weights, initial_latents, contexts, actions, latents),
            *(sample_count, job_count // len(contexts), horizon),
            *(grad_latents, grad_initial_latents, grad_contexts, grad_film, grad_weights),
            job_count=job_count,
        )

        grad_convolutions, grad_biases, grad_mix = grad_weights.sum(0).split(group_sizes)
        grad_convolutions = grad_convolutions.view(3, hidden_dim, 3, 3, MAP_CHANNELS).permute(0, 1, 4, 2, 3)
        grad_context, grad_gather, grad_scatter = grad_convolutions
        return (
            None,
            grad_initial_latents.unflatten(0, (batch_size, -1)).sum(1),
            grad_contexts.unflatten(0, (len(contexts), -1)).sum(1),
            (grad_film @ steer_weight).view_as(actions) if ctx.needs_input_grad[3] else None,
            grad_context,
            grad_biases[:hidden_dim],
            grad_gather,
            grad_film.T @ actions.reshape(-1, ACTION_DIM),
            grad_mix.view(hidden_dim, hidden_dim, 1, 1),
            grad_biases[hidden_dim:],
            grad_scatter.transpose(0, 1).flip(2, 3),
        )
