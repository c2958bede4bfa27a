"""The cost function of the benchmarks' straight-line control. Workers load this file as a plug-in."""

from torch import Tensor

from engine.planning.measures import Measure


class StraightLineCost(Measure):
    """The distance between the positions that the model locates and the goal's. It reads no label and has no map."""

    def cost(self, latents: Tensor, env_indices: Tensor) -> Tensor:
        """The distances [n, samples, steps] of `latents` [n, samples, steps, latent]."""
        goal_positions = self.model.locator(self.goal.code[env_indices])
        return (self.model.locator(latents) - goal_positions[:, None, None]).norm(dim=-1)
