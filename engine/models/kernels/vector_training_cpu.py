"""CPU kernels for training the vector model, in float32: its pooling, and both passes of its rollout.

A batch has few trajectories, so here the lanes hold a layer's outputs, and a register tile holds a few trajectories.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache

from torch import Tensor
from torch.nn.functional import pad

from engine.models.kernels.ir_builder import FLOAT, INT, LANES, VECTOR, Array, IRBuilder, Value
from engine.models.kernels.jit import CpuTarget, Kernel

TILE_ROWS = 4
POOL_SHAPES = tuple((side // 4, side) for side in (16, 32, 48, 64))  # fields and pixels along a side
IMAGES_PER_CHUNK = 32


def _get_vector(array: Array, *index: Value) -> Array:
    """The LANES floats of `array` that start at `index`, as element 0 of the result."""
    return Array(array.get_address(index), VECTOR, (1,))


def _emit_product(rows: Sequence[Array], matrix: Array, column_count: int) -> Iterator[tuple[int, Value, Value]]:
    """Loop over the row, the first column and the vector of each part of `rows @ matrix[:, :column_count]`."""
    builder = matrix.pointer.builder
    sums = builder.allocate(VECTOR, len(rows))
    for column in builder.loop(column_count, LANES):
        for index in range(len(rows)):
            sums[index] = 0
        for inner in builder.loop(matrix.shape[0]):
            vector = _get_vector(matrix, inner, column)[0]
            for index, row in enumerate(rows):
                sums[index] = builder.fma(vector, row[inner], sums[index])
        for index in range(len(rows)):
            yield index, column, sums[index]


@cache
def compile_pool_kernel(target: CpuTarget, field_count: int, side: int) -> Kernel:
    """One job is one channel of one observation."""
    builder = IRBuilder()
    taps = builder.add_tensor_argument(FLOAT, field_count, side)
    transposed_taps = builder.add_tensor_argument(FLOAT, side, LANES)
    images = builder.add_tensor_argument(FLOAT, 0, side, side)
    features = builder.add_tensor_argument(FLOAT, 0, field_count, field_count)  # x is the slower index
    buffer = builder.allocate(FLOAT, TILE_ROWS, side)
    pooled_rows = [buffer.get_subarray(index) for index in range(TILE_ROWS)]
    for image in builder.parallel_loop():
        for first_y in builder.loop(field_count, TILE_ROWS):
            tap_rows = [taps.get_subarray(first_y + index) for index in range(TILE_ROWS)]
            for index, column, vector in _emit_product(tap_rows, images.get_subarray(image), side):
                _get_vector(pooled_rows[index], column)[0] = vector
            for index, _, vector in _emit_product(pooled_rows, transposed_taps, LANES):
                for x in range(field_count):
                    features[image, x, first_y + index] = vector.extract_lane(x)
    return Kernel(builder, target)


def pool(target: CpuTarget, observations: Tensor, taps: Tensor) -> Tensor:
    """`GaussianPool`'s sums [n, channels × fields²] of `observations` [n, channels, side, side]."""
    batch_size, channel_count = observations.shape[:2]
    features = observations.new_empty(batch_size, channel_count * len(taps) ** 2)
    arguments = taps, pad(taps.T, (0, LANES - len(taps))), observations, features
    compile_pool_kernel(target, *taps.shape)(
        *arguments, job_count=batch_size * channel_count, chunk_size=IMAGES_PER_CHUNK
    )
    return features


def _get_tile_trajectories(job: Value, trajectory_count: Value) -> list[Value]:
    """Unused rows of the last tile repeat the last trajectory, and write the same values again."""
    return [job.builder.call(INT, "smin", job * TILE_ROWS + index, trajectory_count - 1) for index in range(TILE_ROWS)]


@cache
def compile_forward_kernel(target: CpuTarget, latent_dim: int, action_dim: int, hidden_dim: int) -> Kernel:
    """One job is TILE_ROWS trajectories. It writes each layer's inputs, for the backward pass."""
    builder = IRBuilder()
    input_sizes = latent_dim + action_dim, hidden_dim, hidden_dim
    output_sizes = hidden_dim, hidden_dim, latent_dim
    matrices = [builder.add_tensor_argument(FLOAT, *shape) for shape in zip(input_sizes, output_sizes, strict=True)]
    biases = [builder.add_tensor_argument(FLOAT, size) for size in output_sizes]
    initial_latents = builder.add_tensor_argument(FLOAT, 0, latent_dim)
    actions = builder.add_tensor_argument(FLOAT, 0, action_dim)
    predicted = builder.add_tensor_argument(FLOAT, 0, latent_dim)
    layer_inputs = [builder.add_tensor_argument(FLOAT, 0, size) for size in input_sizes]
    trajectory_count = builder.add_int_argument()
    horizon = builder.add_int_argument()
    for job in builder.parallel_loop():
        trajectories = _get_tile_trajectories(job, trajectory_count)
        for step in builder.loop(horizon):
            flat_steps = [trajectory * horizon + step for trajectory in trajectories]
            rows = [[inputs.get_subarray(flat_step) for flat_step in flat_steps] for inputs in layer_inputs]
            for trajectory, flat_step, row in zip(trajectories, flat_steps, rows[0], strict=True):
                addresses = predicted.get_address(flat_step - 1), initial_latents.get_address(trajectory)
                latent = Array(step.compare("ne", 0).select(*addresses), FLOAT, (latent_dim,))
                for column in builder.loop(latent_dim, LANES):
                    _get_vector(row, column)[0] = _get_vector(latent, column)[0]
                for axis in builder.loop(action_dim):
                    row[axis + latent_dim] = actions[flat_step, axis]
            for layer in range(3):
                for index, column, product in _emit_product(rows[layer], matrices[layer], output_sizes[layer]):
                    output = product + _get_vector(biases[layer], column)[0]
                    if layer < 2:
                        _get_vector(rows[layer + 1][index], column)[0] = output.relu()
                    else:
                        next_latent = output + _get_vector(rows[0][index], column)[0]
                        _get_vector(predicted, flat_steps[index], column)[0] = next_latent
    return Kernel(builder, target)


