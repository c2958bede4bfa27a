"""LeWorldModel's architecture as a plug-in model.

A vision transformer and a projector embed each frame. A causal transformer over the last few embeddings predicts the
next one, conditioned on the action by AdaLN-zero. The loss is prediction error plus SIGReg, which lewm.toml selects.

Try it: lab train --config examples/lewm.toml --env swm-tworoom

It differs from the paper in being smaller, in training on open-loop rollouts instead of teacher forcing, and in that
only the newest embedding is conditioned on an action: a latent state holds past frames, but not past actions.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, pad, scaled_dot_product_attention

from engine.card import Design
from engine.models.base import Predictor, View, WorldModel
from engine.models.locator import VectorLocator

EMBEDDING_DIM = 64
HEAD_DIM = 32
ENCODER_DEPTH = 3
PREDICTOR_DEPTH = 3
PATCHES_PER_SIDE = 8  # patches of 28 pixels at an image size of 224
DROPOUT = 0.1


class Attention(nn.Module):
    """Multi-head self-attention over tokens [n, length, dim]."""

    def __init__(self, dim: int, is_causal: bool) -> None:
        super().__init__()
        self.is_causal = is_causal
        inner_dim = HEAD_DIM * max(1, dim // HEAD_DIM)
        self.to_qkv = nn.Linear(dim, 3 * inner_dim)
        self.to_output = nn.Linear(inner_dim, dim)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.to_qkv(tokens).unflatten(-1, (3, -1, HEAD_DIM)).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(query, key, value, is_causal=self.is_causal)
        return self.to_output(attended.transpose(1, 2).flatten(2))


def build_mlp(dim: int, dropout: float) -> nn.Module:
    """A transformer's feed-forward layer."""
    return nn.Sequential(nn.Linear(dim, 4 * dim), nn.GELU(), nn.Dropout(dropout), nn.Linear(4 * dim, dim))


class EncoderBlock(nn.Module):
    """A pre-norm transformer block."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.attention = nn.Sequential(nn.LayerNorm(dim), Attention(dim, is_causal=False))
        self.mlp = nn.Sequential(nn.LayerNorm(dim), build_mlp(dim, dropout=0))

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.attention(tokens)
        return tokens + self.mlp(tokens)


class AdaLNZeroBlock(nn.Module):
    """A causal transformer block whose condition shifts, scales and gates both branches. It starts as the identity."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList([Attention(dim, is_causal=True), build_mlp(dim, DROPOUT)])
        self.modulation = nn.Linear(dim, 6 * dim)
        nn.init.zeros_(self.modulation.weight)
        nn.init.zeros_(self.modulation.bias)

    def forward(self, tokens: Tensor, conditions: Tensor) -> Tensor:
        for branch, modulation in zip(self.branches, self.modulation(conditions).chunk(2, -1), strict=True):
            shift, scale, gate = modulation.chunk(3, -1)
            tokens = tokens + gate * branch(layer_norm(tokens, tokens.shape[-1:]) * (1 + scale) + shift)
        return tokens


class VisionTransformer(nn.Module):
    """Maps frames [n, channels, image_size, image_size] to the projected class token [n, EMBEDDING_DIM]."""

    def __init__(self, channels: int, image_size: int, dim: int) -> None:
        super().__init__()
        patch_size = image_size // PATCHES_PER_SIDE
        self.to_patches = nn.Conv2d(channels, dim, patch_size, stride=patch_size)
        self.class_token = nn.Parameter(torch.zeros(1, 1, dim))
        self.positions = nn.Parameter(0.2 * torch.randn(1, (image_size // patch_size) ** 2, dim))
        self.blocks = nn.Sequential(*(EncoderBlock(dim) for _ in range(ENCODER_DEPTH)), nn.LayerNorm(dim))
        # Layer normalization confines the class token to a sphere, on which SIGReg could not make it Gaussian.
        self.projector = nn.Sequential(
            nn.Linear(dim, 4 * dim), nn.BatchNorm1d(4 * dim), nn.GELU(), nn.Linear(4 * dim, EMBEDDING_DIM)
        )

    def forward(self, frames: Tensor) -> Tensor:
        patches = self.to_patches(frames).flatten(2).mT + self.positions
        tokens = torch.cat([self.class_token.expand(len(frames), -1, -1), patches], 1)
        return self.projector(self.blocks(tokens)[:, 0])


class NewestFrameLocator(VectorLocator):
    """Reads the position from the newest embedding of latents [..., history, EMBEDDING_DIM]."""

    def forward(self, latents: Tensor) -> Tensor:
        return super().forward(latents[..., -1, :])


class LeWM(WorldModel):
    """The latent is [history, EMBEDDING_DIM]: one embedding per frame, oldest first."""

    def __init__(self, design: Design) -> None:
        super().__init__()
        dim = design.width
        self.history = design.history
        self.encoder = VisionTransformer(design.planes // design.history, design.image_size, dim)
        self.action_encoder = nn.Sequential(nn.Linear(design.action_size, dim), nn.SiLU(), nn.Linear(dim, dim))
        self.to_tokens = nn.Linear(EMBEDDING_DIM, dim)
        self.positions = nn.Parameter(0.2 * torch.randn(design.history, dim))
        self.blocks = nn.ModuleList(AdaLNZeroBlock(dim) for _ in range(PREDICTOR_DEPTH))
        self.to_change = nn.Linear(dim, EMBEDDING_DIM)
        nn.init.zeros_(self.to_change.weight)
        nn.init.zeros_(self.to_change.bias)
        self.locator = NewestFrameLocator(EMBEDDING_DIM)

    def encode(self, observations: Tensor) -> View:
        frames = observations.unflatten(1, (self.history, -1)).flatten(0, 1)
        latents = self.encoder(frames).float().unflatten(0, (-1, self.history))
        return View(latents, scene=latents[:, 0, :0])

    def predictor(self, scene: Tensor) -> Predictor:
        def predict(latents: Tensor, actions: Tensor) -> Tensor:
            conditions = pad(self.action_encoder(actions)[:, None], (0, 0, self.history - 1, 0))
            tokens = self.to_tokens(latents) + self.positions
            for block in self.blocks:
                tokens = block(tokens, conditions)
            next_embedding = latents[:, -1:] + self.to_change(tokens[:, -1:])
            return torch.cat([latents[:, 1:], next_embedding], 1)

        return predict

    def get_smoothing_fn(self, context: Tensor) -> Callable[[Tensor], Tensor]:
        """A goal is one frame, so only the newest embedding is compared with it."""
        return lambda latents: latents[..., -1, :]
