"""The part that all readers share: validation, the channel layout, and one-line errors."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.action_space import ActionSpace
from engine.data.episodes import MAX_CHANNELS, MAX_SIDE, MIN_SIDE, concatenate_ranges
from engine.errors import InputError

MAX_FRAMES = 100_000_000  # the actions of all frames are kept in memory
MAX_ACTION_SIZE = 256

# Sorted, unique row indices [n] to the stored frames [n, ...], with channels first, last or absent.
type RowReader = Callable[[NDArray[np.int64]], NDArray[Any]]


class StoredDataset:
    """An `EpisodeDataset` over stored rows, each with one frame and the action that follows it.

    Episode `i` occupies `episode_lengths[i]` rows from `episode_offsets[i]`; by default, episodes are contiguous.
    An episode ends at the first of its trailing NaN actions, and is dropped if it has no transition.
    """

    def __init__(
        self,
        *,
        path: Path,
        format_name: str,
        fingerprint: str,
        episode_lengths: NDArray[np.integer],
        actions: NDArray[Any],
        read_rows: RowReader,
        episode_offsets: NDArray[np.integer] | None = None,
        action_space: ActionSpace | None = None,
        env_name: str | None = None,
        is_sequential: bool = False,
    ) -> None:
        self.path = path
        self.format_name = format_name
        self.fingerprint = fingerprint
        self.action_space = action_space
        self.env_name = env_name
        self.is_sequential = is_sequential
        self._read_rows = read_rows

        actions = convert_actions(path, actions)
        lengths = np.asarray(episode_lengths, np.int64)
        offsets = lengths.cumsum() - lengths if episode_offsets is None else np.asarray(episode_offsets, np.int64)
        if ((offsets < 0) | (lengths < 0) | (offsets + lengths > len(actions))).any() or lengths.sum() > len(actions):
            raise InputError(f"{path} is damaged: its episode index does not fit its {len(actions):,} rows")
        lengths = _trim_nan_padding(path, actions, offsets, lengths)
        has_transition = lengths > 1
        if not has_transition.any():
            raise InputError(f"{path} holds no transition: each episode has under 2 frames, or only NaN actions")
        self.episode_lengths = lengths[has_transition]
        self._rows = concatenate_ranges(offsets[has_transition], self.episode_lengths)
        self.actions = actions[self._rows]
        self.actions[self.episode_lengths.cumsum() - 1] = np.nan
        if action_space is None:
            _check_continuous(path, self.actions)

        first_frame = read_rows(self._rows[:1])
        check_frame_format(path, first_frame.shape[1:], first_frame.dtype)
        _, height, width, channels = move_channels_last(first_frame).shape
        self.frame_shape = (height, width, channels)

    def read_frames(self, frame_indices: NDArray[np.int64]) -> NDArray[Any]:
        """The frames [n, height, width, channels] at `frame_indices` [n], in the stored dtype."""
        rows = self._rows[frame_indices]
        unique_rows, inverse = np.unique(rows, return_inverse=True)
        with convert_read_errors(self.path):
            frames = move_channels_last(self._read_rows(unique_rows))
        if frames.shape != (len(unique_rows), *self.frame_shape):
            raise InputError(f"{self.path} mixes frame shapes {list(self.frame_shape)} and {list(frames.shape[1:])}")
        return frames if np.array_equal(rows, unique_rows) else frames[inverse]


def move_channels_last(frames: NDArray[Any]) -> NDArray[Any]:
    """`frames` as [n, height, width, channels]. The channel axis is the shorter of a frame's first and last."""
    if frames.ndim == 3:
        return frames[..., None]
    return np.moveaxis(frames, 1, -1) if frames.shape[1] < frames.shape[3] else frames


