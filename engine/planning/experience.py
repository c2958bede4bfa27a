"""The `experience` cost function for an agent that must gather its own experience, by exploring before it plans."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from engine.models.base import View, WorldModel
from engine.planning.landmark_graph import LandmarkGraph, generate_random_actions
from engine.planning.measures import Measure
from engine.seeding import derive_seed
from engine.tensors import apply_by_group


class Explorer:
    """Takes `step_count` random actions in one environment, and builds a landmark graph from what it observes."""

    def __init__(self, step_count: int, seed: int) -> None:
        self.step_count = step_count
        self.rng = np.random.default_rng(derive_seed("wander", seed))
        self.graph: LandmarkGraph | None = None
        self._first_view: View | None = None
        self._latents: list[Tensor] = []
        self._actions = torch.zeros(0)

    def restart_unless_known(self, model: WorldModel, goal: View) -> None:
        """Keep a finished graph if `goal` shows the layout that was explored. Otherwise explore again."""
        if self.graph is None or self._first_view is None or model.detect_context_change(self._first_view, goal).any():
            self.graph = None
            self._latents = []

    def explore(self, view: View, action_size: int) -> Tensor:
        """Record the `view` of one observation, and return the next action [action_size]."""
        if not self._latents:
            self._first_view = view
            actions = islice(generate_random_actions(self.rng, action_size), self.step_count + 1)
            self._actions = torch.stack(list(actions)).to(view.code.device)
        self._latents.append(view.code)
        action = self._actions[len(self._latents) - 1]
        if len(self._latents) > self.step_count:
            self.graph = LandmarkGraph(torch.cat(self._latents), self._actions[:-1])
            self._latents = []
        return action


class ExperienceCost(Measure):
    """Shortest paths in each environment's own landmark graph."""

    def __init__(self, model: WorldModel, explorers: Sequence[Explorer], goal: View) -> None:
        super().__init__(model, goal)
        self.cost_fns = {
            env_index: explorer.graph.make_cost_function(model, goal.select(slice(env_index, env_index + 1)))
            for env_index, explorer in enumerate(explorers)
            if explorer.graph is not None
        }

    def cost(self, latents: Tensor, env_indices: Tensor) -> Tensor:
        return apply_by_group(
            env_indices, lambda env_index, rows: self.cost_fns[env_index].cost(latents[rows], torch.zeros_like(rows))
        )
