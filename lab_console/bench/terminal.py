"""The responsiveness of the TUI, measured through a true-color pseudo-terminal of 120×40 cells."""

import re
import subprocess
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from engine.card import BUNDLED_PREFIX
from engine.runs.directory import create_run
from engine.runs.jobs import start_detached_job, stop_job
from engine.settings import TrainSettings
from lab_console.bench.measurement import Measurement, compare_to_maximum, compare_to_minimum
from lab_console.bench.session import DOWN, LAB_COMMAND, READY, UP, PtySession

type KeyResponses = list[tuple[str, re.Pattern[bytes]]]  # each key, with the output that acknowledges it

# The keys that move the door from 0.5 up to 0.8 and back, each with the resulting height.
DOOR_KEYS = [(UP, step / 20) for step in range(11, 17)] + [(DOWN, step / 20) for step in range(15, 9, -1)]
# The height is shown at once. The parenthesis that follows it is drawn together with the new field and path.
DOOR_RESPONSES = [(key, re.compile(rb"door %g\b" % door)) for key, door in DOOR_KEYS]
FIELD_RESPONSES = [(key, re.compile(rb"door %g \(" % door)) for key, door in DOOR_KEYS]
# For each stage of the start-up: its row name, the text that marks it, and its limit in seconds.
STARTUP_STAGES = [
    ("first paint", "Door lab", 0.5),
    ("the room on screen", "Loading", 1),
    ("the first imagined field on screen", READY, 5),
]
STARTUP_REPETITIONS = 3
KEY_COUNT = 48
KEY_INTERVAL_SECONDS = 0.12
MAX_KEY_LATENCY_MILLISECONDS = 50
MAX_FIELD_LATENCY_MILLISECONDS = {"spatial": 150, "keypoint": 50}  # 50 is one frame at 20 frames a second


def run_benchmarks(device: object, episode_seconds: float = 10) -> Iterator[Measurement]:
    """The TUI selects its own device. Episodes run for `episode_seconds`, to detect memory growth."""
    with TemporaryDirectory() as name:
        directory = Path(name)
        yield from _measure_startup(directory)
        with PtySession("tui", cwd=directory) as session:
            session.send_and_wait("", READY)
            yield from _measure_idle_cost(session)
            yield _measure_field_latency(session, "spatial")
            yield from _measure_episodes(session, episode_seconds)
        with PtySession("tui", f"{BUNDLED_PREFIX}keypoint", cwd=directory) as session:
            session.send_and_wait("", READY)
            session.read_output(1)
            yield _measure_field_latency(session, "keypoint")
        yield _measure_latency_while_planning(directory)
        yield _measure_latency_while_adapting(directory)
        yield _measure_latency_while_training(directory)


def measure_tui_commands(device: object, thread_count: int) -> Iterator[tuple[str, str, float]]:
    """The command, the input and the seconds of each piece of work that the Door lab starts with one key.

    `plan` includes the animation, which plays at a fixed frame rate.
    """
    for model_name in "keypoint", "spatial":
        arguments = ("tui", BUNDLED_PREFIX + model_name, "--device", device)
        with (
            TemporaryDirectory() as directory,
            PtySession(*arguments, cwd=Path(directory), OMP_NUM_THREADS=str(thread_count)) as session,
        ):
            yield "tui", f"start-up with {model_name}", _measure_time_to_text(session, READY)
            session.read_output(0.5)
            yield "field", f"after a move of the door, {model_name}", session.send_and_wait(*FIELD_RESPONSES[0])
            session.read_output(0.5)
            yield "plan", f"an animated episode, {model_name}", session.send_and_wait(" ", " the goal ")
            yield "eval", f"72 episodes, {model_name}", session.send_and_wait("t", " of 72 ")


def _measure_startup(directory: Path) -> Iterator[Measurement]:
    help_seconds = []
    stage_seconds: dict[str, list[float]] = {name: [] for name, _, _ in STARTUP_STAGES}
    for _ in range(STARTUP_REPETITIONS):
        start = time.perf_counter()
        subprocess.run([*LAB_COMMAND, "--help"], check=True, stdout=subprocess.DEVNULL)
        help_seconds.append(time.perf_counter() - start)
        with PtySession("tui", cwd=directory) as session:
            for name, text, _ in STARTUP_STAGES:
                stage_seconds[name].append(_measure_time_to_text(session, text))
    yield compare_to_maximum("lab --help", median(help_seconds), "s", 0.2)
    for name, _, max_seconds in STARTUP_STAGES:
        yield compare_to_maximum(name, median(stage_seconds[name]), "s", max_seconds)


