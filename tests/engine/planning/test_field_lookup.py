import pytest
import torch

from engine.devices import untuned
from engine.planning.field_lookup import ArrivalFields, read_trajectories
from engine.planning.wavefront_rules import BARRIER_PENALTY


def make_fields(times):
    """Free maps with these `times` [batch, height, width], goals far away, and agents at pixel (0, 0)."""
    images = torch.stack([torch.ones_like(times), times, torch.zeros_like(times)], 1)
    return ArrivalFields(images, torch.full((len(times), 2), 99.0), torch.zeros(len(times), 2), times[:, 0, 0].clone())


@torch.no_grad()
def test_gain_of_a_step_through_a_wall_is_canceled():
    fields = make_fields(torch.tensor([[[50.0, 49, 10, 9]]]))
    positions = torch.tensor([[[[0.5, 0], [1, 0], [2, 0], [7, 3]]]])
    times, costs = (read_trajectories(fields, positions, torch.tensor([0]), flag) for flag in (False, True))
    assert times.flatten().tolist() == pytest.approx([49.5, 49, 10, 9])
    assert costs.flatten().tolist() == pytest.approx([49.5, 49, 49 + BARRIER_PENALTY, 48 + BARRIER_PENALTY])


@torch.no_grad()
@pytest.mark.parametrize("env_indices", [[2, 0], [-1, 0]])
@pytest.mark.parametrize("has_penalties", [False, True])
def test_kernel_matches_the_plain_form(env_indices, has_penalties):
    generator = torch.Generator().manual_seed(0)
    times = 30 * torch.rand(3, 6, 9, generator=generator) ** 2
    times[0, :2] += 10_000
    fields = make_fields(times)
    fields.images[:, ::2] += torch.rand(3, 2, 6, 9, generator=generator)
    fields.goal_positions.uniform_(0, 5, generator=generator)
    latents = 3 + (1.5 * torch.randn(2, 40, 5, 7, generator=generator)).cumsum(2)
    latents[0, 0, -1, 0] = torch.nan
    with untuned():
        expected = read_trajectories(fields, latents, torch.tensor(env_indices), has_penalties)
    actual = read_trajectories(fields, latents, torch.tensor(env_indices), has_penalties)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0.01, equal_nan=True)
