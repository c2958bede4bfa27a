"""Exact nearest-neighbor search over latents."""

import torch
from torch import Tensor

from engine.devices import OPTIMIZATIONS_ENABLED
from engine.models.kernels.jit import get_cpu_targets
from engine.models.kernels.nearest_cpu import LATENT_SIZES, SparseIndex

MAX_CHUNK_SCORES = {"cpu": 2_000_000, "cuda": 100_000_000}  # query-key scores in memory at once, by device type


class NearestNeighborIndex:
    """Finds the key with the lowest Euclidean distance to each query."""

    def __init__(self, keys: Tensor) -> None:
        """`keys` is [key_count, *latent]."""
        self.latent_ndim = keys.dim() - 1
        flat_keys = keys.detach().flatten(1).float()
        # Centering avoids cancellation in the score q·k - |k|²/2, which is highest for the nearest key.
        self.mean = flat_keys.mean(0)
        self.centered_keys = flat_keys - self.mean
        self.bias = -0.5 * self.centered_keys.square().sum(1)
        has_kernel = flat_keys.is_cpu and get_cpu_targets() and flat_keys.shape[1] in LATENT_SIZES
        self.sparse_index = SparseIndex(get_cpu_targets()[0], flat_keys) if has_kernel else None

    def find_nearest(self, queries: Tensor) -> Tensor:
        """The index [...] of the key nearest to each of `queries` [..., *latent]."""
        batch_shape = queries.shape[: -self.latent_ndim]
        flat_queries = queries.reshape(-1, len(self.mean)).to(self.mean)
        if self.sparse_index and OPTIMIZATIONS_ENABLED.get():
            return self.sparse_index.find_nearest(flat_queries).view(batch_shape)
        chunk_size = max(1, MAX_CHUNK_SCORES[flat_queries.device.type] // len(self.bias))
        indices = [
            torch.addmm(self.bias, chunk - self.mean, self.centered_keys.T).max(1).indices
            for chunk in flat_queries.split(chunk_size)
        ]
        return torch.cat(indices).view(batch_shape)
