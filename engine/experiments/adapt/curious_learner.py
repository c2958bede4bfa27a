"""Our form of adaptation for a learned latent: curiosity-driven exploration, and fine-tuning of the predictor alone."""

import math
from copy import deepcopy

import torch
from torch import Tensor

from engine.card import MAX_LOCATOR_ERROR
from engine.experiments.adapt.exploration import (
    ExplorationBuffer,
    find_contacts,
    sample_random_actions,
    select_exploration_actions,
)
from engine.experiments.adapt.finetuning import FineTuner, get_phase_length
from engine.experiments.adapt.latent_sequences import encode_batches
from engine.experiments.adapt.replay import ReplayBuffer, describe_replay
from engine.experiments.adapt.source import SourceDomain
from engine.experiments.adapt.stitching import Stitcher, can_stitch
from engine.experiments.adapt.target import TargetDomain
from engine.experiments.adapt.trajectory import HORIZON
from engine.experiments.adapt.validation import validate_adapted_model
from engine.models.checkpoint import Checkpoint
from engine.models.dispatch import predict_positions
from engine.models.training_state import get_training_state, restore_training_state
from engine.models.vector import VectorModel
from engine.settings import AdaptSettings, TrainSettings

DOMAIN_OFFSET_SEQUENCES = 1024
MAX_DOMAIN_OFFSET_IMAGE_SIZE = 64  # the cost of finding the offset grows with the sixth power of the size
FREE_STEP_QUANTILE = 0.25  # of the walk's displacement errors, which is that of a step without a collision


class CuriousLearner:
    """The `Learner` of `wander="curious"`, for the spatial model, the vector model and plug-in models."""

    @torch.no_grad()
    def __init__(
        self,
        checkpoint: Checkpoint,
        source: SourceDomain,
        target: TargetDomain,
        replay: ReplayBuffer | None,
        settings: AdaptSettings,
    ) -> None:
        metadata = checkpoint.metadata
        self.model = model = deepcopy(checkpoint.model)
        self._source = source
        self._target = target
        self._replay = replay
        self._is_curious = metadata.can_locate and "curiosity" not in settings.ablate

        is_small = metadata.design.image_size <= MAX_DOMAIN_OFFSET_IMAGE_SIZE
        if replay and isinstance(model, VectorModel) and is_small and "domain-offset" not in settings.ablate:
            source_observations = replay.observations.flatten(0, 1)[:DOMAIN_OFFSET_SEQUENCES].flatten(0, 1).float()
            model.add_domain_offset(source_observations, target.trajectory.read_observations(torch.tensor([0]))[0])
        self.buffer = ExplorationBuffer(model, deepcopy(model), target.trajectory, metadata.can_locate)
        self.prediction_errors = self.buffer.prediction_errors

        sequences = stitcher = self._replay_contacts = None
        if replay:
            sequences = encode_batches(model, map(replay.get_batch, range(replay.group_count)))
        if replay and sequences and metadata.can_locate:
            positions = predict_positions(model, sequences.latents)
            self._replay_contacts = find_contacts(model, positions[:, :-1], sequences.actions, positions[:, 1:])
            holds_layout = sequences.latents.dim() == 3 and not sequences.contexts.numel()
            if holds_layout and "stitching" not in settings.ablate and can_stitch(positions, sequences.actions):
                stitcher = Stitcher(self.buffer, sequences.latents.unflatten(0, (replay.group_count, -1)).flatten(1, 2))
        train_settings = TrainSettings.parse(metadata.training)
        self.fine_tuner = FineTuner(
            self.buffer, sequences, stitcher, train_settings.rate, train_settings.jitter, settings.ablate
        )

    def select_actions(self, max_step_count: int, generator: torch.Generator) -> Tensor:
        if self._is_curious:
            return select_exploration_actions(self.buffer, self._replay_contacts, generator)[:max_step_count]
        return sample_random_actions(max_step_count, self.model.action_size, generator.initial_seed())

    def observe(self) -> None:
        self.buffer.observe()

    def update(self, generator: torch.Generator, is_last_phase: bool) -> bool:
        self.fine_tuner.run_updates(get_phase_length(is_last_phase), generator)
        return True

    def describe_update(self) -> str:
        policy = "curious" if self._is_curious else "random"
        return f"Its predictor was fine-tuned on a {policy} walk, with {describe_replay(self._replay)}."

    def validate(self, checkpoint: Checkpoint) -> Checkpoint:
        trajectory = self._target.trajectory
        walk_starts = trajectory.get_sequence_starts()
        refit_probe = True
        if self.buffer.can_locate and len(walk_starts):
            # A probe learns from displacements that equal their actions, and curiosity seeks collisions.
            errors = (self.buffer.positions.diff(dim=0) - trajectory.actions).norm(dim=1)[: trajectory.step_count].cpu()
            order = errors.unfold(0, HORIZON, 1).mean(1)[walk_starts].argsort(stable=True)
            walk_starts = walk_starts[order[: math.ceil(len(order) / 2)]]
            # The walk alone covers too little of the world to replace a probe that still fits it.
            refit_probe = bool(self._replay or errors.quantile(FREE_STEP_QUANTILE) > MAX_LOCATOR_ERROR)
        return validate_adapted_model(checkpoint, self._source, self._target, self._replay, walk_starts, refit_probe)

    def get_state(self) -> dict[str, Tensor]:
        optimizer = self.fine_tuner.optimizer
        return get_training_state(optimizer.modules, optimizer.adam, prediction_errors=self.prediction_errors)

    def restore(self, state: dict[str, Tensor]) -> None:
        optimizer = self.fine_tuner.optimizer
        restore_training_state(optimizer.modules, optimizer.adam, state)
        self.prediction_errors.copy_(state["prediction_errors"])
