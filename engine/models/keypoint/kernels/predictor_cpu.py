"""The CPU kernels of `PatchPredictor` that planning uses: a rollout, and the moves that a field probes."""

import math
from functools import cache

from torch import Tensor

from engine.models.base import View
from engine.models.kernels.ir_builder import FLOAT, INT, VECTOR, Array, Value
from engine.models.kernels.jit import CpuTarget, Kernel
from engine.models.keypoint.kernels.predictor_builder import PATCH_VECTORS, STATE_SIZE, PredictorBuilder
from engine.models.keypoint.model import LATENT_SIZE, NOVELTY, PIXEL_SIZE
from engine.models.keypoint.predictor import PATCH_SIDE

MOVE_COUNT = 8  # the directions that a field probes
CACHE_SIZE = 1021  # patches; a prime
HASH_MULTIPLIER = 1_000_003
STEPS_PER_CHUNK = 128  # fewer do not repay waking another thread


@cache
def compile_rollout_kernel(target: CpuTarget, hidden_dim: int) -> Kernel:
    """Write the latent after each action. One job is one trajectory."""
    builder = PredictorBuilder(hidden_dim)
    initial_latents, latents = (builder.add_tensor_argument(FLOAT, 0, LATENT_SIZE) for _ in range(2))
    actions = builder.add_tensor_argument(FLOAT, 0)
    sample_count, horizon, action_size = (builder.add_int_argument() for _ in range(3))
    initial_features, features = (builder.allocate(VECTOR, len(builder.blocks)) for _ in range(2))
    motion_features = builder.allocate(VECTOR, 1, len(builder.blocks))
    corrections = builder.allocate(FLOAT, 1, STATE_SIZE)
    state = builder.allocate(FLOAT, STATE_SIZE)
    for trajectory in builder.parallel_loop():
        row = trajectory // sample_count
        map_index = row * 2 + 1  # the free-space channel of the scene
        for element in range(STATE_SIZE):
            state[element] = initial_latents[row, element]
        with builder.if_changed(row):
            builder.emit_patch(map_index, [state[0], state[1]])
            builder.emit_patch_features(initial_features)
        for block in builder.blocks:
            features[block] = initial_features[block]
        for step in builder.loop(horizon):
            flat_step = trajectory * horizon + step
            with builder.if_then(step.compare("ne", 0)):
                builder.emit_patch(map_index, [state[0], state[1]])
                builder.emit_patch_features(features)
            command, impulse = builder.emit_action_effects(actions, flat_step, action_size)
            builder.emit_motion_features([state[2], state[3]], command, motion_features.get_subarray(0))
            builder.emit_corrections(features, motion_features, corrections)
            builder.emit_next_state(state, command, impulse, [corrections[0, index] for index in range(STATE_SIZE)])
            for element in range(STATE_SIZE):
                latents[flat_step, element] = state[element]
            latents[flat_step, NOVELTY] = 0
            for element in range(PIXEL_SIZE.start, PIXEL_SIZE.stop):
                latents[flat_step, element] = initial_latents[row, element]
    return Kernel(builder, target)


@cache
def compile_move_kernel(target: CpuTarget, hidden_dim: int) -> Kernel:
    """Write the correction of each move at each position. One job is one position.

    Patches repeat along a straight wall and among the episodes of a room, so each thread caches its recent results.
    """
    builder = PredictorBuilder(hidden_dim)
    positions, velocities, commands = (builder.add_tensor_argument(FLOAT, 0, 2) for _ in range(3))
    corrections = builder.add_tensor_argument(FLOAT, 0, MOVE_COUNT, 2)
    positions_per_map = builder.add_int_argument()
    motion_features = builder.allocate(VECTOR, MOVE_COUNT, len(builder.blocks))
    for move in builder.loop(MOVE_COUNT):
        velocity, command = ([array[move, 0], array[move, 1]] for array in (velocities, commands))
        builder.emit_motion_features(velocity, command, motion_features.get_subarray(move))
    features = builder.allocate(VECTOR, len(builder.blocks))
    cached_patches = builder.allocate(VECTOR, CACHE_SIZE, PATCH_VECTORS)
    cached_jobs = builder.allocate(INT, CACHE_SIZE)  # the job that wrote each patch's corrections, plus 1
    cached_jobs.clear()
    for index in builder.parallel_loop():
        builder.emit_patch(index // positions_per_map, [positions[index, 0], positions[index, 1]])
        slot = _emit_hash(builder.patch) % CACHE_SIZE
        with builder.if_then(cached_jobs[slot].compare("ne", 0)):
            for block in range(PATCH_VECTORS):
                is_equal = builder.patch[block].compare("oeq", cached_patches[slot, block])
                cached_jobs[slot] = builder.call("i1", "vector.reduce.and", is_equal).select(cached_jobs[slot], 0)
        with builder.if_then(cached_jobs[slot].compare("eq", 0)):
            cached_jobs[slot] = index + 1
            for block in range(PATCH_VECTORS):
                cached_patches[slot, block] = builder.patch[block]
            builder.emit_patch_features(features)
            builder.emit_corrections(features, motion_features, corrections.get_subarray(index))
        for move in builder.loop(MOVE_COUNT):
            for axis in range(2):
                corrections[index, move, axis] = corrections[cached_jobs[slot] - 1, move, axis]
    return Kernel(builder, target)


def _emit_hash(patch: Array) -> Value:
    """A polynomial hash of the bits of `patch`."""
    builder = patch.pointer.builder
    words = Array(patch.pointer, INT, (0,))
    total = builder.allocate(INT, 1)
    total[0] = 0
    for index in builder.loop(math.ceil(PATCH_SIDE**2 / 2)):
        total[0] = total[0] * HASH_MULTIPLIER + words[index]
    return total[0]


def rollout(target: CpuTarget, view: View, actions: Tensor, *weights: Tensor) -> Tensor:
    """`KeypointModel.rollout` without gradients. `actions` [n, action_size] are one step, and give latents [n, 7]."""
    *leading_shape, action_size = actions.shape
    count, sample_count, horizon = leading_shape if len(leading_shape) > 1 else (*leading_shape, 1, 1)
    *_, height, width = view.scene.shape
    latents = actions.new_empty(*leading_shape, LATENT_SIZE)
    kernel = compile_rollout_kernel(target, weights[0].shape[0])
    tensors = view.code, latents, actions
    arguments: tuple[Tensor | int, ...] = (view.scene, width, height, *tensors, sample_count, horizon, action_size)
    kernel(*weights, *arguments, job_count=count * sample_count, chunk_size=max(1, STEPS_PER_CHUNK // horizon))
    return latents


def correct_moves(
    target: CpuTarget, free_space: Tensor, positions: Tensor, velocities: Tensor, commands: Tensor, *weights: Tensor
) -> Tensor:
    """`PatchPredictor.correct_moves` without gradients."""
    count, positions_per_map, _ = positions.shape
    height, width = free_space.shape[2:]
    corrections = positions.new_empty(count, positions_per_map, MOVE_COUNT, 2)
    kernel = compile_move_kernel(target, weights[0].shape[0])
    arguments: tuple[Tensor | int, ...] = (
        *weights,
        free_space,
        width,
        height,
        positions,
        velocities,
        commands,
        corrections,
    )
    chunk_size = max(1, STEPS_PER_CHUNK // MOVE_COUNT)
    kernel(*arguments, positions_per_map, job_count=count * positions_per_map, chunk_size=chunk_size)
    return corrections
