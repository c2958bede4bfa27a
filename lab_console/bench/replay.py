"""Recorded episodes, whose observations are replayed to time an agent without its environment."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from engine.envs.protocol import BatchEnv
from engine.planning.agent import Agent
from engine.planning.batch_agent import BatchAgent
from lab_console.bench.planning_problem import SEED


@dataclass(frozen=True)
class RecordedEpisodes:
    """The observations on which an agent acted in a batch of episodes."""

    goals: NDArray[Any]  # [episodes, *observation]
    seeds: list[int]  # of the planner
    steps: list[tuple[NDArray[np.int64], NDArray[Any]]]  # the active episodes [n], and their observations [n, ...]
    success_count: int

    @property
    def action_count(self) -> int:
        """The actions of all episodes."""
        return sum(len(env_indices) for env_indices, _ in self.steps)

    def replay_as_batch(self, agent: BatchAgent) -> None:
        """Make one call of `act` for each step of the batch."""
        agent.reset(self.goals, seeds=self.seeds)
        for env_indices, observations in self.steps:
            agent.act(observations, env_indices)

    def replay_separately(self, agent: Agent, episode_count: int | None = None) -> None:
        """Make one call of `act` for each step of each of the first `episode_count` episodes."""
        for env_index, goal in enumerate(self.goals[:episode_count]):
            agent.reset(goal, seed=self.seeds[env_index])
            for env_indices, observations in self.steps:
                for observation in observations[env_indices == env_index]:
                    agent.act(observation)


def record_episodes(agent: BatchAgent, env: BatchEnv, episode_count: int) -> RecordedEpisodes:
    """Run the first `episode_count` episodes of `env`, which must be on the CPU, to their ends."""
    observations, goals, seeds = env.reset(SEED, range(episode_count))
    agent.reset(goals, seeds=seeds)
    active = torch.arange(episode_count)
    steps = []
    success_count = 0
    while len(active):
        steps.append((active.numpy(), observations.numpy()))
        observations, success, done = env.step(torch.from_numpy(agent.act(observations, active)), active)
        success_count += int(success.sum())
        observations = observations[~done]
        active = active[~done]
    return RecordedEpisodes(goals.numpy(), list(seeds), steps, success_count)
