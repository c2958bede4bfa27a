"""NumPy archives: arrays with an episode axis, or flat arrays with optional terminals (OGBench, D4RL)."""

import math
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
from numpy.typing import NDArray

from engine.data.readers.keys import DatasetKeys
from engine.data.readers.npy_member import NpyMember
from engine.data.readers.stored import (
    RowReader,
    StoredDataset,
    check_frame_format,
    check_row_count,
    convert_actions,
    is_frame_format,
    split_into_runs,
)
from engine.errors import InputError

EPISODE_END_KEYS = (
    *("terminals", "terminal", "terminations", "terminated"),
    *("timeouts", "truncations", "truncated", "dones", "done", "is_last"),
)
MAX_SCANNED_BYTES = 1 << 30  # larger frame arrays are opened without a full pass


def is_npz(path: Path) -> bool:
    """Whether `path` is a file with the suffix .npz or a zip signature."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return path.suffix == ".npz" or stream.read(4) == b"PK\x03\x04"


def open_npz(path: Path, keys: DatasetKeys) -> StoredDataset:
    """Read the actions and find the episodes. Nothing is unpickled, and the frames stay on disk."""
    with ZipFile(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        members = {name: NpyMember(path, archive, name) for name in names}
    image_keys = [key for key, member in members.items() if _could_hold_frames(member)]
    frames = members[keys.select_frames(path, members, image_keys, "frames")]
    actions = members[keys.select_actions(path, members, "actions")]
    leading_shape = _find_leading_shape(frames, actions)
    frame_shape = frames.shape[len(leading_shape) :]
    check_row_count(path, math.prod(leading_shape))
    frames.check_readable()
    check_frame_format(path, frame_shape, frames.dtype)
    read_rows = _make_row_reader(frames, frame_shape)

    action_rows = _read_action_rows(actions, leading_shape)
    end_flags = [members[key] for key in EPISODE_END_KEYS if key in members]
    offsets, lengths = _find_episodes(end_flags, leading_shape)
    is_large = frames.byte_count > MAX_SCANNED_BYTES
    return StoredDataset(
        path=path,
        format_name="npz",
        fingerprint="".join(f"{member.info.CRC:08x}" for member in (frames, actions, *end_flags)),
        episode_offsets=offsets,
        episode_lengths=_trim_padding(read_rows, action_rows, offsets, lengths, is_large),
        actions=action_rows,
        read_rows=read_rows,
        is_sequential=frames.is_compressed,
    )


def _could_hold_frames(member: NpyMember) -> bool:
    if "action" in member.key:
        return False
    shapes = (member.shape[1:], member.shape[2:])
    # Three axes could also be state vectors [episodes, steps, size], which are seldom as wide as an image.
    is_wide = len(member.shape) > 3 or min(member.shape[1:], default=0) >= 16
    return is_wide and any(is_frame_format(shape, member.dtype) for shape in shapes)


def _find_leading_shape(frames: NpyMember, actions: NpyMember) -> tuple[int, ...]:
    """The axes of `frames` before those of one frame: (episodes, steps + 1), or (rows,) for a flat array."""
    rank = len(frames.shape)
    if rank not in (3, 4, 5) or 0 in frames.shape:
        raise InputError(
            f"{frames.path}: '{frames.key}' must be images [episodes, steps + 1, ...] or [frames, ...], "
            f"not an array of shape {list(frames.shape)}"
        )
    if rank == 4 and len(actions.shape) == 2:  # flat with channels, or gray episodes with scalar actions
        has_episode_axis = _fits_actions(frames.shape[:2], actions) and min(frames.shape[1], frames.shape[3]) > 4
    else:
        has_episode_axis = rank == 5 or (rank == 4 and len(actions.shape) > 2)
    leading_shape = frames.shape[: 2 if has_episode_axis else 1]
    if not _fits_actions(leading_shape, actions):
        *episode_axis, step_count = leading_shape
        expected = ", ".join([*map(str, episode_axis), f"{step_count - 1} or {step_count}"])
        raise InputError(
            f"{frames.path}: for '{frames.key}' of shape {list(frames.shape)}, '{actions.key}' must have the shape "
            f"[{expected}, action_size], not {list(actions.shape)}"
        )
    return leading_shape


def _fits_actions(leading_shape: tuple[int, ...], actions: NpyMember) -> bool:
    rank = len(leading_shape)
    without_last_step = (*leading_shape[:-1], leading_shape[-1] - 1)
    return len(actions.shape) <= rank + 1 and actions.shape[:rank] in (leading_shape, without_last_step)


def _make_row_reader(frames: NpyMember, frame_shape: tuple[int, ...]) -> RowReader:
    is_large = frames.byte_count > MAX_SCANNED_BYTES
    if frames.is_fortran_order:  # no frame is contiguous on disk
        if is_large:
            raise InputError(f"{frames.path}: '{frames.key}' is in Fortran order: save np.ascontiguousarray of it")
        return partial(np.take, frames.read_array().reshape(-1, *frame_shape), axis=0)
    if not is_large:
        frames.verify_checksum()
    return lambda rows: frames.read_ranges(split_into_runs(rows), frame_shape)


def _read_action_rows(actions: NpyMember, leading_shape: tuple[int, ...]) -> NDArray[np.float32]:
    """The actions [rows, action_size], with a NaN row for each last frame that has no action."""
    rank = len(leading_shape)
    values = actions.read_array()
    flat_values = convert_actions(actions.path, values.reshape(math.prod(values.shape[:rank]), *values.shape[rank:]))
    action_size = flat_values.shape[1]
    rows = np.full((*leading_shape, action_size), np.nan, np.float32)
    rows[..., : values.shape[rank - 1], :] = flat_values.reshape(*values.shape[:rank], action_size)
    return rows.reshape(-1, action_size)


def _find_episodes(
    end_flags: list[NpyMember], leading_shape: tuple[int, ...]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The offsets and lengths of the episodes, which end at the end of the step axis and at each flagged row."""
    is_last = np.zeros(leading_shape, bool)
    is_last[..., -1] = True
    for member in end_flags:
        if len(leading_shape) == 2 and member.shape == leading_shape[:1]:
            continue  # one flag for each episode, which marks no row
        if not _fits_actions(leading_shape, member) or math.prod(member.shape[len(leading_shape) :]) != 1:
            raise InputError(
                f"{member.path}: '{member.key}' must hold one flag for each frame {list(leading_shape)}, "
                f"not {list(member.shape)}"
            )
        flags = member.read_array().reshape(*leading_shape[:-1], -1) != 0
        # With one flag for each action, the flagged transition is complete: the next frame is the last.
        is_last[..., leading_shape[-1] - flags.shape[-1] :] |= flags
    stops = np.flatnonzero(is_last) + 1
    lengths = np.diff(stops, prepend=0)
    return stops - lengths, lengths


