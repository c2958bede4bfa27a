"""The worker's side: executing one task, and the process that the local cluster starts."""

import asyncio
import os
import pickle
import sys
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any

import dask
from distributed import Worker, get_worker

from engine.errors import InputError
from engine.plugins import list_files_read_by_plugins, read_sources, unload_plugins
from engine.runs.failures import format_error
from engine.sources import hash_engine
from engine.sweeps.fingerprints import fingerprint_path, get_engine_hash, get_library_versions, has_fingerprint
from engine.sweeps.task import FileInput, ModuleDigests

STARTUP_FAILURE_EXIT_CODE = 1  # Python's after an exception. Those of tasks are caught, so it is the worker's own
# Dask's GPU monitor raises if CUDA_VISIBLE_DEVICES begins with a device that the driver does not list.
NO_GPU_MONITOR = {"distributed.diagnostics.nvml": False}
ENGINE_MISMATCH = "the worker's two-rooms-lab source differs from the sweep's: install the same, or restart both"

_task_lock = Lock()  # the working directory and torch's random state belong to the whole process
_read_fingerprints: dict[Path, str] = {}  # of the files that plug-ins have read in this process, when first seen


@dataclass(frozen=True)
class TaskRequest:
    """A task with its inputs, and with what the worker must verify."""

    function: str
    arguments: Mapping[str, Any]
    contents: Mapping[str, bytes]  # by path in the task's directory
    files: Mapping[str, FileInput]  # likewise; one that is not in `contents` is read at its own path
    device: str
    engine_hash: str
    library_versions: Mapping[str, str | None]
    external_modules: ModuleDigests


@dataclass(frozen=True)
class TaskResponse:
    """A task's result or its error."""

    result: bytes = b""
    error: str | None = None
    seconds: float = 0
    cpu_seconds: float = 0
    reads: Mapping[str, str] = field(default_factory=dict)  # fingerprints of other files that its plug-ins read
    child_cpu_seconds: float = 0  # of the processes that it started, such as environment workers


def execute_task(request: TaskRequest) -> TaskResponse:
    """Run a task in a temporary directory. Its code and inputs must be those that its key stands for."""
    with _task_lock:
        start_time = time.perf_counter()
        start_cpu_time = time.process_time()
        start_child_cpu_time = _get_child_cpu_time()
        try:
            _check_installation(request)
            _unload_changed_modules()
            engine_module_count = _count_engine_modules()
            with _enter_task_directory(request):
                _check_inputs(request)
                device = getattr(get_worker(), "device", None) or request.device
                result = resolve_name(request.function)(device, **request.arguments)
                _check_inputs(request)
                reads = _fingerprint_reads(request) if request.external_modules else {}
            if _count_engine_modules() != engine_module_count and hash_engine() != request.engine_hash:
                raise InputError(ENGINE_MISMATCH)
            seconds = time.perf_counter() - start_time
            cpu_seconds = time.process_time() - start_cpu_time
            return TaskResponse(result, None, seconds, cpu_seconds, reads, _get_child_cpu_time() - start_child_cpu_time)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            return TaskResponse(error=format_error(error), seconds=time.perf_counter() - start_time)


def _get_child_cpu_time() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _check_installation(request: TaskRequest) -> None:
    if request.engine_hash != get_engine_hash():
        raise InputError(ENGINE_MISMATCH)
    for name, actual in get_library_versions(request.library_versions).items():
        expected = request.library_versions[name]
        # A laptop's torch+cpu may drive a cluster's torch+cu130, and need not have Triton or a simulator.
        if actual and expected and actual.partition("+")[0] != expected.partition("+")[0]:
            raise InputError(f"the worker has {name} {actual}, but the sweep has {name} {expected}: install the same")


def _count_engine_modules() -> int:
    return sum(name.startswith("engine.") for name in tuple(sys.modules))


@contextmanager
def _enter_task_directory(request: TaskRequest) -> Iterator[None]:
    with TemporaryDirectory(dir=get_worker().local_directory) as directory, chdir(directory):
        for name in {*request.contents, *request.files}:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            if name in request.contents:
                Path(name).write_bytes(request.contents[name])
            else:
                Path(name).symlink_to(request.files[name].path)
        try:
            yield
        finally:
            unload_plugins(Path(directory).resolve())


def _check_inputs(request: TaskRequest) -> None:
    for name, file in request.files.items():
        if not Path(name).exists():
            raise InputError(f"the worker cannot find {file.path}: directories and large files need a shared disk")
        if not has_fingerprint(Path(name), file.fingerprint):
            raise InputError(f"{file.path} has changed since the sweep began: run it again")
    for plugin, expected in request.external_modules.items():
        actual = {name: source.digest for name, source in read_sources(plugin).external.items()}
        if differences := sorted(actual.items() ^ expected.items()):
            raise InputError(
                f"the module {differences[0][0]}, which {Path(plugin).name} imports, is missing on the worker or "
                "differs from the sweep's: put the same version on the worker's PYTHONPATH"
            )


def _fingerprint_reads(request: TaskRequest) -> dict[str, str]:
    """All that any plug-in has read in this process, since a module that stays loaded does not read it again."""
    for path in list_files_read_by_plugins():
        if path not in _read_fingerprints and not path.is_relative_to(Path.cwd()):
            _read_fingerprints[path] = fingerprint_path(path)
    keyed_paths = {path for name in request.external_modules for path in read_sources(name).get_digests()}
    return {str(path): fingerprint for path, fingerprint in _read_fingerprints.items() if path not in keyed_paths}


def _unload_changed_modules() -> None:
    """A worker can outlive an edit of a file that a plug-in has read."""
    if not all(has_fingerprint(path, fingerprint) for path, fingerprint in _read_fingerprints.items()):
        file_names = set(map(str, _read_fingerprints))
        for name, module in tuple(sys.modules.items()):
            if getattr(module, "__dict__", {}).get("__file__") in file_names:
                del sys.modules[name]
        _read_fingerprints.clear()


class NoHttpMixin:
    """Dask serves plain HTTP even when the dashboard is off, and asks for no credentials there."""

    def start_http_server(self, *arguments: Any, **options: Any) -> None:
        pass


class LocalWorker(NoHttpMixin, Worker):
    """A worker of the local cluster."""

    device: str | None = None  # overrides that of its tasks


async def _serve() -> None:
    # The credentials come through a pipe, where no other user sees them. It closes when the sweep dies.
    options, device = pickle.load(sys.stdin.buffer)
    asyncio.get_running_loop().add_reader(sys.stdin, os._exit, 0)
    dask.config.set({"distributed.worker.profile.enabled": False} | NO_GPU_MONITOR)
    LocalWorker.device = device
    async with LocalWorker(**options, nthreads=1, memory_limit=0, death_timeout=60) as worker:
        await worker.finished()


if __name__ == "__main__":
    asyncio.run(_serve())
