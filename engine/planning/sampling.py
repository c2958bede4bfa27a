"""The cross-entropy method (CEM) and model predictive path integral control (MPPI).

Both sample action sequences from a diagonal Gaussian and refit it to the weighted samples. They differ in the weights.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from engine.actions import clip_actions
from engine.strategy import PlannerSettings

# Maps action sequences [envs, num_samples, horizon, action_dim] to the cost of each step [envs, num_samples, horizon].
type RouteCost = Callable[[Tensor], Tensor]

MIN_STD = 0.05  # added to CEM's refitted std, so that sampling continues after the elites converge


@dataclass(frozen=True)
class Round:
    """The result of one planner iteration."""

    iteration: int  # counted from 1
    pushes: Tensor  # [envs, num_samples, horizon, action_dim]: the candidate action sequences
    costs: Tensor  # [envs, num_samples]; infinite where the cost was not finite
    weights: Tensor  # [envs, num_samples]; each row sums to 1
    plan: Tensor  # [envs, horizon, action_dim]: the best action sequence so far

    @property
    def is_flat(self) -> Tensor:
        """[envs]: whether all candidates have the same cost, so that the planner has no signal."""
        min_cost, max_cost = self.costs.aminmax(dim=1)
        return ~(max_cost > min_cost.add(min_cost.abs(), alpha=1e-6))


class Planner(Protocol):
    """A trajectory optimizer for model predictive control (MPC)."""

    horizon: int  # actions in a plan
    carry_out: int  # the receding horizon: actions executed before replanning

    def search(self, cost: RouteCost, plan: Tensor, generators: Sequence[torch.Generator], /) -> Iterator[Round]:
        """Optimize `plan` [envs, horizon, action_dim], yielding each iteration. The last one's plan is executed.

        Each environment samples from its own entry of `generators`, so that its result does not depend on the batch.
        """


def total(step_costs: Tensor) -> Tensor:
    """Sum `step_costs` [envs, num_samples, horizon] over the horizon. A sum that is not finite becomes infinity."""
    return step_costs.sum(-1).nan_to_num(nan=torch.inf, posinf=torch.inf, neginf=torch.inf)


def elite_weights(costs: Tensor, elites: int) -> Tensor:
    """CEM weights for `costs` [envs, num_samples]: 1 / `elites` for the `elites` lowest costs, and 0 for the rest."""
    elite_indices = costs.topk(elites, largest=False).indices
    return torch.zeros_like(costs).scatter_(1, elite_indices, 1 / elites)


def compute_mppi_weights(costs: Tensor, temperature: float) -> Tensor:
    """MPPI weights for `costs` [envs, num_samples]: softmax(-costs / temperature)."""
    # Subtracting the minimum, in double precision, keeps the softmax finite for any temperature > 0.
    excess_costs = (costs - costs.amin(1, keepdim=True)).nan_to_num(nan=0, posinf=torch.inf).double()
    return (-excess_costs / temperature).softmax(1).float()


def compute_weighted_mean(samples: Tensor, weights: Tensor) -> Tensor:
    """Average `samples` [envs, num_samples, horizon, action_dim] with `weights` [envs, num_samples]."""
    return (weights[..., None, None] * samples).sum(1)


def sample_noise(shape: Sequence[int], generators: Sequence[torch.Generator], device: torch.device) -> Tensor:
    """Standard normal noise [envs, *shape], with one row from each of `generators`."""
    return torch.stack([torch.randn(shape, generator=generator, device=device) for generator in generators])


class SamplingPlanner:
    """MPPI if `settings.name` is "mppi", and CEM otherwise."""

    def __init__(self, settings: PlannerSettings) -> None:
        self.settings = settings
        self.horizon = settings.horizon
        self.carry_out = min(settings.carry_out, settings.horizon)

    def search(self, cost: RouteCost, plan: Tensor, generators: Sequence[torch.Generator]) -> Iterator[Round]:
        """See `Planner.search`. `plan` [envs, horizon, action_dim] is the initial mean."""
        settings = self.settings
        num_samples = settings.samples
        is_mppi = settings.name == "mppi"
        mean = plan
        std = torch.full_like(mean, settings.noise)
        for iteration in range(1, settings.rounds + 1):
            # Sample action sequences [envs, num_samples, horizon, action_dim].
            noise = sample_noise((num_samples, *mean.shape[1:]), generators, mean.device)
            actions = clip_actions(mean[:, None] + std[:, None] * noise)

            # Roll them out and weight them: by a softmax in MPPI, and uniformly over the elites in CEM.
            costs = settings.cost_scale * total(cost(actions))
            if is_mppi:
                weights = compute_mppi_weights(costs, settings.temperature)
            else:
                weights = elite_weights(costs, settings.elites)

            # Refit the Gaussian. MPPI keeps its std fixed.
            mean = compute_weighted_mean(actions, weights)
            if not is_mppi:
                std = compute_weighted_mean((actions - mean[:, None]) ** 2, weights).sqrt() + MIN_STD
            yield Round(iteration, actions, costs, weights, mean)
