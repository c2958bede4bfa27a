"""A content fingerprint of dataset files that stays quick at any size."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

MAX_HASHED_BYTES = 1 << 30
BLOCK_BYTES = 1 << 16
SAMPLED_BLOCK_COUNT = 1024


def compute_fingerprint(files: Sequence[Path], keys: Sequence[str]) -> str:
    """A digest of the selected `keys` and of every byte of `files`.

    Above `MAX_HASHED_BYTES` in all, evenly spaced blocks are hashed instead, with each file's size and modification
    time. The time covers an edit between the blocks.
    """
    digest = hashlib.sha256(repr(list(keys)).encode())
    sizes = [file.stat().st_size for file in files]
    total_size = sum(sizes)
    for file, size in zip(files, sizes, strict=True):
        with file.open("rb") as stream:
            if total_size <= MAX_HASHED_BYTES:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
                continue
            digest.update(f"{size} {int(file.stat().st_mtime)}".encode())
            stride = total_size // SAMPLED_BLOCK_COUNT
            for offset in range(stride // 2, size, stride):
                stream.seek(offset)
                digest.update(stream.read(BLOCK_BYTES))
    return digest.hexdigest()[:32]


def list_files(directory: Path) -> list[Path]:
    """All files below `directory` but hidden ones, in a fixed order."""
    return sorted(path for path in directory.rglob("*") if path.is_file() and not path.name.startswith("."))
