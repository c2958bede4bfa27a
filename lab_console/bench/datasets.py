"""Training on large datasets: the time to the first step, the peak memory, and how the time grows with the size."""

import resource
import sys
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from lab_console.bench.measurement import Measurement, compare_scaling, compare_to_maximum

IMAGE_SIZE = 224
EPISODE_LENGTH = 50
DISTINCT_EPISODE_COUNT = 40
MAX_FIRST_STEP_SECONDS = 30
MAX_PEAK_GIGABYTES = 4


class TrainingCost(NamedTuple):
    """Of one training in a new process. The times include its imports."""

    first_step_seconds: float
    total_seconds: float
    peak_gigabytes: float


def run_benchmarks(device: object, frame_count: int = 1_000_000, steps: int = 500) -> Iterator[Measurement]:
    """Train on the CPU, on synthetic HDF5 files of `frame_count` frames and of a tenth as many."""
    with TemporaryDirectory() as directory:
        small_path = write_dataset(Path(directory, "small.h5"), frame_count // 10)
        large_path = write_dataset(Path(directory, "large.h5"), frame_count)
        small = _measure_in_new_process(model="spatial", data=str(small_path), steps=steps)
        large = _measure_in_new_process(model="spatial", data=str(large_path), steps=steps)
        full_size = _measure_in_new_process(
            model="vector", data=str(large_path), steps=steps // 5, image_size=IMAGE_SIZE
        )
    for label, cost in (("spatial", large), (f"vector at {IMAGE_SIZE} px", full_size)):
        name = f"{label} on {frame_count:,} frames"
        yield compare_to_maximum(f"{name}: first step", cost.first_step_seconds, "s", MAX_FIRST_STEP_SECONDS)
        yield compare_to_maximum(f"{name}: peak memory", cost.peak_gigabytes, "GB", MAX_PEAK_GIGABYTES)
    yield compare_scaling("ten times the frames", small.total_seconds, large.total_seconds, f"{steps:,} training steps")


def write_dataset(path: Path, frame_count: int) -> Path:
    """Write random walks of a disc in stable-worldmodel's layout. A few episodes, compressed once, are repeated."""
    import h5py

    rng = np.random.default_rng(0)
    episode_count = frame_count // EPISODE_LENGTH
    actions = rng.uniform(-1, 1, (DISTINCT_EPISODE_COUNT, EPISODE_LENGTH, 2)).astype(np.float32)
    positions = rng.uniform(60, 164, (DISTINCT_EPISODE_COUNT, 1, 2)) + 5 * (actions.cumsum(1) - actions)
    actions[:, -1] = np.nan
    frame_shape = (IMAGE_SIZE, IMAGE_SIZE, 3)
    y, x = np.indices(frame_shape[:2])
    compressed_frames = []
    for center_x, center_y in positions.reshape(-1, 2):
        frame = np.full(frame_shape, 255, np.uint8)
        frame[:, :8] = 0
        frame[np.square(x - center_x) + np.square(y - center_y) < 64] = (255, 0, 0)
        compressed_frames.append(zlib.compress(frame.tobytes()))

    with h5py.File(path, "w", libver="latest") as file:
        row_count = episode_count * EPISODE_LENGTH
        file["ep_len"] = np.full(episode_count, EPISODE_LENGTH)
        file["ep_offset"] = EPISODE_LENGTH * np.arange(episode_count)
        action_column = file.create_dataset("action", (row_count, 2), "f4", chunks=(1, 2), maxshape=(None, 2))
        pixels = file.create_dataset(
            "pixels", (row_count, *frame_shape), "u1", chunks=(1, *frame_shape), compression="gzip"
        )
        action_rows = actions.reshape(-1, 2)
        for row in range(row_count):  # one chunk for each row, as stable-worldmodel writes them
            action_column.id.write_direct_chunk((row, 0), action_rows[row % len(action_rows)].tobytes())
            pixels.id.write_direct_chunk((row, 0, 0, 0), compressed_frames[row % len(compressed_frames)])
    return path


def _measure_in_new_process(**settings: Any) -> TrainingCost:
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(_measure_training, settings, time.time()).result()


def _measure_training(values: dict[str, Any], start_time: float) -> TrainingCost:
    import torch

    from engine.experiments.train.factory import make_trainer
    from engine.runs.preflight import check_files
    from engine.settings import TrainSettings

    settings = TrainSettings.parse(values)
    check_files(settings)  # as `lab train` does
    trainer = make_trainer(settings, torch.device("cpu"), None)
    records = trainer.run()
    next(records)
    first_step_seconds = time.time() - start_time
    for _ in records:
        pass
    trainer.finish()
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
    return TrainingCost(first_step_seconds, time.time() - start_time, peak_bytes / 1e9)
