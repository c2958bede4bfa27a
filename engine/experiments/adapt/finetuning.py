"""The update of the curious form: fine-tuning of the predictor on its open-loop prediction error.

The encoder is frozen, so the latents cannot collapse on a short walk, and each frame is encoded once.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from engine.errors import InputError
from engine.experiments.adapt.exploration import ExplorationBuffer
from engine.experiments.adapt.latent_sequences import LatentSequences, concatenate_sequences
from engine.experiments.adapt.preconditioning import PreconditionedAdam
from engine.experiments.adapt.stitching import Stitcher
from engine.experiments.adapt.trajectory import HORIZON
from engine.models.base import View, WorldModel
from engine.models.dispatch import rollout_latents

UPDATES_PER_PHASE = 10
ANNEALING_UPDATES = 1300  # after the last step
LEARNING_RATE_RATIO = 0.5  # relative to the peak learning rate of training
TARGET_BATCH_SIZE = 40  # sequences of the target domain
STITCHED_BATCH_SIZE = 32  # of those, if any can be stitched; the others are from the walk
REPLAY_BATCH_SIZE = 24
STITCHED_PER_UPDATE = 5  # new sequences that a phase makes
MAX_STITCHED_SEQUENCES = 2048
START_NOISE_STD = 0.3  # in steps, on the first latent of a sequence
DISPLACEMENT_LOSS_WEIGHT = 0.6  # a slow drift through a wall is small in the latent, but not in the position


def get_phase_length(is_last_phase: bool) -> int:
    """The number of updates of one phase."""
    return UPDATES_PER_PHASE + (ANNEALING_UPDATES if is_last_phase else 0)


def get_learning_rates(peak_rate: float, update_count: int) -> list[float]:
    """A linear decay from `peak_rate`, so that the model is at rest whenever it plans or is scored."""
    return [peak_rate * (1 - update / update_count) for update in range(update_count)]


class FineTuner:
    """Updates the predictor of `buffer.model` on the walk, on `replay`, and on the sequences of `stitcher`."""

    def __init__(
        self,
        buffer: ExplorationBuffer,
        replay: LatentSequences | None,
        stitcher: Stitcher | None,
        training_rate: float,
        jitter: float,
        ablated_parts: Collection[str],
    ) -> None:
        self.buffer = buffer
        self.trajectory = buffer.trajectory
        self.model = buffer.model
        self.replay = replay
        self.stitcher = stitcher
        self._peak_rate = LEARNING_RATE_RATIO * training_rate
        self._jitter = jitter
        # In a feature map, another step's displacement would add a second agent.
        is_vector = buffer.states.code.dim() == 2
        self._has_start_noise = buffer.can_locate and is_vector and "start-noise" not in ablated_parts
        self._has_displacement_loss = buffer.can_locate and "displacement-loss" not in ablated_parts
        _unfreeze_predictor(self.model, self.trajectory.read_observations(torch.tensor([0])))
        self.optimizer = PreconditionedAdam(self.model, is_enabled="preconditioning" not in ablated_parts)

    def run_updates(self, update_count: int, generator: torch.Generator) -> None:
        """Take `update_count` gradient steps, unless the walk holds no whole sequence yet."""
        walk_starts = self.trajectory.get_sequence_starts()
        if not len(walk_starts):
            return
        stitched_count = min(STITCHED_PER_UPDATE * update_count, MAX_STITCHED_SEQUENCES)
        stitched = self.stitcher and self.stitcher.make_sequences(stitched_count, generator)
        walk_count = TARGET_BATCH_SIZE - (STITCHED_BATCH_SIZE if stitched else 0)
        for learning_rate in get_learning_rates(self._peak_rate, update_count):
            starts = walk_starts[torch.randint(len(walk_starts), (walk_count,), generator=generator)]
            parts = [self.buffer.get_sequences(starts, HORIZON)]
            if stitched:
                parts.append(stitched.sample(STITCHED_BATCH_SIZE, generator))
            if self.replay:
                parts.append(self.replay.sample(REPLAY_BATCH_SIZE, generator))
            with torch.enable_grad():
                self._compute_loss(concatenate_sequences(parts), generator).backward()
            self.optimizer.step(learning_rate)

    def _compute_loss(self, batch: LatentSequences, generator: torch.Generator) -> Tensor:
        model = self.model
        start_latents, targets = batch.latents[:, 0].contiguous(), batch.latents[:, 1:]
        if self._jitter:
            noise = torch.randn(start_latents.shape, generator=generator).to(start_latents)
            start_latents += self._jitter * model.latent_scale * noise
        if self._has_start_noise:
            # No data shows the inside of a wall, so rollouts would drift through it. This teaches the way back out.
            scales = START_NOISE_STD * torch.randn(len(targets), 1, generator=generator).to(targets)
            start_latents += scales * (targets[:, 1] - targets[:, 0]).roll(1, 0)
        predicted = rollout_latents(model, View(start_latents, batch.contexts), batch.actions[:, None])[:, 0]
        loss = ((predicted - targets) / model.latent_scale).square().mean()
        if self._has_displacement_loss:
            position_errors = model.locator(predicted) - model.locator(targets)
            displacement_errors = position_errors.diff(dim=1, prepend=torch.zeros_like(position_errors[:, :1]))
            loss = loss + DISPLACEMENT_LOSS_WEIGHT * displacement_errors.abs().mean()
        return loss


def _unfreeze_predictor(model: WorldModel, observations: Tensor) -> None:
    """Enable gradients for the parameters that neither the encoder nor the probe reads.

    A layer that the predictor shares with the encoder stays frozen, since the stored latents would go stale.
    """
    parameters = list(model.requires_grad_(True).parameters())
    with torch.enable_grad():
        output = torch.stack([tensor.sum() for tensor in model.encode(observations)]).sum()
    if output.requires_grad:
        gradients = torch.autograd.grad(output, parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad_(gradient is None)
    model.locator.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters):
        raise InputError(f"the predictor of {type(model).__name__} has no weights of its own, so it cannot be adapted")
