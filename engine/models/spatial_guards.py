"""The conditions under which the spatial model's kernels may run. `kernel_guards` describes the mechanism."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from engine.models.base import Halve, View
from engine.models.heat_diffusion import BORDER_WEIGHTS, HeatDiffusion, make_border_map
from engine.models.kernel_guards import (
    KernelGuard,
    KernelMatch,
    describe_reference,
    get_linear_sizes,
    match_layers,
    sample_normal,
)
from engine.models.kernel_validation import compute_relative_error
from engine.models.kernels import (
    diffusion_cpu,
    encoder_cpu,
    locator_cpu,
    rollout_cpu,
)
from engine.models.kernels.convolution_cpu import MAP_CHANNELS, MAP_SHAPE
from engine.models.kernels.jit import CpuTarget
from engine.models.locator import MapLocator
from engine.models.spatial import SpatialModel


def _match_predictor(model: SpatialModel) -> KernelMatch | None:
    hidden_dim = get_linear_sizes(model.steer)[1] // 2
    if hidden_dim not in rollout_cpu.HIDDEN_DIMS:
        return None
    references = [
        describe_reference(nn.Conv2d, MAP_CHANNELS, hidden_dim, 3, padding=1),
        describe_reference(nn.Conv2d, MAP_CHANNELS, hidden_dim, 3, padding=1, bias=False),
        describe_reference(nn.Linear, rollout_cpu.ACTION_DIM, 2 * hidden_dim, bias=False),
        describe_reference(nn.Conv2d, hidden_dim, hidden_dim, 1),
        describe_reference(nn.Conv2d, hidden_dim, MAP_CHANNELS, 3, padding=1, bias=False),
    ]
    weights = match_layers([model.context, model.gather, model.steer, model.mix, model.scatter], references)
    return KernelMatch(weights) if weights else None


def _match_encoder(model: SpatialModel) -> KernelMatch | None:
    return None if model.diffuses_in_encoder else _match_cell_encoder(model)


def _match_diffusing_encoder(model: SpatialModel) -> KernelMatch | None:
    encoder = _match_cell_encoder(model)
    diffusion = _match_diffusion(model, ())
    if not (model.diffuses_in_encoder and encoder and diffusion):
        return None
    return KernelMatch(encoder.weights, encoder.constants + diffusion.constants)


def _match_cell_encoder(model: SpatialModel) -> KernelMatch | None:
    channel_count, hidden_dim = get_linear_sizes(model.look)
    if type(model.halve) is not Halve or channel_count not in encoder_cpu.INPUT_CHANNEL_COUNTS:
        return None
    references = [
        describe_reference(nn.Linear, channel_count, hidden_dim),
        describe_reference(nn.Linear, hidden_dim, encoder_cpu.OUTPUT_CHANNELS),
    ]
    weights = match_layers([model.look, model.sort], references)
    return KernelMatch(weights, ((model.halve.taps, encoder_cpu.make_blur_matrix()),)) if weights else None


def _match_locator(model: SpatialModel) -> KernelMatch | None:
    locator = model.locator
    if type(locator) is not MapLocator:
        return None
    weights = (locator.salience, locator.threshold, locator.axes, locator.moments)
    expected_shapes = [(MAP_CHANNELS,), (), (2, 2), (diffusion_cpu.CELL_COUNT, locator_cpu.MOMENT_COUNT)]
    return KernelMatch(weights) if [getattr(weight, "shape", None) for weight in weights] == expected_shapes else None


def _match_smoothing(model: SpatialModel) -> KernelMatch | None:
    return None if model.diffuses_in_encoder else _match_diffusion(model, BORDER_WEIGHTS)


def _match_diffusion(model: SpatialModel, border_weights: diffusion_cpu.RimWeights) -> KernelMatch | None:
    """The kernel takes none of these weights: the module itself computes the conductances from them."""
    diffusion = model.diffusion
    if type(diffusion) is not HeatDiffusion:
        return None
    layers = list(diffusion.children())
    weights = match_layers(layers, [describe_reference(nn.Linear, *get_linear_sizes(layer)) for layer in layers])
    constants = (
        (diffusion.rim, make_border_map(border_weights, MAP_SHAPE[-1])),
        (diffusion.ends, diffusion_cpu.make_edge_endpoints()),
    )
    return KernelMatch(weights, constants) if weights else None


def _compute_rollout_error(
    model: SpatialModel, weights: Sequence[Tensor], target: CpuTarget, generator: torch.Generator
) -> float:
    view = View(*sample_normal(generator, 2, 1, *MAP_SHAPE))
    actions = sample_normal(generator, 1, 1, 2, rollout_cpu.ACTION_DIM)
    actual = rollout_cpu.rollout(target, *view, actions, *weights)
    return compute_relative_error(actual - view.code, model.rollout(view, actions) - view.code)


def _compute_encoder_error(
    model: SpatialModel, weights: Sequence[Tensor], target: CpuTarget, generator: torch.Generator
) -> float:
    observations = sample_normal(generator, 1, weights[0].shape[1], encoder_cpu.IMAGE_SIDE, encoder_cpu.IMAGE_SIDE)
    actual = encoder_cpu.encode(target, observations, *weights)
    return compute_relative_error(torch.cat(actual), torch.cat(model.encode(observations)))


def _compute_diffusing_encoder_error(
    model: SpatialModel, weights: Sequence[Tensor], target: CpuTarget, generator: torch.Generator
) -> float:
    observations = sample_normal(generator, 1, weights[0].shape[1], encoder_cpu.IMAGE_SIDE, encoder_cpu.IMAGE_SIDE)
    latents, context = encoder_cpu.encode(target, observations, *weights)
    conductance = model.diffusion.conductance(context)
    actual = diffusion_cpu.diffuse_second_channel(target, latents[:, None], conductance)[:, 0]
    return compute_relative_error(torch.cat([actual, context]), torch.cat(model.encode(observations)))


def _compute_locator_error(
    model: SpatialModel, weights: Sequence[Tensor], target: CpuTarget, generator: torch.Generator
) -> float:
    latents = 10 * sample_normal(generator, 4, *MAP_SHAPE)  # large enough to exceed the threshold
    return compute_relative_error(locator_cpu.predict_positions(target, latents, *weights), model.locator(latents))


def _compute_smoothing_error(
    model: SpatialModel, weights: Sequence[Tensor], target: CpuTarget, generator: torch.Generator
) -> float:
    context = sample_normal(generator, 1, *MAP_SHAPE)
    latents = sample_normal(generator, 1, 1, *MAP_SHAPE)
    actual = diffusion_cpu.Diffuse.apply(target, model.diffusion.conductance(context), latents * model.diffusion.rim)
    return compute_relative_error(actual, model.get_smoothing_fn(context)(latents))


def _compute_distance_error(
    model: SpatialModel, weights: Sequence[Tensor], target: CpuTarget, generator: torch.Generator
) -> float:
    context, goal = sample_normal(generator, 2, 1, *MAP_SHAPE)
    latents = sample_normal(generator, 1, 4, *MAP_SHAPE)
    actual = diffusion_cpu.compute_distances(
        target, model.diffusion.conductance(context), BORDER_WEIGHTS, latents, goal
    )
    return compute_relative_error(actual, model.get_smoothing_fn(context)(latents - goal).flatten(2).norm(dim=2))


ROLLOUT = KernelGuard(
    "the spatial rollout",
    SpatialModel,
    ("rollout",),
    ("context", "gather", "steer", "mix", "scatter"),
    _match_predictor,
    _compute_rollout_error,
    supports_cuda=True,
)
ENCODER = KernelGuard(
    "the encoder", SpatialModel, ("encode",), ("halve", "look", "sort"), _match_encoder, _compute_encoder_error
)
DIFFUSING_ENCODER = KernelGuard(
    "the diffusing encoder",
    SpatialModel,
    ("encode",),
    ("halve", "look", "sort", "diffusion"),
    _match_diffusing_encoder,
    _compute_diffusing_encoder_error,
)
LOCATOR = KernelGuard("the locator", SpatialModel, (), ("locator",), _match_locator, _compute_locator_error)
SMOOTHING = KernelGuard(
    "smoothing", SpatialModel, ("get_smoothing_fn",), ("diffusion",), _match_smoothing, _compute_smoothing_error
)
DISTANCES = KernelGuard(
    "latent distances", SpatialModel, ("get_smoothing_fn",), ("diffusion",), _match_smoothing, _compute_distance_error
)
