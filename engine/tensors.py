"""Small tensor utilities."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def apply_by_group(group_indices: Tensor, function: Callable[[int, Tensor], Tensor]) -> Tensor:
    """Call `function(group_index, rows)` for each value in `group_indices` [n], and join the results by row."""
    groups = group_indices.unique().tolist()
    rows = [(group_indices == group).nonzero()[:, 0] for group in groups]
    results = torch.cat([function(group, group_rows) for group, group_rows in zip(groups, rows, strict=True)])
    return results[torch.cat(rows).argsort()]


def get_array_module(array: Tensor | NDArray[Any]) -> Any:
    """`torch` or `numpy`, for code that runs on both. On a few values, NumPy's calls cost less than PyTorch's."""
    return np if isinstance(array, np.ndarray) else torch


def to_array(tensor: Tensor) -> NDArray[np.float64]:
    """A float64 copy on the CPU."""
    return tensor.cpu().numpy().astype(np.float64)
