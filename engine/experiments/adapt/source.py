"""The source domain: the world that a model was trained in, which adaptation replays and scores.

A checkpoint may be a stranger's. Of the names in its metadata, only a dataset and a preset are ever opened.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from engine.card import MODEL_FILE, RUN_FILE, CheckpointMetadata, parse_model_name
from engine.data.episodes import EpisodeDataset
from engine.data.prepare import PreparedDataset
from engine.data.readers import open_dataset
from engine.data.recorded import RecordedDataset
from engine.data.segments import split_dataset
from engine.data.sequences import SequenceDataset
from engine.data.simulated import SimulatedDataset
from engine.envs.gymnasium_env import open_env
from engine.envs.presets.catalog import PRESETS
from engine.errors import InputError
from engine.experiments.adapt.env_walk import record_held_out_episodes
from engine.experiments.adapt.scoring import EPISODE_COUNT, EPISODE_STEPS, count_right_predictions
from engine.experiments.adapt.trajectory import HORIZON, Trajectory
from engine.experiments.diagnose.crossings import CrossingCounts, count_straight_runs, count_wall_crossings
from engine.files import expand_user
from engine.models.checkpoint import Checkpoint
from engine.planning.observations import ObservationEncoder, to_tensor
from engine.runs.directory import open_run
from engine.settings import TrainSettings
from engine.world.room import Room, standard_room

MAX_SCORED_ROOMS = 9


class SourceDomain(Protocol):
    """What a learner and the scores need of the training distribution."""

    name: str
    identity: object  # changes with the data
    first_doors: tuple[float, ...]  # of the standard room, as in the first training

    def open_sequences(self, batch_size: int | None = None) -> SequenceDataset:
        """Batches as `get_batch_settings` describes them. Raises InputError if the training data is unavailable."""

    def score(self, checkpoint: Checkpoint) -> CrossingCounts:
        """The held-out trials that `checkpoint` predicts right; none if the domain is unavailable."""

    def get_record(self) -> dict[str, Any]:
        """What the next adaptation of the adapted model needs to find this domain."""

    def update_metadata(self, metadata: CheckpointMetadata, is_kept: bool) -> CheckpointMetadata:
        """`metadata` of a model that still knows this domain, or that was allowed to forget it."""


def open_source_domain(checkpoint: Checkpoint, data: str | Path | None) -> SourceDomain:
    """The domain that `checkpoint` was trained in. `data` replaces the dataset that it names."""
    if TrainSettings.parse(checkpoint.metadata.training).is_recorded:
        return RecordedSource(checkpoint, data)
    if data is not None:
        raise InputError(f"{checkpoint.name} was trained in the built-in room, which is replayed without --data")
    return SimulatedSource(checkpoint)


def get_batch_settings(metadata: CheckpointMetadata, batch_size: int | None) -> TrainSettings:
    """The settings for `batch_size` sequences of `HORIZON` steps, or by default for the batches of training itself."""
    settings = TrainSettings.parse(metadata.training)
    if batch_size is None:
        return settings.model_copy(update={"horizon": max(settings.horizon, HORIZON)})
    return settings.model_copy(update={"horizon": HORIZON, "clips": batch_size})


def count_crossings(checkpoint: Checkpoint, rooms: Sequence[Room]) -> CrossingCounts:
    """The trials in all `rooms` that `checkpoint` predicts as the simulator does."""
    return CrossingCounts.add_up(
        (count_straight_runs if room.door is None else count_wall_crossings)(checkpoint, room) for room in rooms
    )


class SimulatedSource:
    """Built-in rooms, rebuilt from the walls in the metadata, since a room file may be gone or edited.

    The rooms of the first training are scored, whatever the model was adapted to since. Replay also covers those.
    """

    identity: object = None

    def __init__(self, checkpoint: Checkpoint) -> None:
        metadata = checkpoint.metadata
        settings = TrainSettings.parse(metadata.training)
        self._metadata = metadata
        self._device = checkpoint.model.device
        self.first_doors = settings.doors
        if settings.room:
            self.first_doors = tuple(metadata.adapted[0].get("first_doors", ()) if metadata.adapted else metadata.doors)
        other_rooms = [Room.parse(room.model_dump()) for room in metadata.rooms]
        self._scored_rooms = [*map(standard_room, self.first_doors), *other_rooms][:MAX_SCORED_ROOMS]
        names = ["door " + ", ".join(f"{door:g}" for door in self.first_doors)] if self.first_doors else []
        self.name = ", ".join([*names, *(room.name for room in other_rooms[:MAX_SCORED_ROOMS])])

        self._replayed_doors = tuple(dict.fromkeys((*metadata.doors, *self.first_doors)))
        rooms = [*map(standard_room, self._replayed_doors), *other_rooms, *_get_adapted_rooms(metadata)]
        self._replayed_rooms = [
            room for index, room in enumerate(rooms) if all(room.walls != other.walls for other in rooms[:index])
        ]

    def open_sequences(self, batch_size: int | None = None) -> SequenceDataset:
        return SimulatedDataset(get_batch_settings(self._metadata, batch_size), self._device, self._replayed_rooms)

    def score(self, checkpoint: Checkpoint) -> CrossingCounts:
        return count_crossings(checkpoint, self._scored_rooms)

    def get_record(self) -> dict[str, Any]:
        return {"first_doors": self.first_doors}

    def update_metadata(self, metadata: CheckpointMetadata, is_kept: bool) -> CheckpointMetadata:
        return metadata.copy_with(doors=self._replayed_doors if is_kept else ())


def _get_adapted_rooms(metadata: CheckpointMetadata) -> list[Room]:
    """The rooms that the model was adapted to, since the last adaptation without replay."""
    rooms: list[Room] = []
    for entry in metadata.adapted:
        if not entry.get("replay"):
            rooms.clear()
        if "walls" in entry:
            rooms.append(Room.parse({"name": entry.get("room"), "walls": entry["walls"]}))
    return rooms


class RecordedSource:
    """The training dataset, read with the checkpoint's own preprocessor.

    If the dataset is absent or its fingerprint has changed, nothing can be replayed. The preset that it came from
    then provides the score.
    """

    first_doors: tuple[float, ...] = ()

    def __init__(self, checkpoint: Checkpoint, data: str | Path | None) -> None:
        settings = TrainSettings.parse(checkpoint.metadata.training)
        encoder = ObservationEncoder(checkpoint)
        self._checkpoint = checkpoint
        self._prepared: PreparedDataset | None = None
        self._held_out: Trajectory | None = None
        self._path: Path | None = None
        self._missing_reason = "was not found"
        self.identity: object = None
        self.name = settings.env or settings.data or ""
        if (dataset := self._find_dataset(settings, data)) is not None:
            assert encoder.preprocessor
            # With the horizon of training, the split is that of training, so its validation part is still held out.
            split = split_dataset(dataset, max(settings.horizon, HORIZON), settings.action_repeat)
            self._prepared = PreparedDataset(dataset, encoder.preprocessor, split.training, split.validation, [])
            try:
                self._held_out = _read_held_out_episodes(self._prepared, encoder)
            except InputError as error:
                raise InputError(f"{checkpoint.name} does not fit the dataset {self._path}: {error}") from None
            self.identity = dataset.fingerprint
            self.name = self.name if data is None else str(data)
        elif settings.env in PRESETS and not PRESETS[settings.env].find_missing_modules():
            with open_env(settings.env, workers=1, split="train") as env:
                self._held_out = record_held_out_episodes(env, encoder, seed=0)

    def _find_dataset(self, settings: TrainSettings, data: str | Path | None) -> EpisodeDataset | None:
        """Open `data`, or else the first known path that holds the dataset of training, and set `_path`."""
        name = self._checkpoint.name
        expected = _get_expected_fingerprint(self._checkpoint.metadata)
        if data is not None:
            self._path = expand_user(data).absolute()
            dataset = open_dataset(self._path, settings.frames_key, settings.actions_key)
            if expected not in (None, dataset.fingerprint):
                raise InputError(
                    f"data={data} is not the dataset that {name} was trained on: "
                    f"its fingerprint is {dataset.fingerprint}, not {expected}"
                )
            return dataset
        for path in _list_data_paths(self._checkpoint, settings):
            if expected is None:
                self._missing_reason = f"may have changed at {path}, since the checkpoint stores no fingerprint"
                return None
            with suppress(InputError):  # whatever replaced the dataset may not be one
                dataset = open_dataset(path, settings.frames_key, settings.actions_key)
                if dataset.fingerprint == expected:
                    self._path = path
                    return dataset
            self._missing_reason = f"has changed at {path} since training"
        return None

    def open_sequences(self, batch_size: int | None = None) -> SequenceDataset:
        if self._prepared is None:
            raise InputError(
                f"the training data of {self._checkpoint.name} {self._missing_reason}, so it cannot be replayed: "
                "pass --data with its path, or --no-replay"
            )
        settings = get_batch_settings(self._checkpoint.metadata, batch_size)
        return RecordedDataset(settings, self._checkpoint.model.device, self._prepared)

    def score(self, checkpoint: Checkpoint) -> CrossingCounts:
        if self._held_out is None:
            return CrossingCounts(0, 0, 0, 0)
        return count_right_predictions(checkpoint.model, self._held_out)

    def get_record(self) -> dict[str, Any]:
        return {} if self._path is None else {"data": str(self._path), "data_fingerprint": self.identity}

    def update_metadata(self, metadata: CheckpointMetadata, is_kept: bool) -> CheckpointMetadata:
        return metadata


def _get_expected_fingerprint(metadata: CheckpointMetadata) -> str | None:
    """That of the training dataset. Format 1 has none, until an adaptation records that of its `data`."""
    recorded = [entry.get("data_fingerprint") for entry in reversed(metadata.adapted)]
    trained = metadata.intake.dataset_fingerprint if metadata.intake else None
    return next(filter(None, [trained, *recorded]), None)


def _list_data_paths(checkpoint: Checkpoint, settings: TrainSettings) -> list[Path]:
    """Those that exist of: the run's own data, the dataset that training read, those of earlier adaptations."""
    paths = [settings.data, *(entry.get("data") for entry in reversed(checkpoint.metadata.adapted))]
    model_path = expand_user(parse_model_name(checkpoint.name)[0])
    run_directory = model_path.parent if model_path.name == MODEL_FILE else model_path
    if settings.env and (run_directory / RUN_FILE).is_file():
        paths.insert(0, str(open_run(run_directory).data_directory))
    return [Path(path).absolute() for path in paths if isinstance(path, str) and Path(path).exists()]


