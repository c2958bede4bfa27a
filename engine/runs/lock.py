"""One writer per directory. The kernel releases the lock when its holder dies, so it also shows if a job is alive."""

import fcntl
import os
import time
from pathlib import Path
from typing import BinaryIO

from engine.errors import InputError
from engine.files import open_for_append

LOCK_FILE = "lock"
LOCK_ATTEMPTS = 20  # `is_locked` holds the lock for an instant
RETRY_SECONDS = 0.02


def lock_directory(directory: Path) -> BinaryIO:
    """Lock `directory` until the returned file is closed, also in every child process that inherits it."""
    path = directory / LOCK_FILE
    for _ in range(LOCK_ATTEMPTS):
        file = open_for_append(path)
        # The previous holder may have deleted the file, and a lock on that would exclude nobody.
        if _try_lock(file, fcntl.LOCK_EX) and path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno())):
            return file
        file.close()
        time.sleep(RETRY_SECONDS)
    raise InputError(f"another command is writing to {directory}: wait for it, or stop it")


def is_locked(directory: Path) -> bool:
    """Whether a live process holds the lock of `directory`."""
    try:
        with (directory / LOCK_FILE).open("rb") as file:
            return not _try_lock(file, fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _try_lock(file: BinaryIO, operation: int) -> bool:
    try:
        fcntl.flock(file, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
