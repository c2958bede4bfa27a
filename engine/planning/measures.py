"""Cost functions, which `--measure` selects: how far a predicted latent is from the goal."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.models.base import View, WorldModel
from engine.models.dispatch import LatentDistance, rollout_latents
from engine.planning.nearest_neighbors import NearestNeighborIndex
from engine.tensors import apply_by_group


@dataclass(frozen=True)
class Transition:
    """A real observation in some of the batch's environments."""

    env_indices: Tensor  # [n]
    view: View
    predicted: Tensor | None  # [n, *latent]; None at the start of an episode, and when the context has changed
    previous_context_prediction: Tensor | None = None  # [n, *latent], set only when the context has changed


class Measure:
    """The base class of cost functions, built for a batch of goals.

    A subclass defines `cost`. One that keeps a map also defines `observe`.
    """

    def __init__(self, model: WorldModel, goal: View) -> None:
        self.model = model
        self.goal = goal

    def cost(self, latents: Tensor, env_indices: Tensor) -> Tensor:
        """The cost [n, samples, steps] of `latents` [n, samples, steps, *latent] for the goals `env_indices` [n]."""
        raise NotImplementedError

    def rollout_cost(self, view: View, actions: Tensor, env_indices: Tensor) -> Tensor:
        """`cost` after each of `actions` [n, samples, steps, action_size]. Override it to fuse rollout and cost."""
        return self.cost(rollout_latents(self.model, view, actions), env_indices)

    def observe(self, transition: Transition) -> bool:
        """Called after each real step. Returns True if it replaced a tensor that `cost` reads, rather than refilled it.

        A CUDA graph of `cost` is then captured again.
        """
        return False

    def reset_goals(self, env_indices: Tensor, goal: View) -> "Measure | None":
        """The cost function with new goals for `env_indices` [n], or None to have it rebuilt for the whole batch."""
        return None

    def compute_field(self, latents: Tensor, env_index: int) -> Tensor:
        """The cost [n] of independent `latents` [n, *latent], which form no trajectory."""
        env_indices = torch.tensor([env_index], device=latents.device)
        return self.cost(latents[None, :, None], env_indices)[0, :, 0]

    def get_unreachable(self) -> Tensor:
        """Whether [batch] the cost function finds no path to the goal."""
        return torch.zeros(len(self.goal.code), dtype=torch.bool, device=self.goal.code.device)

    def get_surprised(self) -> Tensor:
        """Whether [batch] the observations contradict the model so much that its map means nothing."""
        return torch.zeros(len(self.goal.code), dtype=torch.bool, device=self.goal.code.device)

    def get_map_version(self, env_index: int) -> int:
        """A number that changes whenever a collision has changed the field."""
        return 0

    def get_image_field(self, env_index: int) -> Tensor | None:
        """The cost [height, width] over the frame, if the cost function holds a map in image coordinates."""
        return None

    def get_image_path(self, env_index: int) -> Tensor | None:
        """The planned path [points, 2] to the goal as fractions of the frame's width and height, if it is known."""
        return None


type CostFactory = Callable[[View], Measure]  # from the goals of a batch


class LatentDistanceCost(Measure):
    """The Euclidean distance to the goal's latent, after the smoothing that the episode's context defines.

    With `is_layout_shared`, one smoothing, that of the first context, serves the whole batch.
    """

    def __init__(self, model: WorldModel, goal: View, is_layout_shared: bool = False) -> None:
        super().__init__(model, goal)
        self.is_layout_shared = is_layout_shared or not goal.scene.numel()
        contexts = goal.scene[:1] if self.is_layout_shared else goal.scene
        self.distances = [LatentDistance(model, context[None]) for context in contexts]

    def observe(self, transition: Transition) -> bool:
        if transition.predicted is not None:
            return False
        env_indices = [0] if self.is_layout_shared else transition.env_indices.tolist()
        for env_index, context in zip(env_indices, transition.view.scene, strict=False):
            self.distances[env_index] = LatentDistance(self.model, context[None])
        return True

    def cost(self, latents: Tensor, env_indices: Tensor) -> Tensor:
        goals = self.goal.code[env_indices]
        return self._apply_by_layout(
            env_indices, lambda distance, rows: distance.compute_distances(latents[rows], goals[rows])
        )

    def rollout_cost(self, view: View, actions: Tensor, env_indices: Tensor) -> Tensor:
        if type(self).cost is not LatentDistanceCost.cost:  # the fused form would skip a subclass's cost
            return super().rollout_cost(view, actions, env_indices)
        goals = self.goal.code[env_indices]
        return self._apply_by_layout(
            env_indices,
            lambda distance, rows: distance.rollout_distances(view.select(rows), actions[rows], goals[rows]),
        )

    def _apply_by_layout(
        self, env_indices: Tensor, function: Callable[[LatentDistance, Tensor | slice], Tensor]
    ) -> Tensor:
        if len(self.distances) == 1:
            return function(self.distances[0], slice(None))
        return apply_by_group(env_indices, lambda env_index, rows: function(self.distances[env_index], rows))


class TableCost(Measure):
    """A table [batch, known] of distances, read at the nearest known latent."""

    def __init__(self, model: WorldModel, goal: View, index: NearestNeighborIndex, table: Tensor) -> None:
        super().__init__(model, goal)
        self.index = index
        self.table = table

    def cost(self, latents: Tensor, env_indices: Tensor) -> Tensor:
        return self.table[env_indices[:, None, None], self.index.find_nearest(latents)]
