"""The trainer and the dataset that training settings describe."""

from collections.abc import Generator
from pathlib import Path

import torch

from engine.data.collection import CollectionProgress, CollectSettings, collect_episodes
from engine.data.recorded import RecordedDataset
from engine.experiments.train.keypoint.trainer import KeypointTrainer
from engine.experiments.train.protocol import TrainerProtocol
from engine.experiments.train.trainer import Trainer
from engine.settings import TrainSettings


def collect_training_data(settings: TrainSettings, data_directory: Path) -> Generator[CollectionProgress, None, None]:
    """Collect episodes of `settings.env` into `data_directory`, keeping those already there. No-op without an env."""
    if settings.env:
        step_count = settings.episode_steps
        collect_settings = CollectSettings.parse(
            {
                "episodes": settings.episodes,
                "steps": step_count and step_count * settings.action_repeat,
                "seed": settings.seed,
                "action_repeat": settings.action_repeat,
            }
        )
        yield from collect_episodes(settings.env, data_directory, collect_settings)


def make_trainer(settings: TrainSettings, device: torch.device, data_directory: Path | None = None) -> TrainerProtocol:
    """The trainer at step 0. With `settings.env`, the collection in `data_directory` is completed first."""
    dataset_settings = settings
    if settings.env:
        if data_directory is None:
            raise ValueError(f"env={settings.env!r} needs a directory to collect into, but data_directory=None")
        for _ in collect_training_data(settings, data_directory):
            pass
        dataset_settings = settings.model_copy(update={"data": str(data_directory)})
    if settings.model == "keypoint":
        return KeypointTrainer(settings, device, data_directory if settings.env else None)
    return Trainer(settings, device, RecordedDataset(dataset_settings, device) if settings.is_recorded else None)
