"""A training step and an adaptation step, data included, against eager float32."""

from collections.abc import Iterator
from functools import partial

import torch

from engine.card import BUNDLED_PREFIX
from engine.devices import untuned
from engine.experiments.adapt import Adaptation
from engine.experiments.adapt.finetuning import UPDATES_PER_PHASE
from engine.experiments.train.trainer import Trainer
from engine.models.checkpoint import load_checkpoint
from engine.settings import AdaptSettings, TrainSettings
from engine.world.room import standard_room
from lab_console.bench.measurement import Measurement, compare_to_baseline
from lab_console.bench.planning_problem import DOOR
from lab_console.bench.timing import measure_median_time, measure_time

WARMUP_STEPS = 10
ALTERNATION_COUNT = 3  # a shared machine's speed drifts, so the two sides take turns
MIN_SPEEDUP = {"cpu": 2, "cuda": 5}  # of a training step


def run_benchmarks(device: torch.device, step_count: int = 20) -> Iterator[Measurement]:
    """`step_count` training steps are timed in each phase of a run. A row gives the turn of the median ratio."""
    for model_name, ts_weight in ("spatial", 10), ("vector", 0):
        settings = TrainSettings.parse({"model": model_name, "ts_weight": ts_weight})
        time_pairs = []
        for _ in range(ALTERNATION_COUNT):
            seconds = _measure_training_step(settings, device, step_count)
            with untuned():
                time_pairs.append((_measure_training_step(settings, device, step_count), seconds))
        eager_seconds, seconds = sorted(time_pairs, key=lambda pair: pair[0] / pair[1])[ALTERNATION_COUNT // 2]
        name = f"{model_name}: a training step against eager float32"
        yield compare_to_baseline(name, eager_seconds, seconds, MIN_SPEEDUP[device.type])

        seconds = _measure_adaptation_step(model_name, device)
        with untuned():
            eager_seconds = _measure_adaptation_step(model_name, device)
        yield compare_to_baseline(f"{model_name}: an adaptation step against eager float32", eager_seconds, seconds)


def _measure_adaptation_step(model_name: str, device: torch.device) -> float:
    checkpoint = load_checkpoint(BUNDLED_PREFIX + model_name, device)
    phases = Adaptation(checkpoint, standard_room(DOOR), AdaptSettings()).run()
    return measure_median_time(partial(next, phases), device) / UPDATES_PER_PHASE


def _measure_training_step(settings: TrainSettings, device: torch.device, step_count: int) -> float:
    """The mean seconds per step over a run. Late steps have more losses, so both phases are timed and weighted."""
    trainer = Trainer(settings, device)
    early_fraction = trainer.model.smoothing_start_fraction

    def train_until(step: int) -> None:
        next(record for record in trainer.run() if record.step >= step)

    mean_seconds = 0.0
    for first_step, fraction in (0, early_fraction), (round(early_fraction * settings.steps), 1 - early_fraction):
        if fraction:
            trainer.step = first_step
            train_until(first_step + WARMUP_STEPS)
            start_step = trainer.step
            seconds = measure_time(partial(train_until, start_step + step_count), device)
            mean_seconds += fraction * seconds / (trainer.step - start_step)
    return mean_seconds
