"""Dispatch between the keypoint model's methods and its CPU kernels, by the rules of `engine.models.dispatch`.

No path uses bfloat16, and only the kernels of training run while gradients are enabled.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from engine.models.base import StateUpdate, View, WorldModel
from engine.models.keypoint import guards
from engine.models.keypoint.kernels import predictor_cpu, state_cpu
from engine.models.keypoint.kernels.detector_training_cpu import HeatmapLogits
from engine.models.keypoint.kernels.predictor_training_cpu import PredictionLoss
from engine.models.keypoint.model import LATENT_SIZE, KeypointModel
from engine.module_snapshot import is_plain_tensor


def encode_observations(model: KeypointModel, observations: Tensor) -> View:
    """`model.encode(observations)`, by the fastest path."""
    weights = guards.ENCODER.get_weights(model) if are_kernel_inputs(observations) else None
    if weights and _fits_encoder_kernel(observations, weights, downsampling := int(model.downsampling)):
        return state_cpu.encode(guards.get_float32_target(), observations, downsampling, *weights)
    return model.encode(observations)


def detect_keypoints(model: KeypointModel, frames: Tensor) -> tuple[Tensor, Tensor]:
    """`model.detector.detect(frames)` of downsampled frames, by the fastest path."""
    weights = guards.ENCODER.get_weights(model) if are_kernel_inputs(frames) else None
    if weights and frames.dim() == 4 and frames.shape[1] == weights[0].shape[1]:
        return state_cpu.detect(guards.get_float32_target(), frames, *weights)
    return model.detector.detect(frames)


def compute_heatmaps(model: KeypointModel, frames: Tensor) -> Tensor:
    """`model.detector(frames)` of downsampled frames, by the fastest path. Gradients flow if they are enabled."""
    weights = guards.HEATMAP.get_weights(model) if _is_kernel_input(frames) and not frames.requires_grad else None
    if weights and frames.dim() == 4 and frames.shape[1] == weights[0].shape[1]:
        return HeatmapLogits.apply(guards.get_float32_target(), frames, *weights)
    return model.detector(frames)


def initialize_state(model: KeypointModel, encoded: View, goal: View) -> View:
    """`model.initialize_state(encoded, goal)`, by the fastest path."""
    weights = guards.INITIAL_STATE.get_weights(model) if _fit_state_kernel(encoded, goal) else None
    if weights:
        return state_cpu.initialize_state(guards.get_float32_target(), encoded, goal, *weights)
    return model.initialize_state(encoded, goal)


def run_step_kernels(model: WorldModel, previous: View, actions: Tensor, observations: Tensor) -> StateUpdate | None:
    """`engine.models.dispatch.advance_state`, or None if the kernels do not cover `model` or the inputs."""
    weights = guards.STEP.get_weights(model)
    if not weights or not are_kernel_inputs(*previous, actions, observations) or not _has_kernel_shapes(previous):
        return None
    downsampling = int(cast(KeypointModel, model).downsampling)
    if (
        _fits_encoder_kernel(observations, weights, downsampling)
        and previous.scene.shape == state_cpu.get_scene_shape(observations, downsampling)
        and actions.shape == (observations.shape[0], model.action_size)
    ):
        target = guards.get_float32_target()
        return state_cpu.advance_state(target, previous, actions, observations, downsampling, *weights)
    return None


def rollout_latents(model: KeypointModel, view: View, actions: Tensor) -> Tensor:
    """`model.rollout(view, actions)`, by the fastest path."""
    if (
        are_kernel_inputs(*view, actions)
        and _has_kernel_shapes(view)
        and (actions.shape[:1], actions.shape[3:]) == (view.code.shape[:1], (model.action_size,))
        and (weights := guards.ROLLOUT.get_weights(model))
    ):
        return predictor_cpu.rollout(guards.get_float32_target(), view, actions, *weights)
    return model.rollout(view, actions)


def correct_moves(
    model: KeypointModel, free_space: Tensor, positions: Tensor, velocities: Tensor, commands: Tensor
) -> Tensor:
    """`model.dynamics.correct_moves(...)`, by the fastest path."""
    inputs = (free_space, positions, velocities, commands)
    if (
        are_kernel_inputs(*inputs)
        and free_space.shape[:-2] == (positions.shape[0], 1)
        and positions.shape[2:] == (2,)
        and velocities.shape == commands.shape == (predictor_cpu.MOVE_COUNT, 2)
        and (weights := guards.MOVES.get_weights(model))
    ):
        return predictor_cpu.correct_moves(guards.get_float32_target(), *inputs, *weights)
    return model.dynamics.correct_moves(*inputs)


def compute_prediction_loss(model: KeypointModel, *batch: Tensor) -> Tensor:
    """`model.dynamics.compute_loss(*batch)` for transforms of `get_dihedral_matrices`, by the fastest path."""
    free_space, states, actions, targets, transforms = batch
    count, horizon = actions.shape[:2]
    shapes = [tensor.shape for tensor in (states, actions, targets, transforms)]
    if (
        all(_is_kernel_input(tensor) and not tensor.requires_grad for tensor in batch)
        and free_space.shape[:-2] == (count, 1)
        and shapes == [(count, 4), (count, horizon, model.action_size), (count, horizon, 2), (count, 2, 2)]
        and (weights := guards.PREDICTION_LOSS.get_weights(model))
    ):
        return PredictionLoss.apply(guards.get_float32_target(), batch, *weights)
    return model.dynamics.compute_loss(*batch)


def get_backend_name(model: KeypointModel) -> str:
    """The path that `rollout_latents` takes for `model` in planning, as results record it."""
    if guards.ROLLOUT.get_weights(model):
        return f"fused {guards.get_float32_target().name}"
    return f"eager {str(next(model.parameters()).dtype).removeprefix('torch.')}"


def are_kernel_inputs(*tensors: Tensor) -> bool:
    """Whether gradients are off and `tensors` are plain float32 memory on the CPU, which a kernel can read."""
    return not torch.is_grad_enabled() and all(map(_is_kernel_input, tensors))


def _is_kernel_input(tensor: Tensor) -> bool:
    return is_plain_tensor(tensor) and tensor.dtype == torch.float32 and tensor.is_cpu and tensor.numel() > 0


def _fits_encoder_kernel(observations: Tensor, weights: Sequence[Tensor], downsampling: int) -> bool:
    """Novelty is measured on blocks of 2×2 model pixels, so the map must have that size."""
    shape = observations.shape
    return len(shape) == 4 and shape[1] == weights[0].shape[1] and 1 <= downsampling < min(shape[2:])


def _fit_state_kernel(encoded: View, other: View) -> bool:
    return (
        are_kernel_inputs(*encoded, *other)
        and _has_kernel_shapes(encoded)
        and (other.code.shape, other.scene.shape) == (encoded.code.shape, encoded.scene.shape)
    )


def _has_kernel_shapes(view: View) -> bool:
    scene_shape = view.scene.shape
    return len(scene_shape) == 4 and scene_shape[1] == 2 and view.code.shape == (scene_shape[0], LATENT_SIZE)
