"""Dispatch between a model's methods and the fused kernels. Planning and training run models through this module.

The model's methods define the result. A function here uses a kernel only if the kernel's guard admits the model
(`kernel_guards`) and the inputs are plain float32 tensors of the kernel's shapes; otherwise it calls the model.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import cast

import torch
from torch import Tensor

from engine.devices import OPTIMIZATIONS_ENABLED, enable_autocast, has_bfloat16
from engine.models import spatial_guards, vector_guards
from engine.models.base import StateUpdate, View, WorldModel
from engine.models.heat_diffusion import BORDER_WEIGHTS
from engine.models.kernel_guards import KernelGuard
from engine.models.kernel_validation import GpuKernelOutput, has_used_gpu_kernel, is_gpu_kernel_validated
from engine.models.kernels import diffusion_cpu, encoder_cpu, locator_cpu, rollout_cpu, vector_cpu, vector_training
from engine.models.kernels.convolution_cpu import MAP_SHAPE
from engine.models.kernels.jit import get_cpu_targets
from engine.models.keypoint import dispatch as keypoint_dispatch
from engine.models.keypoint.mixture import get_experts
from engine.models.keypoint.model import KeypointModel
from engine.models.spatial import SpatialModel
from engine.models.vector import VectorModel
from engine.module_snapshot import ModuleSnapshot, TensorSnapshot, has_custom_code, is_plain_tensor

MAX_UNPADDED_BATCH_SIZE = 4


def rollout_latents(model: WorldModel, view: View, actions: Tensor) -> Tensor:
    """`model.rollout(view, actions)` as float32, by the fastest path. Gradients flow if they are enabled."""
    if isinstance(model, KeypointModel):
        return keypoint_dispatch.rollout_latents(model, view, actions).float()
    needs_gradients = torch.is_grad_enabled()
    weights = spatial_guards.ROLLOUT.get_weights(model)
    if weights and _fits_spatial_rollout(view, actions, weights[0].device):
        if actions.is_cpu:
            rollout = rollout_cpu.Rollout.apply if needs_gradients else rollout_cpu.rollout
            return rollout(get_cpu_targets()[0], *view, actions, *weights)
        if _has_gpu_kernel(weights, "latents") and (not needs_gradients or _has_gpu_kernel(weights, "gradients")):
            from engine.models.kernels import rollout_gpu

            rollout = rollout_gpu.Rollout.apply if needs_gradients else rollout_gpu.rollout
            return rollout(*view, actions, *weights)
    vector_guard = vector_guards.TRAINING_ROLLOUT if needs_gradients else vector_guards.ROLLOUT
    weights = vector_guard.get_weights(model)
    if weights and _fits_vector_rollout(view, actions, weights):
        if needs_gradients:
            target = get_cpu_targets()[0] if actions.is_cpu else None
            return vector_training.rollout(target, view.code, actions, *weights)
        return vector_cpu.rollout(get_cpu_targets()[0], view.code, actions, *weights)

    batch_size = len(actions)
    if not needs_gradients and _should_pad_batch(model, view, actions):
        # On a CPU, each batch size builds new convolution primitives. Padding leaves few sizes: 6, 8, 12, 16, 24, ...
        padded_size = batch_size + -batch_size % 2 ** (batch_size.bit_length() - 2)
        rows = torch.arange(padded_size).clamp(max=batch_size - 1)
        view = view.select(rows)
        actions = actions[rows]
    with _enable_training_autocast(model) if needs_gradients else enable_autocast(actions.device):
        return model.rollout(view, actions)[:batch_size].float()


def encode_observations(model: WorldModel, observations: Tensor) -> View:
    """`model.encode(observations)`, by the fastest path. It may use bfloat16 only if gradients are enabled."""
    if isinstance(model, KeypointModel):
        return keypoint_dispatch.encode_observations(model, observations)
    if view := _run_encoder_kernel(spatial_guards.ENCODER, model, observations):
        return view
    if view := _run_encoder_kernel(spatial_guards.DIFFUSING_ENCODER, model, observations):
        conductance = cast(SpatialModel, model).diffusion.conductance(view.scene)
        latents = diffusion_cpu.diffuse_second_channel(get_cpu_targets()[0], view.code[:, None], conductance)
        return View(latents[:, 0], view.scene)
    weights = vector_guards.ENCODER.get_weights(model) if torch.is_grad_enabled() else None
    if (
        weights
        and _is_kernel_input(observations, 2, (weights[0].shape[1],) * 2)
        and not _needs_gradient(observations, weights[0])
    ):
        latents = vector_training.encode(get_cpu_targets()[0], cast(VectorModel, model).encoder, observations).float()
        return View(latents, latents[:, :0])
    with _enable_training_autocast(model) if torch.is_grad_enabled() else nullcontext():
        return model.encode(observations)


def initialize_state(model: WorldModel, encoded: View, goal: View) -> View:
    """`model.initialize_state(encoded, goal)`, by the fastest path."""
    if isinstance(model, KeypointModel):
        return keypoint_dispatch.initialize_state(model, encoded, goal)
    return model.initialize_state(encoded, goal)


def encode_cells(model: SpatialModel, observations: Tensor) -> View:
    """`model.encode_cells(observations)` of a model that diffuses in its encoder, by the fastest path."""
    view = _run_encoder_kernel(spatial_guards.DIFFUSING_ENCODER, model, observations)
    return view or model.encode_cells(observations)


def diffuse_latents(model: SpatialModel, latents: Tensor, conductance: Tensor) -> Tensor:
    """`model.diffuse(latents, conductance)`, by the fastest path."""
    if _is_kernel_input(latents, 2, MAP_SHAPE) and spatial_guards.DIFFUSING_ENCODER.get_weights(model):
        return diffusion_cpu.diffuse_second_channel(get_cpu_targets()[0], latents, conductance)
    return model.diffuse(latents, conductance)


def _run_encoder_kernel(guard: KernelGuard, model: WorldModel, observations: Tensor) -> View | None:
    is_input_supported = _is_kernel_input(observations, -2, (encoder_cpu.IMAGE_SIDE,) * 2) and observations.dim() == 4
    weights = guard.get_weights(model) if is_input_supported and not _needs_gradient(observations) else None
    if not weights or observations.shape[1] != weights[0].shape[1]:
        return None
    encode = encoder_cpu.Encode.apply if torch.is_grad_enabled() else encoder_cpu.encode
    return View(*encode(get_cpu_targets()[0], observations, *weights))


def advance_state(
    model: WorldModel, previous: View, context_latents: Tensor, actions: Tensor, observations: Tensor
) -> StateUpdate:
    """Take in the `observations` that `actions` [n, action_size] led to from `previous`, by the fastest path.

    `context_latents` [n, *latent] are those that were observed together with the context of `previous`.
    """
    if update := keypoint_dispatch.run_step_kernels(model, previous, actions, observations):
        return update
    encoded = encode_observations(model, observations)
    predicted = rollout_latents(model, previous, actions[:, None, None])[:, 0, 0]
    errors = model.compute_prediction_error(predicted, encoded)
    view = model.update_state(previous, actions, predicted, encoded)
    has_context_changed = model.detect_context_change(View(context_latents, previous.scene), view)
    return StateUpdate(view, predicted, errors, has_context_changed)


def predict_positions(model: WorldModel, latents: Tensor) -> Tensor:
    """`model.locator(latents)`, by the fastest path."""
    weights = spatial_guards.LOCATOR.get_weights(model) if _is_kernel_input(latents, -3, MAP_SHAPE) else None
    if weights and not _needs_gradient(latents, *weights):
        return locator_cpu.predict_positions(get_cpu_targets()[0], latents, *weights)
    return model.locator(latents)


def get_smoothing_fn(model: WorldModel, context: Tensor) -> Callable[[Tensor], Tensor]:
    """`model.get_smoothing_fn(context)`, by the fastest path."""
    if not (_is_kernel_input(context, 1, MAP_SHAPE) and spatial_guards.SMOOTHING.get_weights(model)):
        return model.get_smoothing_fn(context)
    diffusion = cast(SpatialModel, model).diffusion
    conductance = diffusion.conductance(context.detach())
    rim = diffusion.rim.clone()

    def smooth(latents: Tensor) -> Tensor:
        if _is_kernel_input(latents, 2, MAP_SHAPE) and len(latents) == len(context):
            return diffusion_cpu.Diffuse.apply(get_cpu_targets()[0], conductance, latents.detach() * rim)
        return model.get_smoothing_fn(context)(latents)

    return smooth


class LatentDistance:
    """The L2 distance between smoothed latents, in one `context` [1, *context]. It follows changes to `model`."""

    def __init__(self, model: WorldModel, context: Tensor) -> None:
        self.model = model
        self._context = context.detach().clone()
        self._smoothing = _Smoothing(model, self._context)
        self._captured_smoothings: set[_Smoothing] = set()

    def compute_distances(self, latents: Tensor, goals: Tensor) -> Tensor:
        """The distances [n, samples, steps] from `latents` [n, samples, steps, *latent] to `goals` [n, *latent]."""
        smoothing = self._get_smoothing()
        if (
            smoothing.conductance is not None
            and _is_kernel_input(latents, 3, MAP_SHAPE)
            and _is_kernel_input(goals, 0, (len(latents), *MAP_SHAPE))
        ):
            return diffusion_cpu.compute_distances(
                get_cpu_targets()[0], smoothing.conductance, BORDER_WEIGHTS, latents, goals
            )
        differences = (latents - goals[:, None, None]).flatten(0, 2)
        with enable_autocast(latents.device):
            smoothed = smoothing.smooth(differences[None])[0]
        dtype = torch.promote_types(smoothed.dtype, torch.float32)
        return torch.linalg.vector_norm(smoothed.flatten(1), dim=1, dtype=dtype).float().view(latents.shape[:3])

    def rollout_distances(self, view: View, actions: Tensor, goals: Tensor) -> Tensor:
        """`compute_distances` of the rollout of `actions`. On a GPU, the latents are never written to memory."""
        weights = spatial_guards.ROLLOUT.get_weights(self.model) if actions.is_cuda else None
        if (
            weights
            and _fits_spatial_rollout(view, actions, weights[0].device)
            and _is_kernel_input(goals, 0, (len(actions), *MAP_SHAPE), actions.device)
            and (matrix := self._get_smoothing().matrix) is not None
            and _has_gpu_kernel(weights, "distances")
        ):
            from engine.models.kernels import rollout_gpu

            return rollout_gpu.rollout_distances(goals, matrix, *view, actions, *weights)
        return self.compute_distances(rollout_latents(self.model, view, actions), goals)

    def __reduce__(self) -> tuple[type, tuple[WorldModel, Tensor]]:
        return type(self), (self.model, self._context)  # a copy precomputes its own smoothing

    def _get_smoothing(self) -> "_Smoothing":
        smoothing = self._smoothing if self._smoothing.is_current() else _Smoothing(self.model, self._context)
        if self._context.is_cuda and torch.cuda.is_current_stream_capturing():
            self._captured_smoothings.add(smoothing)  # the graph reads its tensors, so they must not be freed
        else:
            self._smoothing = smoothing
        return smoothing


class _Smoothing:
    """What a model's smoothing in one `context` precomputes, in the form that each path reads."""

    @torch.no_grad()
    def __init__(self, model: WorldModel, context: Tensor) -> None:
        self._is_optimized = OPTIMIZATIONS_ENABLED.get()
        self.conductance: Tensor | None = None  # for the CPU kernel
        self.matrix: Tensor | None = None  # for the GPU kernel
        if _is_kernel_input(context, 0, (1, *MAP_SHAPE)) and spatial_guards.DISTANCES.get_weights(model):
            self.conductance = cast(SpatialModel, model).diffusion.conductance(context)
            self.smooth: Callable[[Tensor], Tensor] = lambda latents: model.get_smoothing_fn(context)(latents)
        else:
            self.smooth = model.get_smoothing_fn(context)

        method = type(model).get_smoothing_fn
        child_names = {WorldModel.get_smoothing_fn: (), SpatialModel.get_smoothing_fn: ("diffusion",)}.get(method)
        self._module_snapshot = ModuleSnapshot(model, child_names, ("get_smoothing_fn",))
        self._weight_snapshot = TensorSnapshot(self._module_snapshot.tensors)
        is_diffusion = (
            type(model) is SpatialModel and method is not WorldModel.get_smoothing_fn and not model.diffuses_in_encoder
        )
        if context.is_cuda and is_diffusion and not self._module_snapshot.has_custom_code:
            matrix = cast(SpatialModel, model).diffusion(context)
            if _is_kernel_input(matrix, 0, (1, diffusion_cpu.CELL_COUNT, diffusion_cpu.CELL_COUNT), context.device):
                self.matrix = matrix[0].bfloat16()

    def is_current(self) -> bool:
        return (
            self._is_optimized == OPTIMIZATIONS_ENABLED.get()
            and not self._module_snapshot.has_custom_code
            and self._module_snapshot.is_current()
            and self._weight_snapshot.is_current()
        )


