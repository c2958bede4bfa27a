"""A task (a "cell" on screen) is one piece of work, named by the hash of all that it depends on."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any, Self

from engine.sweeps.fingerprints import NUMERICAL_LIBRARIES, fingerprint_path, get_engine_hash, get_library_versions

type ModuleDigests = Mapping[str, Mapping[str, str]]  # by plug-in, then by module name


@dataclass(frozen=True)
class FileInput:
    """A file or directory of the user's, with its fingerprint from when the task was made."""

    path: Path
    fingerprint: str

    @classmethod
    def from_path(cls, path: Path) -> Self:
        return cls(path.absolute(), fingerprint_path(path))


@dataclass(frozen=True, eq=False)
class SweepTask:
    """A worker calls `function(device, **arguments)` in a directory that holds the inputs, and returns its bytes."""

    function: str  # as module:function; see engine.entry_points
    arguments: Mapping[str, Any] = field(default_factory=dict)  # plain JSON
    inputs: Mapping[str, "SweepTask | FileInput | bytes"] = field(default_factory=dict)  # by path in that directory
    suffix: str = ".json"  # of the result's file
    external_modules: ModuleDigests = field(default_factory=dict)  # not sent: a worker must have the same
    libraries: frozenset[str] = frozenset()  # that it uses besides NUMERICAL_LIBRARIES
    model_plugin: str | None = None  # the `file.py:Name` that opens the resulting checkpoint

    @cached_property
    def library_versions(self) -> dict[str, str | None]:
        return get_library_versions({*NUMERICAL_LIBRARIES, *self.libraries})

    @cached_property
    def key(self) -> str:
        """Equal for two tasks only if their code, arguments and inputs are equal."""
        inputs = {name: _identify_input(value) for name, value in self.inputs.items()}
        code = [get_engine_hash(), self.library_versions, self.external_modules]
        return sha256(json.dumps([code, self.function, self.arguments, inputs], sort_keys=True).encode()).hexdigest()

    @property
    def dependencies(self) -> list["SweepTask"]:
        """The tasks whose results are among the inputs."""
        return [value for value in self.inputs.values() if isinstance(value, SweepTask)]


def _identify_input(value: SweepTask | FileInput | bytes) -> str:
    if isinstance(value, bytes):
        return sha256(value).hexdigest()
    return value.key if isinstance(value, SweepTask) else value.fingerprint


def sort_topologically(tasks: Iterable[SweepTask]) -> list[SweepTask]:
    """Each distinct task once, after its dependencies and otherwise in the given order."""
    tasks_by_key: dict[str, SweepTask] = {}
    for task in tasks:
        for required_task in (*sort_topologically(task.dependencies), task):
            tasks_by_key.setdefault(required_task.key, required_task)
    return list(tasks_by_key.values())
