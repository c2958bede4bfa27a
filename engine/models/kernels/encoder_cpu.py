"""The spatial model's encoder as one CPU kernel, and its weight gradients as another. Both are float32."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from engine.models.kernels.convolution_cpu import MAP_CHANNELS, MAP_SHAPE, MAP_SIDE
from engine.models.kernels.ir_builder import FLOAT, LANES, VECTOR, IRBuilder, Value
from engine.models.kernels.jit import CpuTarget, Kernel

INPUT_CHANNEL_COUNTS = range(1, 9)
IMAGE_SIDE = 2 * MAP_SIDE
OUTPUT_CHANNELS = 2 * MAP_CHANNELS  # the latent's, then the context's
CHUNK_SIZE = 16  # observations


def make_blur_matrix() -> Tensor:
    """The downsampling matrix [16, 32] that the kernels implement: taps of [1, 3, 3, 1] / 8 at a stride of 2."""
    padded = torch.zeros(MAP_SIDE, IMAGE_SIDE + 2, dtype=torch.float32, device="cpu")
    for row in range(MAP_SIDE):
        padded[row, 2 * row : 2 * row + 4] = padded.new_tensor([1, 3, 3, 1]) / 8
    return padded[:, 1:-1].contiguous()


class _EncoderBuilder:
    """What both kernels share: their leading arguments, and the encoder up to its hidden layer."""

    def __init__(self, channel_count: int, hidden_dim: int) -> None:
        builder = self.builder = IRBuilder()
        self.observations = builder.add_tensor_argument(VECTOR, 0, channel_count, IMAGE_SIDE, 2)
        self.hidden_weight = builder.add_tensor_argument(FLOAT, hidden_dim, channel_count)
        self.hidden_bias = builder.add_tensor_argument(FLOAT, hidden_dim)
        self.output_weight = builder.add_tensor_argument(FLOAT, OUTPUT_CHANNELS, hidden_dim)
        self.output_bias = builder.add_tensor_argument(FLOAT, OUTPUT_CHANNELS)
        # The latents and the contexts. In the backward kernel, their gradients.
        self.outputs = [builder.add_tensor_argument(VECTOR, 0, MAP_CHANNELS, MAP_SIDE) for _ in range(2)]
        self.downsampled = builder.allocate(VECTOR, channel_count, MAP_SIDE)
        self.blurred_rows = builder.allocate(VECTOR, IMAGE_SIDE + 2)  # zero-padded
        self.blurred_rows.clear()

    def emit_downsampling(self, batch_index: Value) -> None:
        """Fill `downsampled` with the separable [1, 3, 3, 1] blur of one observation, times the encoder's gain of 3."""
        builder = self.builder
        for channel in builder.loop(self.downsampled.shape[0]):
            for row in builder.loop(IMAGE_SIDE):
                left, right = (self.observations[batch_index, channel, row, half] for half in range(2))
                even, odd = (left.shuffle(range(start, 2 * LANES, 2), right) for start in range(2))
                self.blurred_rows[row + 1] = odd.shift_lanes(-1) + (even + odd) * 3 + even.shift_lanes(1)
            for row in builder.loop(MAP_SIDE):
                rows = [self.blurred_rows[row * 2 + tap] for tap in range(4)]
                self.downsampled[channel, row] = (rows[0] + (rows[1] + rows[2]) * 3 + rows[3]) * (3 / 64)

    def emit_hidden_activation(self, unit: Value, row: Value) -> Value:
        """One row of the hidden channel `unit`, after its ReLU."""
        total = self.builder.cast(self.hidden_bias[unit], VECTOR)
        for channel in range(self.downsampled.shape[0]):
            total = self.builder.fma(self.downsampled[channel, row], self.hidden_weight[unit, channel], total)
        return total.relu()


