"""How the time grows with ten times the pixels, the episodes or the candidate action sequences."""

from collections.abc import Iterator
from functools import partial

import torch

from engine.card import BUNDLED_PREFIX
from engine.world.room import NINE_DOORS
from lab_console.bench.maze_problem import MazeProblem
from lab_console.bench.measurement import Measurement, compare_scaling
from lab_console.bench.planning_problem import SEED, PlanningProblem
from lab_console.bench.process import run_command
from lab_console.bench.timing import TimedCall, measure_median_times
from lab_console.bench.wavefront import TimedEvaluation

MIN_REPETITIONS = 5  # the limit on each ratio is within the noise of one call


def run_benchmarks(
    device: torch.device, image_size: int = 64, episodes_per_door: int = 24, sample_count: int = 512
) -> Iterator[Measurement]:
    """The arguments are the smaller size of each pair."""
    large_image_size = round(image_size * 10**0.5)
    measure_pair = partial(measure_median_times, device=device, min_repetitions=MIN_REPETITIONS)
    small_seconds, large_seconds = measure_pair(
        [TimedCall(MazeProblem(size, device).start_episode) for size in (image_size, large_image_size)]
    )
    note = f"keypoint's first action at {large_image_size} px and {image_size} px"
    yield compare_scaling("ten times the pixels", small_seconds, large_seconds, note)

    counts = (episodes_per_door, 10 * episodes_per_door)
    small_seconds, large_seconds = measure_pair([TimedEvaluation("keypoint", device, count).call for count in counts])
    note = f"{len(NINE_DOORS) * counts[1]:,} and {len(NINE_DOORS) * counts[0]:,} of keypoint"
    yield compare_scaling("ten times the episodes", small_seconds, large_seconds, note)
    small_megabytes, large_megabytes = (
        run_command(
            "eval", f"{BUNDLED_PREFIX}keypoint", "--trips", count, "--seed", SEED, "--device", device
        ).peak_megabytes
        for count in counts
    )
    note = f"{large_megabytes:,} MB against {small_megabytes:,} MB, for lab eval"
    yield Measurement(
        "peak memory for ten times the episodes", large_megabytes / small_megabytes, "× as much", note=note
    )

    for model_name in "spatial-ts10", "vector":
        make_problem = partial(PlanningProblem, model_name, device, measure="code", planner="cem", rounds=1)
        small_seconds, large_seconds = measure_pair(
            [TimedCall(make_problem(samples=count).plan) for count in (sample_count, 10 * sample_count)]
        )
        note = f"a CEM iteration of {10 * sample_count:,} and {sample_count:,} samples"
        yield compare_scaling(f"ten times the candidates, {model_name}", small_seconds, large_seconds, note)
