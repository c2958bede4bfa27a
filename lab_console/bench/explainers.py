"""The latency and the frame rate of the explainers, measured through a pseudo-terminal of 120×40 cells."""

import math
import re
import time
from collections.abc import Iterator
from itertools import pairwise
from statistics import median

from lab_console.bench.measurement import Measurement, compare_to_maximum, compare_to_minimum
from lab_console.bench.session import LEFT, RIGHT, PtySession
from lab_console.explain import NAMES

# Text that is on screen once an explainer has finished loading.
READY_TEXTS = {
    "wave": "first dark",
    "mirror": "strips kept",
    "mppi": "weight on",
    "slit": "paths pass",
    "spider": "flips at",
    "eikonal": "front arrives",
    "packets": "⠒⠒ ts10",
}
ANIMATED_NAMES = ("wave", "mppi", "spider", "eikonal")
STEP_KEY = "."
RESET_KEY = "d"
NEXT_KEY = "\t"
# Only rows that changed are sent, and in rows 10 to 29 only the scene begins at column 1.
SCENE_ROW_PATTERN = re.compile(rb"\x1b\[[12]\d;1H")
MAX_LATENCY_MILLISECONDS = 100
MIN_FRAME_RATE = 20


def run_benchmarks(device: object) -> Iterator[Measurement]:
    """Visit each explainer in one TUI session, on the CPU."""
    with PtySession("tui", "--tab", "explain", "--device", "cpu") as session:
        for name in NAMES:
            session.wait_for_text(READY_TEXTS[name])
            latency = 1000 * median(_measure_latency(session, key) for key in (RIGHT, LEFT, LEFT, RIGHT, RIGHT))
            yield compare_to_maximum(f"{name}: from a key to its picture", latency, "ms", MAX_LATENCY_MILLISECONDS)
            if name in ANIMATED_NAMES:
                times = _record_scene_updates(session, RESET_KEY, 1.2)
                frame_rate = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else 0
                yield compare_to_minimum(f"{name}: animation", frame_rate, "frames/s", MIN_FRAME_RATE)
            session.send(NEXT_KEY)


def _measure_latency(session: PtySession, key: str) -> float:
    session.send(STEP_KEY)  # pauses the animation, so that the next update of the scene is the response to `key`
    session.read_output(0.2)
    return min(_record_scene_updates(session, key, 0.4), default=math.inf)


def _record_scene_updates(session: PtySession, key: str, seconds: float) -> list[float]:
    """Send `key`, and return the delays of the frames within `seconds` that redraw the scene."""
    frame_count = len(session.frames)
    start_time = time.perf_counter()
    session.send(key)
    session.read_output(seconds)
    return [
        end_time - start_time
        for (_, start_offset), (end_time, end_offset) in pairwise(session.frames[frame_count - 1 :])
        if SCENE_ROW_PATTERN.search(session.output, start_offset, end_offset)
    ]
