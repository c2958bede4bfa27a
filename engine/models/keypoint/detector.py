"""The keypoint detector: a heatmap of the agent, and the soft-argmax around its peak."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, relu

HIDDEN_CHANNELS = 8
WINDOW_RADIUS = 7  # pixels around the peak that the soft-argmax can read; it covers the diameter of a downsampled agent


class Standardize(nn.Module):
    """Shifts and scales frames [n, channels, height, width] by statistics of the training frames."""

    mean: Tensor
    std: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("std", torch.ones(()))

    def fit(self, frames: Tensor) -> None:
        """Set the mean of each channel and one standard deviation from `frames`."""
        self.mean.copy_(frames.mean((0, 2, 3))[:, None, None])
        self.std.copy_((frames - self.mean).square().mean().sqrt().clamp(min=1e-3))

    def forward(self, frames: Tensor) -> Tensor:
        return (frames - self.mean) / self.std


class KeypointDetector(nn.Module):
    """Frames to heatmap logits. It is convolutional, so it takes frames of any size."""

    agent_radius: Tensor
    min_peak_logit: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.standardize = Standardize(channels)
        self.color_layer = nn.Conv2d(channels, HIDDEN_CHANNELS, 3)
        self.shape_layer = nn.Conv2d(HIDDEN_CHANNELS, HIDDEN_CHANNELS, 3, dilation=2)
        self.output_layer = nn.Linear(HIDDEN_CHANNELS, 1, bias=False)
        self.register_buffer("agent_radius", torch.tensor(2.0))  # in pixels, at half of the agent's contrast
        self.register_buffer("min_peak_logit", torch.tensor(0.0))  # a lower peak is not the agent seen in training

    def forward(self, frames: Tensor) -> Tensor:
        """Logits [n, height, width] for `frames` [n, channels, height, width]."""
        padded = pad(self.standardize(frames), (3, 3, 3, 3), mode="replicate")
        colors = relu(self.color_layer(padded.contiguous(memory_format=torch.channels_last)))
        features = relu(self.shape_layer(colors) + colors[..., 2:-2, 2:-2])
        return self.output_layer(features.movedim(1, -1))[..., 0]

    def get_cover_radius(self) -> Tensor:
        """The distance from the agent's center within which it can change a pixel."""
        return 1.5 * self.agent_radius + 1

    def detect(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """The agent's positions [n, 2] and the peak logits [n] in `frames` [n, channels, height, width]."""
        logits = self(frames)
        peak_logits, peak_indices = logits.flatten(1).max(1)
        peaks = torch.stack([peak_indices % logits.shape[2], peak_indices // logits.shape[2]], 1)
        line = torch.arange(-WINDOW_RADIUS, WINDOW_RADIUS + 1, device=frames.device)
        offsets = torch.cartesian_prod(line, line)
        x, y = (peaks[:, None] + offsets + WINDOW_RADIUS).unbind(-1)
        padded = pad(logits, (WINDOW_RADIUS,) * 4, value=-torch.inf)
        window = padded[torch.arange(len(frames), device=frames.device)[:, None], y, x]
        offsets = offsets.float()
        window = window.masked_fill(offsets.norm(dim=1) > 2 * self.agent_radius + 1, -torch.inf)
        return peaks + window.softmax(1) @ offsets, peak_logits
