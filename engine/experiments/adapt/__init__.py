"""Online adaptation: a model explores a changed world, and learns from its prediction errors.

The loop is here. `target.py` is the changed world and `source.py` the old one. `plain_learner.py` is the published
form, `curious_learner.py` our own, and `keypoint_learner.py` that of the keypoint model.
"""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from engine.card import SIMULATOR, ValidationMetrics
from engine.envs.gymnasium_env import GymnasiumEnv
from engine.errors import InputError
from engine.experiments.adapt.curious_learner import CuriousLearner
from engine.experiments.adapt.keypoint_learner import KeypointLearner
from engine.experiments.adapt.plain_learner import PlainLearner
from engine.experiments.adapt.replay import ReplayBuffer
from engine.experiments.adapt.source import open_source_domain
from engine.experiments.adapt.target import EnvTarget, RoomTarget, TargetDomain
from engine.experiments.diagnose.crossings import CrossingCounts
from engine.models.base import WorldModel
from engine.models.checkpoint import Checkpoint, has_finite_weights
from engine.models.keypoint.mixture import get_experts
from engine.models.keypoint.model import KeypointModel
from engine.models.training_state import copy_to_cpu
from engine.seeding import derive_seed
from engine.settings import AdaptSettings
from engine.world.room import Point, Room

STEPS_PER_UPDATE_PHASE = 10
SCORE_COUNT = 20  # along a walk


@dataclass(frozen=True)
class AdaptationScore:
    """The held-out trials that the model predicted right after `step` steps."""

    step: int
    new: CrossingCounts  # in the target domain
    old: CrossingCounts  # in the domain of the first training


@dataclass(frozen=True)
class AdaptationProgress:
    """The latest steps of the walk."""

    step: int  # steps done
    trajectory: list[Point]  # in a room, the position before those steps and after each; otherwise empty
    surprises: list[float]  # the one-step prediction error of each
    score: AdaptationScore  # the latest


class Learner(Protocol):
    """The part of adaptation that depends on the architecture. It learns from the target domain's trajectory."""

    prediction_errors: Tensor  # [steps]

    @property
    def model(self) -> WorldModel:
        """The adapted model. The original is never modified."""

    def select_actions(self, max_step_count: int, generator: torch.Generator) -> Tensor:
        """The next normalized actions [1..max_step_count, action_size] of the exploration policy."""

    def observe(self) -> None:
        """Take in the trajectory's last step."""

    def update(self, generator: torch.Generator, is_last_phase: bool) -> bool:
        """Learn from the trajectory so far. Returns whether the model may have changed."""

    def describe_update(self) -> str:
        """A sentence for users on what was learned, and how."""

    def validate(self, checkpoint: Checkpoint) -> Checkpoint:
        """`checkpoint`, which holds a copy of `model`, with the result of validation on held-out sequences."""

    def get_state(self) -> dict[str, Tensor]:
        """A CPU copy of what `restore` needs."""

    def restore(self, state: dict[str, Tensor]) -> None:
        """Resume from `state`, after its steps have been observed again."""


