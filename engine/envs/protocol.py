"""The environment interface under evaluation, adaptation and the TUI."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from engine.action_space import ActionSpace


class ResetResult(NamedTuple):
    observations: Tensor  # [n, *observation]
    goal_observations: Tensor  # [n, *observation]
    planner_seeds: Sequence[int]  # for each episode, independent of the batch that it is in


class StepResult(NamedTuple):
    observations: Tensor  # [n, *observation]
    success: Tensor  # [n], bool
    done: Tensor  # [n], bool: success, termination or timeout


class StateOracle(Protocol):
    """Ground truth. Only privileged cost functions, metrics and drawings may read it."""

    @property
    def positions(self) -> Tensor:
        """Each agent's position [batch, 2]."""

    def compute_distance_to_goal(self, env_index: int) -> float:
        """The length of the shortest path from the agent to its goal. It is infinite if no path exists."""

    def compute_path_ratio(self, env_index: int) -> float | None:
        """The path that the agent has taken over the shortest one from its start. None if no path exists."""


class BatchEnv(Protocol):
    """A batch of independent episodes. The environment alone decides success and timeout."""

    name: str
    action_space: ActionSpace
    max_steps: int  # an upper bound on the length of an episode

    @property
    def step_counts(self) -> Tensor:
        """The steps [batch] that each episode has taken since `reset`, on the CPU."""

    @property
    def oracle(self) -> StateOracle | None:
        """None where the true state is unknown."""

    def reset(self, seed: int, episode_indices: Sequence[int]) -> ResetResult:
        """Start the given episodes of `seed`. Environment `i` of the batch runs `episode_indices[i]`."""

    def step(self, actions: Tensor, env_indices: Tensor) -> StepResult:
        """Apply `actions` [n, action_size], in the environment's units, to the environments `env_indices` [n]."""

    def close(self) -> None:
        """Release worker processes and renderers."""
