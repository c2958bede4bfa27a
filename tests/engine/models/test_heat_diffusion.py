import math

import torch

from engine.models.checkpoint import load_checkpoint
from engine.models.heat_diffusion import HeatDiffusion
from engine.world.camera import render
from engine.world.room import standard_room


def get_conductances(name):
    """Of one edge in the wall, one in a door that training never had, and one on the open floor."""
    model = load_checkpoint(name).model
    context = model.encode(render(standard_room(0.8), torch.tensor([[0.1, 0.1]]))).scene
    horizontal = model.diffusion.conductance(context)[0, :240].view(16, 15)
    return horizontal[4, 7], horizontal[12, 7], horizontal[4, 11]


def test_uniform_diffusion_scales_cosine_by_eigenvalue():
    layer = HeatDiffusion(2, 16, fixed_conductance=3)
    cosine = torch.cos(math.pi * 2 * (torch.arange(16) + 0.5) / 16).expand(16, 16)
    actual = (cosine / layer.rim).flatten() @ layer(torch.zeros(1, 2, 16, 16))[0]
    expected = cosine.flatten() / (1 + 3 * (2 - 2 * math.cos(math.pi / 8)))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_temporal_smoothness_raises_conductance_outside_walls():
    wall, door, floor = get_conductances("spatial-ts10")
    assert min(door, floor) > 20 * wall
    assert max(get_conductances("spatial-plain")) < 0.1
