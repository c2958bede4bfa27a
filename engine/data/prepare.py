"""Everything that precedes training on a dataset: opening, splitting, checking and fitting. It needs no torch."""

from dataclasses import dataclass

from engine.data.checks import enforce_checks
from engine.data.episodes import EpisodeDataset
from engine.data.fit_preprocessor import fit_preprocessor
from engine.data.preprocessing import PreprocessingMode, Preprocessor
from engine.data.readers import open_dataset
from engine.data.sample import DatasetSample, read_sample
from engine.data.segments import DatasetSplit, Segments, split_dataset
from engine.schema import DEFAULT_IMAGE_SIZE
from engine.settings import TrainSettings


@dataclass(frozen=True)
class PreparedDataset:
    """A dataset that has passed its checks. The preprocessor was fitted to training frames only."""

    dataset: EpisodeDataset
    preprocessor: Preprocessor
    training_segments: Segments
    validation_segments: Segments
    warnings: list[str]


def check_dataset(settings: TrainSettings) -> tuple[DatasetSample, DatasetSplit, list[str]]:
    """Open, split and check `settings.data`. Returns a sample of the training part, the split and any warnings."""
    assert settings.data
    dataset = open_dataset(settings.data, settings.frames_key, settings.actions_key)
    split = split_dataset(dataset, settings.horizon, settings.action_repeat)
    sample = read_sample(dataset, split.training)
    return sample, split, enforce_checks(sample, settings.ignore_checks)


def prepare_dataset(settings: TrainSettings, mode: PreprocessingMode | None = None) -> PreparedDataset:
    """Check `settings.data`, and fit a preprocessor of `mode`, by default the best for the model and the scene."""
    sample, split, warnings = check_dataset(settings)
    if mode is None:
        can_unmix = settings.image_size == DEFAULT_IMAGE_SIZE and sample.motion.has_static_background
        mode = "unmix" if can_unmix or settings.model == "spatial" else "resize"
    preprocessor = fit_preprocessor(sample, mode, settings.image_size)
    preprocessor = preprocessor.copy_with(dataset_fingerprint=sample.dataset.fingerprint)
    return PreparedDataset(sample.dataset, preprocessor, split.training, split.validation, warnings)