@cache
def compile_backward_kernel(target: CpuTarget, latent_dim: int, action_dim: int, hidden_dim: int) -> Kernel:
    """One job is TILE_ROWS trajectories. It writes the gradient of each layer's pre-activation."""
    builder = IRBuilder()
    input_sizes = latent_dim + action_dim, hidden_dim, hidden_dim
    output_sizes = hidden_dim, hidden_dim, latent_dim
    weights = [builder.add_tensor_argument(FLOAT, *shape) for shape in zip(output_sizes, input_sizes, strict=True)]
    layer_inputs = [builder.add_tensor_argument(FLOAT, 0, size) for size in input_sizes]
    grad_predicted = builder.add_tensor_argument(FLOAT, 0, latent_dim)
    grad_initial_latents = builder.add_tensor_argument(FLOAT, 0, latent_dim)  # it carries the gradient between steps
    grad_outputs = [builder.add_tensor_argument(FLOAT, 0, size) for size in output_sizes]
    trajectory_count = builder.add_int_argument()
    horizon = builder.add_int_argument()
    for job in builder.parallel_loop():
        trajectories = _get_tile_trajectories(job, trajectory_count)
        grad_latents = [grad_initial_latents.get_subarray(trajectory) for trajectory in trajectories]
        for grad_latent in grad_latents:
            grad_latent.clear()
        for reverse_step in builder.loop(horizon):
            flat_steps = [(trajectory + 1) * horizon - 1 - reverse_step for trajectory in trajectories]
            rows = [[gradients.get_subarray(flat_step) for flat_step in flat_steps] for gradients in grad_outputs]
            for column in builder.loop(latent_dim, LANES):
                for grad_latent, flat_step, row in zip(grad_latents, flat_steps, rows[2], strict=True):
                    gradient = _get_vector(grad_latent, column)[0] + _get_vector(grad_predicted, flat_step, column)[0]
                    _get_vector(row, column)[0] = gradient
            for layer in 2, 1:
                for index, column, product in _emit_product(rows[layer], weights[layer], hidden_dim):
                    hidden = _get_vector(layer_inputs[layer], flat_steps[index], column)[0]
                    _get_vector(rows[layer - 1][index], column)[0] = product.where_positive(hidden)
            for index, column, product in _emit_product(rows[0], weights[0], latent_dim):
                _get_vector(grad_latents[index], column)[0] = product + _get_vector(rows[2][index], column)[0]
    return Kernel(builder, target)


def has_kernel_sizes(weights: Sequence[Tensor]) -> bool:
    """Whether each layer's outputs fill whole vectors. `weights` are the weight and the bias of each layer."""
    return all(len(weight) % LANES == 0 for weight in weights)


def run_forward(
    target: CpuTarget, latents: Tensor, actions: Tensor, weights: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """`vector_training.run_forward` as one kernel."""
    trajectory_count, horizon, action_dim = actions.shape
    matrices = [weight.T for weight in weights[::2]]
    predicted = latents.new_empty(trajectory_count, horizon, latents.shape[1])
    layer_inputs = [latents.new_empty(trajectory_count * horizon, len(matrix)) for matrix in matrices]
    compile_forward_kernel(target, latents.shape[1], action_dim, len(weights[0]))(
        *matrices,
        *weights[1::2],
        latents,
        actions,
        predicted,
        *layer_inputs,
        trajectory_count,
        horizon,
        job_count=math.ceil(trajectory_count / TILE_ROWS),
    )
    return predicted, layer_inputs


def run_backward(
    target: CpuTarget, grad_predicted: Tensor, layer_inputs: Sequence[Tensor], weights: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """`vector_training.run_backward` as one kernel."""
    trajectory_count, horizon, latent_dim = grad_predicted.shape
    hidden_dim, input_dim = weights[0].shape
    grad_latents = grad_predicted.new_empty(trajectory_count, latent_dim)
    grad_outputs = [grad_predicted.new_empty(trajectory_count * horizon, len(bias)) for bias in weights[1::2]]
    compile_backward_kernel(target, latent_dim, input_dim - latent_dim, hidden_dim)(
        *weights[::2],
        *layer_inputs,
        grad_predicted,
        grad_latents,
        *grad_outputs,
        trajectory_count,
        horizon,
        job_count=math.ceil(trajectory_count / TILE_ROWS),
    )
    return grad_latents, grad_outputs
