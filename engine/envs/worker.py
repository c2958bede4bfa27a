"""The worker process: it owns environment instances and executes the functions that `WorkerPool` sends."""

import fcntl
import mmap
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.envs.adapter import EnvAdapter, EnvDescription, TimeStep
from engine.envs.maze_editing import Cell, EditableMaze, Maze
from engine.envs.presets.catalog import INSTALL_COMMANDS, Split
from engine.envs.spec import EnvSpec
from engine.errors import InputError

PROGRESS_BYTES = 24
NO_EPISODE = -1
SPARE_ENV_INDEX = -1


class Failure(NamedTuple):
    """The reply to a request that raised an exception."""

    message: str
    renderer_unavailable: bool


class Progress:
    """What a worker is doing, in memory shared with its parent, which reads it after a crash and to detect a hang."""

    def __init__(self, descriptor: int) -> None:
        self._values = np.frombuffer(mmap.mmap(descriptor, PROGRESS_BYTES), dtype=np.int64)

    def begin_call(self, episode_index: int, *, constructing: bool = False) -> None:
        """Record that a call into the environment is about to start."""
        self._values[:] = (self.call_count + 1, episode_index, constructing)

    @property
    def call_count(self) -> int:
        return int(self._values[0])

    @property
    def episode_index(self) -> int:
        return int(self._values[1])

    @property
    def is_constructing(self) -> bool:
        return bool(self._values[2])


class Worker:
    """The state of a worker process: environment instances by index, constructed on first use."""

    def __init__(self, spec: EnvSpec, split: Split, progress: Progress) -> None:
        self.spec = spec
        self.split = split
        self.progress = progress
        self.resources = ExitStack()  # closed when the process ends
        self.state: Any = None  # what a requested function keeps for later requests
        self._adapters: dict[int, EnvAdapter] = {}
        self._episode_indices: dict[int, int] = {}

    def get_adapter(self, env_index: int) -> EnvAdapter:
        """The instance `env_index`."""
        if env_index not in self._adapters:
            self.progress.begin_call(NO_EPISODE, constructing=True)
            self._adapters[env_index] = EnvAdapter(self.spec, self.split)
            self.resources.callback(self._adapters[env_index].env.close)
        return self._adapters[env_index]

    def describe(self, env_index: int) -> EnvDescription:
        """Construct and check the instance `env_index`."""
        return self.get_adapter(env_index).describe()

    def reset(self, seed: int, env_indices: Sequence[int], episode_indices: Sequence[int]) -> list[TimeStep]:
        """Start one episode in each of `env_indices`."""
        time_steps = []
        for env_index, episode_index in zip(env_indices, episode_indices, strict=True):
            adapter = self.get_adapter(env_index)
            self._episode_indices[env_index] = episode_index
            self.progress.begin_call(episode_index)
            time_steps.append(adapter.reset(seed, episode_index))
        return time_steps

    def step(self, env_indices: Sequence[int], actions: NDArray[Any]) -> list[TimeStep]:
        """Apply `actions` [n, action_size] to `env_indices` [n]."""
        time_steps = []
        for env_index, action in zip(env_indices, actions, strict=True):
            adapter = self._adapters[env_index]
            if adapter.is_at_default_limit:
                adapter.max_steps = self._measured_max_steps
            self.progress.begin_call(self._episode_indices[env_index])
            time_steps.append(adapter.step(action))
        return time_steps

    def get_maze(self, env_index: int) -> Maze | None:
        """The cells of the instance `env_index`, if they can be edited."""
        env = self._adapters[env_index].env
        return env.get_maze() if isinstance(env, EditableMaze) else None

    def set_walls(self, env_index: int, walls: frozenset[Cell]) -> NDArray[Any]:
        """Replace the walls of an `EditableMaze` in mid-episode, and return its new frame."""
        env = self._adapters[env_index].env
        self.progress.begin_call(self._episode_indices[env_index])
        env.set_walls(walls)
        return np.array(env.render(), order="C")

    @cached_property
    def _measured_max_steps(self) -> int:
        """The default limit must not cut short an environment that truncates later by its own count."""
        return self.get_adapter(SPARE_ENV_INDEX).measure_max_steps(partial(self.progress.begin_call, NO_EPISODE))


def serve_requests() -> None:
    """The entry point. `sys.argv` holds the descriptors of the request, reply and parent pipes and of the progress."""
    request_descriptor, reply_descriptor, parent_descriptor, progress_descriptor = map(int, sys.argv[1:])
    del sys.argv[1:]
    for descriptor in (request_descriptor, reply_descriptor):
        os.set_inheritable(descriptor, False)
    _exit_with_parent(parent_descriptor)
    requests = Connection(request_descriptor, writable=False)
    replies = Connection(reply_descriptor, readable=False)
    spec, split = requests.recv()
    worker = Worker(spec, split, Progress(progress_descriptor))
    with suppress(EOFError):
        while True:
            function, arguments = requests.recv()
            try:
                reply = function(worker, *arguments)
            except Exception as error:
                reply = Failure(_format_failure(error), _is_renderer_unavailable())
            replies.send(reply)
    worker.resources.close()
    os._exit(0)  # interpreter shutdown takes a second with torch loaded, and GL destructors can crash in it


def _exit_with_parent(descriptor: int) -> None:
    """Have the kernel kill this process group when the parent's end of the pipe closes, even if it hangs in C."""
    if sys.platform == "linux":
        fcntl.fcntl(descriptor, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)


def _format_failure(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ModuleNotFoundError) and cause.name in INSTALL_COMMANDS:
            return f"the package {cause.name} is not installed: run {INSTALL_COMMANDS[cause.name]}"
        cause = cause.__cause__
    if isinstance(error, InputError):
        return str(error)
    location = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error!s:.300} ({Path(location.filename).name}, line {location.lineno})"


def _is_renderer_unavailable() -> bool:
    """Whether the environment uses MuJoCo and no GL context can be created with this process's `MUJOCO_GL`."""
    if not any(name.partition(".")[0] == "mujoco" for name in list(sys.modules)):
        return False
    try:
        import mujoco

        mujoco.GLContext(1, 1).make_current()
    except Exception:
        return True
    return False
