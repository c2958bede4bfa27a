"""The JEPA objective: multi-step latent prediction, with VICReg or SIGReg against collapse."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss, normalize, relu

from engine.models.base import SequenceBatch, View, WorldModel
from engine.models.dispatch import diffuse_latents, encode_cells, encode_observations, get_smoothing_fn, rollout_latents
from engine.models.spatial import SpatialModel

FULL_WEIGHT_STEPS = 8  # of a rollout; the default loss weights are balanced against this many
SIGREG_PROJECTION_COUNT = 256
SIGREG_KNOT_COUNT = 17  # of the trapezoidal rule
SIGREG_MAX_FREQUENCY = 4.0  # the Gaussian weight is below 0.0004 from here on


@dataclass(frozen=True)
class Rollout:
    """The input of a plug-in loss. Latents are in units of the model's `latent_scale`."""

    codes: Tensor  # [groups, sequences, steps + 1, *latent]: the encoded latents
    imagined: Tensor  # [groups, sequences, steps, *latent]: open-loop predictions from each first observation
    pushes: Tensor  # [groups, sequences, steps, action_size]: the actions


type Loss = Callable[[Rollout], Tensor]


def compute_step_weights(horizon: int, device: torch.device) -> Tensor:
    """The weight [horizon] of each step's squared error, which after `FULL_WEIGHT_STEPS` falls as 1 / step².

    An unlearned wall gives an open-loop error that grows in proportion to the step. Unweighted, the late steps
    outweigh the regularizers, and the encoder lowers their error by dropping the axis across the wall.
    """
    return (FULL_WEIGHT_STEPS / torch.arange(1, horizon + 1, device=device)).clamp(max=1).square()


def compute_prediction_loss(predicted: Tensor, targets: Tensor) -> Tensor:
    """The MSE of latents [groups, sequences, steps, *latent], with each step weighted by `compute_step_weights`."""
    if predicted.shape[2] <= FULL_WEIGHT_STEPS:
        return mse_loss(predicted, targets)
    step_errors = (predicted - targets).square().flatten(3).mean((0, 1, 3))
    return (step_errors * compute_step_weights(len(step_errors), predicted.device)).mean()


def compute_std(latents: Tensor) -> Tensor:
    """The standard deviation [groups, channels] within each group of `latents` [groups, n, channels, *cells]."""
    deviations = latents - latents.mean(1, keepdim=True)
    return (deviations.square().transpose(1, 2).flatten(2).mean(2) + 1e-4).sqrt()


def compute_variance_loss(latents: Tensor) -> Tensor:
    """VICReg's variance loss: a hinge at a standard deviation of 1, for `latents` [groups, n, channels, *cells]."""
    return relu(1 - compute_std(latents)).mean()


def compute_covariance_loss(latents: Tensor) -> Tensor:
    """VICReg's covariance loss: the sum of squared off-diagonal covariances of `latents` [n, size], over `size`."""
    centered = latents - latents.mean(0)
    covariance = centered.T @ centered / len(latents)
    return (covariance.square().sum() - covariance.diagonal().square().sum()) / len(covariance)


def compute_overlap_loss(latents: Tensor) -> Tensor:
    """The covariance loss for `latents` [groups, sequences, steps, size] whose size exceeds the batch's.

    This is the mean squared cosine between latents of different sequences. Like the sum of squared covariances, it
    is large when the variance lies in few directions.
    """
    _, sequence_count, step_count, _ = latents.shape
    directions = normalize(latents.flatten(1, 2), dim=-1)
    identity = torch.eye(sequence_count, device=latents.device)
    mask = 1 - identity.repeat_interleave(step_count, 0).repeat_interleave(step_count, 1)
    return ((directions @ directions.mT).square() * mask).mean() / mask.mean().clamp(min=1e-6)


def compute_temporal_smoothness_loss(latents: Tensor) -> Tensor:
    """The squared difference of consecutive `latents` [groups, sequences, steps, size], relative to their variance.

    The variance loss holds that variance at 1. Dividing by it still removes this loss's incentive to collapse.
    """
    return latents.diff(dim=2).square().mean() / (latents.var((1, 2), correction=0).mean() + 1e-8)


