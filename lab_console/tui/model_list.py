"""The models that the picker lists, and the environment that a model belongs in. Nothing here runs a model's code."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from engine.card import (
    find_checkpoint,
    format_bundled_name,
    format_model_name,
    is_simulator,
    list_bundled_models,
    parse_model_name,
    read_metadata,
)
from engine.plugins import is_plugin

if TYPE_CHECKING:
    from engine.runs.directory import Run

BUNDLED_DESCRIPTIONS = {
    "encoder-plain": "the write-ups' spatial model, with no time-similarity",
    "encoder-ts10": "the same, with time-similarity in its encoder, as published",
    "keypoint": "a position and a map of free space, learned in the built-in room",
    "keypoint-diverse-maze": "the same, learned in diverse-maze",
    "spatial": "a code with the picture's layout; it has only seen the door at 0.5",
    "spatial-plain": "the same kind, with no time-similarity",
    "spatial-ts10": "the same, with time-similarity at weight 10",
    "vector": "a code of 32 numbers, which memorizes its door",
}
RUN_DESCRIPTIONS = {"done": "a run", "failed": "a run that failed its check"}  # by state
CHECKPOINT_PATTERNS = "*.safetensors", "runs/*.safetensors"


@dataclass(frozen=True)
class ModelEntry:
    """One row of the picker."""

    description: str
    run: Run | None = None


@dataclass(frozen=True)
class ModelDomain:
    """The kind of data that a model was trained on."""

    is_recorded: bool  # on a dataset or an outside environment, and not on the built-in room
    preset: str | None = None  # of that environment, if the checkpoint remembers it


def list_models() -> dict[str, ModelEntry]:
    """Return the bundled models, the finished runs and the checkpoint files in the working directory, by name."""
    from engine.runs.directory import find_runs

    entries = {
        format_bundled_name(name): ModelEntry(BUNDLED_DESCRIPTIONS.get(name, "")) for name in list_bundled_models()
    }
    runs, _ = find_runs(Path())
    for run, status in runs:
        if status.state in RUN_DESCRIPTIONS:
            entries[format_model_name(run.directory)] = ModelEntry(RUN_DESCRIPTIONS[status.state], run)
    for pattern in CHECKPOINT_PATTERNS:
        for path in sorted(Path().glob(pattern)):
            entries[str(path)] = ModelEntry("a checkpoint")
    # A file or directory named like `x@file.py:Name` would run that file.
    return {name: entry for name, entry in entries.items() if not is_plugin(name)}


def read_model_domain(model: str) -> ModelDomain:
    """Read the domain of the MODEL `model` from its metadata."""
    from engine.envs.defaults import find_default_env

    checkpoint_name, _ = parse_model_name(model)
    if is_simulator(checkpoint_name):
        return ModelDomain(is_recorded=False)
    metadata = read_metadata(find_checkpoint(checkpoint_name))
    return ModelDomain(metadata.intake is not None, find_default_env(model))
