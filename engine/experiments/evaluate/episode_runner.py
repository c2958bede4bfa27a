"""The control loop: an agent acts in a batch of episodes, a step at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from engine.card import SIMULATOR
from engine.envs.protocol import BatchEnv, ResetResult
from engine.planning.batch_agent import BatchAgent
from engine.planning.sampling import Round
from engine.strategy import PRIVILEGED_COST_FUNCTIONS


class EpisodeRunner:
    """Runs the episodes that `env` has just started. Finished episodes leave the batch."""

    def __init__(self, env: BatchEnv, agent: BatchAgent, start: ResetResult) -> None:
        self.env = env
        self.agent = agent
        self.checkpoint = agent.checkpoint
        self.settings = agent.settings
        self.goal_observations = start.goal_observations
        self.last_observations = start.observations  # of the episodes that took the last step
        episode_count = len(start.observations)
        self.active = torch.arange(episode_count, device=start.observations.device)  # the episodes under way
        self.success = torch.zeros_like(self.active, dtype=torch.bool)
        agent.reset(start.goal_observations, seeds=start.planner_seeds)
        agent.observe(start.observations, self.active.cpu().numpy())

    @property
    def done(self) -> bool:
        """Whether every episode has ended."""
        return not len(self.active)

    @property
    def step_counts(self) -> Tensor:
        """The steps [batch] that each episode has taken."""
        return self.env.step_counts

    @property
    def is_privileged(self) -> bool:
        """Whether the cost function or the model reads the true state."""
        return is_privileged(self.checkpoint.metadata.design.model, self.settings.measure)

    @property
    def unreachable(self) -> Tensor:
        """Whether [batch] the cost function finds no path to a goal that has not been reached."""
        return torch.from_numpy(self.agent.unreachable).to(self.success) & ~self.success

    def run_planner(self) -> Iterator[Round]:
        """Replan where that is due, yielding each iteration. `step` does this by itself."""
        return self.agent.run_planner(self.active.cpu().numpy())

    def step(self, actions: Tensor | None = None) -> None:
        """Apply the agent's actions, or `actions` [active, action_size] in their place."""
        active = self.active
        rows = active.numpy(force=True)
        if actions is None:
            actions = self.agent.select_actions(rows)
        else:
            self.agent.override_actions(actions, rows)
        self.last_observations, success, done = self.env.step(actions, active)
        self.agent.observe(self.last_observations, rows)
        if done.any():
            self.success[active] = success
            self.active = active[~done]

    def run(self) -> None:
        """Step until every episode has ended."""
        while not self.done:
            self.step()

    def compute_path_ratio(self, env_index: int) -> float | None:
        """That of a successful episode, where the shortest path is known."""
        oracle = self.env.oracle
        return oracle.compute_path_ratio(env_index) if oracle and self.success[env_index] else None


def is_privileged(model_type: str, measure: str | None) -> bool:
    """Whether planning with this type of model and this cost function reads the true state."""
    return measure in PRIVILEGED_COST_FUNCTIONS or model_type == SIMULATOR