def is_frame_format(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    """Whether one frame of this `shape` and `dtype` is an image within the size limits."""
    if dtype.kind not in "buif" or len(shape) not in (2, 3):
        return False
    height, width, channels = move_channels_last(np.empty((0, *shape))).shape[1:]
    return 1 <= channels <= MAX_CHANNELS and MIN_SIDE <= min(height, width) <= max(height, width) <= MAX_SIDE


def check_frame_format(path: Path, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    """Raise `InputError` unless one frame of this `shape` and `dtype` is an image."""
    if not is_frame_format(shape, dtype):
        raise InputError(
            f"{path}: frames must be numeric images with sides of {MIN_SIDE} to {MAX_SIDE} pixels and at most "
            f"{MAX_CHANNELS} channels, not {dtype} of shape {list(shape)}; --frames-key selects another array"
        )


def check_row_count(path: Path, row_count: int) -> None:
    """Raise `InputError` past the size limit. Readers call this before they load any column."""
    if row_count > MAX_FRAMES:
        raise InputError(f"{path}: {row_count:,} frames exceed the limit of {MAX_FRAMES:,}")


def convert_actions(path: Path, actions: NDArray[Any]) -> NDArray[np.float32]:
    """`actions` [rows, ...] as float32 [rows, action_size]."""
    if actions.dtype.kind not in "buif":
        raise InputError(f"{path}: actions must be numbers, not {actions.dtype}")
    action_size = int(np.prod(actions.shape[1:]))
    if not 1 <= action_size <= MAX_ACTION_SIZE:
        raise InputError(f"{path}: the action size must be 1 to {MAX_ACTION_SIZE}, not {action_size}")
    with np.errstate(over="ignore"):
        return actions.reshape(len(actions), action_size).astype(np.float32, copy=False)


def split_into_runs(rows: NDArray[np.int64]) -> list[tuple[int, int]]:
    """Sorted `rows` as (start, stop) ranges of consecutive indices."""
    return [(int(run[0]), int(run[-1]) + 1) for run in np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)]


def import_library(module_name: str, path: Path, requirement: str) -> ModuleType:
    """Import the library that reads `path`, or raise `InputError` with the command that installs `requirement`."""
    try:
        return importlib.import_module(module_name)
    except ImportError:
        raise InputError(f"reading {path} needs {module_name}: pip install {requirement}") from None


@contextmanager
def convert_read_errors(path: Path) -> Iterator[None]:
    """Turn an exception from reading `path` into an `InputError`. On damage, the libraries raise many types."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror or error}") from None
    except Exception as error:
        reason = " ".join(str(error).split())[:160] or type(error).__name__
        raise InputError(f"{path} is damaged or incomplete ({reason})") from None


def _trim_nan_padding(
    path: Path, actions: NDArray[np.float32], offsets: NDArray[np.int64], lengths: NDArray[np.int64]
) -> NDArray[np.int64]:
    """The episode lengths without trailing NaN actions. Any other action that is not finite is an error."""
    is_finite = np.isfinite(actions).all(1)
    finite_before = np.append(0, is_finite.cumsum())
    action_counts = np.maximum(lengths - 1, 0)
    finite_counts = finite_before[offsets + action_counts] - finite_before[offsets]
    for episode_index in np.flatnonzero(finite_counts < action_counts):
        start = offsets[episode_index]
        step = int(is_finite[start : start + action_counts[episode_index]].argmin())
        if not np.isnan(actions[start + step : start + lengths[episode_index]]).all():
            hint = "; if row i holds the action that led to frame i, shift the actions back a row" if step == 0 else ""
            raise InputError(f"{path}: actions hold NaN or infinity inside episode {episode_index}, step {step}{hint}")
    return np.minimum(lengths, finite_counts + 1)


def _check_continuous(path: Path, actions: NDArray[np.float32]) -> None:
    values = actions[~np.isnan(actions[:, 0])]
    if (values >= 0).all() and (values == values.round()).all() and values.any():
        is_index = values.shape[1] == 1 and values.max() < 32
        is_one_hot = (values.sum(1) == 1).all()
        if is_index or is_one_hot:
            encoding = f"indices up to {values.max():g}" if is_index else "one-hot"
            raise InputError(f"{path}: the actions are discrete ({encoding}), and only continuous ones are supported")
