"""Transforms of the built-in room's observations that a model's design asks for."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate


def add_door_channel(observations: Tensor, door: float) -> Tensor:
    """Append a constant channel that holds the `door` height to `observations` [..., channels, side, side]."""
    return torch.cat([observations, torch.full_like(observations[..., :1, :, :], door - 0.5)], -3)


def resize_observations(observations: Tensor, image_size: int) -> Tensor:
    """Resample `observations` [..., channels, side, side] bilinearly to a side of `image_size` pixels."""
    if observations.shape[-1] == image_size:
        return observations
    images = observations.reshape(-1, *observations.shape[-3:])
    resized = interpolate(images, image_size, mode="bilinear", antialias=True)
    return resized.reshape(*observations.shape[:-2], image_size, image_size)


def stack_history(frames: Tensor, history: int) -> Tensor:
    """Stack each `history` consecutive `frames` [..., steps, channels, side, side] along the channels, oldest first.

    The result is [..., steps - history + 1, history × channels, side, side].
    """
    return frames.unfold(-4, history, 1).movedim(-1, -4).flatten(-4, -3)
