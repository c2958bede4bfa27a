"""Task functions that the tests send to real workers. They load no torch."""

import os
import signal
import time
from pathlib import Path

from engine.plugins import load_plugin


def echo_text(device, text, seconds=0, log_path=None):
    if log_path:
        with Path(log_path).open("a") as file:
            file.write(f"{text} {os.getpid()}\n")
    time.sleep(seconds)
    return (text + "".join(path.read_text() for path in sorted(Path().rglob("*.txt")))).encode()


def raise_error(device):
    raise ZeroDivisionError("no\nluck")


def kill_worker(device, marker_path=None):
    """With `marker_path`, only the first call kills."""
    if marker_path is None or not Path(marker_path).exists():
        if marker_path:
            Path(marker_path).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return b"survived"


def call_plugin(device, name):
    return str(load_plugin(name)()).encode()
