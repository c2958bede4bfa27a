"""Short random trajectories in the standard room for training, and rotation augmentation for their observations."""

import math

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, pad

from engine.actions import clip_actions
from engine.world.room import BORDER_MARGIN, WALL_LEFT, WALL_RIGHT, Room
from engine.world.simulator import is_free, roll


def sample_trajectories(
    room: Room, count: int, steps: int, generator: torch.Generator, door_starts: bool = True
) -> tuple[Tensor, Tensor]:
    """Sample positions [count, steps + 1, 2] and the actions [count, steps, 2] between them. `room` has one door."""
    assert room.door is not None
    device = generator.device
    stratum, x, y = torch.rand(3, count, generator=generator, device=device)
    # 30% start anywhere, 30% near the wall, and 40% near the door, or else near the wall too.
    x = torch.where(stratum < 0.3, x, 0.35 + 0.3 * x)
    if door_starts:
        y = torch.where(stratum < 0.6, y, room.door - 0.2 + 0.4 * y)
    starts = torch.stack([x, y], -1).clamp(BORDER_MARGIN, 1 - BORDER_MARGIN)
    nearest_face_x = torch.where(x < 0.5, WALL_LEFT - 1e-4, WALL_RIGHT + 1e-4)
    starts[:, 0] = torch.where(is_free(room, starts), starts[:, 0], nearest_face_x)

    noise = torch.randn(count, steps + 1, 2, generator=generator, device=device)
    actions = clip_actions(0.7 * noise[:, :1] + 0.5 * noise[:, 1:])  # one heading per trajectory, plus per-step noise
    return torch.cat([starts[:, None], roll(room, starts, actions)], 1), actions


def make_rotation_matrix(angle: float, mirrored: bool) -> list[list[float]]:
    """The matrix that rotates row vectors counterclockwise by `angle`, after negating x if `mirrored`."""
    cos, sin = math.cos(angle), math.sin(angle)
    sign = -1 if mirrored else 1
    return [[sign * cos, sign * sin], [-sin, cos]]


def rotate_images(images: Tensor, matrices: Tensor) -> Tensor:
    """Rotate each of `images` [n, height, width], with values in 0..1, about its center by `matrices` [n, 2, 2]."""
    grid = affine_grid(pad(matrices, (0, 1)), [len(images), 1, *images.shape[1:]], align_corners=False)
    rotated = grid_sample(images[:, None], grid, mode="bicubic", padding_mode="border", align_corners=False)
    return rotated[:, 0].clamp(0, 1)
