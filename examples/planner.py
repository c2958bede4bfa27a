"""A plug-in planner. Usage: lab eval --planner examples/planner.py:Doglegs --horizon 12"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from engine.planning.sampling import Round, RouteCost, elite_weights, total
from engine.strategy import PlannerSettings


class Doglegs:
    """Random shooting over 2D action sequences that consist of two straight segments at full speed."""

    def __init__(self, settings: PlannerSettings) -> None:
        self.num_samples = settings.samples
        self.horizon = settings.horizon
        self.carry_out = 2  # actions executed before replanning

    def search(self, cost: RouteCost, plan: Tensor, generators: Sequence[torch.Generator]) -> Iterator[Round]:
        # Each environment samples from its own generator, so that its result does not depend on the batch.
        uniforms = torch.stack(
            [torch.rand(self.num_samples, 3, generator=generator, device=plan.device) for generator in generators]
        )
        first_heading, second_heading, switch_time = uniforms[..., None].unbind(2)  # each [envs, num_samples, 1]
        times = torch.arange(self.horizon, device=plan.device) / self.horizon
        angles = 2 * torch.pi * torch.where(times < switch_time, first_heading, second_heading)
        actions = torch.stack([angles.cos(), angles.sin()], -1)  # [envs, num_samples, horizon, 2]
        costs = total(cost(actions))
        weights = elite_weights(costs, 1)
        yield Round(1, actions, costs, weights, plan=(weights[..., None, None] * actions).sum(1))
