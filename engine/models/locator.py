"""Position probes: they read a 2-D position from a latent, and are fitted without labels.

The only supervision is that the displacement between consecutive positions must equal the action. Positions are
therefore in units of actions, along the actions' axes, from an arbitrary origin.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import relu

from engine.models.optimizer import FusedAdam

POSITION_DIM = 2  # a probe can be fitted only to actions of this size
EDGES_PER_SIDE = 19  # the wavefront's resolution: graph edges along the longer side of the visited area
FIT_BATCH_SIZE = 64  # sequences


class Locator(nn.Module):
    """Maps latents [..., *latent] to positions [..., 2]."""

    bounds: Tensor  # [2, 2]: the minimum and the maximum of the positions seen in fitting
    fit_steps = 600

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("bounds", torch.tensor([[0.0, 0.0], [EDGES_PER_SIDE, EDGES_PER_SIDE]]))

    @property
    def edge_length(self) -> float:
        """The length of a graph edge, in actions. It is about 1 in the built-in rooms."""
        return min(max(float((self.bounds[1] - self.bounds[0]).max()) / EDGES_PER_SIDE, 0.01), 50)

    @property
    def steps_per_edge(self) -> int:
        """The number of actions that traverse a graph edge."""
        return max(1, math.ceil(self.edge_length - 0.2))

    def initialize(self, latents: Tensor, actions: Tensor) -> None:
        """Set initial weights from `latents` [sequences, steps + 1, *latent] and `actions` [sequences, steps, 2]."""


class MapLocator(Locator):
    """For feature maps: a linear function of the center of mass of the salient cells."""

    moments: Tensor
    fit_steps = 100

    def __init__(self, channels: int, side: int) -> None:
        super().__init__()
        self.salience = nn.Parameter(torch.ones(channels))
        self.threshold = nn.Parameter(torch.zeros(()))
        self.axes = nn.Parameter(torch.eye(2))  # from cells to action units
        coordinates = torch.arange(side) - (side - 1) / 2
        moments = torch.cat([torch.cartesian_prod(coordinates, coordinates), torch.ones(side * side, 1)], 1)
        self.register_buffer("moments", moments, persistent=False)

    def forward(self, latents: Tensor) -> Tensor:
        return self.compute_center_of_mass(latents) @ self.axes

    def compute_center_of_mass(self, latents: Tensor) -> Tensor:
        """The row and column [..., 2] of the salient part of `latents`, in cells from the map's center."""
        mass = relu((self.salience[:, None] * latents.flatten(-2)).sum(-2) - self.threshold)
        sums = mass @ self.moments
        return sums[..., :2] / (sums[..., 2:] + 1e-6)

    @torch.no_grad()
    def initialize(self, latents: Tensor, actions: Tensor) -> None:
        features = latents.flatten(0, 1).flatten(2)  # [frames, channels, cells]
        background = features.mean(0)
        foreground = features - background
        peak_indices = foreground.square().sum(1, keepdim=True).argmax(2, keepdim=True)
        peak = foreground.take_along_dim(peak_indices, 2).mean((0, 2))
        self.salience.copy_(peak / peak.square().sum().clamp(min=1e-12))
        self.threshold.copy_(self.salience @ background.median(1).values + 0.15)

        # Iteratively reweighted least squares, which treats collisions as outliers.
        displacements = self.compute_center_of_mass(latents).diff(dim=1).flatten(0, 1)
        targets = actions.flatten(0, 1)
        weights = torch.ones_like(displacements[:, :1])
        for _ in range(10):
            weighted = (weights * displacements).T
            normal_matrix = weighted @ displacements + 1e-6 * torch.eye(2, device=displacements.device)
            self.axes.copy_(torch.linalg.solve_ex(normal_matrix, weighted @ targets).result)
            weights = 1 / ((displacements @ self.axes - targets).norm(dim=1, keepdim=True) + 0.02)


class VectorLocator(Locator):
    """An MLP, for any latent vector of `size` elements."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.read = nn.Sequential(nn.Linear(size, 64), nn.SiLU(), nn.Linear(64, POSITION_DIM))

    def forward(self, latents: Tensor) -> Tensor:
        return 4 * self.read(latents)


def fit_locator(locator: Locator, latents: Tensor, predicted_latents: Tensor, actions: Tensor) -> None:
    """Fit `locator` in place, and set its bounds.

    `latents` are [sequences, steps + 1, *latent], `predicted_latents` [sequences, steps, *latent], and `actions`
    [sequences, steps, 2].
    """
    locator.initialize(latents, actions)
    locator.requires_grad_(True)
    optimizer = FusedAdam(locator.parameters(), betas=(0.9, 0.999), max_gradient_norm=None)
    batches = torch.arange(len(latents), device=latents.device).split(FIT_BATCH_SIZE)
    with torch.enable_grad():
        for step in range(locator.fit_steps):
            indices = batches[step % len(batches)]
            positions = locator(latents[indices])
            # The L1 loss is robust to collisions, where the displacement differs from the action.
            displacement_loss = (positions.diff(dim=1) - actions[indices]).abs().mean()
            consistency_loss = (locator(predicted_latents[indices]) - positions[:, 1:]).abs().mean()
            (displacement_loss + 0.2 * consistency_loss).backward()
            optimizer.step(locator.fit_steps / 60_000 * (1 - step / locator.fit_steps))
    locator.requires_grad_(False)
    locator.bounds.copy_(torch.stack(locator(latents).flatten(0, 1).aminmax(dim=0)))


def compute_locator_error(locator: Locator, latents: Tensor, actions: Tensor) -> float:
    """The median displacement error relative to the median action; about 1 for a probe that has learned nothing.

    Where a graph edge takes several actions, displacements and actions are summed over that many steps.
    """
    window = min(locator.steps_per_edge, actions.shape[1])
    errors = (locator(latents).diff(dim=1) - actions).unfold(1, window, 1).sum(-1)
    summed_actions = actions.unfold(1, window, 1).sum(-1)
    return float(errors.norm(dim=-1).median() / summed_actions.norm(dim=-1).median())