def _trim_padding(
    read_rows: RowReader,
    actions: NDArray[np.float32],
    offsets: NDArray[np.int64],
    lengths: NDArray[np.int64],
    is_large: bool,
) -> NDArray[np.int64]:
    """The episode lengths without trailing frames that are all zero or NaN, or are repeated under a zero action.

    In a large file, only episodes that end in a zero action are inspected.
    """
    trimmed_lengths = lengths.copy()
    is_zero_action = ~actions.any(1)
    for episode_index in np.flatnonzero(lengths > 1):
        start = int(offsets[episode_index])
        last_row = start + int(lengths[episode_index]) - 1
        if is_large and not is_zero_action[last_row - 1 : last_row + 1].any():
            continue
        while last_row > start and _is_padding(read_rows, last_row, bool(is_zero_action[last_row - 1])):
            last_row -= 1
        trimmed_lengths[episode_index] = last_row - start + 1
    # If nothing is left, this is not padding: the dataset checks then name the cause.
    return trimmed_lengths if (trimmed_lengths > 1).any() else lengths


def _is_padding(read_rows: RowReader, row: int, follows_zero_action: bool) -> bool:
    previous_frame, frame = read_rows(np.array([row - 1, row]))
    return _is_blank(frame) or (follows_zero_action and np.array_equal(previous_frame, frame))


def _is_blank(frame: NDArray[Any]) -> bool:
    return not frame.any() or bool(np.isnan(frame).all())
