"""The speedup of two environment workers over one, in collection and in evaluation."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from engine.data.collection import CollectSettings, collect_episodes
from engine.envs.defaults import find_default_model
from engine.experiments.evaluate.evaluation import Evaluation
from engine.models.checkpoint import Checkpoint, load_checkpoint
from engine.settings import EvalSettings
from lab_console.bench.measurement import Measurement, compare_to_baseline
from lab_console.bench.timing import measure_time

ENV = "diverse-maze"
MIN_SPEEDUP = 1.6
CPU = torch.device("cpu")


def run_benchmarks(device: object, episode_count: int = 400, model: str | None = None) -> Iterator[Measurement]:
    """Time whole calls on the CPU, including the workers' start-up. It needs two idle cores.

    `model` defaults to the bundled model of `ENV`. Under the random planner, the environment is nearly all the work.
    """
    collect = partial(_collect, CollectSettings(episodes=episode_count))
    jobs = {f"collecting {episode_count} episodes": collect}
    checkpoint = load_checkpoint(model or find_default_model(ENV), CPU)
    for planner, count in (("random", max(episode_count // 2, 1)), (None, episode_count)):
        settings = EvalSettings.parse({"env": ENV, "trips": count, "planner": planner})
        name = f"evaluating {count} episodes with the {planner or 'default'} planner"
        jobs[name] = partial(_evaluate, checkpoint, settings)
    for name, job in jobs.items():
        serial_seconds = measure_time(partial(job, 1), CPU)
        parallel_seconds = measure_time(partial(job, 2), CPU)
        yield compare_to_baseline(f"two workers against one, {name}", serial_seconds, parallel_seconds, MIN_SPEEDUP)


def _collect(settings: CollectSettings, worker_count: int) -> None:
    with TemporaryDirectory() as directory:
        list(collect_episodes(ENV, Path(directory), settings, worker_count))


def _evaluate(checkpoint: Checkpoint, settings: EvalSettings, worker_count: int) -> None:
    list(Evaluation(checkpoint, settings, workers=worker_count).run())
