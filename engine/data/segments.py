"""The split into training and validation data, as shuffled segments: the unit in which frames are read."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.data.episodes import EpisodeDataset, concatenate_ranges
from engine.data.preprocessing import compute_magnitudes
from engine.errors import InputError

SEQUENCES_PER_SEGMENT = 64
VALIDATION_FRACTION = 0.1
MAX_VALIDATION_FRAMES = 20_000
MIN_EPISODES_FOR_SPLIT = 10  # with fewer, long episodes are split by time
SEQUENTIAL_BLOCK_VALUES = 1 << 31  # a sequential dataset is shuffled within blocks of this many pixel values
READ_CHUNK_VALUES = 1 << 23
MAX_PIXEL_MAGNITUDE = 1e12  # sums of squares must fit in float32

type Segments = NDArray[np.int64]  # [n, 2]: (start, stop) frame ranges, each within one episode


class DatasetSplit(NamedTuple):
    """Segments that share no frame across the split. Each is in a fixed random order, so a prefix is a sample."""

    training: Segments
    validation: Segments


def get_episode_ranges(dataset: EpisodeDataset) -> Segments:
    """The (start, stop) frame range of each episode."""
    stops = dataset.episode_lengths.cumsum()
    return np.stack([stops - dataset.episode_lengths, stops], 1)


def count_frames(segments: Segments) -> NDArray[np.int64]:
    """The length of each segment."""
    return segments[:, 1] - segments[:, 0]


def split_dataset(dataset: EpisodeDataset, horizon: int, action_repeat: int = 1) -> DatasetSplit:
    """Hold out whole episodes, or the end of each if there are only a few long ones. No training seed affects this."""
    span = horizon * action_repeat
    episodes = get_episode_ranges(dataset)[dataset.episode_lengths > span]
    if not len(episodes):
        step_count = int(dataset.episode_lengths.max()) - 1
        max_horizon = step_count // action_repeat
        remedy = f"set the horizon to {max_horizon}" if max_horizon else "lower action_repeat"
        raise InputError(
            f"{dataset.path}: a sequence spans {span} steps, but no episode has over {step_count}: {remedy}"
        )

    lengths = count_frames(episodes)
    validation_size = min(round(VALIDATION_FRACTION * int(lengths.sum())), MAX_VALIDATION_FRAMES)
    is_long = lengths >= (2 if len(episodes) == 1 else 4) * (span + 1)
    has_few_episodes = lengths.max() * MIN_EPISODES_FOR_SPLIT > lengths.sum()
    if has_few_episodes and is_long.any():
        validation_lengths = np.maximum(span + 1, validation_size * lengths // lengths.sum())
        boundaries = episodes[:, 1] - np.where(is_long, validation_lengths, 0)
        training = np.stack([episodes[:, 0], boundaries], 1)
        validation = np.stack([boundaries, episodes[:, 1]], 1)[is_long]
    elif len(episodes) > 1:
        episodes = _shuffle_segments(dataset, episodes)
        count = max(1, int(count_frames(episodes).cumsum().searchsorted(validation_size, "right")))
        validation = episodes[:count]
        training = episodes[count:]
    else:
        raise InputError(
            f"{dataset.path}: one episode of {lengths[0]} frames cannot hold a training and a validation sequence "
            f"of {span + 1} frames: record more, or lower the horizon"
        )
    return DatasetSplit(cut_segments(dataset, training, span), cut_segments(dataset, validation, span))


def cut_segments(dataset: EpisodeDataset, ranges: Segments, span: int) -> Segments:
    """`ranges` cut into shuffled segments that overlap by `span`, so each sequence of `span` steps is in just one."""
    stride = max(SEQUENCES_PER_SEGMENT, 2 * span)
    ranges = ranges[ranges[:, 0].argsort()]
    counts = -((span - count_frames(ranges)) // stride)
    starts = np.repeat(ranges[:, 0], counts) + stride * concatenate_ranges(np.zeros_like(counts), counts)
    stops = np.minimum(starts + stride + span, np.repeat(ranges[:, 1], counts))
    return _shuffle_segments(dataset, np.stack([starts, stops], 1))


def iter_frame_chunks(
    dataset: EpisodeDataset, frame_indices: NDArray[np.int64], output_values: int = 0
) -> Iterator[NDArray[Any]]:
    """The finite frames at `frame_indices`, in chunks that stay small if each frame becomes `output_values` values."""
    chunk_size = max(1, READ_CHUNK_VALUES // max(math.prod(dataset.frame_shape), output_values))
    for start in range(0, len(frame_indices), chunk_size):
        indices = frame_indices[start : start + chunk_size]
        frames = dataset.read_frames(indices)
        if frames.dtype.kind == "f" and not (is_finite := compute_magnitudes(frames) < MAX_PIXEL_MAGNITUDE).all():
            location = format_frame_location(dataset, int(indices[is_finite.argmin()]))
            raise InputError(
                f"{dataset.path}: frames hold NaN or infinity (or exceed {MAX_PIXEL_MAGNITUDE:g}) in {location}"
            )
        yield frames


def format_frame_location(dataset: EpisodeDataset, frame_index: int) -> str:
    """`frame_index` as an episode and a step, for messages."""
    starts = get_episode_ranges(dataset)[:, 0]
    episode_index = int(starts.searchsorted(frame_index, "right")) - 1
    return f"episode {episode_index}, step {frame_index - starts[episode_index]}"


def _shuffle_segments(dataset: EpisodeDataset, segments: Segments) -> Segments:
    segments = np.random.default_rng(0).permutation(segments)
    if not dataset.is_sequential:
        return segments
    block_indices = segments[:, 0] * math.prod(dataset.frame_shape) // SEQUENTIAL_BLOCK_VALUES
    return segments[block_indices.argsort(kind="stable")]
