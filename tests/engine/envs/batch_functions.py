"""Batch functions for `run_episodes`, in a module that another process can import."""

import os
from typing import NamedTuple

import torch


class Result(NamedTuple):
    episode_index: int
    position: list[float]
    pid: int


def step_once(env, episode_indices):
    env.reset(0, episode_indices)
    for env_index, episode_index in enumerate(episode_indices):
        env.step(torch.ones(1, 2), torch.tensor([env_index]))
        yield Result(episode_index, env.get_positions()[env_index].tolist(), os.getpid())
