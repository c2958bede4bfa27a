"""Reading a batch of arrival-time fields along predicted trajectories, in PyTorch and as one CPU kernel.

Lengths and times are in pixels of a keypoint model's map.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from engine.devices import OPTIMIZATIONS_ENABLED
from engine.models.kernels.ir_builder import FLOAT, INT, Array, IRBuilder, Value
from engine.models.kernels.jit import CpuTarget, Kernel, get_cpu_targets
from engine.models.keypoint.dispatch import are_kernel_inputs
from engine.models.keypoint.kernels.elementwise import clamp, hypot
from engine.models.keypoint.model import POSITION
from engine.models.keypoint.sampling import sample_bilinear
from engine.planning.pixel_graph import UNREACHABLE_TIME
from engine.planning.wavefront_rules import BARRIER_PENALTY, compute_jump_penalties

FIELD_CHANNELS = 3
GOAL_RADIUS = 2.0  # nearer than this, the time is the distance to the goal, which is finer than the pixels
MAX_GAIN_RATE = 4.0  # time gained for each pixel moved, beyond which a step has passed through a wall
GAIN_SLACK = 3.0
STEPS_PER_CHUNK = 2048  # fewer do not repay waking another thread


class ArrivalFields(NamedTuple):
    """Float32 tensors that are refilled in place, so that a CUDA graph can read them."""

    images: Tensor  # [batch, 3, height, width]: the interpolation weight, the time times that weight, the visit penalty
    goal_positions: Tensor  # [batch, 2]
    agent_positions: Tensor  # [batch, 2]
    agent_times: Tensor  # [batch]


def read_trajectories(fields: ArrivalFields, latents: Tensor, env_indices: Tensor, has_penalties: bool) -> Tensor:
    """The times [n, samples, steps] along `latents` [n, samples, steps, size], which start at the agent.

    `has_penalties` adds the visit penalty, and the penalty of each step so far that has passed through a wall.
    """
    if _fits_kernel(fields, latents, env_indices):
        count, sample_count, horizon, latent_size = latents.shape
        *_, height, width = fields.images.shape
        costs = latents.new_empty(count, sample_count, horizon)
        sizes = width, height, sample_count, horizon, latent_size
        arguments: tuple[Tensor | int, ...] = (*fields, env_indices, latents, costs, *sizes, has_penalties)
        kernel = compile_lookup_kernel(get_cpu_targets()[0])
        kernel(*arguments, job_count=count * sample_count, chunk_size=max(1, STEPS_PER_CHUNK // horizon))
        return costs

    positions = latents[..., POSITION]
    images, goal_positions, agent_positions, agent_times = (tensor[env_indices] for tensor in fields)
    weights, weighted_times, visit_penalties = sample_bilinear(images, positions, "border").unbind(1)
    times = weighted_times / weights
    goal_distances = vector_norm(positions - goal_positions[:, None, None], dim=-1)
    times = torch.lerp(goal_distances, times, (times - GOAL_RADIUS).clamp(0, 1))
    if not has_penalties:
        return times
    shape = (-1, positions.shape[1], 1)
    gains = -times.diff(dim=2, prepend=agent_times[:, None, None].expand(shape))
    moves = positions.diff(dim=2, prepend=agent_positions[:, None, None].expand(*shape, 2))
    max_gains = MAX_GAIN_RATE * vector_norm(moves, dim=-1) + GAIN_SLACK
    max_gains = max_gains.masked_fill(times >= UNREACHABLE_TIME, torch.inf)  # those times fall more steeply
    return times + visit_penalties + compute_jump_penalties(gains, max_gains).cumsum(2)


@cache
def compile_lookup_kernel(target: CpuTarget) -> Kernel:
    """`read_trajectories`. One job is one trajectory."""
    builder = IRBuilder()
    images = builder.add_tensor_argument(FLOAT, 0)
    goal_positions, agent_positions = (builder.add_tensor_argument(FLOAT, 0, 2) for _ in range(2))
    agent_times = builder.add_tensor_argument(FLOAT, 0)
    env_indices = builder.add_tensor_argument(INT, 0)
    latents, costs = (builder.add_tensor_argument(FLOAT, 0) for _ in range(2))
    width, height, sample_count, horizon, latent_size, has_penalties = (builder.add_int_argument() for _ in range(6))
    previous_position = builder.allocate(FLOAT, 2)
    previous_time, jump_penalty = (builder.allocate(FLOAT, 1) for _ in range(2))
    for trajectory in builder.parallel_loop():
        env_index = env_indices[trajectory // sample_count]
        image = Array(images.get_address(env_index * FIELD_CHANNELS * height * width), FLOAT, (0,))
        previous_position[0], previous_position[1] = agent_positions[env_index, 0], agent_positions[env_index, 1]
        previous_time[0] = agent_times[env_index]
        jump_penalty[0] = 0
        for step in builder.loop(horizon):
            flat_step = trajectory * horizon + step
            x, y = (latents[flat_step * latent_size + axis] for axis in range(2))
            weight, weighted_time, visit_penalty = _emit_bilinear(image, x, y, width, height)
            field_time = weighted_time / weight
            goal_distance = _emit_distance(x, y, goal_positions.get_subarray(env_index))
            time = field_time - (field_time - goal_distance) * (1 - clamp(field_time - GOAL_RADIUS, 0, 1))
            gain = previous_time[0] - time
            max_gain = _emit_distance(x, y, previous_position) * MAX_GAIN_RATE + GAIN_SLACK
            with builder.if_then(time.compare("olt", UNREACHABLE_TIME)):
                jump_penalty[0] += gain.compare("ogt", max_gain).select(gain + BARRIER_PENALTY, 0)
            previous_time[0] = time
            costs[flat_step] = has_penalties.compare("ne", 0).select(time + visit_penalty + jump_penalty[0], time)
            previous_position[0], previous_position[1] = x, y
    return Kernel(builder, target)


def _emit_bilinear(image: Array, x: Value, y: Value, width: Value, height: Value) -> list[Value]:
    """Each channel of `image` at (`x`, `y`). A position outside it reads its border."""
    builder = x.builder
    taps = []
    for coordinate, size in (x, width), (y, height):
        clamped = clamp(coordinate, 0, builder.cast(size - 1, FLOAT))
        index = builder.emit(INT, f"fptosi {clamped} to {INT}")
        fraction = clamped - index
        taps.append([(index, 1 - fraction), (clamp(index + 1, 0, size - 1), fraction)])
    values = []
    for channel in range(FIELD_CHANNELS):
        a, b, c, d = (
            image[(height * channel + row) * width + column] * (x_weight * y_weight)
            for row, y_weight in taps[1]
            for column, x_weight in taps[0]
        )
        values.append(a + b + c + d)
    return values


def _emit_distance(x: Value, y: Value, point: Array) -> Value:
    return hypot(x - point[0], y - point[1])


def _fits_kernel(fields: ArrivalFields, latents: Tensor, env_indices: Tensor) -> bool:
    """The kernel reads raw memory, at each of `env_indices`."""
    return (
        OPTIMIZATIONS_ENABLED.get()
        and bool(get_cpu_targets())
        and are_kernel_inputs(latents, *fields)
        and latents.dim() == 4
        and latents.shape[3] >= 2
        and (env_indices.dtype, env_indices.shape, env_indices.is_cpu) == (torch.long, latents.shape[:1], True)
        and all(0 <= index < fields.images.shape[0] for index in env_indices.tolist())
    )
