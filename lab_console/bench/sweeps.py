"""The speedup and the overhead of the sweep cluster: two workers against one, and the scheduling of empty tasks."""

import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from engine.settings import TrainSettings
from engine.sweeps.cluster_settings import ClusterSettings
from engine.sweeps.executor import run_tasks
from engine.sweeps.model_tasks import make_train_task
from engine.sweeps.task import SweepTask
from lab_console.bench.measurement import Measurement, compare_to_baseline, compare_to_maximum

MIN_SPEEDUP = 1.7
MAX_SCHEDULING_MILLISECONDS = 20


def run_benchmarks(
    device: object, step_counts: tuple[int, int] = (500, 5000), empty_task_count: int = 1000
) -> Iterator[Measurement]:
    """Time whole sweeps on the CPU, including the cluster's start and the workers' imports. It needs two idle cores."""
    for step_count, min_speedup in zip(step_counts, (None, MIN_SPEEDUP), strict=True):
        tasks = [make_train_task(TrainSettings.parse({"steps": step_count, "seed": seed})) for seed in range(2)]
        serial_seconds = _measure_sweep_time(tasks, worker_count=1)
        parallel_seconds = _measure_sweep_time(tasks, worker_count=2)
        name = f"two workers against one, on two trainings of {step_count:,} steps"
        yield compare_to_baseline(name, serial_seconds, parallel_seconds, min_speedup)
    tasks = [SweepTask(f"{__name__}:run_empty_task", {"index": index}) for index in range(empty_task_count)]
    milliseconds = 1000 * _measure_sweep_time(tasks, worker_count=2) / empty_task_count
    name = f"scheduling each of {empty_task_count:,} cells"
    yield compare_to_maximum(name, milliseconds, "ms", MAX_SCHEDULING_MILLISECONDS)


def run_empty_task(device: str, index: int) -> bytes:
    """A task that does no work. `index` makes its key unique."""
    return str(index).encode()


def _measure_sweep_time(tasks: list[SweepTask], worker_count: int) -> float:
    with TemporaryDirectory() as directory:
        start = time.perf_counter()
        for result in run_tasks(tasks, Path(directory), ClusterSettings(workers=worker_count, threads=1, device="cpu")):
            if result.error:
                raise RuntimeError(f"a task failed, so the sweep's time is not valid: {result.error}")
        return time.perf_counter() - start