def sample_sigreg_projections(latent_shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Random unit vectors [embedding_size, projections] for latents of `latent_shape`.

    A latent [tokens, size] holds one embedding per token. Any other latent is one embedding.
    """
    embedding_size = latent_shape[1] if len(latent_shape) == 2 else latent_shape.numel()
    shape = (embedding_size, SIGREG_PROJECTION_COUNT)
    return normalize(torch.randn(shape, generator=generator, device=generator.device), dim=0)


def compute_sigreg_loss(embeddings: Tensor, projections: Tensor) -> Tensor:
    """SIGReg (LeJEPA): how far `embeddings` [n, ..., size] are from n samples of an isotropic standard Gaussian.

    This is the Epps-Pulley statistic n ∫ |φₙ(t) - φ(t)|² φ(t) dt, averaged over the unit vectors `projections`
    [size, m] and the middle dimensions. φₙ is the empirical characteristic function, and φ(t) = exp(-t² / 2).
    """
    frequencies = torch.linspace(0, SIGREG_MAX_FREQUENCY, SIGREG_KNOT_COUNT, device=embeddings.device)
    gaussian = (-0.5 * frequencies.square()).exp()
    phases = (embeddings @ projections)[..., None] * frequencies
    squared_error = (phases.cos().mean(0) - gaussian).square() + phases.sin().mean(0).square()
    half_integral = torch.trapezoid(squared_error * gaussian, frequencies)  # the integrand is even
    return 2 * len(embeddings) * half_integral.mean()


def jepa_losses(
    model: WorldModel,
    batch: SequenceBatch,
    jitter: Tensor,
    weights: Mapping[str, float],
    inverse: nn.Module | None = None,
    extra: Mapping[str, Loss] | None = None,
    sigreg_projections: Tensor | None = None,
) -> dict[str, Tensor]:
    """The unweighted loss terms by name. Optional terms are computed only if they have a weight or an input.

    `jitter` is noise for each sequence's first latent, `inverse` the inverse dynamics head, and `extra` the plug-ins.
    """
    group_count, sequence_count, frame_count = batch_shape = batch.observations.shape[:3]
    encoded, get_smoothed_latents = _encode_batch(model, batch.observations)
    initial = encoded.select(slice(None, None, frame_count))
    noisy_initial = View(initial.code + model.latent_scale * jitter, initial.scene)
    predicted = rollout_latents(model, noisy_initial, batch.actions.flatten(0, 1)[:, None])
    predicted = predicted[:, 0].unflatten(0, (group_count, sequence_count)) / model.latent_scale
    latents = encoded.code.unflatten(0, batch_shape) / model.latent_scale
    contexts = encoded.scene.unflatten(0, batch_shape)
    group_latents = latents.flatten(1, 2)

    # There is no stop-gradient and no target network: only the regularizers prevent collapse.
    terms = {"prediction": compute_prediction_loss(predicted, latents[:, :, 1:])}
    terms["spread"] = compute_variance_loss(group_latents)  # across groups, the layout alone would satisfy it
    if weights.get("clip_spread"):
        terms["clip_spread"] = compute_variance_loss(latents.flatten(0, 1))
    if sigreg_projections is not None:  # per time step, since the frames of a sequence are not independent samples
        embeddings = latents.reshape(group_count * sequence_count, -1, len(sigreg_projections))
        terms["sigreg"] = compute_sigreg_loss(embeddings, sigreg_projections)
    if contexts.numel():  # these two separate dynamic content (the latent) from static content (the context)
        terms["constancy"] = (contexts.diff(dim=2) / model.latent_scale).square().mean()
        terms["centring"] = group_latents.mean(1).square().mean()
    if weights.get("covariance") or weights.get("time_similarity"):
        smoothed = get_smoothed_latents(group_latents).reshape(*batch_shape, -1)
        centered = smoothed - smoothed.mean((1, 2), keepdim=True)
        is_vector = latents.dim() == 4
        terms["covariance"] = (
            compute_covariance_loss(centered.flatten(0, 2)) if is_vector else compute_overlap_loss(centered)
        )
        terms["time_similarity"] = compute_temporal_smoothness_loss(smoothed)
    if inverse is not None:
        latent_pairs = torch.cat([latents[:, :, :-1].flatten(3), latents[:, :, 1:].flatten(3)], -1)
        terms["inverse"] = mse_loss(inverse(latent_pairs), batch.actions)
    return terms | {name: loss(Rollout(latents, predicted, batch.actions)) for name, loss in (extra or {}).items()}


def _encode_batch(model: WorldModel, observations: Tensor) -> tuple[View, Callable[[Tensor], Tensor]]:
    """The view of `observations` [groups, sequences, frames, ...], and the map from its latents to the smoothed ones.

    The covariance and temporal smoothness losses are taken on the smoothed latents [groups, n, *latent].
    """
    batch_shape = observations.shape[:3]
    if not (isinstance(model, SpatialModel) and model.diffuses_in_encoder):
        view = encode_observations(model, observations.flatten(0, 2))
        contexts = view.scene.unflatten(0, batch_shape)
        return view, lambda latents: get_smoothing_fn(model, contexts[:, :, 0].mean(1))(latents)

    # A group shares a layout, so one frame gives its conductances. A mean context would hide the agent's trace, which
    # they must learn to ignore. The smoothed latents equal the predictor's, but only their gradient reaches the
    # conductances: the prediction loss would make walls conduct.
    cells = encode_cells(model, observations.flatten(0, 2))
    sharp_latents = cells.code.unflatten(0, (len(observations), -1))
    conductance = model.diffusion.conductance(cells.scene.unflatten(0, batch_shape)[:, 0, 0].detach())
    view = View(diffuse_latents(model, sharp_latents, conductance.detach()).flatten(0, 1), cells.scene)
    return view, lambda _: diffuse_latents(model, sharp_latents, conductance) / model.latent_scale


def build_inverse_dynamics_head(latent_size: int, action_size: int) -> nn.Module:
    """An MLP that predicts the action from the latents before and after it. It is used only in training."""
    return nn.Sequential(nn.Linear(2 * latent_size, 128), nn.ReLU(), nn.Linear(128, action_size))
