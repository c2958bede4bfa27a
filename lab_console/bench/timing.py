"""Wall-clock timing of a function, including the device work that it launches."""

from collections.abc import Callable, Sequence
from statistics import median
from time import perf_counter
from typing import NamedTuple

import torch

from engine.cuda_graphs import CudaGraphFunction

TIME_BUDGET_SECONDS = 2.0  # no further repetition of a measurement starts after this
MAX_REPETITIONS = 25


class TimedCall(NamedTuple):
    """A function to be timed."""

    function: Callable[[], object]
    warm_up: Callable[[], object] | None = None  # a shorter call with the same code path; by default `function`


def measure_time(function: Callable[[], object], device: torch.device) -> float:
    """The seconds that one call takes, until `device` is idle."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = perf_counter()
    function()
    synchronize()
    return perf_counter() - start


def measure_median_time(
    function: Callable[[], object], device: torch.device, warm_up: Callable[[], object] | None = None
) -> float:
    """`measure_median_times` of one function."""
    return measure_median_times([TimedCall(function, warm_up)], device)[0]


def measure_median_times(calls: Sequence[TimedCall], device: torch.device, min_repetitions: int = 1) -> list[float]:
    """The median seconds of each of `calls`, after kernels are compiled and CUDA graphs are captured.

    A shared machine's speed drifts, so the calls take turns: the one that is furthest from its end runs next.
    """
    for function, warm_up in calls:
        for _ in range(CudaGraphFunction.WARMUP_CALLS + 1 if device.type == "cuda" else 1):
            (warm_up or function)()
    samples: list[list[float]] = [[] for _ in calls]

    def get_progress(index: int) -> float:
        count = len(samples[index])
        return min(count / min_repetitions, max(sum(samples[index]) / TIME_BUDGET_SECONDS, count / MAX_REPETITIONS))

    while get_progress(index := min(range(len(calls)), key=get_progress)) < 1:
        samples[index].append(measure_time(calls[index].function, device))
    return list(map(median, samples))
