"""Whole runs of `lab train`, each in a new process: the time to a working agent, for keypoint and for spatial."""

from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import torch

from engine.experiments.evaluate.evaluation import run_evaluation
from engine.models.checkpoint import load_checkpoint
from engine.settings import EvalSettings
from lab_console.bench.measurement import Measurement, compare_to_baseline, compare_to_maximum
from lab_console.bench.planning_problem import SEED
from lab_console.bench.process import run_command

KEYPOINT = "keypoint"
SPATIAL = "spatial --ts-weight 10"
# The targets, by device type. A device type that is absent has none.
MAX_SECONDS = {KEYPOINT: {"cuda": 5}, SPATIAL: {"cuda": 20}}
MIN_SPEEDUP = {"cpu": 5}


def run_benchmarks(
    device: torch.device, options: tuple[str, ...] = (), episodes_per_door: int = 4
) -> Iterator[Measurement]:
    """`options` are added to both commands. An untimed evaluation at the nine doors shows whether each agent works.

    A shared machine's speed drifts, so the short command runs before and after the long one, and its mean counts.
    """
    settings = EvalSettings.parse({"trips": episodes_per_door, "seed": SEED})
    seconds: dict[str, list[float]] = {arguments: [] for arguments in MAX_SECONDS}
    for arguments in KEYPOINT, SPATIAL, KEYPOINT:
        with TemporaryDirectory() as directory:
            run_directory = Path(directory, "run")
            result = run_command("train", *arguments.split(), *options, "--out", run_directory, "--device", device)
            outcomes = run_evaluation(load_checkpoint(run_directory, device), settings).outcomes
        seconds[arguments].append(result.seconds)
        if seconds[SPATIAL]:
            success_count = sum(outcome.reached for outcome in outcomes)
            note = f"then reaches {success_count} of {len(outcomes)} goals; peak memory {result.peak_megabytes:,} MB"
            max_seconds = MAX_SECONDS[arguments].get(device.type)
            yield compare_to_maximum(f"lab train {arguments}", mean(seconds[arguments]), "s", max_seconds, note)
    name = "training to a working agent: keypoint against spatial"
    target = MIN_SPEEDUP.get(device.type)
    yield compare_to_baseline(name, mean(seconds[SPATIAL]), mean(seconds[KEYPOINT]), target, "start-up included")
