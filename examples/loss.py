"""A plug-in loss term. Usage: lab train vector --loss examples/loss.py:straightness"""

from torch import Tensor
from torch.nn.functional import cosine_similarity

from engine.models.losses import Rollout

WEIGHT = 0.1


def straightness(rollout: Rollout) -> Tensor:
    """Match the angle between consecutive latent displacements to the angle between consecutive actions."""
    displacements = rollout.codes.flatten(3).diff(dim=2)  # [layouts, batch_size, steps, latent_dim]
    errors = _compute_consecutive_cosines(displacements) - _compute_consecutive_cosines(rollout.pushes)
    return WEIGHT * errors.square().mean()


def _compute_consecutive_cosines(vectors: Tensor) -> Tensor:
    return cosine_similarity(vectors[:, :, 1:], vectors[:, :, :-1], dim=-1, eps=1e-3)