@cache
def compile_forward_kernel(target: CpuTarget, channel_count: int, hidden_dim: int) -> Kernel:
    """One job is one observation."""
    encoder = _EncoderBuilder(channel_count, hidden_dim)
    builder = encoder.builder
    sums = builder.allocate(VECTOR, OUTPUT_CHANNELS)
    for batch_index in builder.parallel_loop():
        encoder.emit_downsampling(batch_index)
        for row in builder.loop(MAP_SIDE):
            for output in range(OUTPUT_CHANNELS):
                sums[output] = encoder.output_bias[output]
            for unit in builder.loop(hidden_dim):
                hidden = encoder.emit_hidden_activation(unit, row)
                for output in range(OUTPUT_CHANNELS):
                    sums[output] = builder.fma(hidden, encoder.output_weight[output, unit], sums[output])
            for output in range(OUTPUT_CHANNELS):
                encoder.outputs[output // MAP_CHANNELS][batch_index, output % MAP_CHANNELS, row] = sums[output]
    return Kernel(builder, target)


@cache
def compile_backward_kernel(target: CpuTarget, channel_count: int, hidden_dim: int) -> Kernel:
    """For each observation and hidden unit, write the gradients of its output weights, input weights and bias."""
    encoder = _EncoderBuilder(channel_count, hidden_dim)
    builder = encoder.builder
    weight_count = OUTPUT_CHANNELS + channel_count + 1
    grad_weights = builder.add_tensor_argument(FLOAT, 0, hidden_dim, weight_count)
    sums = builder.allocate(VECTOR, weight_count)
    for batch_index in builder.parallel_loop():
        encoder.emit_downsampling(batch_index)
        for unit in builder.loop(hidden_dim):
            for index in range(weight_count):
                sums[index] = 0
            for row in builder.loop(MAP_SIDE):
                hidden = encoder.emit_hidden_activation(unit, row)
                grad_hidden = builder.cast(0, VECTOR)
                for output in range(OUTPUT_CHANNELS):
                    grad_output = encoder.outputs[output // MAP_CHANNELS][batch_index, output % MAP_CHANNELS, row]
                    sums[output] = builder.fma(grad_output, hidden, sums[output])
                    grad_hidden = builder.fma(grad_output, encoder.output_weight[output, unit], grad_hidden)
                grad_hidden = grad_hidden.where_positive(hidden)
                for channel in range(channel_count):
                    index = OUTPUT_CHANNELS + channel
                    sums[index] = builder.fma(grad_hidden, encoder.downsampled[channel, row], sums[index])
                sums[weight_count - 1] += grad_hidden
            for index in range(weight_count):
                grad_weights[batch_index, unit, index] = sums[index].sum_lanes()
    return Kernel(builder, target)


def encode(target: CpuTarget, observations: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor]:
    """`SpatialModel.encode` without gradients: the latents and contexts of `observations` [n, channels, 32, 32].

    `weights` are the weight and the bias of the hidden layer (`look`), then those of the output layer (`sort`).
    """
    batch_size = observations.shape[0]
    hidden_dim, channel_count = weights[0].shape
    latents, contexts = (observations.new_empty(batch_size, *MAP_SHAPE) for _ in range(2))
    kernel = compile_forward_kernel(target, channel_count, hidden_dim)
    kernel(observations, *weights, latents, contexts, job_count=batch_size, chunk_size=CHUNK_SIZE)
    return latents, contexts


class Encode(torch.autograd.Function):
    """`encode` with gradients for the weights."""

    @staticmethod
    def forward(ctx: Any, target: CpuTarget, observations: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor]:
        ctx.target = target
        ctx.save_for_backward(observations, *weights)
        return encode(target, observations, *weights)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        observations, *weights = ctx.saved_tensors
        batch_size = len(observations)
        hidden_dim, channel_count = weights[0].shape
        sizes = [OUTPUT_CHANNELS, channel_count, 1]
        grad_weights = observations.new_empty(batch_size, hidden_dim, sum(sizes))
        kernel = compile_backward_kernel(ctx.target, channel_count, hidden_dim)
        kernel(observations, *weights, *grad_outputs, grad_weights, job_count=batch_size, chunk_size=CHUNK_SIZE)
        grad_output_weight, grad_hidden_weight, grad_hidden_bias = grad_weights.sum(0).split(sizes, 1)
        grad_output_bias = torch.cat([gradient.sum((0, 2, 3)) for gradient in grad_outputs])
        return None, None, grad_hidden_weight, grad_hidden_bias[:, 0], grad_output_weight.T, grad_output_bias
