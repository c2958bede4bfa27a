"""A run's `code.json`: the hashes of the user's code that its steps were trained with."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from engine.files import hash_file, write_atomic
from engine.results import read_stored_bytes
from engine.schema import Schema, parse_stored_json
from engine.trust import CodeIdentity

FORMAT = 1


class CodeRecord(Schema):
    """The SHA-256 of each plug-in and of each module that they import, by absolute path."""

    format: int = FORMAT
    files: dict[Path, str]


def merge_digests(code: Iterable[CodeIdentity]) -> dict[Path, str]:
    """The hashes of all the files of `code`."""
    return {path: digest for identity in code for path, digest in identity.files.items()}


def read_code_record(path: Path) -> dict[Path, str] | None:
    """The recorded hashes, or None if the run has no record."""
    if not path.exists():
        return None
    return parse_stored_json(CodeRecord, read_stored_bytes(path), path, "a run's code record").files


def write_code_record(path: Path, digests: Mapping[Path, str]) -> None:
    """Replace the record at `path`."""
    write_atomic(path, CodeRecord(files=dict(digests)).model_dump_json(indent=1).encode())


def find_changed_files(recorded: Mapping[Path, str], current: Mapping[Path, str]) -> list[Path]:
    """The `recorded` files that differ now, or else the `current` ones that are new: they shadow a recorded module."""
    changed = [path for path, digest in recorded.items() if not path.is_file() or hash_file(path) != digest]
    return changed or [path for path in current if path not in recorded]
