import copy

import pytest
import torch
from torch.nn.functional import max_pool2d, normalize, pad

from engine.devices import untuned
from engine.models.checkpoint import load_checkpoint
from engine.models.keypoint.sampling import get_pixel_positions
from engine.planning.edge_costs import EDGE_OFFSETS, EdgeProber, compute_edge_costs


@torch.no_grad()
def test_slowness_follows_one_predicted_step_near_obstacles():
    model = copy.deepcopy(load_checkpoint("bundled:keypoint").model)
    model.dynamics.output_layer.bias[:2] = -0.4  # so that it matters at each pixel whether it is probed
    free_space = torch.ones(3, 14, 21)
    free_space[0, :9, 8:10] = free_space[1, 6, 12:] = free_space[2] = 0
    slowness = EdgeProber(model).compute_slowness(free_space)
    positions = get_pixel_positions(14, 21).view(1, -1, 2).expand(3, -1, -1)
    is_probed = (free_space == 1) & (max_pool2d(pad(1 - free_space, (3,) * 4, value=1), 7, 1) == 1)
    for index, offset in enumerate(EDGE_OFFSETS[::2]):
        direction = normalize(torch.tensor(offset).float(), dim=0)
        states = model.dynamics(free_space[:, None], pad(positions, (0, 2)), direction.expand_as(positions))
        progress = ((states[..., :2] - positions) @ direction / 1.6).view(3, 14, 21)
        expected = (1 / (progress + 0.15).clamp(0.4, 1)).where(is_probed, 1)
        torch.testing.assert_close(slowness[:, index], expected, atol=0.02, rtol=0)
    assert slowness.max() > 2


@torch.no_grad()
def test_fully_blocked_map_has_nothing_to_probe():
    assert (EdgeProber(load_checkpoint("bundled:keypoint").model).compute_slowness(torch.zeros(1, 4, 4)) == 1).all()


@torch.no_grad()
@pytest.mark.parametrize("shape", [(1, 1), (7, 16), (9, 35)])
def test_kernel_matches_the_plain_form(shape):
    generator = torch.Generator().manual_seed(0)
    free_space, goal_distances = torch.rand(2, 3, *shape, generator=generator)
    arguments = (free_space.sqrt(), 1 + torch.rand(3, 8, *shape, generator=generator), 8 * goal_distances)
    with untuned():
        expected = compute_edge_costs(*arguments)
    torch.testing.assert_close(compute_edge_costs(*arguments), expected)
