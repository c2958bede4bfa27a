"""The Lance format of stable-worldmodel: one row per frame, with JPEG frames and an `episode_idx` column."""

import io
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.data.readers.fingerprint import compute_fingerprint, list_files
from engine.data.readers.keys import DatasetKeys
from engine.data.readers.stored import StoredDataset, check_row_count, import_library
from engine.errors import InputError


def is_lance(path: Path) -> bool:
    """Whether `path` is the directory of a Lance table."""
    return path.is_dir() and (path.suffix == ".lance" or (path / "_versions").is_dir())


def open_lance(path: Path, keys: DatasetKeys) -> StoredDataset:
    """Read the episode index and the actions of the table's latest version."""
    table = import_library("lance", path, "pylance").dataset(str(path.absolute()))
    column_names = table.schema.names
    if "episode_idx" not in column_names:
        raise InputError(f"{path} has no column 'episode_idx', which stable-worldmodel's Lance format requires")
    image_keys = [field.name for field in table.schema if str(field.type) in ("binary", "large_binary")]
    frames_key = keys.select_frames(path, column_names, image_keys, "pixels")
    actions_key = keys.select_actions(path, column_names, "action")
    if frames_key not in image_keys:
        raise InputError(f"{path}: column '{frames_key}' holds no encoded images; --frames-key selects another")
    row_count = table.count_rows()
    check_row_count(path, row_count)

    episode_indices = _read_column(table, "episode_idx")
    is_boundary = np.diff(episode_indices) != 0
    if "step_idx" in column_names:
        is_boundary |= np.diff(_read_column(table, "step_idx")) != 1
    return StoredDataset(
        path=path,
        format_name="lance",
        fingerprint=compute_fingerprint(list_files(path), [frames_key, actions_key]),
        episode_lengths=np.diff(np.flatnonzero(is_boundary) + 1, prepend=0, append=row_count),
        actions=_read_column(table, actions_key),
        read_rows=partial(_read_rows, table, frames_key),
    )


def _read_column(table: Any, key: str) -> NDArray[Any]:
    column = table.to_table(columns=[key]).column(0).combine_chunks()
    if hasattr(column, "flatten") and len(column):  # a list in each row
        return column.flatten().to_numpy(zero_copy_only=False).reshape(len(column), -1)
    return column.to_numpy(zero_copy_only=False)


def _read_rows(table: Any, key: str, rows: NDArray[np.int64]) -> NDArray[Any]:
    from PIL import Image

    encoded_frames = table.take(rows.tolist(), columns=[key]).column(0).to_pylist()
    return np.stack([np.asarray(Image.open(io.BytesIO(data), formats=("JPEG", "PNG"))) for data in encoded_frames])
