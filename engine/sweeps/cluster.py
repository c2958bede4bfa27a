"""A connection to dask workers: a running cluster, or a private one on this machine."""

import logging
import os
import pickle
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock, Thread
from typing import Any

import dask
from dask.system import CPU_COUNT
from distributed import Client, Scheduler, Security, SpecCluster

from engine.entry_points import SWEEP_WORKER_MODULE
from engine.errors import InputError
from engine.files import open_for_append
from engine.sweeps.cluster_settings import ClusterSettings
from engine.sweeps.store import LOG_FILE
from engine.sweeps.worker import NO_GPU_MONITOR, STARTUP_FAILURE_EXIT_CODE, NoHttpMixin

# Given a host, dask binds to it and never probes for an outward address.
LOOPBACK = {"host": "127.0.0.1", "protocol": "tls"}
CONNECT_TIMEOUT_SECONDS = 5
SCHEDULER_LOST = "the scheduler has gone: the finished cells are kept, so run the command again"
SCRATCH_PREFIX = ".two-rooms-lab-scratch-"
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class Cluster:
    """A connected cluster."""

    client: Client
    count_workers: Callable[[], int]  # raises InputError if none can ever be ready
    device: str  # as the workers are asked for it
    is_local: bool


@contextmanager
def connect_cluster(settings: ClusterSettings, directory: Path, task_count: int) -> Iterator[Cluster]:
    """A local cluster starts at most `task_count` workers, and writes to `directory`, which the caller has locked."""
    for name in ("distributed", "distributed.client", "distributed.gc", "tornado.application"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    # Checkpoints and datasets travel with their tasks on purpose.
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"} | NO_GPU_MONITOR):
        if settings.scheduler is None:
            with _start_local_cluster(settings, directory, task_count) as cluster:
                yield cluster
        else:
            with _connect_scheduler(settings.scheduler) as client:
                yield Cluster(client, partial(_count_remote_workers, client), settings.device, is_local=False)


def _connect_scheduler(scheduler: str) -> Client:
    location = {"address": scheduler}
    if scheduler.endswith(".json"):
        if not Path(scheduler).is_file():
            raise InputError(f"there is no scheduler file {scheduler}")  # dask would wait for it forever
        location = {"scheduler_file": scheduler}
    try:
        return Client(**location, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"cannot join the scheduler at {scheduler}: {error}") from None


def _count_remote_workers(client: Client) -> int:
    if client.status != "running":
        raise InputError(SCHEDULER_LOST)
    try:
        return len(client.nthreads())
    except OSError:
        raise InputError(SCHEDULER_LOST) from None


class LocalScheduler(NoHttpMixin, Scheduler):
    """The scheduler of the local cluster."""


@contextmanager
def _start_local_cluster(settings: ClusterSettings, directory: Path, task_count: int) -> Iterator[Cluster]:
    gpus = settings.local_gpus
    worker_count = settings.workers or len(gpus) or max(1, CPU_COUNT // (settings.threads or 1))
    # This must not depend on `task_count`, since the last bits of a sum depend on the number of threads.
    thread_count = settings.threads or max(1, CPU_COUNT // worker_count)
    log_path = directory / LOG_FILE
    security = Security.temporary()
    scheduler = {"cls": LocalScheduler, "options": LOOPBACK | {"port": 0, "security": security, "dashboard": False}}
    for leftover in directory.glob(f"{SCRATCH_PREFIX}*"):  # of a killed command
        shutil.rmtree(leftover, ignore_errors=True)

    with ExitStack() as stack:
        scratch = stack.enter_context(
            TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=directory.resolve(), ignore_cleanup_errors=True)
        )
        spec = stack.enter_context(SpecCluster(scheduler=scheduler, security=security, silence_logs=logging.CRITICAL))
        client = stack.enter_context(Client(spec, set_as_default=False))
        options = LOOPBACK | {"scheduler_ip": spec.scheduler_address, "security": security, "local_directory": scratch}
        supervisors = []
        for index in range(min(worker_count, task_count)):
            variables = dict.fromkeys(THREAD_VARIABLES, str(thread_count))
            device, mig_instance = gpus[index % len(gpus)] if gpus else (None, None)
            if mig_instance:
                variables["CUDA_VISIBLE_DEVICES"] = mig_instance
            supervisor = WorkerSupervisor(options, device, variables, log_path)
            stack.callback(supervisor.stop)
            supervisors.append(supervisor)

        def count_workers() -> int:
            if not any(supervisor.is_alive() for supervisor in supervisors):
                raise InputError(f"the workers cannot start: see {log_path}")
            return len(spec.scheduler.workers)

        yield Cluster(client, count_workers, settings.device_type, is_local=True)


class WorkerSupervisor:
    """Restarts one worker process when it dies.

    Dask's Nanny starts workers with multiprocessing's spawn, which runs the caller's script again in each of them.
    """

    def __init__(self, options: dict[str, Any], device: str | None, variables: dict[str, str], log_path: Path) -> None:
        self._message = pickle.dumps((options, device))
        self._environment = os.environ | variables
        self._log_path = log_path
        self._lock = Lock()
        self._is_stopped = False
        self._process = self._start_process()
        self._thread = Thread(target=self._supervise, daemon=True)
        self._thread.start()

    def is_alive(self) -> bool:
        """Whether there is a worker, or will be one again."""
        return self._thread.is_alive()

    def stop(self) -> None:
        """Kill the worker, and wait until it has exited."""
        with self._lock:
            self._is_stopped = True
            self._process.kill()
        self._thread.join()

    def _start_process(self) -> subprocess.Popen[bytes]:
        with open_for_append(self._log_path) as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", SWEEP_WORKER_MODULE],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self._environment,
                start_new_session=True,  # out of Ctrl-C's reach
            )
        assert process.stdin
        with suppress(BrokenPipeError):
            process.stdin.write(self._message)
        return process

    def _supervise(self) -> None:
        while True:
            with self._process:  # closes its pipe afterwards
                exit_code = self._process.wait()
            with self._lock:
                if self._is_stopped or exit_code == STARTUP_FAILURE_EXIT_CODE:
                    return
                self._process = self._start_process()
