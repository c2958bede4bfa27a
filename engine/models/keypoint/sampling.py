"""Pixel coordinates and bilinear sampling. A position is (x, y) in pixels, with pixel centers at whole numbers."""

import torch
from torch import Tensor
from torch.nn.functional import grid_sample


def get_pixel_positions(height: int, width: int, device: torch.device | None = None) -> Tensor:
    """The position of every pixel, [height, width, 2]."""
    rows, columns = (torch.arange(size, dtype=torch.float32, device=device) for size in (height, width))
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)


def get_squared_distances(positions: Tensor, height: int, width: int) -> Tensor:
    """The squared distance of every pixel from each of `positions` [..., 2], as [..., height, width]."""
    along_x = (torch.arange(width, device=positions.device) - positions[..., :1]).square()
    along_y = (torch.arange(height, device=positions.device) - positions[..., 1:]).square()
    return along_y[..., :, None] + along_x[..., None, :]


def sample_bilinear(images: Tensor, positions: Tensor, padding_mode: str = "zeros") -> Tensor:
    """The values [n, channels, a, b] of `images` [n, channels, height, width] at `positions` [n, a, b, 2]."""
    height, width = images.shape[2:]
    x, y = positions.unbind(-1)
    grid = torch.stack([x * (2 / width) + (1 / width - 1), y * (2 / height) + (1 / height - 1)], -1)
    return grid_sample(images, grid, padding_mode=padding_mode, align_corners=False)


def get_dihedral_matrices(device: torch.device | None = None) -> Tensor:
    """The eight rotations and reflections of a square, [8, 2, 2]."""
    signs = torch.tensor([[1.0, 1.0], [1.0, -1.0], [-1.0, 1.0], [-1.0, -1.0]], device=device)
    return torch.cat([signs.diag_embed(), signs.diag_embed().flip(1)])


def crop_images(images: Tensor, image_indices: Tensor, corners: Tensor, side: int) -> Tensor:
    """Square crops [n, channels, side, side] of `images` at `image_indices` [n], with integer `corners` [n, 2]."""
    return images.unfold(2, side, 1).unfold(3, side, 1)[image_indices, :, corners[:, 1], corners[:, 0]]
