"""The `closest` cost function: the smallest latent distance to the goal that a rollout has reached so far."""

from torch import Tensor

from engine.planning.measures import LatentDistanceCost


class ClosestApproachCost(LatentDistanceCost):
    """The running minimum of the latent distance. Its sum rewards a rollout that comes close, and does so early.

    The summed distance itself rewards staying near the goal on average. A system with momentum may be unable to stay
    at its goal, and may have to move away from it first, as a pendulum does to gain energy.
    """

    def cost(self, latents: Tensor, env_indices: Tensor) -> Tensor:
        return super().cost(latents, env_indices).cummin(2).values
