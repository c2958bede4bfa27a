"""The interface that every dataset reader implements. It needs no torch."""

from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from engine.action_space import ActionSpace

MIN_SIDE = 4  # of a frame, in pixels
MAX_SIDE = 4096
MAX_CHANNELS = 16


class EpisodeDataset(Protocol):
    """Episodes of any lengths, laid end to end. Frames stay on disk until they are read."""

    path: Path
    format_name: str
    fingerprint: str  # changes with the content
    frame_shape: tuple[int, int, int]  # height, width, channels
    episode_lengths: NDArray[np.int64]  # [episodes], in frames
    actions: NDArray[np.float32]  # [frames, action_size]; row i leads from frame i to i + 1; NaN on an episode's last
    action_space: ActionSpace | None  # the environment's bounds, if the dataset records them
    env_name: str | None  # the preset that it was collected from, if known
    is_sequential: bool  # whether the first read of a frame must decompress all earlier frames

    def read_frames(self, frame_indices: NDArray[np.int64]) -> NDArray[Any]:
        """The frames [n, height, width, channels] at `frame_indices` [n], in the stored dtype."""


def concatenate_ranges(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """The indices `starts[i]` to `starts[i] + lengths[i] - 1` for each `i`, in one array."""
    return np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)
