import math

import numpy as np
import pytest
import torch

from engine.card import Design
from engine.models import losses
from engine.models.base import SequenceBatch
from engine.models.checkpoint import build_model
from engine.world.camera import render
from engine.world.room import standard_room
from engine.world.trajectories import sample_trajectories


def sample_noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def sample_projections(*latent_shape):
    return losses.sample_sigreg_projections(torch.Size(latent_shape), torch.Generator().manual_seed(0))


def compute_epps_pulley_statistic(samples):
    """The closed form of the integral, from the Fourier transform of a Gaussian."""
    pair_term = np.exp(-0.5 * (samples[:, None] - samples) ** 2).mean()
    cross_term = math.sqrt(2) * np.exp(-0.25 * samples**2).mean()
    return len(samples) * math.sqrt(2 * math.pi) * (pair_term - cross_term + 1 / math.sqrt(3))


@pytest.mark.parametrize(("std", "expected"), [(0, 0.99), (0.25, 0.75), (1, 0), (3, 0)])
@pytest.mark.parametrize("shape", [(8,), (2, 4, 4)])
def test_variance_loss_is_hinge_of_std(std, expected, shape):
    assert losses.compute_variance_loss(7 + std * sample_noise(1, 4000, *shape)) == pytest.approx(expected, abs=0.02)


def test_variance_loss_ignores_constant_pattern():
    latents = (5 * sample_noise(2, 16, 16)).expand(1, 50, 2, 16, 16)
    assert losses.compute_variance_loss(latents) == pytest.approx(0.99, abs=1e-3)


def test_layout_only_latent_has_no_variance_within_sequence():
    latents = (3 * sample_noise(200, 1, 8)).expand(200, 9, 8)
    assert losses.compute_variance_loss(latents.flatten(0, 1)[None]) == 0
    assert losses.compute_variance_loss(latents) == pytest.approx(0.99, abs=1e-3)


def test_covariance_loss_matches_numpy():
    latents = sample_noise(100, 6) @ sample_noise(6, 6, seed=1)
    covariance = np.cov(latents.numpy().T, bias=True)
    np.fill_diagonal(covariance, 0)
    assert losses.compute_covariance_loss(latents) == pytest.approx((covariance**2).sum() / 6, rel=1e-4)


@pytest.mark.parametrize("rank", [1, 4, 32])
def test_overlap_loss_is_inverse_rank(rank):
    latents = torch.nn.functional.pad(sample_noise(1, 100, 4, rank), (0, 64 - rank))
    assert losses.compute_overlap_loss(latents) == pytest.approx(1 / rank, rel=0.05)


@pytest.mark.parametrize("radius", [0.1, 10])
@pytest.mark.parametrize("angle", [0.1, 0.5, 2.0])
def test_temporal_smoothness_on_circle_is_squared_chord(angle, radius):
    phases = torch.arange(60)[:, None] * (2 * math.pi / 60) + angle * torch.arange(9)
    latents = radius * torch.stack([phases.cos(), phases.sin()], -1)[None]
    assert losses.compute_temporal_smoothness_loss(latents) == pytest.approx(2 - 2 * math.cos(angle), rel=1e-3)


@pytest.mark.parametrize(("mean", "std"), [(0, 1), (0, 0), (0, 0.3), (0, 2), (1.5, 1)])
def test_sigreg_matches_closed_form(mean, std):
    embeddings = mean + std * sample_noise(64, 3, 5)
    projections = sample_projections(5)[:, :7]
    projected = (embeddings @ projections).flatten(1).T.double().numpy()
    expected = np.mean([compute_epps_pulley_statistic(samples) for samples in projected])
    assert losses.compute_sigreg_loss(embeddings, projections) == pytest.approx(expected, rel=2e-3)


def test_sigreg_of_gaussian_samples_has_null_expectation():
    expected = math.sqrt(2 * math.pi) * (1 - 1 / math.sqrt(3))
    actual = losses.compute_sigreg_loss(sample_noise(32, 100, 16), sample_projections(16))
    assert actual == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(("latent_shape", "embedding_size"), [((32,), 32), ((3, 64), 64), ((2, 4, 4), 32)])
def test_sigreg_projections_are_unit_vectors_per_embedding(latent_shape, embedding_size):
    projections = sample_projections(*latent_shape)
    assert len(projections) == embedding_size
    torch.testing.assert_close(projections.norm(dim=0), torch.ones(losses.SIGREG_PROJECTION_COUNT))


def test_untrained_prediction_loss_equals_latent_change():
    torch.manual_seed(0)
    model = build_model(Design(model="spatial", width=32))
    room = standard_room(0.5)
    positions, actions = sample_trajectories(room, 4, 3, torch.Generator().manual_seed(0))
    observations = render(room, positions)
    terms = losses.jepa_losses(model, SequenceBatch(observations[None], actions[None]), torch.zeros(4, 2, 16, 16), {})
    latents = model.encode(observations.flatten(0, 1)).code.unflatten(0, (4, 4)) / model.latent_scale
    expected = (latents[:, 1:] - latents[:, :1]).square().mean()
    assert terms["prediction"].item() == pytest.approx(expected.item(), rel=0.1)


def test_late_steps_of_a_steady_drift_count_as_the_eighth():
    errors = torch.arange(1.0, 25)[:, None].expand(2, 3, 24, 5)
    expected = (sum(step**2 for step in range(1, 9)) + 16 * 8**2) / 24
    assert losses.compute_prediction_loss(errors, torch.zeros_like(errors)) == pytest.approx(expected)
