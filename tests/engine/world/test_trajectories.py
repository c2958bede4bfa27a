import math

import pytest
import torch

from engine.world.camera import render
from engine.world.room import Room, standard_room
from engine.world.simulator import is_free, step
from engine.world.trajectories import make_rotation_matrix, rotate_images, sample_trajectories


def test_sampled_trajectories_follow_the_dynamics():
    room = standard_room(0.3)
    positions, actions = sample_trajectories(room, 500, 4, torch.Generator().manual_seed(0))
    assert is_free(room, positions).all()
    torch.testing.assert_close(step(room, positions[:, :-1], actions), positions[:, 1:])


@pytest.mark.parametrize("angle", [0, 0.4, math.pi / 2, 4])
@pytest.mark.parametrize("mirrored", [False, True])
def test_rotated_image_shows_rotated_position(angle, mirrored):
    position = complex(0.2, 0.1)  # relative to the center
    expected = (-position.conjugate() if mirrored else position) * complex(math.cos(angle), math.sin(angle))
    positions = 0.5 + torch.view_as_real(torch.tensor([position, expected]))
    image, expected_image = render(Room(walls=()), positions)[:, 0]
    rotated = rotate_images(image[None], torch.tensor([make_rotation_matrix(angle, mirrored)]))
    torch.testing.assert_close(rotated[0], expected_image, atol=0.06, rtol=0)
