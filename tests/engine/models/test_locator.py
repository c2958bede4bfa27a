import pytest
import torch

from engine.models.locator import MapLocator, VectorLocator, compute_locator_error, fit_locator


def sample_trajectories(count=256):
    """Starts, actions, and offsets from the start in action units. A fifth of the actions are blocked."""
    generator = torch.Generator().manual_seed(0)
    actions = 2 * torch.rand(count, 4, 2, generator=generator) - 1
    is_free = torch.rand(count, 4, 1, generator=generator) > 0.2
    starts = 0.3 + 0.4 * torch.rand(count, 1, 2, generator=generator)
    return starts, actions, torch.nn.functional.pad(actions * is_free, (0, 0, 1, 0)).cumsum(1)


def render_latent_maps(positions):
    centers = (torch.arange(16) + 0.5) / 16
    x_profile, y_profile = (-0.5 * ((centers - positions[..., None]) / 0.06) ** 2).exp().unbind(-2)
    blob = y_profile[..., :, None] * x_profile[..., None, :]
    return torch.stack([0.3 - 2 * blob, 0.5 * blob - 1], -3)


def fit_and_measure(locator, latents, actions):
    fit_locator(locator, latents, latents[:, 1:], actions)
    return compute_locator_error(locator, latents, actions)


@pytest.mark.parametrize("axes", [[[0.05, 0], [0, 0.05]], [[0.02, 0], [0, -0.02]], [[0, -0.04], [0.03, 0]]])
def test_map_locator_recovers_action_axes(axes):
    starts, actions, offsets = sample_trajectories()
    axes = torch.tensor(axes)
    locator = MapLocator(2, 16)
    assert fit_and_measure(locator, render_latent_maps(starts + offsets @ axes), actions) < 0.1
    expected = torch.tensor([[0.0, 0.0], [3.0, -4.0]])
    actual = locator(render_latent_maps(0.5 + expected @ axes))
    torch.testing.assert_close(actual.diff(dim=0), expected[1:], atol=0.1, rtol=0)


def test_vector_locator_fits_only_matching_actions():
    torch.manual_seed(0)
    starts, actions, offsets = sample_trajectories()
    latents = (starts - 0.5 + 0.05 * offsets) @ (3 * torch.randn(2, 8))
    assert fit_and_measure(VectorLocator(8), latents, actions) < 0.1
    assert fit_and_measure(VectorLocator(8), latents, actions.flip(0)) > 0.8
