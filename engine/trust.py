"""Consent to run code whose name comes from a stored file, such as a downloaded run's `run.json`.

Consent is kept per user, outside any run directory. It covers one file at one path with one content, together with
every module that it imports and that is not installed.
"""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from engine.errors import InputError
from engine.plugins import is_plugin, read_sources, split_plugin

_unsaved_tokens: set[Path] = set()  # consent that holds for this process only, since the store could not be written


class UntrustedCodeError(InputError):
    """A stored file names code that this user has not confirmed."""


@dataclass(frozen=True)
class CodeIdentity:
    """What loading a `file.py:Name` or a Gymnasium `module:Id` would run."""

    name: str
    location: str  # the file's real path, or the module's name
    files: dict[Path, str]  # the SHA-256 of each file that is not installed

    @property
    def token(self) -> str:
        """What the store holds once the user has confirmed this code."""
        return make_token("code", self.location, sorted((str(path), digest) for path, digest in self.files.items()))


def identify_code(name: str) -> CodeIdentity:
    """Read and hash the code behind `name`, without running it."""
    files = read_sources(name).get_digests()
    location = str(split_plugin(name)[0].resolve()) if is_plugin(name) else name.partition(":")[0]
    return CodeIdentity(name, location, files)


def find_unconfirmed_code(names: Iterable[str]) -> list[CodeIdentity]:
    """The code among `names` that this user has not confirmed in its present content. This runs none of it."""
    return [code for code in map(identify_code, names) if not has_token(code.token)]


def confirm_code(confirmed: Iterable[CodeIdentity]) -> None:
    """Record that the user has named or confirmed this code."""
    for code in confirmed:
        add_token(code.token)


def make_token(*values: object) -> str:
    """A hash of JSON values, to be kept in the store."""
    return sha256(json.dumps(values).encode()).hexdigest()


def has_token(token: str) -> bool:
    """Whether this user has stored `token`. A file that another user owns does not count."""
    path = get_store_directory() / token
    try:
        return path in _unsaved_tokens or path.stat().st_uid == os.getuid()
    except OSError:
        return False


def add_token(token: str) -> None:
    """Store `token`. Without a writable store it holds until this process ends."""
    directory = get_store_directory()
    try:
        directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        directory.mkdir(mode=0o700, exist_ok=True)
        (directory / token).touch(mode=0o600)
    except OSError:
        pass
    if not has_token(token):
        _unsaved_tokens.add(directory / token)


def get_store_directory() -> Path:
    """The user's store, in the XDG state directory. A relative path would let the working directory forge it."""
    for variable, suffix in (("XDG_STATE_HOME", ""), ("HOME", ".local/state")):
        if (directory := Path(os.environ.get(variable, ""))).is_absolute():
            return directory / suffix / "two-rooms-lab" / "trusted"
    return Path(os.devnull, "trusted")  # nothing can be stored here
