"""The built-in environment, which runs in NumPy, against the PyTorch simulator and camera."""

import copy

import pytest
import torch

from engine.envs.two_rooms import TwoRoomsEnv
from engine.world.camera import render
from engine.world.maze import generate_maze
from engine.world.room import standard_room
from engine.world.simulator import step


@pytest.mark.parametrize("rooms", [[standard_room(0.3)], [standard_room(0.8), generate_maze(1), generate_maze(2)]])
def test_random_walks_match_the_simulator_and_the_camera(rooms):
    generator = torch.Generator().manual_seed(0)
    env = TwoRoomsEnv(rooms)
    env.reset(0, range(6))
    for _ in range(60):
        env_indices = torch.randperm(6, generator=generator)[:4]
        actions = 2 * torch.randn(4, 2, generator=generator)
        expected = env.positions
        observations = env.step(actions, env_indices).observations
        for index, action, observation in zip(env_indices.tolist(), actions, observations, strict=True):
            expected[index] = step(env.get_room(index), expected[index], action)
            torch.testing.assert_close(observation, render(env.get_room(index), expected[index]), atol=1e-5, rtol=0)
        torch.testing.assert_close(env.positions, expected, atol=1e-7, rtol=0)
    assert env.step_counts.sum() == 240


def test_copy_counts_its_own_steps():
    env = TwoRoomsEnv([standard_room(0.5)])
    env.reset(0, range(2))
    duplicate = copy.deepcopy(env)
    duplicate.step(torch.ones(1, 2), torch.tensor([1]))
    assert (env.step_counts.tolist(), duplicate.step_counts.tolist()) == ([0, 0], [0, 1])
