import numpy as np
import pytest
import torch

from engine.world.camera import render
from engine.world.room import Room, standard_room


def test_agent_is_gaussian_at_pixel_centers():
    observation = render(standard_room(0.5), torch.tensor([0.2, 0.73]))
    row, column = np.indices((32, 32))
    squared_distances = ((column + 0.5) / 32 - 0.2) ** 2 + ((row + 0.5) / 32 - 0.73) ** 2
    assert (observation.shape, observation.dtype) == ((2, 32, 32), torch.float32)
    np.testing.assert_allclose(observation[0], np.exp(-squared_distances * 32**2 / 2), atol=2e-6)


def test_row_zero_is_at_bottom():
    walls = render(standard_room(0.25), torch.tensor([0.2, 0.2]))[1]
    expected = np.zeros((32, 32))
    expected[:5, 15:17] = expected[11:, 15:17] = 1
    np.testing.assert_allclose(walls, expected, atol=1e-6)


def test_wall_channel_is_pixel_coverage():
    room = Room(walls=[(0.105, 0.2, 0.4, 0.305), (0.3, 0.25, 0.335, 0.9), (0.7, 0, 0.705, 1)])
    x, y = np.meshgrid(*[(np.arange(800) + 0.5) / 800] * 2)  # every face lies on a line of this grid
    fine_mask = np.any([(x0 < x) & (x < x1) & (y0 < y) & (y < y1) for x0, y0, x1, y1 in room.walls], 0)
    walls = render(room, torch.tensor([0.9, 0.9]))[1]
    np.testing.assert_allclose(walls, fine_mask.reshape(32, 25, 32, 25).mean((1, 3)), atol=1e-6)


@pytest.mark.parametrize("room", [standard_room(0.5), Room(walls=())])
def test_observations_share_no_memory(room):
    positions = torch.full((3, 4, 2), 0.25)
    observations = render(room, positions)
    expected = observations.clone()
    observations += 1
    assert torch.equal(render(room, positions), expected)
    assert expected.shape == (3, 4, 2, 32, 32)
