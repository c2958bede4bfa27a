"""Every command on a small and a large input, through the CLI, Python and the TUI, with one thread and with all."""

from collections.abc import Iterator
from contextlib import chdir, contextmanager
from functools import partial
from importlib.util import find_spec
from tempfile import TemporaryDirectory

import torch

from lab_console.bench.measurement import Measurement
from lab_console.bench.process import run_command
from lab_console.bench.timing import measure_time
from lab_console.bench.workloads import Workload, list_installed_workloads


def run_benchmarks(device: torch.device) -> Iterator[Measurement]:
    """Each row is one run. The TUI's rows need pyte."""
    thread_counts = sorted({1, torch.get_num_threads()})
    warmed_commands = set()
    for workload in list_installed_workloads():
        if workload.run_in_python and workload.command not in warmed_commands:
            warmed_commands.add(workload.command)
            _measure_python_time(workload, device, 1)
        for thread_count in thread_counts:
            yield from measure_workload(workload, device, thread_count)
    if find_spec("pyte"):
        from lab_console.bench.terminal import measure_tui_commands

        for thread_count in thread_counts:
            for command, size, seconds in measure_tui_commands(device, thread_count):
                yield Measurement(_format_name(command, size, "TUI", thread_count), seconds, "s")


def measure_workload(workload: Workload, device: torch.device, thread_count: int) -> Iterator[Measurement]:
    """Time the command in a new process, and its Python equivalent in this one. Workers count as threads."""
    format_name = partial(_format_name, workload.command, workload.size, thread_count=thread_count)
    with _enter_input_directory(workload):
        result = run_command(*workload.get_arguments(device, thread_count), OMP_NUM_THREADS=str(thread_count))
    yield Measurement(format_name("CLI"), result.seconds, "s", note=f"peak memory {result.peak_megabytes:,} MB")
    if workload.run_in_python:
        yield Measurement(format_name("Python"), _measure_python_time(workload, device, thread_count), "s")


def _measure_python_time(workload: Workload, device: torch.device, thread_count: int) -> float:
    assert workload.run_in_python
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        with _enter_input_directory(workload):
            return measure_time(partial(workload.run_in_python, device), device)
    finally:
        torch.set_num_threads(previous_thread_count)


@contextmanager
def _enter_input_directory(workload: Workload) -> Iterator[None]:
    with TemporaryDirectory() as directory, chdir(directory):
        workload.write_inputs()
        yield


def _format_name(command: str, size: str, interface: str, thread_count: int) -> str:
    return f"{command}, {size}: {interface}, {thread_count} {'thread' if thread_count == 1 else 'threads'}"
