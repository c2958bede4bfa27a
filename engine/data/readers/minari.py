"""Minari datasets, in HDF5, Arrow or Parquet storage, with JPEG or raw frames."""

import json
from collections.abc import Iterator
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.action_space import ActionSpace
from engine.data.readers.fingerprint import compute_fingerprint, list_files
from engine.data.readers.keys import DatasetKeys
from engine.data.readers.stored import StoredDataset, check_row_count, import_library, is_frame_format
from engine.errors import InputError

METADATA_FILE = "metadata.json"
HDF5_FILE = "main_data.hdf5"

type KeyPath = tuple[str | int, ...]  # from an episode's dictionary down to one array


def is_minari(path: Path) -> bool:
    """Whether `path` is a Minari dataset's directory, its `data` directory, or its HDF5 file."""
    metadata_path = _get_data_directory(path) / METADATA_FILE
    return metadata_path.is_file() and b'"total_episodes"' in metadata_path.read_bytes()


def open_minari(path: Path, keys: DatasetKeys) -> StoredDataset:
    """Read the actions of all episodes. Minari decodes the frames later, one episode at a time."""
    directory = _get_data_directory(path)
    storage = _open_storage(directory)
    check_row_count(path, storage.total_steps)
    observation_spaces = dict(_flatten_space(storage.observation_space, ("observations",)))
    key_paths = {_format_key(key_path): key_path for key_path in observation_spaces}
    image_keys = [
        _format_key(key_path)
        for key_path, space in observation_spaces.items()
        if space.shape and is_frame_format(space.shape, space.dtype)
    ]
    frames_key = keys.select_frames(path, key_paths, image_keys, "pixels")
    keys.select_actions(path, ["actions"], "actions")
    space = storage.action_space
    if type(space).__name__ != "Box":
        kind = "discrete" if type(space).__name__ in ("Discrete", "MultiDiscrete", "MultiBinary") else "composite"
        raise InputError(f"{path}: the actions are {kind} ({type(space).__name__}), and only a Box is supported")

    last_row = np.full((1, int(np.prod(space.shape))), np.nan, np.float32)
    episode_actions = [np.vstack([rows.reshape(-1, last_row.size), last_row]) for rows in _iter_actions(storage)]
    episode_lengths = np.array([len(rows) for rows in episode_actions], np.int64)
    action_space = (
        ActionSpace(low=space.low.ravel().tolist(), high=space.high.ravel().tolist()) if space.is_bounded() else None
    )
    return StoredDataset(
        path=path,
        format_name="minari",
        fingerprint=compute_fingerprint(list_files(directory), [frames_key]),
        episode_lengths=episode_lengths,
        actions=np.concatenate(episode_actions or [last_row]),
        read_rows=_FrameReader(storage, key_paths[frames_key], episode_lengths),
        action_space=action_space,
    )


class _FrameReader:
    """Reads rows through Minari, and caches the last episode, which consecutive reads often share."""

    def __init__(self, storage: Any, key_path: KeyPath, episode_lengths: NDArray[np.int64]) -> None:
        self._storage = storage
        self._key_path = key_path
        self._episode_offsets = episode_lengths.cumsum() - episode_lengths
        self._cached_index = -1
        self._cached_frames = np.empty(0)

    def __call__(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        episode_indices = self._episode_offsets.searchsorted(rows, "right") - 1
        steps = rows - self._episode_offsets[episode_indices]
        return np.concatenate(
            [self._load_episode(int(index))[steps[episode_indices == index]] for index in np.unique(episode_indices)]
        )

    def _load_episode(self, episode_index: int) -> NDArray[Any]:
        if episode_index != self._cached_index:
            (episode,) = self._storage.get_episodes([episode_index])
            self._cached_frames = np.asarray(reduce(getitem, self._key_path, episode))
            self._cached_index = episode_index
        return self._cached_frames


def _get_data_directory(path: Path) -> Path:
    if path.name == HDF5_FILE:
        return path.parent
    return path / "data" if (path / "data" / METADATA_FILE).is_file() else path


def _open_storage(directory: Path) -> Any:
    metadata = json.loads((directory / METADATA_FILE).read_bytes())
    if not {"observation_space", "action_space"} <= metadata.keys():
        # Minari would construct the environment that the file names, which imports and runs its entry point.
        raise InputError(f"{directory / METADATA_FILE} lacks observation_space or action_space")
    backend, extra = ("h5py", "hdf5") if metadata["data_format"] == "hdf5" else ("pyarrow", "arrow")
    requirement = f"'minari[{extra}]'"
    import_library(backend, directory, requirement)
    import_library("minari", directory, requirement)
    from minari.dataset.minari_storage import MinariStorage

    return MinariStorage.read(directory)


def _flatten_space(space: Any, key_path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    children = getattr(space, "spaces", None)  # of a Dict or a Tuple
    if children is None:
        yield key_path, space
        return
    for key, child in children.items() if isinstance(children, dict) else enumerate(children):
        yield from _flatten_space(child, (*key_path, key))


def _format_key(key_path: KeyPath) -> str:
    return "/".join(map(str, key_path[1:] or key_path))


def _iter_actions(storage: Any) -> Iterator[NDArray[Any]]:
    """Each episode's actions, from the storage backend: Minari itself would decode every frame as well."""
    if storage.FORMAT == "hdf5":
        import h5py

        with h5py.File(storage.data_path / HDF5_FILE, "r") as file:
            for episode_index in range(storage.total_episodes):
                yield file[f"episode_{episode_index}/actions"][()]
        return

    import pyarrow.dataset

    for episode_index in range(storage.total_episodes):
        table = pyarrow.dataset.dataset(
            storage.data_path / str(episode_index), format=storage.FORMAT, ignore_prefixes=["_", ".", METADATA_FILE]
        ).to_table(columns=["actions"], use_threads=False)
        yield table.column(0).combine_chunks()[:-1].flatten().to_numpy()  # the last row is padding
