"""A bounded sample of a dataset, as thumbnails. The checks and the preprocessor's fit read only this."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.data.episodes import EpisodeDataset, concatenate_ranges
from engine.data.motion import Motion, estimate_motion
from engine.data.preprocessing import FloatArray, compute_magnitudes, resize_frames
from engine.data.segments import Segments, count_frames, iter_frame_chunks
from engine.schema import DEFAULT_IMAGE_SIZE

MAX_SAMPLE_FRAMES = 6000
MAX_SAMPLE_VALUES = 500_000_000  # pixel values that are read: 3,300 color frames of 224 px


@dataclass(frozen=True)
class DatasetSample:
    """Segments laid end to end. Transition i leads from thumbnail i to i + 1, unless its action is NaN."""

    dataset: EpisodeDataset
    frame_indices: NDArray[np.int64]  # [n], in the dataset
    segment_lengths: NDArray[np.int64]
    thumbnails: FloatArray  # [n, channels, 32, 32], in the recorded units
    actions: FloatArray  # [n, action_size], NaN on a segment's last frame
    max_magnitude: float  # of the full-size frames
    dtype: np.dtype[Any]  # of the stored frames

    @cached_property
    def transition_indices(self) -> NDArray[np.int64]:
        return np.flatnonzero(~np.isnan(self.actions[:, 0]))

    @cached_property
    def motion(self) -> Motion:
        return estimate_motion(self.thumbnails, self.transition_indices)


def read_sample(dataset: EpisodeDataset, segments: Segments) -> DatasetSample:
    """Read the first of the shuffled `segments`, up to the sample's size limits."""
    max_frames = min(MAX_SAMPLE_FRAMES, MAX_SAMPLE_VALUES // math.prod(dataset.frame_shape))
    segments = segments[: int(count_frames(segments).cumsum().searchsorted(max_frames)) + 1]
    segments = segments[segments[:, 0].argsort()]
    lengths = count_frames(segments)
    frame_indices = concatenate_ranges(segments[:, 0], lengths)
    thumbnails = []
    max_magnitude = 0.0
    for frames in iter_frame_chunks(dataset, frame_indices):
        thumbnails.append(resize_frames(frames, DEFAULT_IMAGE_SIZE, DEFAULT_IMAGE_SIZE))
        max_magnitude = max(max_magnitude, float(compute_magnitudes(frames).max()))
    actions = dataset.actions[frame_indices]
    actions[lengths.cumsum() - 1] = np.nan
    return DatasetSample(
        dataset, frame_indices, lengths, np.concatenate(thumbnails), actions, max_magnitude, frames.dtype
    )
