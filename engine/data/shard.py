"""A shard: some segments of a dataset, preprocessed and in memory, with a sampling weight for each sequence."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.data.episodes import EpisodeDataset, concatenate_ranges
from engine.data.fit_preprocessor import subtract_backgrounds
from engine.data.preprocessing import FloatArray, Preprocessor
from engine.data.sampling_weights import cluster_layouts, compute_rarity, detect_collisions
from engine.data.segments import Segments, count_frames, get_episode_ranges, iter_frame_chunks
from engine.settings import TrainSettings


class Shard:
    """Sequences are numbered in the order of their layouts, so that those of one layout form a range."""

    def __init__(
        self,
        dataset: EpisodeDataset,
        preprocessor: Preprocessor,
        segments: Segments,
        settings: TrainSettings,
        device: torch.device,
    ) -> None:
        action_repeat = settings.action_repeat
        self._step_offsets = action_repeat * np.arange(settings.horizon + 1)
        self._history_offsets = action_repeat * np.arange(1 - settings.history, 1)

        # Each segment is stored after the frames that its first history needs.
        segments = segments[segments[:, 0].argsort()]
        episode_starts = get_episode_ranges(dataset)[:, 0]
        episode_starts = episode_starts[episode_starts.searchsorted(segments[:, 0], "right") - 1]
        context_lengths = np.minimum(segments[:, 0] - episode_starts, -self._history_offsets[0])
        lengths = context_lengths + count_frames(segments)
        offsets = lengths.cumsum() - lengths
        frame_indices = concatenate_ranges(segments[:, 0] - context_lengths, lengths)
        images = torch.from_numpy(_load_images(dataset, preprocessor, frame_indices, lengths))

        # Row i is the mean action from frame i to frame i + action_repeat, where the segment has both.
        transition_starts = concatenate_ranges(offsets, lengths - action_repeat)
        step_actions = preprocessor.to_model_actions(dataset.actions[frame_indices])
        actions = torch.zeros(step_actions.shape)
        actions[transition_starts] = torch.from_numpy(
            step_actions[transition_starts[:, None] + np.arange(action_repeat)].mean(1)
        )

        is_unmixed = preprocessor.mode == "unmix"
        labels = cluster_layouts(images[offsets]) if is_unmixed else np.zeros(len(segments), np.int64)
        order = labels.argsort(kind="stable")
        sequence_counts = (count_frames(segments) - self._step_offsets[-1])[order]
        self._starts = concatenate_ranges((offsets + context_lengths)[order], sequence_counts)
        self._segment_offsets = np.repeat(offsets[order], sequence_counts)
        self._labels = np.repeat(labels[order], sequence_counts)
        self.has_one_layout = not labels.any()

        weights = np.ones(len(self._starts))
        self.collision_rate: float | None = None  # the fraction of sequences with a collision
        if is_unmixed:  # a random policy seldom touches a wall and almost never a door, so those are oversampled
            is_collision = np.zeros(len(images), bool)
            is_collision[transition_starts] = detect_collisions(
                images, torch.from_numpy(transition_starts), actions[transition_starts], action_repeat
            )
            steps = self._starts[:, None] + self._step_offsets
            has_collision = is_collision[steps[:, :-1]].any(1)
            weights = compute_rarity(images)[steps].mean(1, dtype=np.float64) * (1 + has_collision)
            self.collision_rate = float(has_collision.mean())
        self._cumulative_weights = np.append(0, weights.cumsum())
        self._images = images.to(device)
        self._actions = actions.to(device)

    def sample_sequences(self, rng: np.random.Generator, count: int, same_layout: bool) -> tuple[Tensor, Tensor]:
        """Observations [count, horizon + 1, history × channels, size, size] and actions [count, horizon, size]."""
        start = 0
        stop = len(self._starts)
        if same_layout:
            label = self._labels[self._sample_indices(rng, 1, start, stop)[0]]
            start, stop = self._labels.searchsorted([label, label + 1])
        indices = self._sample_indices(rng, count, start, stop)
        steps = self._starts[indices, None] + self._step_offsets
        # Clamping repeats an episode's first frame.
        frames = np.maximum(steps[..., None] + self._history_offsets, self._segment_offsets[indices, None, None])
        images = self._images.index_select(0, torch.from_numpy(frames.ravel()).to(self._images.device))
        return images.view(*steps.shape, -1, *images.shape[2:]), self._actions[torch.from_numpy(steps[:, :-1])]

    def _sample_indices(self, rng: np.random.Generator, count: int, start: int, stop: int) -> NDArray[np.int64]:
        draws = rng.uniform(self._cumulative_weights[start], self._cumulative_weights[stop], count)
        return (self._cumulative_weights.searchsorted(draws, "right") - 1).clip(start, stop - 1)


def _load_images(
    dataset: EpisodeDataset, preprocessor: Preprocessor, frame_indices: NDArray[np.int64], lengths: NDArray[np.int64]
) -> NDArray[np.float16]:
    """The preprocessed frames at `frame_indices`, which form segments of `lengths`."""
    output_shape = preprocessor.output_shape
    images = np.empty((len(frame_indices), *output_shape), np.float16)
    frame_chunks = iter_frame_chunks(dataset, frame_indices, math.prod(output_shape))
    chunks: Iterable[FloatArray] = map(preprocessor.transform_frames, frame_chunks)
    if preprocessor.contrast:
        segments = np.split(np.concatenate(list(chunks)), lengths.cumsum()[:-1])
        chunks = subtract_backgrounds(preprocessor, segments)
    start = 0
    for chunk in chunks:
        # NumPy converts to half precision several times more slowly than PyTorch.
        torch.from_numpy(images[start : start + len(chunk)]).copy_(torch.from_numpy(preprocessor.suppress_noise(chunk)))
        start += len(chunk)
    return images
