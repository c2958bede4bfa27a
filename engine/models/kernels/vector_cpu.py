"""The vector model's rollout as one CPU kernel. Each lane holds one trajectory, so a layer is a 1×1 convolution."""

import math
from functools import cache
from typing import NamedTuple

from torch import Tensor

from engine.models.kernels.convolution_cpu import CHANNEL_BLOCK, ConvolutionBuilder, Tile
from engine.models.kernels.ir_builder import FLOAT, INT, LANES, VECTOR, Array, IRBuilder, transpose
from engine.models.kernels.jit import CpuTarget, Kernel

HIDDEN_DIMS = range(CHANNEL_BLOCK, 513, CHANNEL_BLOCK)  # the packed weights must fit a thread's stack
LATENT_DIMS = range(LANES, 129, LANES)
ACTION_DIM = 2


class _Layer(NamedTuple):
    inputs: Array
    weights: Array
    bias: Array


@cache
def compile_forward_kernel(target: CpuTarget, latent_dim: int, hidden_dim: int) -> Kernel:
    """One job is `target.tile_rows` × LANES trajectories."""
    builder = IRBuilder()
    tile_rows = target.tile_rows
    convolution = ConvolutionBuilder(builder, target, height=tile_rows)
    input_dim = latent_dim + ACTION_DIM
    block_count = latent_dim // LANES

    def add_layer(input_count: int, output_count: int) -> _Layer:
        weight = builder.add_tensor_argument(FLOAT, output_count, input_count)
        bias = builder.add_tensor_argument(FLOAT, output_count)
        inputs = convolution.allocate_padded_map(input_count)
        weights = convolution.pack_weights(output_count, 1, input_count, lambda row, _, column: weight[row, column])
        return _Layer(inputs, weights, bias)

    layers = [add_layer(input_dim, hidden_dim), add_layer(hidden_dim, hidden_dim), add_layer(hidden_dim, latent_dim)]
    initial_latents = builder.add_tensor_argument(VECTOR, 0, block_count)
    actions = builder.add_tensor_argument(FLOAT, 0, ACTION_DIM)
    latents = builder.add_tensor_argument(VECTOR, 0, block_count)
    trajectory_count = builder.add_int_argument()
    sample_count = builder.add_int_argument()  # trajectories per initial latent
    horizon = builder.add_int_argument()
    state = builder.allocate(VECTOR, tile_rows, input_dim)  # the latent, then the action
    trajectories = builder.allocate(INT, tile_rows, LANES)
    state_scalars = Array(state.pointer, FLOAT, (tile_rows, input_dim, LANES))

    for job in builder.parallel_loop():
        for row in builder.loop(tile_rows):
            for lane in builder.loop(LANES):  # unused lanes repeat the last trajectory
                trajectory = (job * tile_rows + row) * LANES + lane
                trajectories[row, lane] = builder.call(INT, "smin", trajectory, trajectory_count - 1)
            for block in builder.loop(block_count):
                vectors = [initial_latents[trajectories[row, index] // sample_count, block] for index in range(LANES)]
                for index, vector in enumerate(transpose(vectors)):
                    state[row, block * LANES + index] = vector
        for step in builder.loop(horizon):
            for row in builder.loop(tile_rows):
                for lane in builder.loop(LANES):
                    for axis in range(ACTION_DIM):
                        action = actions[trajectories[row, lane] * horizon + step, axis]
                        state_scalars[row, latent_dim + axis, lane] = action
                for channel in builder.loop(input_dim, 2):
                    tile = Tile([channel, channel + 1], row, [state[row, channel], state[row, channel + 1]])
                    convolution.store_tile(layers[0].inputs, tile)
            for layer, next_layer in zip(layers, [*layers[1:], None], strict=True):
                for tile in convolution.convolve(*layer):
                    if next_layer:
                        convolution.store_tile(next_layer.inputs, tile, relu=True)
                    else:
                        for channel, residual in zip(tile.channels, tile.vectors, strict=True):
                            state[tile.row, channel] += residual
            for row in builder.loop(tile_rows):
                for block in builder.loop(block_count):
                    vectors = [state[row, block * LANES + index] for index in range(LANES)]
                    for index, vector in enumerate(transpose(vectors)):
                        latents[trajectories[row, index] * horizon + step, block] = vector
    return Kernel(builder, target)


def rollout(target: CpuTarget, initial_latents: Tensor, actions: Tensor, *weights: Tensor) -> Tensor:
    """`VectorModel.rollout` without gradients. `weights` are the weight and the bias of each of the three layers."""
    batch_size, sample_count, horizon, _ = actions.shape
    latent_dim = initial_latents.shape[1]
    trajectory_count = batch_size * sample_count
    latents = initial_latents.new_empty(batch_size, sample_count, horizon, latent_dim)
    kernel = compile_forward_kernel(target, latent_dim, len(weights[0]))
    job_count = math.ceil(trajectory_count / (target.tile_rows * LANES))
    kernel(*weights, initial_latents, actions, latents, trajectory_count, sample_count, horizon, job_count=job_count)
    return latents
