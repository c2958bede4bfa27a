"""The spatial model's diffusion layer: one implicit step of anisotropic heat diffusion on the latent map.

Each edge's conductance is a learned function of the context in its two cells, and starts near 0. The temporal
smoothness loss raises it on edges that the agent traverses, and has no gradient for edges inside a wall.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

INITIAL_LOG_CONDUCTANCE = -3.0
LOGIT_SCALE = 8.0  # this layer trains late, when the learning rate is low
# The border truncates a blob, whose remainder would be closer to every goal. These weights of the outermost two
# rows and columns restore the truncated mass.
BORDER_WEIGHTS = (1.875, 0.75)
DIFFUSION_NORM_LOSS = 1.5  # a blob's squared norm falls by about 1 + this × the conductance


class HeatDiffusion(nn.Module):
    """If `fixed_conductance` is not 0, every edge has that conductance, which makes this an isotropic blur."""

    ends: Tensor  # [2, edges]: the cell indices at the two ends of each edge
    rim: Tensor  # [side, side]: the border weight of each cell

    def __init__(self, channels: int, side: int, fixed_conductance: float, has_border_weights: bool = True) -> None:
        super().__init__()
        self.fixed_conductance = fixed_conductance
        self.hidden = nn.Linear(2 * channels, 16)
        self.out = nn.Linear(16, 1)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)
        cell_indices = torch.arange(side * side).view(side, side)
        neighbor_pairs = [(cell_indices[:, :-1], cell_indices[:, 1:]), (cell_indices[:-1], cell_indices[1:])]
        ends = torch.cat([torch.stack(pair).flatten(1) for pair in neighbor_pairs], 1)
        self.register_buffer("ends", ends, persistent=False)
        border_weights = BORDER_WEIGHTS if has_border_weights else ()
        self.register_buffer("rim", make_border_map(border_weights, side), persistent=False)

    def conductance(self, context: Tensor) -> Tensor:
        """The conductances [n, edges] for `context` [n, channels, side, side]."""
        features = context.flatten(2)
        features = features - features.mean(2, keepdim=True)
        features = features / features.abs().amax((1, 2), keepdim=True).clamp(min=1e-3)
        source, target = features.mT[:, self.ends].unbind(1)
        with torch.autocast(context.device.type, enabled=False):
            logits = self.out(self.hidden(torch.cat([source + target, (source - target).abs()], -1)).tanh())[..., 0]
        if self.fixed_conductance:
            return torch.full_like(logits, self.fixed_conductance)
        return (INITIAL_LOG_CONDUCTANCE + LOGIT_SCALE * logits).clamp(-8, 6).exp()

    def forward(self, context: Tensor) -> Tensor:
        """The diffusion kernel [n, source cell, target cell]: rim × (I + L)⁻¹, for the weighted graph Laplacian L."""
        return self.build_kernel(self.conductance(context))

    def build_kernel(self, conductance: Tensor) -> Tensor:
        """`forward` for given conductances [n, edges]."""
        with torch.autocast(conductance.device.type, enabled=False):
            cell_count = self.rim.numel()
            adjacency = conductance.new_zeros(len(conductance), cell_count, cell_count)
            adjacency[:, self.ends[0], self.ends[1]] = conductance
            adjacency = adjacency + adjacency.mT
            # The offset keeps the inverse out of the subnormal range, where CPU arithmetic is very slow.
            system = torch.diag_embed(1 + adjacency.sum(2)) - adjacency - 1e-9
            return self.rim.view(-1, 1) * _invert_positive_definite(system)


def make_border_map(border_weights: Sequence[float], side: int) -> Tensor:
    """The weight [side, side] of each cell. `border_weights` are those of the outermost rows and columns."""
    weights = [*border_weights, *[1.0] * (side - 2 * len(border_weights)), *reversed(border_weights)]
    axis_weights = torch.tensor(weights, dtype=torch.float32, device="cpu")
    return axis_weights[:, None] * axis_weights


def replace_second_channel(latents: Tensor, diffused: Tensor, conductance: Tensor) -> Tensor:
    """`latents` [n, m, 2, side, side] with the maps `diffused` [n, m, side, side] as their second channel.

    Diffusion lowers a blob's norm. The gain roughly restores it, given the `conductance` [n, edges] of open floor.
    """
    gain = (1 + DIFFUSION_NORM_LOSS * conductance.median(1).values).sqrt()
    return torch.stack([latents[:, :, 0], gain.view(-1, 1, 1, 1) * diffused], 2)


def _invert_positive_definite(matrices: Tensor) -> Tensor:
    """By Cholesky factorization. On a GPU, `linalg.inv` takes several times as long and may synchronize."""
    factor = torch.linalg.cholesky_ex(matrices.detach()).L
    identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
    inverse_factor = torch.linalg.solve_triangular(factor, identity, upper=False)
    inverse = inverse_factor.mT @ inverse_factor
    # The second term is 0, and has the gradient of the inverse.
    return inverse - inverse @ (matrices - matrices.detach()) @ inverse if matrices.requires_grad else inverse
