"""The built-in world samples the same episodes and computes the same dynamics, images and distances."""

import gymnasium
import pytest
import torch

from engine.world.arrival import arrival_at, arrival_time
from engine.world.camera import render
from engine.world.geometry import walking_distance
from engine.world.room import standard_room
from engine.world.simulator import roll

LAYOUTS = [
    *({"door": door} for door in (0.1, 0.5, 0.9)),
    *({"room": room} for room in ("four-rooms", "near-wall", "trap", "two-doors", "zigzag", "maze:0", "maze:7")),
]


def compute_moments(image):
    """The mass and the first moments of each channel of `image` [channels, 32, 32]."""
    image = torch.as_tensor(image).double()
    indices = torch.arange(32.0).double()
    return torch.stack([image.sum((1, 2)), image.sum(1) @ indices, image.sum(2) @ indices]).tolist()


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_sampled_episodes(layout, pinned):
    env = gymnasium.make("engine.world.gym:TwoRooms-v0", **layout)
    episodes = []
    for seed in (0, None, 100, None, None, 2**31):  # None continues with the seed's next episode
        observation, info = env.reset(seed=seed)
        moments = {"observation": compute_moments(observation), "goal": compute_moments(info["goal"])}
        episodes.append({"start": info["position"].tolist()} | moments)
    pinned.assert_matches(f"episodes {layout}", episodes, tolerance=1e-5)


def test_dynamics_and_rendering(pinned):
    room = standard_room(0.3, 0.8)
    generator = torch.Generator().manual_seed(0)
    actions = 3 * torch.rand(4, 30, 2, generator=generator) - torch.tensor([1.0, 1.5])
    positions = roll(room, torch.tensor([[0.4, 0.1], [0.4, 0.3], [0.4, 0.6], [0.9, 0.9]]), actions)
    pinned.assert_matches("positions", positions.tolist(), tolerance=1e-5)
    pinned.assert_matches("image", compute_moments(render(room, positions[1, 7])), tolerance=1e-5)


def test_distances(pinned):
    room = standard_room(0.8)
    goal = (0.8, 0.2)
    points = torch.tensor([[0.1, 0.1], [0.4, 0.9], [0.6, 0.5]])
    pinned.assert_matches("arrival time", arrival_time(room, goal, 16).tolist(), tolerance=1e-6)
    pinned.assert_matches("arrival at", arrival_at(room, goal, points.numpy()).tolist(), tolerance=1e-6)
    pinned.assert_matches("walking distance", walking_distance(room, points.numpy(), goal).tolist(), tolerance=1e-6)
