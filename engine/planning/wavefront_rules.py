"""The rules that the wavefronts over a transition graph and over a pixel grid share. Units are the caller's."""

from collections.abc import Callable

import torch
from torch import Tensor

BARRIER_PENALTY = 40.0  # for crossing a barrier or a wall; finite, so that a false barrier never seals off the goal
SWEEPS_PER_CONVERGENCE_CHECK = 8  # each check synchronizes with the device


def sweep_until_converged(back_up: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """Value iteration: lower the upper bounds `values` to their Bellman backups `back_up(values)` until none falls."""
    while True:
        previous_values = values
        for _ in range(SWEEPS_PER_CONVERGENCE_CHECK):
            values = values.minimum(back_up(values))
        if not (values < previous_values).any():
            return values


def compute_jump_penalties(gains: Tensor, max_gains: Tensor | float) -> Tensor:
    """The penalty of each predicted step whose gain in arrival time exceeds `max_gains`.

    Such a step has passed through a wall, so its gain is canceled.
    """
    return (gains > max_gains) * (gains + BARRIER_PENALTY)


def compute_visit_penalties(squared_distances: Tensor, variance: float) -> Tensor:
    """A Gaussian around a stalled agent, which lifts the local minimum that holds it."""
    return (-squared_distances / (2 * variance)).clamp(min=-20).exp()


def detect_collisions(
    previous_positions: Tensor, positions: Tensor, predicted_positions: Tensor, min_error: float
) -> Tensor:
    """Whether [n] each real step to `positions` [n, 2] was shorter than predicted, and missed by over `min_error`."""
    differences = torch.stack([positions, predicted_positions]) - previous_positions
    step_lengths, predicted_step_lengths = torch.linalg.vector_norm(differences, dim=2)
    errors = torch.linalg.vector_norm(predicted_positions - positions, dim=1)
    return (step_lengths < predicted_step_lengths) & (errors > min_error)
