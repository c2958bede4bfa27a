"""The scene encoder: which pixels are obstacles, and where the agent's center can therefore be."""

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, silu

from engine.models.keypoint.detector import Standardize

HIDDEN_CHANNELS = 16
KERNEL_RADIUS = 5  # pixels; the largest collision radius that the footprint can represent
FREE_THRESHOLD = 0.5  # the value of the free-space map where the agent touches an obstacle
FFT_MULTIPLE = 16
PALETTE_SIZE = 32


class SceneEncoder(nn.Module):
    """A per-pixel obstacle classifier, and the agent's footprint, which dilates obstacles into configuration space.

    The footprint is nonnegative, so an obstacle can only remove free space: junctions and corners that training
    never showed are composed from the walls that it did.
    """

    palette: Tensor
    palette_tolerance: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.standardize = Standardize(channels)
        self.hidden_layer = nn.Linear(channels, HIDDEN_CHANNELS)
        self.output_layer = nn.Linear(HIDDEN_CHANNELS, 1)
        line = torch.arange(-KERNEL_RADIUS, KERNEL_RADIUS + 1.0)
        # One kernel for obstacles and one for the region outside the frame, as logarithms.
        self.footprint = nn.Parameter((-1.25 - 1.5 * torch.hypot(line[:, None], line)).repeat(1, 2, 1, 1))
        self.register_buffer("palette", torch.zeros(PALETTE_SIZE, channels))  # colors that cover the training frames
        self.register_buffer("palette_tolerance", torch.tensor(1.0))

    def forward(self, frames: Tensor) -> Tensor:
        """Obstacle probabilities [n, 1, height, width] for `frames` [n, channels, height, width]."""
        return self.compute_obstacle_logits(frames).sigmoid()

    def compute_obstacle_logits(self, frames: Tensor) -> Tensor:
        """`forward` before the sigmoid."""
        hidden = silu(self.hidden_layer(self.standardize(frames).movedim(1, -1)))
        return self.output_layer(hidden).movedim(-1, 1)

    def get_kernel(self) -> Tensor:
        """The footprint [1, 2, side, side], made symmetric under rotations and reflections."""
        kernel = self.footprint.exp()
        kernel = kernel + kernel.transpose(2, 3)
        kernel = kernel + kernel.flip(2)
        return (kernel + kernel.flip(3)) / 8

    def compute_free_space(self, obstacles: Tensor) -> Tensor:
        """The map [n, 1, height, width] that is 1 where the agent's center can be, and 0 where it cannot."""
        return (1 - self.compute_overlap(obstacles, torch.ones_like(obstacles[:1]))).clamp(0, 1)

    def compute_overlap(self, obstacles: Tensor, inside: Tensor) -> Tensor:
        """The footprint's overlap [n, 1, height, width] with `obstacles`, and with what is not `inside` [n or 1, ...].

        The convolution goes through the FFT, which is several times faster than a direct one for this kernel.
        """
        height, width = obstacles.shape[2:]
        size = [-(-(side + KERNEL_RADIUS) // FFT_MULTIPLE) * FFT_MULTIPLE for side in (height, width)]
        kernel = self.get_kernel()
        obstacle_kernel, outside_kernel = torch.fft.rfft2(kernel, size).split(1, 1)
        spectrum = torch.fft.rfft2(obstacles, size) * obstacle_kernel - torch.fft.rfft2(inside, size) * outside_kernel
        overlap = torch.fft.irfft2(spectrum, size)
        return overlap[..., KERNEL_RADIUS:, KERNEL_RADIUS:][..., :height, :width] + kernel[:, 1].sum()

    def compute_novel_fraction(self, frames: Tensor) -> Tensor:
        """The fraction [n] of each frame's area that has a flat color far from every training color."""
        colors, deviations = get_block_colors(frames)
        is_novel = torch.cdist(colors, self.palette[None]).amin(2) > self.palette_tolerance
        return (is_novel & (deviations < self.palette_tolerance / 2)).float().mean(1)


def get_block_colors(frames: Tensor) -> tuple[Tensor, Tensor]:
    """The mean color [n, blocks, channels] of each 2×2 block, and the RMS distance [n, blocks] of its pixels from it.

    A block with a large distance is on an edge, whose blended color depends on the layout and not on the look.
    """
    means = avg_pool2d(frames, 2)
    variances = (avg_pool2d(frames.square(), 2) - means.square()).sum(1)
    return means.flatten(2).mT, variances.clamp(min=0).sqrt().flatten(1)
