"""The geometry of a model's latent space and its one-step error, measured against the true room."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from engine.actions import get_unit_directions
from engine.envs.decoder import LatentDecoder
from engine.models.checkpoint import Checkpoint
from engine.models.dispatch import rollout_latents
from engine.models.losses import compute_std
from engine.seeding import derive_seed
from engine.world.camera import render
from engine.world.geometry import get_cell_centers
from engine.world.room import Room
from engine.world.simulator import is_free, roll

SEPARATIONS = tuple(round(0.025 * index, 3) for index in range(1, 17))
FLAT_SLOPE_FRACTION = 0.25  # of its steepest slope, below which a distance curve counts as flat
DIRECTION_COUNT = 8  # of the error map


@torch.no_grad()
def fit_linear_probe(checkpoint: Checkpoint, room: Room) -> tuple[float, float]:
    """R² for x and for y of a ridge regression on the latent, on held-out positions."""
    decoder = LatentDecoder(checkpoint, room)
    positions = _sample_free_positions(room, 5000, "read-back", decoder.device)
    latents = decoder.encode_positions(positions).code.flatten(1).double()
    latents = latents - latents.mean(0)
    targets = (positions - positions.mean(0)).double()
    test_count = len(positions) // 5
    gram = latents[test_count:].T @ latents[test_count:]
    ridge = (1e-8 * gram.diagonal().mean() + 1e-12) * torch.eye(len(gram), device=latents.device)
    weights = torch.linalg.solve(gram + ridge, latents[test_count:].T @ targets[test_count:])
    errors = latents[:test_count] @ weights - targets[:test_count]
    x_score, y_score = (1 - errors.square().mean(0) / targets[:test_count].var(0)).tolist()
    return x_score, y_score


@torch.no_grad()
def compute_latent_std(checkpoint: Checkpoint, room: Room) -> float:
    """The latent's standard deviation over the room. Training aims at 1, and 0 is collapse."""
    decoder = LatentDecoder(checkpoint, room)
    latents = decoder.encode_positions(decoder.grid_positions).code
    return float(compute_std(latents[None] / decoder.model.latent_scale).mean())


@torch.no_grad()
def compute_latent_radius(checkpoint: Checkpoint, room: Room) -> float | None:
    """The radius around the agent that holds 90% of its squared effect on a latent map. None for a vector."""
    decoder = LatentDecoder(checkpoint, room)
    positions = _sample_free_positions(room, 400, "radius", decoder.device)
    view = decoder.encode_positions(positions)
    if view.code.dim() < 4:
        return None
    background = view.code.median(0).values  # in most observations the agent is elsewhere
    smooth = decoder.model.get_smoothing_fn(view.scene[:1])
    return _compute_radius(smooth((view.code - background)[None])[0].square().sum(1), positions)


def compute_observation_radius(room: Room) -> float:
    """The radius of `compute_latent_radius`, for the observations themselves."""
    positions = _sample_free_positions(room, 400, "radius", torch.device("cpu"))
    return _compute_radius(render(room, positions)[:, 0].square(), positions)


@torch.no_grad()
def compute_distance_curve(checkpoint: Checkpoint, room: Room) -> dict[float, float]:
    """The mean latent distance at each true separation in open space, as a fraction of the largest."""
    decoder = LatentDecoder(checkpoint, room)
    starts = _sample_free_positions(room, 400, "distance", decoder.device)
    directions = get_unit_directions(len(starts), decoder.device)
    start_latents = _encode_smoothed(decoder, starts)
    fractions = torch.linspace(0, 1, 17, device=decoder.device)[:, None, None]
    mean_distances = []
    for separation in SEPARATIONS:
        ends = starts + separation * directions
        is_clear = is_free(room, torch.lerp(starts, ends, fractions)).all(0)
        distances = (_encode_smoothed(decoder, ends) - start_latents).flatten(1).norm(dim=1)
        mean_distances.append(distances[is_clear].mean().nan_to_num())
    curve = torch.stack(mean_distances)
    return dict(zip(SEPARATIONS, (curve / curve.max().clamp(min=1e-12)).tolist(), strict=True))


