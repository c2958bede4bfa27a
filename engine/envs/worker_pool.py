"""Worker processes for one environment: start-up, requests, and the reporting of crashes and hangs.

Environments never run in the caller's process: they can crash or hang, and loading Triton after OSMesa segfaults.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from multiprocessing.connection import wait
from tempfile import TemporaryFile
from typing import Any, NoReturn

from engine.envs.adapter import EnvDescription
from engine.envs.presets.catalog import PRESETS, RENDERER_INSTALL_COMMAND, Split
from engine.envs.spec import EnvSpec
from engine.envs.worker import NO_EPISODE, PROGRESS_BYTES, Failure, Progress, Worker
from engine.errors import InputError

MAX_WORKERS = 128
DEFAULT_MAX_WORKERS = 8
MIN_STARTUP_TIMEOUT_SECONDS = 180.0  # construction includes importing the environment's packages
EXIT_TIMEOUT_SECONDS = 1.0
POLL_INTERVAL_SECONDS = 0.2
# Workers are the unit of parallelism, so each uses one thread. LP_NUM_THREADS is Mesa's software rasterizer.
SINGLE_THREAD_VARIABLES = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "LP_NUM_THREADS": "0"}


class RendererError(InputError):
    """MuJoCo cannot create a GL context."""


def resolve_worker_count(workers: int | None) -> int:
    """Check `workers`. `None` means one for each usable core, up to `DEFAULT_MAX_WORKERS`."""
    if workers is None:
        core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        return min(core_count, DEFAULT_MAX_WORKERS)
    if not 1 <= workers <= MAX_WORKERS:
        raise InputError(f"workers must be between 1 and {MAX_WORKERS}, got {workers}")
    return workers


class WorkerProcess:
    """The parent's handle on one worker."""

    def __init__(self, spec: EnvSpec, split: Split, gl_backend: str | None) -> None:
        variables = {"SDL_VIDEODRIVER": "dummy", **os.environ, **SINGLE_THREAD_VARIABLES}
        variables["PYTHONPATH"] = os.pathsep.join(sys.path)
        if gl_backend is not None:
            variables["MUJOCO_GL"] = gl_backend
        request_reader, self.requests = Pipe(duplex=False)
        self.replies, reply_writer = Pipe(duplex=False)
        parent_reader, parent_writer = Pipe(duplex=False)
        self._resources = ExitStack()
        for connection in (self.requests, self.replies, parent_writer):
            self._resources.enter_context(connection)
        self._output = self._resources.enter_context(TemporaryFile())  # noqa: SIM115
        with request_reader, reply_writer, parent_reader, TemporaryFile() as progress_file:
            os.pwrite(progress_file.fileno(), bytes(PROGRESS_BYTES), 0)
            self.progress = Progress(progress_file.fileno())
            self.progress.begin_call(NO_EPISODE, constructing=True)
            descriptors = [file.fileno() for file in (request_reader, reply_writer, parent_reader, progress_file)]
            program = "from engine.envs.worker import serve_requests; serve_requests()"
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", program, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                env=variables,
                pass_fds=descriptors,
                start_new_session=True,
            )
        self.send((spec, split))

    def send(self, message: object) -> None:
        """Send a request and restart the timeout."""
        self._call_count = self.progress.call_count
        self._call_start_time = time.monotonic()
        with suppress(BrokenPipeError):  # the worker died, which reading its reply reports
            self.requests.send(message)

    def measure_call_seconds(self) -> float:
        """How long the worker's current call into the environment has been observed to run."""
        if self.progress.call_count != self._call_count:
            self._call_count = self.progress.call_count
            self._call_start_time = time.monotonic()
        return time.monotonic() - self._call_start_time

    def describe_exit(self) -> str:
        """The exit status of a dead worker, with its last line of output."""
        self.wait_for_exit()
        code = self.process.returncode
        status = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
        size = os.fstat(self._output.fileno()).st_size
        lines = os.pread(self._output.fileno(), 300, max(size - 300, 0)).decode(errors="replace").strip().splitlines()
        return f"the worker process {status}" + (f"; its last output was: {lines[-1]}" if lines else "")

    def wait_for_exit(self, timeout_seconds: float = EXIT_TIMEOUT_SECONDS) -> None:
        """Wait for the process to exit, and kill it after `timeout_seconds`."""
        try:
            self.process.wait(timeout_seconds)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def release(self) -> None:
        """Close the pipes and the output file."""
        self._resources.close()


