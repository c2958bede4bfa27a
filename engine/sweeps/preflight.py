"""Checks that a sweep's models fit the environments that they are evaluated in, before any of them trains."""

from collections.abc import Callable, Iterable
from contextlib import closing
from functools import cache
from typing import NamedTuple

from engine.card import SIMULATOR
from engine.data.readers import open_dataset
from engine.envs.presets.catalog import Split
from engine.envs.spec import resolve_env
from engine.envs.worker_pool import WorkerPool
from engine.errors import InputError
from engine.schema import DEFAULT_IMAGE_SIZE
from engine.sweeps.grid import SweepModel, Trial

ROOM_CHANNEL_COUNT = 2  # the agent and the walls
ROOM_ACTION_SIZE = 2


class Shapes(NamedTuple):
    """What a model takes, or what an environment or a dataset provides."""

    frame_shape: tuple[int, ...]  # height, width, channels
    action_size: int
    accepts_larger_frames: bool = False

    def accepts(self, provided: "Shapes") -> bool:
        """Whether a model that takes these shapes can run on the `provided` ones."""
        *sides, channel_count = provided.frame_shape
        side_pairs = list(zip(sides, self.frame_shape, strict=False))
        return (
            (channel_count, provided.action_size) == (self.frame_shape[-1], self.action_size)
            and all(side >= expected for side, expected in side_pairs)
            and (self.accepts_larger_frames or provided.frame_shape == self.frame_shape)
        )

    def __str__(self) -> str:
        return f"frames of shape {list(self.frame_shape)} and actions of size {self.action_size}"


def check_models_fit_envs(trials: Iterable[Trial]) -> None:
    """Raise InputError for the first trial whose model cannot take its environment's frames or actions."""
    read_env_shapes = cache(_read_env_shapes)
    read_dataset_shapes = cache(_read_dataset_shapes)
    for trial in trials:
        if env := trial.settings.env:
            expected = _get_model_shapes(trial.model, read_env_shapes, read_dataset_shapes)
            provided = read_env_shapes(env, "test")
            if not expected.accepts(provided):
                labels = " ".join(f"{key}={value}" for key, value in trial.model.labels.items())
                raise InputError(f"{labels} does not fit {trial.location}: it takes {expected}, not {provided}")


def _get_model_shapes(
    model: SweepModel,
    read_env_shapes: Callable[[str, Split], Shapes],
    read_dataset_shapes: Callable[[str, str | None, str | None], Shapes],
) -> Shapes:
    if settings := model.training:
        if settings.env:
            shapes = read_env_shapes(settings.env, "train")
        elif settings.data:
            shapes = read_dataset_shapes(settings.data, settings.frames_key, settings.actions_key)
        else:
            return _get_room_shapes(settings.door_input)
        return shapes._replace(accepts_larger_frames=settings.model == "keypoint")
    if model.metadata is None:
        raise InputError(f"'{SIMULATOR}' is the built-in room's own dynamics, so it cannot be evaluated with env")
    if preprocessor := model.metadata.intake:
        frame_shape = (preprocessor.height, preprocessor.width, len(preprocessor.background))
        return Shapes(frame_shape, preprocessor.action_size, preprocessor.mode == "native")
    return _get_room_shapes(model.metadata.design.door_input)


def _get_room_shapes(has_door_channel: bool) -> Shapes:
    return Shapes((DEFAULT_IMAGE_SIZE, DEFAULT_IMAGE_SIZE, ROOM_CHANNEL_COUNT + has_door_channel), ROOM_ACTION_SIZE)


def _read_env_shapes(env: str, split: Split) -> Shapes:
    with closing(WorkerPool(resolve_env(env), split, worker_count=1)) as pool:
        return Shapes(pool.description.frame_shape, pool.description.action_space.size)


def _read_dataset_shapes(path: str, frames_key: str | None, actions_key: str | None) -> Shapes:
    dataset = open_dataset(path, frames_key, actions_key)
    return Shapes(tuple(dataset.frame_shape), dataset.actions.shape[1])
