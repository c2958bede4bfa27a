"""Run a model under stable-worldmodel's own evaluator: `world.set_policy(SwmPolicy.load("runs/mine"))`."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from engine.envs.frames import to_array
from engine.errors import InputError
from engine.planning.batch_agent import BatchAgent


class SwmPolicy:
    """stable-worldmodel's `Policy` protocol over a `BatchAgent`. It reads only the frames, never the state."""

    def __init__(self, agent: BatchAgent) -> None:
        self.agent = agent
        self._infos: dict[str, Any] | None = None
        self._goals: NDArray[Any] = np.empty(0)

    @classmethod
    def load(cls, *arguments: Any, **options: Any) -> Self:
        """Load a model, with the arguments of `BatchAgent.load`."""
        return cls(BatchAgent.load(*arguments, **options))

    def set_env(self, env: Any) -> None:
        """Called by `World.set_policy` with its pool of environments."""
        self._action_space = env.action_space
        self._infos = None

    def get_action(self, infos: dict[str, Any]) -> NDArray[Any]:
        """The actions [num_envs, ...] for `infos`, whose arrays are [num_envs, time, ...]."""
        for key in ("pixels", "goal"):
            if key not in infos:
                raise InputError(
                    f"the world's infos have no '{key}' image: use an environment that returns one, "
                    "or evaluate with dataset=, which takes the goals from a dataset"
                )
        is_new_episode = self._reset_new_episodes(infos)
        is_done = np.logical_or(infos["terminated"], infos["truncated"]).reshape(len(is_new_episode), -1)[:, -1]
        env_indices = np.flatnonzero(is_new_episode | ~is_done)
        space = self._action_space
        actions = np.zeros(space.shape, space.dtype)
        if env_indices.size:
            frames = to_array(infos["pixels"])[env_indices, -1]
            actions[env_indices] = self.agent.act(frames, env_indices=env_indices).reshape(-1, *space.shape[1:])
        return np.clip(actions, space.low, space.high)

    def _reset_new_episodes(self, infos: dict[str, Any]) -> NDArray[np.bool_]:
        """Give the agent the goals of the episodes that start at this step, and return their mask [num_envs].

        `World` makes a new `infos` dict when it resets all environments, and sets `_needs_flush` when it resets some.
        """
        goals = to_array(infos["goal"])[:, -1].copy()
        needs_flush = infos.pop("_needs_flush", False)
        if infos is not self._infos:
            is_new_episode = np.ones(len(goals), bool)
            self.agent.reset(goals)
        else:
            is_new_episode = needs_flush | (goals != self._goals).reshape(len(goals), -1).any(axis=1)
            if is_new_episode.any():
                self.agent.reset(goals[is_new_episode], env_indices=np.flatnonzero(is_new_episode))
        self._infos = infos
        self._goals = goals
        return is_new_episode