def get_backend_name(model: WorldModel) -> str:
    """The path that `rollout_latents` takes for `model` in planning, as results record it."""
    if isinstance(model, KeypointModel):
        return keypoint_dispatch.get_backend_name(get_experts(model)[-1])
    weights = spatial_guards.ROLLOUT.get_weights(model) or vector_guards.ROLLOUT.get_weights(model)
    if weights and weights[0].is_cpu:
        return f"fused {get_cpu_targets()[0].name}"
    if weights and has_used_gpu_kernel(weights[0].device, len(weights[0])):
        return "fused Triton bfloat16"
    dtype = next((weight.dtype for weight in model.parameters()), torch.float32)
    if dtype != torch.float64 and OPTIMIZATIONS_ENABLED.get() and has_bfloat16(model.device):
        dtype = torch.bfloat16  # autocast leaves float64 as it is
    return f"eager {str(dtype).removeprefix('torch.')}"


def _enable_training_autocast(model: WorldModel) -> AbstractContextManager[None]:
    """The vector model's batches are so small that the casts would cost more than they save."""
    return nullcontext() if type(model) is VectorModel else enable_autocast(model.device)


def _should_pad_batch(model: WorldModel, view: View, actions: Tensor) -> bool:
    """Custom code must not see the padding: a hook may record the batch, or compute statistics over it."""
    return (
        actions.is_cpu
        and view.code.dim() > 2
        and MAX_UNPADDED_BATCH_SIZE < len(actions) == len(view.code) == len(view.scene)
        and not has_custom_code(model)
    )


