"""Reading users' TOML files, and writing files so that a crash or a race loses nothing."""

import os
import re
import tomllib
from collections.abc import Callable
from hashlib import file_digest
from importlib.resources import files
from pathlib import Path
from typing import Any, BinaryIO
from uuid import uuid4

from engine.errors import InputError

MAX_TOML_BYTES = 1_000_000
TEMPORARY_NAME = re.compile(r"\..+\.[0-9a-f]{8}\.part")  # of a write in progress


def get_asset_path(*parts: str) -> Path:
    """The path of a file or directory that ships with the package."""
    return Path(str(files("lab_assets").joinpath(*parts)))


def expand_user(path: str | Path) -> Path:
    """`path` with a leading `~` expanded. As in a shell, `~name` stays as it is if there is no such user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111  # `Path.expanduser` would raise RuntimeError


def read_limited(path: Path, max_bytes: int) -> bytes:
    """The content of a file of at most `max_bytes`."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes:,} bytes")
    return data


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a TOML file of at most `MAX_TOML_BYTES`, which may start with a byte-order mark."""
    data = read_limited(path, MAX_TOML_BYTES)
    try:
        return tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def hash_file(path: Path) -> str:
    """The SHA-256 of the file's content, in hexadecimal."""
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def check_path_is_new(path: Path) -> None:
    """Refuse an existing `path` before any work starts. Only `write_new` also holds in a race."""
    if os.path.lexists(path):
        raise _make_exists_error(path)


def write_atomic(path: Path, data: bytes) -> None:
    """Replace `path` with `data`. After a kill or a full disk it holds the old bytes or the new, never a part."""
    _write_through_temporary_file(path, data, Path.replace)


def write_new(path: Path, data: bytes) -> None:
    """Create `path` with `data`, atomically. Raises InputError if it exists, so one of racing writers wins."""
    try:
        _write_through_temporary_file(path, data, _move_exclusively)
    except FileExistsError:
        raise _make_exists_error(path) from None


def open_for_append(path: Path) -> BinaryIO:
    """Open `path` for appending, unless it is a symbolic link: one in a copied directory could point anywhere."""
    return os.fdopen(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o666), "ab")


def remove_temporary_files(directory: Path) -> None:
    """Delete what killed writes have left in `directory`. The caller must hold the directory's lock."""
    for path in directory.iterdir():
        if TEMPORARY_NAME.fullmatch(path.name):
            path.unlink(missing_ok=True)


def _write_through_temporary_file(path: Path, data: bytes, move: Callable[[Path, Path], object]) -> None:
    temporary_path = path.with_name(f".{path.name[:50]}.{uuid4().hex[:8]}.part")
    try:
        with temporary_path.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        move(temporary_path, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)


def _move_exclusively(source: Path, destination: Path) -> None:
    try:
        os.link(source, destination)
    except FileExistsError:
        raise
    except OSError:
        # FAT, SMB and many FUSE file systems have no hard links: reserve the name, then replace the reservation.
        destination.touch(exist_ok=False)
        try:
            source.replace(destination)
        except OSError:
            destination.unlink()
            raise


def _make_exists_error(path: Path) -> InputError:
    return InputError(f"{path} exists already: remove it or choose another name")
