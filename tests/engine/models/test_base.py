import pytest
import torch

from engine.card import Design
from engine.errors import InputError
from engine.models.base import Halve
from engine.models.checkpoint import build_model, load_checkpoint
from engine.models.observations import resize_observations, stack_history
from engine.world.camera import render
from engine.world.room import standard_room

POSITIONS = torch.tensor([[0.2, 0.7], [0.8, 0.3], [0.3, 0.15]])


def test_context_change_is_detected_per_episode():
    model = load_checkpoint("spatial").model
    old = model.encode(render(standard_room(0.5), POSITIONS))
    doors = (0.5, 0.8, 0.5)
    observations = [render(standard_room(door), position) for door, position in zip(doors, 1 - POSITIONS, strict=True)]
    assert model.detect_context_change(old, model.encode(torch.stack(observations))).tolist() == [False, True, False]


def test_model_without_context_detects_no_change():
    model = load_checkpoint("vector").model
    old, new = (model.encode(render(standard_room(door), POSITIONS)) for door in (0.2, 0.8))
    assert model.detect_context_change(old, new).tolist() == [False] * 3


def test_image_positions_match_rendered_positions():
    model = load_checkpoint("spatial").model
    latents = model.encode(render(standard_room(0.5), POSITIONS)).code
    torch.testing.assert_close(model.get_image_positions(latents), POSITIONS, atol=0.01, rtol=0)


def test_history_is_stacked_oldest_first():
    frames = torch.arange(8.0).view(1, 4, 2, 1, 1)  # channel c of frame t holds 2t + c
    assert stack_history(frames, 3).flatten(2).tolist() == [[[0, 1, 2, 3, 4, 5], [2, 3, 4, 5, 6, 7]]]


@pytest.mark.parametrize("image_size", [16, 50, 224])
def test_resizing_preserves_center_of_mass(image_size):
    agent = resize_observations(render(standard_room(0.5), POSITIONS), image_size)[:, 0]
    centers = (torch.arange(image_size) + 0.5) / image_size
    actual = torch.stack([agent.sum(1) @ centers, agent.sum(2) @ centers], 1) / agent.sum((1, 2))[:, None]
    torch.testing.assert_close(actual, POSITIONS, atol=2e-3, rtol=0)


def test_halve_preserves_constant_interior():
    halved = Halve(64)(torch.ones(1, 64, 64))
    assert halved.shape == (1, 32, 32)
    torch.testing.assert_close(halved[:, 1:-1, 1:-1], torch.ones(1, 30, 30))


def test_spatial_model_refuses_other_action_sizes():
    with pytest.raises(InputError, match="size 2, not 3"):
        build_model(Design(model="spatial", width=8, action_size=3))
