"""Dataset readers: one module for each format, and a registry that selects among them. None loads torch."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from engine.data.episodes import EpisodeDataset
from engine.data.readers import collected, hdf5, lance, minari, npz
from engine.data.readers.keys import DatasetKeys
from engine.data.readers.stored import convert_read_errors
from engine.errors import InputError
from engine.files import expand_user


class DatasetFormat(NamedTuple):
    """An entry of the registry."""

    description: str
    matches: Callable[[Path], bool]
    open: Callable[[Path, DatasetKeys], EpisodeDataset]


FORMATS = (
    DatasetFormat("lab collect", collected.is_collected, collected.open_collected),
    DatasetFormat("Minari", minari.is_minari, minari.open_minari),
    DatasetFormat("Lance", lance.is_lance, lance.open_lance),
    DatasetFormat("HDF5", hdf5.is_hdf5, hdf5.open_hdf5),
    DatasetFormat(".npz", npz.is_npz, npz.open_npz),
)


def open_dataset(path: str | Path, frames_key: str | None = None, actions_key: str | None = None) -> EpisodeDataset:
    """Open the dataset at `path`, which may also be a directory that holds exactly one dataset.

    `frames_key` and `actions_key` select the arrays, where the format's standard names do not.
    """
    path = expand_user(path)
    with convert_read_errors(path):
        path.stat()
        if path.is_dir() and _find_format(path) is None:
            path = _find_only_dataset(path)
        dataset_format = _find_format(path)
        if dataset_format is None:
            raise _make_unknown_format_error(path)
        return dataset_format.open(path, DatasetKeys(frames_key, actions_key))


def _find_format(path: Path) -> DatasetFormat | None:
    return next((dataset_format for dataset_format in FORMATS if dataset_format.matches(path)), None)


def _find_only_dataset(directory: Path) -> Path:
    paths = [path for path in sorted(directory.iterdir()) if _find_format(path)]
    if not paths:
        raise _make_unknown_format_error(directory)
    if len(paths) > 1:
        names = ", ".join(path.name for path in paths[:10])
        raise InputError(f"{directory} holds {len(paths)} datasets ({names}): pass the path of one")
    return paths[0]


def _make_unknown_format_error(path: Path) -> InputError:
    descriptions = ", ".join(dataset_format.description for dataset_format in FORMATS)
    return InputError(f"{path} is damaged or is not a dataset in a supported format ({descriptions})")
