"""What a dataset holds, and the results of its checks. It needs no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.action_space import ActionSpace
from engine.data.checks import CheckResult, run_checks
from engine.data.episodes import EpisodeDataset
from engine.data.fit_actions import fit_action_normalization
from engine.data.sample import read_sample
from engine.data.segments import cut_segments, get_episode_ranges


@dataclass(frozen=True)
class DatasetSummary:
    """The field names are the keys of `lab data --json`."""

    path: Path
    format: str
    fingerprint: str
    env: str | None
    episodes: int
    frames: int
    episode_length: dict[str, int]  # min, median and max, in frames
    frame_shape: tuple[int, int, int]
    dtype: str
    action_size: int
    action_range: ActionSpace  # as recorded
    action_bounds: ActionSpace  # without the part that the environment clips
    neutral_action: tuple[float, ...]
    sampled_frames: int  # that the checks read
    checks: list[CheckResult]


def summarize_dataset(dataset: EpisodeDataset) -> DatasetSummary:
    """Describe and check `dataset`, reading only a bounded sample of its frames."""
    sample = read_sample(dataset, cut_segments(dataset, get_episode_ranges(dataset), span=1))
    normalization = fit_action_normalization(sample)
    lengths = dataset.episode_lengths
    actions = dataset.actions
    return DatasetSummary(
        path=dataset.path,
        format=dataset.format_name,
        fingerprint=dataset.fingerprint,
        env=dataset.env_name,
        episodes=len(lengths),
        frames=len(actions),
        episode_length={"min": int(lengths.min()), "median": int(np.median(lengths)), "max": int(lengths.max())},
        frame_shape=dataset.frame_shape,
        dtype=sample.dtype.name,
        action_size=actions.shape[1],
        action_range=ActionSpace(low=np.nanmin(actions, 0).tolist(), high=np.nanmax(actions, 0).tolist()),
        action_bounds=normalization.bounds,
        neutral_action=normalization.offset,
        sampled_frames=len(sample.frame_indices),
        checks=run_checks(sample),
    )


def read_filmstrip(dataset: EpisodeDataset, episode_index: int, max_count: int) -> tuple[list[int], NDArray[Any]]:
    """Up to `max_count` evenly spaced steps of an episode, and their frames."""
    start, stop = get_episode_ranges(dataset)[episode_index]
    steps = np.unique(np.linspace(0, stop - start - 1, max_count).round().astype(np.int64))
    return steps.tolist(), dataset.read_frames(start + steps)
