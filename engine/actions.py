"""Normalized actions, which models and planners work with. A preprocessor maps them to an environment's units."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.tensors import get_array_module

PLANAR_ACTION_SIZE = 2


def clip_actions[Array: (Tensor, NDArray[np.float32])](actions: Array) -> Array:
    """Clip `actions` [..., action_size] to the unit disc if they are planar, and otherwise to the box [-1, 1].

    The disc gives a planar agent the same top speed in every direction.
    """
    if actions.shape[-1] != PLANAR_ACTION_SIZE:
        return actions.clip(-1, 1)
    return actions / get_array_module(actions).hypot(actions[..., :1], actions[..., 1:]).clip(min=1)


def get_unit_directions(count: int, device: torch.device | None = None) -> Tensor:
    """Planar unit vectors [count, 2] at evenly spaced angles."""
    angles = torch.arange(count, device=device) * (2 * math.pi / count)
    return torch.stack([angles.cos(), angles.sin()], -1)
