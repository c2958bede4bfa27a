"""A plug-in cost function. Usage: lab eval --measure examples/measure.py:BeeLine --planner greedy"""

from torch import Tensor

from engine.planning.measures import Measure


class BeeLine(Measure):
    """The Euclidean distance to the goal, by the model's position probe. A wall gives it a local minimum."""

    def cost(self, latents: Tensor, env_indices: Tensor) -> Tensor:
        positions = self.model.locator(latents)  # [envs, num_samples, horizon, 2]
        goal_positions = self.model.locator(self.goal.code[env_indices])  # [envs, 2]
        return (positions - goal_positions[:, None, None]).norm(dim=-1)
