"""The functions that tasks name in `engine.entry_points`. Each runs on a worker and returns its result's bytes."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from engine.devices import find_device
from engine.envs.gymnasium_env import open_env
from engine.envs.oracle import open_model
from engine.errors import InputError
from engine.experiments import probes
from engine.experiments.adapt import adapt_checkpoint
from engine.experiments.evaluate.evaluation import run_evaluation
from engine.experiments.train.factory import make_trainer
from engine.experiments.train.protocol import NAN_LOSS_ALARM
from engine.models.checkpoint import serialize_checkpoint
from engine.settings import AdaptSettings, EvalSettings, TrainSettings

# The keys are part of the names of stored study results.
PROBES: dict[str, Callable[..., Mapping[str, float | None]]] = {
    "crossings": probes.measure_crossings,
    "code": probes.measure_latents,
    "range": probes.measure_range,
    "cem_rounds": probes.measure_cem_iterations,
    "adaptation": probes.measure_adaptation,
}


def run_train_task(device: str, settings: dict[str, Any]) -> bytes:
    """Train a model. One that fails validation is a result too: its metadata says so."""
    trainer = make_trainer(TrainSettings.parse(settings), find_device(device), Path("collected").absolute())
    if any(record.alarm == NAN_LOSS_ALARM for record in trainer.run()):
        raise InputError(NAN_LOSS_ALARM)
    return serialize_checkpoint(trainer.finish())


def run_eval_task(device: str, model: str, settings: dict[str, Any]) -> bytes:
    """Evaluate `model`."""
    result = run_evaluation(open_model(model, find_device(device)), EvalSettings.parse(settings))
    return to_json(result, inf_nan_mode="null")


def run_env_adapt_task(device: str, model: str, env: str, settings: dict[str, Any]) -> bytes:
    """Adapt `model` to the training split of `env`."""
    checkpoint = open_model(model, find_device(device))
    with open_env(env, workers=1, split="train") as training_env:
        return serialize_checkpoint(adapt_checkpoint(checkpoint, training_env, AdaptSettings.parse(settings)))


def run_probe_task(device: str, model: str, probe: str, **arguments: Any) -> bytes:
    """Measure `model` with one of `PROBES`."""
    return to_json(PROBES[probe](open_model(model, find_device(device)), **arguments), inf_nan_mode="null")
