"""The conditions under which the keypoint model's CPU kernels may run. `kernel_guards` describes the mechanism."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor, nn

from engine.models.base import View
from engine.models.kernel_guards import KernelGuard, KernelMatch, describe_reference, get_linear_sizes, match_layers
from engine.models.kernel_validation import compute_relative_error
from engine.models.kernels.jit import AVX512, CpuTarget, get_cpu_targets
from engine.models.keypoint import detector, scene
from engine.models.keypoint.kernels import predictor_cpu, state_cpu
from engine.models.keypoint.kernels.detector_training_cpu import HeatmapLogits
from engine.models.keypoint.kernels.predictor_builder import HIDDEN_DIMS
from engine.models.keypoint.kernels.predictor_training_cpu import PredictionLoss
from engine.models.keypoint.model import FREE_SPACE, LATENT_SIZE, STATE, KeypointModel
from engine.models.keypoint.motion import FreeMotion
from engine.models.keypoint.predictor import PATCH_SIDE, PatchPredictor, make_unit_offsets
from engine.models.keypoint.sampling import get_dihedral_matrices

PROBE_MAP_SHAPE = (9, 19)
PROBE_DOWNSAMPLING = 2
PROBE_FOOTPRINT_OFFSET = -5  # a footprint of random logarithms near 0 would block every pixel

type TensorShapes = dict[str, tuple[int, ...]]


@cache
def get_float32_target() -> CpuTarget:
    """Positions need more precision than bfloat16 has."""
    return get_cpu_targets()[0] if get_cpu_targets()[0].pack_size == 1 else AVX512


def _match_tensors(module: nn.Module, module_class: type[nn.Module], shapes: TensorShapes) -> list[Tensor] | None:
    """The tensors that `shapes` names, if `module` is of `module_class` and they have those shapes."""
    if type(module) is not module_class:
        return None
    tensors = {name: getattr(module, name, None) for name in shapes}
    matches = [
        tensor for name, tensor in tensors.items() if isinstance(tensor, Tensor) and tensor.shape == shapes[name]
    ]
    return matches if len(matches) == len(shapes) else None


def _join_matches(*parts: Sequence[Tensor] | None) -> KernelMatch | None:
    return KernelMatch(tuple(tensor for part in parts for tensor in part or ())) if all(parts) else None


def _match_footprint(model: KeypointModel) -> list[Tensor] | None:
    side = 2 * scene.KERNEL_RADIUS + 1
    return _match_tensors(model.scene_encoder, scene.SceneEncoder, {"footprint": (1, 2, side, side)})


def _match_standardization(module: nn.Module, channel_count: int) -> list[Tensor] | None:
    return _match_tensors(module, detector.Standardize, {"mean": (channel_count, 1, 1), "std": ()})


def _match_detector(model: KeypointModel) -> KernelMatch | None:
    network = model.detector
    if type(network) is not detector.KeypointDetector:
        return None
    channel_count = getattr(network.color_layer, "in_channels", 0)
    if channel_count not in state_cpu.CHANNEL_COUNTS:
        return None
    references = [
        describe_reference(nn.Conv2d, channel_count, detector.HIDDEN_CHANNELS, 3),
        describe_reference(nn.Conv2d, detector.HIDDEN_CHANNELS, detector.HIDDEN_CHANNELS, 3, dilation=2),
        describe_reference(nn.Linear, detector.HIDDEN_CHANNELS, 1, bias=False),
    ]
    return _join_matches(
        match_layers([network.color_layer, network.shape_layer, network.output_layer], references),
        _match_standardization(network.standardize, channel_count),
        _match_tensors(network, detector.KeypointDetector, {"agent_radius": (), "min_peak_logit": ()}),
    )


def _match_encoder(model: KeypointModel) -> KernelMatch | None:
    classifier = model.scene_encoder
    detector_match = _match_detector(model)
    if detector_match is None or type(classifier) is not scene.SceneEncoder:
        return None
    channel_count = model.detector.color_layer.in_channels
    references = [
        describe_reference(nn.Linear, channel_count, scene.HIDDEN_CHANNELS),
        describe_reference(nn.Linear, scene.HIDDEN_CHANNELS, 1),
    ]
    palette: TensorShapes = {"palette": (scene.PALETTE_SIZE, channel_count), "palette_tolerance": ()}
    return _join_matches(
        detector_match.weights,
        match_layers([classifier.hidden_layer, classifier.output_layer], references),
        _match_standardization(classifier.standardize, channel_count),
        _match_tensors(classifier, scene.SceneEncoder, palette),
        _match_footprint(model),
    )


def _match_merge(model: KeypointModel) -> KernelMatch | None:
    scalars: TensorShapes = dict.fromkeys(("momentum", "velocity_gain", "speed", "error_scale"), ())
    return _join_matches(
        _match_footprint(model),
        _match_tensors(model.detector, detector.KeypointDetector, {"agent_radius": ()}),
        _match_tensors(model.dynamics.motion, FreeMotion, scalars),
    )


def _match_predictor(model: KeypointModel) -> KernelMatch | None:
    dynamics = model.dynamics
    if type(dynamics) is not PatchPredictor:
        return None
    hidden_dim = get_linear_sizes(dynamics.hidden_layer)[0]
    if hidden_dim not in HIDDEN_DIMS:
        return None
    layers = [dynamics.patch_layer, dynamics.motion_layer, dynamics.hidden_layer, dynamics.output_layer]
    references = [
        describe_reference(nn.Linear, PATCH_SIDE**2, hidden_dim),
        describe_reference(nn.Linear, STATE.stop, hidden_dim, bias=False),
        describe_reference(nn.Linear, hidden_dim, hidden_dim),
        describe_reference(nn.Linear, hidden_dim, STATE.stop),
    ]
    matrix = (model.action_size, 2)
    shapes = {"speed": (), "momentum": (), "action_to_move": matrix, "action_to_velocity": matrix, "drift": (2,)}
    match = _join_matches(match_layers(layers, references), _match_tensors(dynamics.motion, FreeMotion, shapes))
    return match and match._replace(constants=((dynamics.unit_offsets, make_unit_offsets()),))


def _match_step(model: KeypointModel) -> KernelMatch | None:
    encoder, merge, predictor = _match_encoder(model), _match_merge(model), _match_predictor(model)
    if encoder and merge and predictor:
        return predictor._replace(weights=encoder.weights + merge.weights + predictor.weights)
    return None


def _sample_uniform(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")


def _sample_view(generator: torch.Generator) -> View:
    return View(8 * _sample_uniform(generator, 2, LATENT_SIZE), _sample_uniform(generator, 2, 2, *PROBE_MAP_SHAPE))


def _prepare_encoder_probe(model: KeypointModel, weights: Sequence[Tensor], generator: torch.Generator) -> Tensor:
    """Give `model` a downsampling and a footprint that leaves free space. Returns two random frames."""
    model.register_buffer("downsampling", torch.tensor(PROBE_DOWNSAMPLING))
    model.scene_encoder.footprint.add_(PROBE_FOOTPRINT_OFFSET)
    return _sample_uniform(generator, 2, weights[0].shape[1], *PROBE_MAP_SHAPE)


def _amplify_dynamics(model: KeypointModel) -> None:
    """Make the momentum and the corrections large enough to show beside the free motion."""
    model.dynamics.motion.momentum.fill_(0.5)
    model.dynamics.output_layer.weight.mul_(20)


def _compute_view_error(actual: View, expected: View) -> float:
    return compute_relative_error(actual.code, expected.code) + compute_relative_error(actual.scene, expected.scene)


def _compute_encoder_error(
    model: KeypointModel, weights: Sequence[Tensor], _: CpuTarget, generator: torch.Generator
) -> float:
    frames = _prepare_encoder_probe(model, weights, generator)
    actual = state_cpu.encode(get_float32_target(), frames, PROBE_DOWNSAMPLING, *weights)
    return _compute_view_error(actual, model.encode(frames))


def _compute_initial_state_error(
    model: KeypointModel, weights: Sequence[Tensor], _: CpuTarget, generator: torch.Generator
) -> float:
    model.scene_encoder.footprint.add_(PROBE_FOOTPRINT_OFFSET)
    encoded, goal = (_sample_view(generator) for _ in range(2))
    goal.code[0] = encoded.code[0] + 1  # the agents of the two frames overlap
    actual = state_cpu.initialize_state(get_float32_target(), encoded, goal, *weights)
    return _compute_view_error(actual, model.initialize_state(encoded, goal))


def _compute_step_error(
    model: KeypointModel, weights: Sequence[Tensor], _: CpuTarget, generator: torch.Generator
) -> float:
    frames = _prepare_encoder_probe(model, weights, generator)
    _amplify_dynamics(model)
    encoded = model.encode(frames)
    previous = View(encoded.code + _sample_uniform(generator, *encoded.code.shape), encoded.scene.clone())
    previous.scene[0, FREE_SPACE] += 1  # the scene changes in one of the two rows
    actions = _sample_uniform(generator, 2, model.action_size)
    actual = state_cpu.advance_state(get_float32_target(), previous, actions, frames, PROBE_DOWNSAMPLING, *weights)
    predicted = model.rollout(previous, actions[:, None, None])[:, 0, 0]
    view = model.update_state(previous, actions, predicted, encoded)
    return (
        _compute_view_error(actual.view, view)
        + compute_relative_error(actual.predicted_latents, predicted)
        + compute_relative_error(actual.prediction_errors, model.compute_prediction_error(predicted, encoded))
        + float((actual.has_context_changed != model.detect_context_change(previous, view)).sum())
    )


def _compute_rollout_error(
    model: KeypointModel, weights: Sequence[Tensor], _: CpuTarget, generator: torch.Generator
) -> float:
    _amplify_dynamics(model)
    view = _sample_view(generator)
    actions = _sample_uniform(generator, 2, 2, 2, model.action_size)
    actual = predictor_cpu.rollout(get_float32_target(), view, actions, *weights)
    return compute_relative_error(actual, model.rollout(view, actions))


def _compute_move_error(
    model: KeypointModel, weights: Sequence[Tensor], _: CpuTarget, generator: torch.Generator
) -> float:
    free_space = _sample_uniform(generator, 2, 1, *PROBE_MAP_SHAPE)
    inputs = (
        free_space,
        8 * _sample_uniform(generator, 2, 3, 2),
        *_sample_uniform(generator, 2, predictor_cpu.MOVE_COUNT, 2),
    )
    actual = predictor_cpu.correct_moves(get_float32_target(), *inputs, *weights)
    return compute_relative_error(actual, model.dynamics.correct_moves(*inputs))


def _compute_loss_error(
    model: KeypointModel, weights: Sequence[Tensor], _: CpuTarget, generator: torch.Generator
) -> float:
    _amplify_dynamics(model)
    shapes = (2, 1, *PROBE_MAP_SHAPE), (2, STATE.stop), (2, 2, model.action_size), (2, 2, 2)
    batch = (*(_sample_uniform(generator, *shape) for shape in shapes), get_dihedral_matrices()[5:7])
    run_kernel = partial(PredictionLoss.apply, get_float32_target(), batch, *weights)
    return _compute_gradient_error(model.dynamics, run_kernel, partial(model.dynamics.compute_loss, *batch))


def _compute_heatmap_error(
    model: KeypointModel, weights: Sequence[Tensor], _: CpuTarget, generator: torch.Generator
) -> float:
    frames = _sample_uniform(generator, 2, weights[0].shape[1], *PROBE_MAP_SHAPE)
    run_kernel = partial(HeatmapLogits.apply, get_float32_target(), frames, *weights)
    return _compute_gradient_error(model.detector, run_kernel, partial(model.detector, frames))


@torch.enable_grad()
def _compute_gradient_error(module: nn.Module, *functions: Callable[[], Tensor]) -> float:
    """The relative error between two `functions`, in the gradients of their squared outputs to `module`'s weights."""
    parameters = list(module.requires_grad_(True).parameters())
    gradients = (torch.autograd.grad(function().square().sum(), parameters) for function in functions)
    return compute_relative_error(*(torch.cat([tensor.flatten() for tensor in tensors]) for tensors in gradients))


