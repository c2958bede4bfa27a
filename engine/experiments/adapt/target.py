"""The target domain: the changed world that a model adapts to. It is a built-in room or an outside environment."""

from typing import Any, Protocol

import torch
from torch import Tensor

from engine.card import CheckpointMetadata
from engine.data.simulated import SimulatedDataset
from engine.envs.decoder import get_camera
from engine.envs.gymnasium_env import GymnasiumEnv
from engine.errors import InputError
from engine.experiments.adapt.env_walk import EnvWalker, record_held_out_episodes
from engine.experiments.adapt.scoring import count_right_predictions
from engine.experiments.adapt.source import count_crossings, get_batch_settings
from engine.experiments.adapt.trajectory import HORIZON, Trajectory
from engine.experiments.diagnose.crossings import CrossingCounts
from engine.experiments.evaluate.env_runner import check_model_fits_env
from engine.models.base import SequenceBatch
from engine.models.checkpoint import Checkpoint
from engine.planning.observations import ObservationEncoder
from engine.seeding import derive_seed
from engine.settings import AdaptSettings
from engine.world.episodes import sample_episode
from engine.world.room import Point, Room
from engine.world.simulator import roll

VALIDATION_BATCH_SIZE = 32


class TargetDomain(Protocol):
    """It records the walk in `trajectory`, which is all that a learner trains on."""

    name: str
    identity: object  # equal for two domains only if they give the same walks
    trajectory: Trajectory

    def step(self, action: Tensor) -> None:
        """Apply the normalized `action` [action_size], and append the step to `trajectory`."""

    def get_positions(self, start: int) -> list[Point]:
        """For drawing, the true positions from observation `start` on. It is empty where they are unknown."""

    def score(self, checkpoint: Checkpoint) -> CrossingCounts:
        """The held-out trials that `checkpoint` predicts right."""

    def get_validation_batch(self, index: int) -> SequenceBatch:
        """Sequences that are not part of the walk."""

    def update_metadata(self, metadata: CheckpointMetadata, entry: dict[str, Any]) -> CheckpointMetadata:
        """`metadata` with this domain as one that the model knows, and with `entry` appended to `adapted`."""


class RoomTarget:
    """A built-in room. It uses true positions to move the agent and to score the model."""

    def __init__(self, checkpoint: Checkpoint, room: Room, settings: AdaptSettings) -> None:
        device = checkpoint.model.device
        self.room = room
        self.name = room.name
        self.identity: object = room.walls
        self._camera = get_camera(checkpoint)
        self._action_repeat = checkpoint.metadata.design.action_repeat
        self._positions = torch.zeros(settings.steps + 1, 2, device=device)
        self._positions[0] = torch.tensor(sample_episode(room, derive_seed("adapt", settings.seed), 0).start)
        first_observation = self._camera(room, self._positions[0])
        self.trajectory = Trajectory(ObservationEncoder(checkpoint), first_observation, settings.steps)
        batch_settings = get_batch_settings(checkpoint.metadata, VALIDATION_BATCH_SIZE)
        self._held_out = SimulatedDataset(batch_settings, device, [room])

    def step(self, action: Tensor) -> None:
        step = self.trajectory.step_count
        position = roll(self.room, self._positions[step], action.expand(self._action_repeat, 2))[-1]
        self._positions[step + 1] = position
        self.trajectory.append(action, self._camera(self.room, position))

    def get_positions(self, start: int) -> list[Point]:
        return [(x, y) for x, y in self._positions[start : self.trajectory.step_count + 1].tolist()]

    def score(self, checkpoint: Checkpoint) -> CrossingCounts:
        return count_crossings(checkpoint, [self.room])

    def get_validation_batch(self, index: int) -> SequenceBatch:
        return self._held_out.get_validation_batch(index)

    def update_metadata(self, metadata: CheckpointMetadata, entry: dict[str, Any]) -> CheckpointMetadata:
        doors = set(metadata.doors) if self.room.door is None else {*metadata.doors, self.room.door}
        entry = entry | {"room": self.name, "walls": self.room.walls}
        return metadata.copy_with(doors=sorted(doors), adapted=[*metadata.adapted, entry])


class EnvTarget:
    """An outside environment, of which only frames and actions are used."""

    def __init__(self, checkpoint: Checkpoint, env: GymnasiumEnv, settings: AdaptSettings) -> None:
        if env.split != "train":
            raise InputError(f"adaptation needs an environment opened with split='train', not split={env.split!r}")
        check_model_fits_env(checkpoint, env)
        self.name = env.name
        self.identity: object = env.spec.identity
        self._preset = env.spec.preset
        encoder = ObservationEncoder(checkpoint, channels_last=True)
        seed = derive_seed("adapt", settings.seed)
        try:
            Trajectory(encoder, EnvWalker(env, encoder, seed).reset(), settings.steps).read_frames(torch.tensor([0]))
        except InputError as error:
            raise InputError(f"{checkpoint.name} cannot adapt to {env.name}: {error}") from None
        self.held_out = record_held_out_episodes(env, encoder, settings.seed)
        self._held_out_starts = self.held_out.get_sequence_starts()
        if not len(self._held_out_starts):
            raise InputError(f"the episodes of {env.name} are too short: adaptation needs over {HORIZON} model steps")
        self._walker = EnvWalker(env, encoder, seed)
        self.trajectory = Trajectory(encoder, self._walker.reset(), settings.steps)

    def step(self, action: Tensor) -> None:
        self.trajectory.append(self._walker.clip_action(action), *self._walker.step(action))

    def get_positions(self, start: int) -> list[Point]:
        return []

    def score(self, checkpoint: Checkpoint) -> CrossingCounts:
        return count_right_predictions(checkpoint.model, self.held_out)

    def get_validation_batch(self, index: int) -> SequenceBatch:
        seed = derive_seed("adapt validation", index)
        return self.held_out.sample_batch(self._held_out_starts, VALIDATION_BATCH_SIZE, seed)

    def update_metadata(self, metadata: CheckpointMetadata, entry: dict[str, Any]) -> CheckpointMetadata:
        entry = entry | {"env": self.name, "env_identity": self.identity}
        default_env = self.name if self.name == self._preset else None  # only a bare preset is remembered
        return metadata.copy_with(env=default_env, adapted=[*metadata.adapted, entry])
