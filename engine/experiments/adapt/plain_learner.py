"""The published form of adaptation: a random walk, and fine-tuning of the whole model on its prediction error."""

from copy import deepcopy

import torch
from torch import Tensor

from engine.experiments.adapt.exploration import compute_step_error, sample_random_actions
from engine.experiments.adapt.finetuning import get_learning_rates
from engine.experiments.adapt.replay import ReplayBuffer, describe_replay
from engine.experiments.adapt.source import SourceDomain
from engine.experiments.adapt.target import TargetDomain
from engine.experiments.adapt.validation import validate_adapted_model
from engine.models.base import SequenceBatch
from engine.models.checkpoint import Checkpoint
from engine.models.dispatch import encode_observations
from engine.models.fused_step import FusedStep
from engine.models.losses import jepa_losses, sample_sigreg_projections
from engine.models.optimizer import FusedAdam
from engine.models.training_state import get_training_state, restore_training_state
from engine.seeding import derive_seed
from engine.settings import AdaptSettings, TrainSettings

UPDATES_PER_PHASE = 5
ANNEALING_UPDATES = 2500  # after the last step
LEARNING_RATE_RATIO = 1  # relative to the peak learning rate of training


class PlainLearner:
    """The `Learner` of `wander="plain"`. It continues training, on the walk and on the replay buffer.

    The loss keeps the regularizers of training, since the prediction error alone is least when the encoder collapses.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        source: SourceDomain,
        target: TargetDomain,
        replay: ReplayBuffer | None,
        settings: AdaptSettings,
    ) -> None:
        self.model = deepcopy(checkpoint.model).requires_grad_(True)
        self.model.locator.requires_grad_(False)
        self.prediction_errors = torch.zeros(settings.steps)
        self._source = source
        self._target = target
        self._trajectory = target.trajectory
        self._replay = replay
        self._can_locate = checkpoint.metadata.can_locate
        self._train_settings = TrainSettings.parse(checkpoint.metadata.training)
        self._actions = sample_random_actions(
            settings.steps, self.model.action_size, derive_seed("adapt", settings.seed)
        )
        self._loss_weights = self._train_settings.get_loss_weights() | {"inverse": 0}  # its head is not stored
        self._fused_step = FusedStep(self.model, self._loss_weights)
        self._optimizer = FusedAdam(parameter for parameter in self.model.parameters() if parameter.requires_grad)
        with torch.no_grad():
            first_observation = self._trajectory.read_observations(torch.tensor([0]))
            self._latent_shape = encode_observations(self.model, first_observation).code.shape[1:]

    def select_actions(self, max_step_count: int, generator: torch.Generator) -> Tensor:
        return self._actions[self._trajectory.step_count :][:max_step_count]

    @torch.no_grad()
    def observe(self) -> None:
        step = self._trajectory.step_count - 1
        if self._trajectory.is_valid[step]:
            encoded = encode_observations(self.model, self._trajectory.read_observations(torch.arange(step, step + 2)))
            start, end = encoded.select(slice(1)), encoded.select(slice(1, 2))
            action = self._trajectory.actions[step]
            self.prediction_errors[step] = compute_step_error(self.model, start, action, end, self._can_locate)

    def update(self, generator: torch.Generator, is_last_phase: bool) -> bool:
        walk_starts = self._trajectory.get_sequence_starts()
        if not len(walk_starts):
            return False
        update_count = UPDATES_PER_PHASE + (ANNEALING_UPDATES if is_last_phase else 0)
        for learning_rate in get_learning_rates(LEARNING_RATE_RATIO * self._train_settings.rate, update_count):
            self._backpropagate(self._sample_batch(walk_starts, generator), generator)
            self._optimizer.step(learning_rate)
        return True

    def describe_update(self) -> str:
        return f"The whole model was fine-tuned on a random walk, with {describe_replay(self._replay)}."

    def validate(self, checkpoint: Checkpoint) -> Checkpoint:
        walk_starts = self._trajectory.get_sequence_starts()
        return validate_adapted_model(checkpoint, self._source, self._target, self._replay, walk_starts)

    def get_state(self) -> dict[str, Tensor]:
        return get_training_state(self.model, self._optimizer, prediction_errors=self.prediction_errors)

    def restore(self, state: dict[str, Tensor]) -> None:
        restore_training_state(self.model, self._optimizer, state)
        self.prediction_errors.copy_(state["prediction_errors"])

    def _sample_batch(self, walk_starts: Tensor, generator: torch.Generator) -> SequenceBatch:
        """One group of the walk, and one of the same size from the replay buffer."""
        seed, group_index = torch.randint(2**31, (2,), generator=generator).tolist()
        if not self._replay:
            return self._trajectory.sample_batch(walk_starts, self._train_settings.clips, seed)
        replay_batch = self._replay.get_batch(group_index)
        walk_batch = self._trajectory.sample_batch(walk_starts, replay_batch.actions.shape[1], seed)
        return SequenceBatch(*map(torch.cat, zip(walk_batch, replay_batch, strict=True)))

    def _backpropagate(self, batch: SequenceBatch, generator: torch.Generator) -> None:
        settings = self._train_settings
        noise = torch.randn(batch.actions.shape[:2].numel(), *self._latent_shape, generator=generator)
        jitter = settings.jitter * noise.to(batch.actions)
        if self._fused_step.backpropagate(batch, jitter):
            return
        projections = sample_sigreg_projections(self._latent_shape, generator).to(jitter) if settings.sigreg else None
        with torch.enable_grad():
            terms = jepa_losses(self.model, batch, jitter, self._loss_weights, sigreg_projections=projections)
            torch.stack([self._loss_weights.get(name, 1) * term for name, term in terms.items()]).sum().backward()