def _has_gpu_kernel(weights: Sequence[Tensor], output: GpuKernelOutput) -> bool:
    device = weights[0].device
    return has_bfloat16(device) and is_gpu_kernel_validated(device, len(weights[0]), output)


def _needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _is_kernel_input(
    tensor: Tensor, start_dim: int, shape: tuple[int, ...], device: torch.device | None = None
) -> bool:
    """Whether `tensor` is plain float32 memory on `device` (by default the CPU) with `shape` from `start_dim` on.

    A kernel reads raw memory. Any other input goes to the module, which may reject it.
    """
    return (
        is_plain_tensor(tensor)
        and tensor.dtype == torch.float32
        and (tensor.is_cpu if device is None else tensor.device == device)
        and tensor.shape[start_dim:] == shape
        and tensor.numel() > 0
    )


def _fits_spatial_rollout(view: View, actions: Tensor, device: torch.device) -> bool:
    if not _is_kernel_input(actions, 3, (rollout_cpu.ACTION_DIM,), device):
        return False
    batch_size = actions.shape[0]
    return (
        _is_kernel_input(view.code, 0, (batch_size, *MAP_SHAPE), device)
        and _is_kernel_input(view.scene, 1, MAP_SHAPE, device)
        and view.scene.shape[0] in (1, batch_size)
    )


def _fits_vector_rollout(view: View, actions: Tensor, weights: Sequence[Tensor]) -> bool:
    device = weights[0].device
    latent_dim = len(weights[-1])
    is_action_supported = _is_kernel_input(actions, 3, (weights[0].shape[1] - latent_dim,), device)
    return is_action_supported and _is_kernel_input(view.code, 0, (actions.shape[0], latent_dim), device)
