"""Fingerprints of what a task's result depends on: files, datasets, the engine and libraries."""

from collections.abc import Iterable
from functools import cache, lru_cache
from hashlib import sha256
from importlib.metadata import PackageNotFoundError, packages_distributions, version
from pathlib import Path

from engine.errors import InputError
from engine.files import hash_file
from engine.sources import hash_engine

MAX_HASHED_BYTES = 2_000_000_000  # larger inputs are identified by their timestamps
MIN_CACHED_BYTES = 1_000_000  # smaller files are hashed every time, since timestamps are coarse
NUMERICAL_LIBRARIES = ("torch", "numpy", "scipy", "scikit-fmm", "llvmlite", "triton")


def fingerprint_path(path: Path) -> str:
    """A hash that changes with any byte of a file, or of the files below a directory.

    Above `MAX_HASHED_BYTES` it covers each file's size and change time, which every write updates and none can set.
    """
    try:
        paths = [path]
        if path.is_dir():
            paths = sorted(root / name for root, _, names in path.walk(follow_symlinks=True) for name in names)
        statuses = {file: file.stat() for file in paths}
        is_large = sum(status.st_size for status in statuses.values()) > MAX_HASHED_BYTES
        digest = sha256()
        for file, status in statuses.items():
            stamp = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            if is_large:
                content = repr(stamp)
            elif status.st_size < MIN_CACHED_BYTES:
                content = hash_file(file)
            else:
                content = _hash_unchanged_file(file.resolve(), stamp)
            digest.update(repr((file.relative_to(path).parts, content)).encode())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    return digest.hexdigest()


def has_fingerprint(path: Path, fingerprint: str) -> bool:
    """Whether `path` can be read and is unchanged."""
    try:
        return fingerprint_path(path) == fingerprint
    except InputError:
        return False


@lru_cache(maxsize=4096)
def _hash_unchanged_file(path: Path, stamp: tuple[int, ...]) -> str:
    return hash_file(path)


@cache
def get_engine_hash() -> str:
    """The hash of the engine when this process first asked, which stands for the code that it has loaded."""
    return hash_engine()


def get_library_versions(names: Iterable[str]) -> dict[str, str | None]:
    """The version of each distribution or top-level module in `names`, or None if it is not installed."""
    return {name: _find_version(name) for name in sorted(names)}


@cache
def _find_version(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        if name in NUMERICAL_LIBRARIES:
            return None  # without the slow search below
    return ",".join(map(version, sorted(_map_modules_to_distributions().get(name, ())))) or None


_map_modules_to_distributions = cache(packages_distributions)