def compute_distance_range(curve: dict[float, float]) -> float:
    """The separation from which `curve` is flat: where it first reaches 95% of its largest value."""
    running_maximum = np.maximum.accumulate([0, *curve.values()])
    return float(np.interp(0.95, running_maximum, [0, *curve])) if running_maximum[-1] else 0.0


@torch.no_grad()
def compute_wall_parallel_distances(checkpoint: Checkpoint, room: Room, separations: Sequence[float]) -> list[float]:
    """The mean latent distance at each of `separations`, along the middle of the standard room's left half.

    The pairs lie parallel to the wall and share their midpoints, so separations up to 0.8 fit and the curve is smooth.
    """
    decoder = LatentDecoder(checkpoint, room)
    midpoints = torch.cartesian_prod(torch.linspace(0.2, 0.3, 8), torch.linspace(0.47, 0.53, 8)).to(decoder.device)
    distances = []
    for separation in separations:
        offset = midpoints.new_tensor([0, separation / 2])
        difference = _encode_smoothed(decoder, midpoints + offset) - _encode_smoothed(decoder, midpoints - offset)
        distances.append(float(difference.flatten(1).norm(dim=1).mean()))
    return distances


def find_flat_separation(separations: Sequence[float], distances: Sequence[float]) -> float:
    """Where the slope of `distances` first falls below a quarter of its steepest so far, or else the last separation.

    Unlike `compute_distance_range`, this does not depend on how far `separations` reach.
    """
    edges = np.array([0, *separations])
    slopes = np.diff([0, *distances]) / np.diff(edges)
    excess = slopes - FLAT_SLOPE_FRACTION * np.maximum.accumulate(slopes)
    if excess[0] <= 0:
        return 0.0
    if (excess > 0).all():
        return separations[-1]
    index = int(np.argmax(excess <= 0))
    centers = (edges[1:] + edges[:-1]) / 2
    return float(np.interp(0, excess[[index, index - 1]], centers[[index, index - 1]]))


@torch.no_grad()
def compute_error_map(checkpoint: Checkpoint, room: Room, size: int = 32) -> Tensor:
    """The mean one-step prediction error [size, size] from each cell, in standard deviations. NaN in walls."""
    decoder = LatentDecoder(checkpoint, room, size)
    errors = []
    for positions in decoder.grid_positions.split(256):
        actions = get_unit_directions(DIRECTION_COUNT, decoder.device).expand(len(positions), -1, -1)
        held_actions = actions[:, :, None].expand(-1, -1, checkpoint.metadata.design.action_repeat, -1)
        actual = decoder.encode_positions(roll(room, positions[:, None], held_actions)[:, :, -1].flatten(0, 1))
        predicted = rollout_latents(decoder.model, decoder.encode_positions(positions), actions[:, :, None])
        error = decoder.model.compute_prediction_error(predicted.flatten(0, 2), actual)
        errors.append(error.view(-1, DIRECTION_COUNT).mean(1))
    column, row = (decoder.grid_positions * size).long().unbind(1)
    return torch.full((size, size), torch.nan, device=decoder.device).index_put((row, column), torch.cat(errors))


def _sample_free_positions(room: Room, count: int, purpose: str, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(derive_seed("diagnose", purpose))
    positions = torch.rand(count, 2, generator=generator).to(device)
    return positions[is_free(room, positions)]


def _encode_smoothed(decoder: LatentDecoder, positions: Tensor) -> Tensor:
    """The latents of `positions` [n, 2] in the form that the `code` cost function compares."""
    view = decoder.encode_positions(positions)
    return decoder.model.get_smoothing_fn(view.scene[:1])(view.code[None])[0]


def _compute_radius(mass: Tensor, positions: Tensor) -> float:
    """The distance from `positions` [n, 2] within which 90% of `mass` [n, side, side] lies."""
    centers = torch.from_numpy(get_cell_centers(mass.shape[-1])).to(positions).flatten(0, 1)
    distances, order = torch.cdist(positions, centers).flatten().sort()
    cumulative = (mass.flatten(1) / mass.sum((1, 2))[:, None].clamp(min=1e-12)).flatten()[order].cumsum(0)
    return float(distances[(cumulative >= 0.9 * cumulative[-1]).int().argmax()])