class WorkerPool:
    """Runs functions of a `Worker` in subprocesses. A failure closes the pool and raises a one-line `InputError`."""

    description: EnvDescription

    def __init__(self, spec: EnvSpec, split: Split, worker_count: int | None = None) -> None:
        self.spec = spec
        self.worker_count = resolve_worker_count(worker_count)
        if spec.preset and (missing_modules := PRESETS[spec.preset].find_missing_modules()):
            command = PRESETS[spec.preset].install_command
            raise InputError(f"environment {spec.name} needs {', '.join(missing_modules)}: run {command}")
        self._processes: list[WorkerProcess] = []
        self._busy_indices: set[int] = set()

        gl_backends: list[str | None] = [os.environ.get("MUJOCO_GL") or None]
        if gl_backends == [None] and sys.platform == "linux":
            gl_backends = ["egl", "osmesa"]
        for gl_backend in gl_backends:
            with suppress(RendererError):
                self._start(split, gl_backend)
                return
        raise RendererError(
            f"environment {spec.name}: MuJoCo cannot render with MUJOCO_GL={' or '.join(map(str, gl_backends))}: "
            f"run {RENDERER_INSTALL_COMMAND}, and leave MUJOCO_GL unset"
        )

    def _start(self, split: Split, gl_backend: str | None) -> None:
        try:
            for index in range(self.worker_count):
                self._processes.append(WorkerProcess(self.spec, split, gl_backend))
                self.submit(index, Worker.describe, index)
            self.description = self.receive_all()[0]
        except BaseException:
            self.close()
            raise

    @property
    def has_pending_requests(self) -> bool:
        return bool(self._busy_indices)

    def submit(self, worker_index: int, function: Callable[..., Any], *arguments: object) -> None:
        """Start `function(worker, *arguments)` in an idle worker. `function` must be importable there."""
        if not self._processes:
            raise InputError(f"environment {self.spec.name} is closed")
        self._busy_indices.add(worker_index)
        self._processes[worker_index].send((function, arguments))

    def receive(self) -> tuple[int, Any]:
        """Wait for any busy worker, and return its index and its result."""
        processes = {index: self._processes[index] for index in sorted(self._busy_indices)}
        while True:
            ready = wait([process.replies for process in processes.values()], POLL_INTERVAL_SECONDS)
            for index, process in processes.items():
                if process.replies in ready:
                    self._busy_indices.remove(index)
                    return index, self._read_reply(process)
                self._check_responsive(process)

    def receive_all(self) -> dict[int, Any]:
        """Wait for every busy worker, and return the results by worker index."""
        return dict(self.receive() for _ in range(len(self._busy_indices)))

    def _read_reply(self, process: WorkerProcess) -> Any:
        try:
            reply = process.replies.recv()
        except (EOFError, OSError):
            self._fail(process, process.describe_exit())
        if isinstance(reply, Failure):
            if reply.renderer_unavailable and process.progress.is_constructing:
                self._fail(process, reply.message, RendererError)
            self._fail(process, reply.message)
        return reply

    def _check_responsive(self, process: WorkerProcess) -> None:
        timeout_seconds = self.spec.timeout_seconds
        if process.progress.is_constructing:
            timeout_seconds = max(timeout_seconds, MIN_STARTUP_TIMEOUT_SECONDS)
        if process.measure_call_seconds() > timeout_seconds:
            self._fail(
                process, f"timed out after {timeout_seconds:g} s (set timeout_seconds in a TOML file for longer)"
            )

    def _fail(self, process: WorkerProcess, cause: str, error_type: type[InputError] = InputError) -> NoReturn:
        episode_index = process.progress.episode_index
        location = "" if episode_index == NO_EPISODE else f", episode {episode_index}"
        self.close()
        raise error_type(" ".join(f"environment {self.spec.name}{location}: {cause}".split())) from None

    def close(self) -> None:
        """Stop the workers: idle ones close their environments first, and busy ones are killed."""
        processes = self._processes
        self._processes = []
        for process in processes:
            process.requests.close()
        for index, process in enumerate(processes):
            process.wait_for_exit(0 if index in self._busy_indices else EXIT_TIMEOUT_SECONDS)
            process.release()
        self._busy_indices.clear()
