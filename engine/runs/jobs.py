"""Starting, following and stopping training jobs that outlive the login which started them."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Thread
from typing import BinaryIO

from engine.entry_points import TRAINING_JOB_MODULE
from engine.errors import InputError
from engine.files import open_for_append
from engine.runs.directory import Run, RunStatus
from engine.runs.preflight import list_code_names
from engine.trust import add_token, has_token, identify_code

STOP_TIMEOUT_SECONDS = 60
POLL_INTERVAL_SECONDS = 0.1
NICENESS = 10


def start_detached_job(run: Run, lock: BinaryIO, device: str) -> None:
    """Start the job's process. It inherits `lock`, so the run is never without an owner."""
    with lock, open_for_append(run.log_path) as log:
        tokens = [identify_code(name).token for name in list_code_names(run.config.settings)]
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", TRAINING_JOB_MODULE, str(run.directory.resolve()), device],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
    Thread(target=process.wait, daemon=True).start()  # or a long-lived parent would keep a zombie
    assert process.stdin
    with process.stdin:  # the job writes nothing until this closes
        run.set_owner_pid(process.pid)
        process.stdin.write(" ".join(filter(has_token, tokens)).encode())


def wait_for_parent() -> None:
    """In a detached job: wait until it may start, and take over its parent's consent, which may be in no store."""
    for token in sys.stdin.read().split():
        add_token(token)


def lower_priority() -> None:
    """In a detached job: let interactive processes have the cores first."""
    os.nice(NICENESS)
    with suppress(OSError):  # where Linux shares the cores by session, only the session's niceness counts
        Path("/proc/self/autogroup").write_text(str(NICENESS))


@contextmanager
def treat_signals_as_interrupts() -> Iterator[None]:
    """Make SIGTERM and SIGHUP raise KeyboardInterrupt, so that work is saved. `nohup` is respected."""
    signals = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN]
    previous_handlers = {number: signal.signal(number, signal.default_int_handler) for number in signals}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def request_stop(run: Run) -> None:
    """Ask the job to save and exit. Unlike a signal, a file reaches other hosts and never a reused process id."""
    if (state := run.get_status().state) != "running":
        raise InputError(f"{run.directory} is not running: it is {state}")
    run.stop_request_path.touch()


def stop_job(run: Run) -> None:
    """Request a stop, and wait until the job has exited."""
    request_stop(run)
    deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
    for status in poll_statuses(run):
        if time.monotonic() > deadline:
            raise InputError(
                f"process {status.pid} on {status.host} has not stopped within {STOP_TIMEOUT_SECONDS} seconds"
            )


def poll_statuses(run: Run) -> Iterator[RunStatus]:
    """Yield the job's status for as long as it runs."""
    while (status := run.get_status()).state == "running":
        yield status
        time.sleep(POLL_INTERVAL_SECONDS)