def _read_held_out_episodes(prepared: PreparedDataset, encoder: ObservationEncoder) -> Trajectory:
    """Pieces of the validation segments that do not overlap, each as one episode."""
    dataset = prepared.dataset
    if dataset.actions.shape[1] != encoder.env_action_size:
        raise InputError(f"its actions have size {encoder.env_action_size}, not {dataset.actions.shape[1]}")
    repeat = encoder.design.action_repeat
    span = EPISODE_STEPS * repeat + 1
    pieces = (
        np.arange(first, min(first + span, stop), repeat)
        for start, stop in prepared.validation_segments.tolist()
        for first in range(start, stop - HORIZON * repeat, span)
    )
    trajectory = None
    for indices in sorted(pieces, key=len, reverse=True)[:EPISODE_COUNT]:
        observations = to_tensor(dataset.read_frames(indices), "frames")
        step_actions = encoder.to_model_actions(torch.tensor(dataset.actions[indices[0] : indices[-1]]))
        actions = step_actions.unflatten(0, (-1, repeat)).mean(1)
        if trajectory is None:
            trajectory = Trajectory(encoder, observations[0], EPISODE_COUNT * (EPISODE_STEPS + 1))
        else:
            trajectory.append(torch.zeros_like(actions[0]), observations[0], is_reset=True)
        for action, observation in zip(actions, observations[1:], strict=True):
            trajectory.append(action, observation)
    assert trajectory  # each validation segment holds a sequence
    trajectory.read_frames(torch.tensor([0]))  # the preprocessor checks the shape and the range
    return trajectory
