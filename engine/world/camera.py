"""Renders observations of the built-in world, which are a model's only input."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.tensors import get_array_module
from engine.world.geometry import rasterize_walls
from engine.world.room import Room

IMAGE_SIZE = 32
AGENT_STD = 1 / 32  # of the Gaussian that shows the agent


def render(room: Room, positions: Tensor) -> Tensor:
    """Observations [..., 2, 32, 32] of agents at `positions` [..., 2].

    Channel 0 shows the agent and channel 1 the walls. Row 0 is at y = 0.
    """
    agent_channel = render_agents(positions)
    return torch.stack([agent_channel, render_walls(room, positions.device).expand_as(agent_channel)], -3)


def render_agents[Array: (Tensor, NDArray[np.float32])](positions: Array) -> Array:
    """Channel 0 of `render`, [..., 32, 32]."""
    xp = get_array_module(positions)
    exponents = (_get_pixel_centers(xp, positions.device) - positions[..., None]) ** 2 * (-0.5 / AGENT_STD**2)
    # The clamp keeps the tails out of the subnormal range, in which CPU multiplication is very slow.
    profiles = xp.exp(exponents.clip(min=-20))
    return profiles[..., 1, :, None] * profiles[..., 0, None, :]


@lru_cache(maxsize=64)
def render_walls(room: Room, device: torch.device) -> Tensor:
    """The fraction [32, 32] of each pixel that walls cover. Callers share the result."""
    return torch.from_numpy(rasterize_walls(room, IMAGE_SIZE).astype(np.float32)).to(device)


@lru_cache
@torch.inference_mode(False)
def _get_pixel_centers(xp: Any, device: torch.device | str) -> Any:
    return (xp.arange(IMAGE_SIZE, dtype=xp.float32, device=device) + 0.5) / IMAGE_SIZE