class Adaptation:
    """One walk in `room`, which is a built-in room or an environment from `open_env(..., split="train")`.

    `data` is the dataset to replay, if it is not where the checkpoint says. To stop, stop iterating over `run`.
    """

    def __init__(
        self, checkpoint: Checkpoint, room: Room | GymnasiumEnv, settings: AdaptSettings, data: str | Path | None = None
    ) -> None:
        if checkpoint.metadata.design.model == SIMULATOR:
            raise InputError(f"'{SIMULATOR}' is the true dynamics, and has nothing to learn: name a trained model")
        self.original = checkpoint
        self.settings = settings
        self.target: TargetDomain = (
            RoomTarget(checkpoint, room, settings) if isinstance(room, Room) else EnvTarget(checkpoint, room, settings)
        )
        self.name = self.target.name
        self._requested_actions = torch.zeros_like(self.target.trajectory.actions)  # before the target clips them
        self.source = open_source_domain(checkpoint, data)
        self.replay_transition_count = 0  # the size of the replay buffer
        self.learner = self._make_learner()
        self.scores = [AdaptationScore(0, self.target.score(checkpoint), self.source.score(checkpoint))]

    @property
    def step(self) -> int:
        """The steps taken so far."""
        return self.target.trajectory.step_count

    @property
    def adapted(self) -> Checkpoint:
        """The live model, with the original's metadata. `checkpoint` gives a copy to keep."""
        return replace(self.original, model=self.learner.model)

    @property
    def room(self) -> Room:
        """The room of an adaptation that is not in an outside environment."""
        assert isinstance(self.target, RoomTarget)
        return self.target.room

    @property
    def old_doors(self) -> tuple[float, ...]:
        """The doors of the first training, whatever the model was adapted to since."""
        return self.source.first_doors

    def run(self) -> Iterator[AdaptationProgress]:
        """Alternate exploration and updates, from `step` to the end. Yields after each update phase."""
        step_count = self.settings.steps
        generator = torch.Generator()
        is_score_stale = False
        while (start := self.step) < step_count:
            generator.manual_seed(derive_seed("adapt", self.settings.seed, start))
            stop = min(start + STEPS_PER_UPDATE_PHASE, step_count)
            while self.step < stop:
                self._apply_actions(self.learner.select_actions(stop - self.step, generator))
            is_score_stale |= self.learner.update(generator, is_last_phase=stop == step_count)
            if is_score_stale and not has_finite_weights(self.learner.model):
                name = self.original.name
                raise InputError(f"the weights of {name} became NaN while adapting: train it at a lower --rate")
            if SCORE_COUNT * start // step_count < SCORE_COUNT * stop // step_count:
                self.scores.append(self._score_model() if is_score_stale else replace(self.scores[-1], step=stop))
                is_score_stale = False
            yield self.get_progress(stop - start)

    def get_progress(self, step_count: int) -> AdaptationProgress:
        """The record of the last `step_count` steps."""
        start = max(self.step - step_count, 0)
        prediction_errors = self.learner.prediction_errors[start : self.step].tolist()
        return AdaptationProgress(self.step, self.target.get_positions(start), prediction_errors, self.scores[-1])

    def checkpoint(self, name: str = "adapted", validate: bool = True) -> Checkpoint:
        """A frozen copy of the model, with updated metadata.

        With `validate`, it is validated, and its position probe is fitted again if necessary. Without, only the metrics
        that choose its default planner are kept.
        """
        model = deepcopy(self.learner.model).requires_grad_(False)
        entry = self.settings.model_dump() | {"steps": self.step, "from": self.original.digest}
        entry["replay_transitions"] = self.replay_transition_count
        metadata = self.source.update_metadata(self.original.metadata, is_kept=self.settings.replay)
        metadata = self.target.update_metadata(metadata, entry | self.source.get_record())
        if isinstance(model, KeypointModel):
            metadata = metadata.copy_with(design=metadata.design.copy_with(expert_count=len(get_experts(model))))
        if validate:
            return self.learner.validate(Checkpoint(name, model, metadata))
        kept_fields = {"failure", "verdict", "locator_error", "has_position_latent", "sampling_measure"}
        if isinstance(self.learner, PlainLearner):
            kept_fields.remove("locator_error")  # the probe was fitted to the old encoder
        health = ValidationMetrics.parse(metadata.health.model_dump(include=kept_fields))
        return Checkpoint(name, model, metadata.copy_with(health=health))

    def get_state(self) -> dict[str, Tensor]:
        """A CPU copy of all that `restore` needs to resume exactly."""
        scores = torch.tensor([[score.step, *astuple(score.new), *astuple(score.old)] for score in self.scores])
        walk = {"walk.actions": self._requested_actions[: self.step], "walk.scores": scores}
        return self.learner.get_state() | copy_to_cpu(walk)

    def restore(self, state: dict[str, Tensor]) -> None:
        """Resume from `state`, before the first step. Its actions are applied again, which restores the world too."""
        self._apply_actions(state["walk.actions"])
        self.learner.restore(state)
        self.scores = [
            AdaptationScore(row[0], CrossingCounts(*row[1:5]), CrossingCounts(*row[5:]))
            for row in state["walk.scores"].tolist()
        ]

    def _make_learner(self) -> Learner:
        checkpoint, settings = self.original, self.settings
        if isinstance(checkpoint.model, KeypointModel):
            return KeypointLearner(checkpoint, self.target, settings)
        replay = None
        if settings.replay:
            replay = ReplayBuffer.from_dataset(self.source.open_sequences(), settings.replay_size)
            self.replay_transition_count = replay.transition_count
        learner_type = PlainLearner if settings.wander == "plain" else CuriousLearner
        return learner_type(checkpoint, self.source, self.target, replay, settings)

    def _apply_actions(self, actions: Tensor) -> None:
        for action in actions.to(self._requested_actions):
            self._requested_actions[self.step] = action
            self.target.step(action)
            self.learner.observe()

    def _score_model(self) -> AdaptationScore:
        return AdaptationScore(self.step, self.target.score(self.adapted), self.source.score(self.adapted))


def adapt_checkpoint(checkpoint: Checkpoint, room: Room | GymnasiumEnv, settings: AdaptSettings) -> Checkpoint:
    """Run an `Adaptation` to its end, and return the adapted checkpoint."""
    adaptation = Adaptation(checkpoint, room, settings)
    for _ in adaptation.run():
        pass
    return adaptation.checkpoint()
