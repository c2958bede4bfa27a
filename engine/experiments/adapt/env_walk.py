"""Stepping through an outside environment, with a reset wherever it ends an episode."""

import torch
from torch import Tensor

from engine.envs.gymnasium_env import GymnasiumEnv
from engine.experiments.adapt.exploration import sample_random_actions
from engine.experiments.adapt.scoring import EPISODE_COUNT, EPISODE_STEPS
from engine.experiments.adapt.trajectory import Trajectory
from engine.planning.observations import ObservationEncoder, to_tensor
from engine.seeding import derive_seed


class EnvWalker:
    """Runs the episodes of `seed` one after another, as the only member of the environment's batch."""

    def __init__(self, env: GymnasiumEnv, encoder: ObservationEncoder, seed: int) -> None:
        self.env = env
        self.encoder = encoder
        self.seed = seed
        self.episode_count = 0

    def reset(self) -> Tensor:
        """Start the next episode, and return its first observation."""
        self.episode_count += 1
        return to_tensor(self.env.reset(self.seed, [self.episode_count - 1]).observations[0], "the observation")

    def step(self, action: Tensor) -> tuple[Tensor, bool]:
        """Apply the normalized `action` for one model step. Returns the observation, and whether a reset gave it."""
        env_actions = self.encoder.to_env_actions(action[None])
        for _ in range(self.encoder.design.action_repeat):
            result = self.env.step(env_actions, torch.tensor([0]))
            if result.done[0]:
                return self.reset(), True
        return to_tensor(result.observations[0], "the observation"), False

    def clip_action(self, action: Tensor) -> Tensor:
        """The normalized action that the environment really applies for `action` [action_size]."""
        bounds = torch.tensor([self.env.action_space.low, self.env.action_space.high])
        return self.encoder.to_model_actions(self.encoder.to_env_actions(action[None]).cpu().clamp(*bounds))[0]


def record_held_out_episodes(env: GymnasiumEnv, encoder: ObservationEncoder, seed: int) -> Trajectory:
    """Short episodes of random actions, which serve for scores and validation only."""
    walker = EnvWalker(env, encoder, derive_seed("adapt held-out episodes", seed))
    trajectory = Trajectory(encoder, walker.reset(), EPISODE_COUNT * (EPISODE_STEPS + 1))
    for episode_index in range(EPISODE_COUNT):
        action_seed = derive_seed("adapt held-out actions", seed, episode_index)
        for action in map(
            walker.clip_action, sample_random_actions(EPISODE_STEPS, encoder.model.action_size, action_seed)
        ):
            observation, is_reset = walker.step(action)
            trajectory.append(action, observation, is_reset)
            if is_reset:
                break
        else:
            trajectory.append(action, walker.reset(), is_reset=True)
    return trajectory
