"""Runs engine work on a worker thread, and streams its results to the UI thread."""

import asyncio
import os
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor

BACKLOG_POLL_INTERVAL = 0.01  # seconds


async def stream_results[Result](
    executor: ThreadPoolExecutor,
    job: Callable[[], Iterable[Result]],
    on_result: Callable[[Result], object],
    frame_interval: float,
    has_pending_output: Callable[[], bool],
) -> None:
    """Iterate `job` on `executor`, and pass on its results `frame_interval` seconds apart, when no output is pending.

    The job is at most one result ahead of the screen. After cancellation it stops at its next `yield`.
    """
    results = _iter_boxed(job)
    deadline = 0.0
    try:
        while box := await asyncio.wrap_future(executor.submit(next, results, ())):
            await asyncio.sleep(deadline - time.monotonic())
            while has_pending_output():
                await asyncio.sleep(BACKLOG_POLL_INTERVAL)
            deadline = max(deadline + frame_interval, time.monotonic() + frame_interval / 2)
            on_result(box[0])
    finally:
        executor.submit(results.close)


def iter_on_device[Result](job: Callable[[], Iterable[Result]], device: str) -> Generator[Result]:
    """Iterate `job`, holding the device lock during each step and its cleanup, but not between steps."""
    from engine.cuda_graphs import device_lock

    _reserve_ui_core()
    results = _iter_boxed(job)
    try:
        while True:
            with device_lock(device):
                box = next(results, None)
            if box is None:
                return
            yield box[0]
    finally:
        with device_lock(device):
            results.close()


def _iter_boxed[Result](job: Callable[[], Iterable[Result]]) -> Generator[tuple[Result]]:
    """Call `job` at the first step, and wrap each result in a tuple, so that no result can look like the end."""
    for result in job():
        yield (result,)


def _reserve_ui_core() -> None:
    """Leave one core free. Torch's threads synchronize, so all of them stall when the UI thread preempts one."""
    import torch

    torch.set_num_threads(max(min(torch.get_num_threads(), (os.cpu_count() or 1) - 1), 1))
