"""Planners with a single iteration: greedy descent and the random baseline."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from engine.actions import clip_actions, get_unit_directions
from engine.planning.sampling import Round, RouteCost, sample_noise, total
from engine.strategy import PlannerSettings

# Short actions let the agent stop on a goal and align with a narrow gap.
SHORT_ACTION_COUNT = 6
SHORT_ACTION_NORM = 0.3


def get_search_directions(count: int, action_dim: int, device: torch.device) -> Tensor:
    """Fixed unit vectors [directions, action_dim].

    In two dimensions, these are `count` evenly spaced directions. Otherwise they are both directions of every axis,
    followed (from three dimensions up) by pseudorandom directions until there are `count`.
    """
    if action_dim == 2:
        return get_unit_directions(count, device)
    axes = torch.eye(action_dim)
    oblique_count = 0 if action_dim == 1 else max(0, count - 2 * action_dim)
    oblique = torch.randn(oblique_count, action_dim, generator=torch.Generator().manual_seed(0))
    return torch.cat([axes, -axes, normalize(oblique, dim=1)]).to(device)


class GreedyPlanner:
    """Repeats each of a fixed set of actions over the horizon, and picks the best. Suits costs with no local minima."""

    carry_out = 1

    def __init__(self, settings: PlannerSettings) -> None:
        self.horizon = settings.horizon
        self.direction_count = settings.samples
        self._candidates: Tensor | None = None  # [samples, horizon, action_dim], built on the first search

    def search(self, cost: RouteCost, plan: Tensor, generators: Sequence[torch.Generator]) -> Iterator[Round]:
        """See `Planner.search`. Only the shape of `plan` [envs, horizon, action_dim] is used."""
        env_count, _, action_dim = plan.shape
        if self._candidates is None:
            full_actions = get_search_directions(self.direction_count, action_dim, plan.device)
            short_actions = SHORT_ACTION_NORM * get_search_directions(SHORT_ACTION_COUNT, action_dim, plan.device)
            candidates = clip_actions(torch.cat([full_actions, short_actions]))
            self._candidates = candidates[:, None].repeat(1, self.horizon, 1)
        actions = self._candidates.expand(env_count, -1, -1, -1)
        costs = total(cost(actions))
        best_indices = costs.argmin(1, keepdim=True)
        weights = torch.zeros_like(costs).scatter_(1, best_indices, 1)
        yield Round(1, actions, costs, weights, self._candidates.index_select(0, best_indices.view(-1)))


class RandomPlanner:
    """The random baseline: unit actions in uniformly random directions."""

    horizon = 1
    carry_out = 1

    def search(self, cost: RouteCost, plan: Tensor, generators: Sequence[torch.Generator]) -> Iterator[Round]:
        """See `Planner.search`. Only the shape of `plan` [envs, 1, action_dim] is used, and `cost` is never called."""
        env_count, _, action_dim = plan.shape
        actions = normalize(sample_noise((1, action_dim), generators, plan.device), dim=-1)
        costs = plan.new_zeros(env_count, 1)
        yield Round(1, actions[:, None], costs, weights=torch.ones_like(costs), plan=actions)
