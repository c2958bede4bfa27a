"""The HDF5 format of stable-worldmodel and LeWorldModel: flat columns, indexed by `ep_len` and `ep_offset`."""

from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.data.readers.fingerprint import compute_fingerprint
from engine.data.readers.keys import DatasetKeys
from engine.data.readers.stored import StoredDataset, check_row_count, import_library, is_frame_format, split_into_runs
from engine.errors import InputError

SIGNATURE = b"\x89HDF\r\n\x1a\n"
CHUNK_CACHE_BYTES = 64 << 20


def is_hdf5(path: Path) -> bool:
    """Whether `path` is a file with HDF5's suffix or signature."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return path.suffix in (".h5", ".hdf5") or stream.read(len(SIGNATURE)) == SIGNATURE


def open_hdf5(path: Path, keys: DatasetKeys) -> StoredDataset:
    """Read the index and the actions. The file is open only during a read."""
    with _open_file(path) as file:
        columns = {key: column for key, column in file.items() if hasattr(column, "dtype") and column.shape}
        if "ep_len" not in columns:
            raise InputError(f"{path} has no column 'ep_len', which stable-worldmodel's HDF5 format requires")
        image_keys = [key for key, column in columns.items() if is_frame_format(column.shape[1:], column.dtype)]
        frames_key = keys.select_frames(path, columns, image_keys, "pixels")
        actions_key = keys.select_actions(path, columns, "action")
        frame_count = len(columns[frames_key])
        action_count = len(columns[actions_key])
        check_row_count(path, frame_count)
        if action_count != frame_count:
            raise InputError(f"{path}: '{frames_key}' has {frame_count:,} rows, but '{actions_key}' {action_count:,}")
        fingerprint = compute_fingerprint([path], [frames_key, actions_key])
        return StoredDataset(
            path=path,
            format_name="hdf5",
            fingerprint=fingerprint,
            episode_lengths=columns["ep_len"][:],
            episode_offsets=columns["ep_offset"][:] if "ep_offset" in columns else None,
            actions=_read_actions(path, actions_key, fingerprint),
            read_rows=partial(_read_rows, path, frames_key),
        )


def _open_file(path: Path) -> Any:
    h5py = import_library("h5py", path, "h5py hdf5plugin")
    import_library("hdf5plugin", path, "hdf5plugin")  # registers the Blosc, LZ4 and Zstandard filters
    return h5py.File(path, "r", rdcc_nbytes=CHUNK_CACHE_BYTES)


@lru_cache(maxsize=1)
def _read_actions(path: Path, key: str, fingerprint: str) -> NDArray[Any]:
    """Cached under `fingerprint`: a million rows take seconds, and a training run opens its dataset twice."""
    # stable-worldmodel writes one chunk per row, and HDF5's cost for each chunk grows with the size of the read.
    block_size = 128
    with _open_file(path) as file:
        column = file[key]
        return np.concatenate([column[start : start + block_size] for start in range(0, len(column) or 1, block_size)])


def _read_rows(path: Path, key: str, rows: NDArray[np.int64]) -> NDArray[Any]:
    with _open_file(path) as file:
        column = file[key]
        return np.concatenate([column[start:stop] for start, stop in split_into_runs(rows)])