ENCODER = KernelGuard(
    "the keypoint encoder",
    KeypointModel,
    ("encode",),
    ("detector", "scene_encoder"),
    _match_encoder,
    _compute_encoder_error,
    child_methods=("detect", "compute_novel_fraction", "compute_free_space"),
)
INITIAL_STATE = KernelGuard(
    "the initial keypoint state",
    KeypointModel,
    ("initialize_state",),
    ("detector", "scene_encoder", "dynamics"),
    _match_merge,
    _compute_initial_state_error,
    child_methods=("get_cover_radius", "compute_free_space"),
)
ROLLOUT = KernelGuard(
    "the keypoint rollout",
    KeypointModel,
    ("rollout",),
    ("dynamics",),
    _match_predictor,
    _compute_rollout_error,
    child_methods=("get_command", "get_next_velocity"),
)
MOVES = KernelGuard(
    "the keypoint moves",
    KeypointModel,
    (),
    ("dynamics",),
    _match_predictor,
    _compute_move_error,
    child_methods=("correct_moves",),
)
HEATMAP = KernelGuard(
    "the keypoint detector's gradients", KeypointModel, (), ("detector",), _match_detector, _compute_heatmap_error
)
PREDICTION_LOSS = KernelGuard(
    "the keypoint predictor's gradients",
    KeypointModel,
    (),
    ("dynamics",),
    _match_predictor,
    _compute_loss_error,
    child_methods=("compute_loss", *ROLLOUT.child_methods),
)
STEP = KernelGuard(
    "the keypoint step",
    KeypointModel,
    ("encode", "rollout", "update_state", "compute_prediction_error", "detect_context_change"),
    ("detector", "scene_encoder", "dynamics"),
    _match_step,
    _compute_step_error,
    child_methods=(*ENCODER.child_methods, *ROLLOUT.child_methods, "get_cover_radius", "correct_velocity"),
)