def _measure_time_to_text(session: PtySession, text: str) -> float:
    if not session.read_output(60, lambda: text.encode() in session.output):
        raise TimeoutError(f"the TUI did not show {text!r} within 60 s. The screen shows:\n{session.text}")
    return time.perf_counter() - session.start_time


def _measure_idle_cost(session: PtySession) -> Iterator[Measurement]:
    session.read_output(1)
    process = psutil.Process(session.process.pid)
    initial_length = len(session.output)
    process.cpu_percent()  # starts the interval that the next call reports
    session.read_output(3)
    yield compare_to_maximum("idle: CPU", process.cpu_percent(), "%", 1)
    yield compare_to_maximum("idle: output", len(session.output) - initial_length, "bytes", 0)


def _measure_field_latency(session: PtySession, model_name: str) -> Measurement:
    latency = median(_measure_latencies(session, FIELD_RESPONSES, KEY_COUNT // 2))
    name = f"from moving the door to the new field, {model_name}"
    return compare_to_maximum(name, latency, "ms", MAX_FIELD_LATENCY_MILLISECONDS[model_name], "median")


def _measure_episodes(session: PtySession, seconds: float) -> Iterator[Measurement]:
    process = psutil.Process(session.process.pid)
    frame_rates = []
    largest_frame_sizes = []
    resident_sizes: list[int] = []
    responses = cycle(FIELD_RESPONSES)
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(resident_sizes) < 4:
        key, expected = next(responses)
        session.send_and_wait(f"rn{key}", expected)
        session.read_output(0.2)
        first_frame = len(session.frames)
        session.send_and_wait(" ", " the goal ")
        times, offsets = np.array(session.frames[first_frame:]).T
        frame_rates.append((len(times) - 1) / (times[-1] - times[0]))
        largest_frame_sizes.append(np.diff(offsets).max())
        resident_sizes.append(process.memory_info().rss)
    yield compare_to_minimum("frames in an episode, median", median(frame_rates), "a second", 20)
    yield compare_to_maximum("largest frame in an episode", max(largest_frame_sizes) / 1000, "kB", 25)
    midpoint = len(resident_sizes) // 2  # caches fill during the first half
    window = max(midpoint // 4, 1)
    growth = (median(resident_sizes[-window:]) - median(resident_sizes[midpoint : midpoint + window])) / 1e6
    yield compare_to_maximum(f"memory growth over the later half of {seconds:g} s of episodes", growth, "MB", 10)


def _measure_latency_while_planning(directory: Path) -> Measurement:
    with PtySession("tui", cwd=directory) as session:
        session.send_and_wait("", READY)
        session.send_and_wait(f"p{DOWN * 3}\r ", "On its way")
        return _summarize_latencies("planning with the full CEM", _measure_latencies(session, DOOR_RESPONSES))


def _measure_latency_while_adapting(directory: Path) -> Measurement:
    with PtySession("tui", "--tab", "adapt", cwd=directory) as session:
        session.send_and_wait("", "The map shows")
        session.send_and_wait("+", "0 of 3,000")
        latencies = []
        for _ in range(KEY_COUNT):
            session.send_and_wait(" ", "Wandering")
            session.read_output(0.25)
            latencies.append(1000 * session.send_and_wait(" ", re.compile(rb"s saves|The map shows")))
        return _summarize_latencies("adapting", latencies)


def _measure_latency_while_training(directory: Path) -> Measurement:
    """The training job is detached, like those that the Runs screen starts."""
    run, lock = create_run(TrainSettings.parse({"steps": 100_000}), "cpu", directory / "run")
    start_detached_job(run, lock, "cpu")
    try:
        with PtySession("tui", cwd=directory) as session:
            session.send_and_wait("", READY)
            if not session.read_output(60, lambda: run.get_status().step):
                raise TimeoutError("the training job reported no step within 60 s")
            return _summarize_latencies("training", _measure_latencies(session, DOOR_RESPONSES))
    finally:
        stop_job(run)


def _measure_latencies(session: PtySession, responses: KeyResponses, key_count: int = KEY_COUNT) -> list[float]:
    """The milliseconds from each key to its response."""
    latencies = []
    for key, expected in islice(cycle(responses), key_count):
        latencies.append(1000 * session.send_and_wait(key, expected))
        session.read_output(KEY_INTERVAL_SECONDS)
    return latencies


def _summarize_latencies(activity: str, latencies: list[float]) -> Measurement:
    name = f"a key's answer while {activity}, 95th percentile"
    return compare_to_maximum(name, quantiles(latencies, n=20)[-1], "ms", MAX_KEY_LATENCY_MILLISECONDS)
