"""The training loop of the JEPA world models."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from engine.card import CheckpointMetadata, Design, TrainingRoom
from engine.cuda_graphs import CudaGraphFunction
from engine.data.sequences import SequenceDataset
from engine.data.simulated import SimulatedDataset
from engine.experiments.train.memory import check_batch_fits
from engine.experiments.train.protocol import LOG_INTERVAL, NAN_LOSS_ALARM, TrainStep
from engine.experiments.train.validation import finalize_checkpoint
from engine.models.base import SequenceBatch
from engine.models.checkpoint import Checkpoint, build_model
from engine.models.fused_step import FusedStep
from engine.models.losses import build_inverse_dynamics_head, jepa_losses, sample_sigreg_projections
from engine.models.optimizer import FusedAdam
from engine.models.training_state import get_training_state, restore_training_state
from engine.plugins import is_plugin, load_plugin
from engine.seeding import derive_seed
from engine.settings import TrainSettings

WARMUP_STEPS = 50
COLLAPSE_ALARM = "the latent is collapsing"
COLLAPSE_ALARM_START = 500  # steps; before that, a low standard deviation is still the initialization's
COLLAPSE_ALARM_LOSS = 0.7  # the variance loss, at a standard deviation of 0.3


@contextmanager
def seed_global_generator(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the default generators of the CPU and of `device` within the block, and restore them afterward."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


class Trainer:
    """Adam on `jepa_losses`, with linear warmup and cosine decay. This implements `TrainerProtocol`."""

    def __init__(self, settings: TrainSettings, device: torch.device, dataset: SequenceDataset | None = None) -> None:
        self.settings = settings
        self.device = device
        self.step = 0
        self.dataset = dataset or SimulatedDataset(settings, device)
        self.warnings = self.dataset.warnings
        self.plugin_losses = {name: load_plugin(name) for name in settings.losses}
        batch = self.dataset.get_batch(0)
        shapes = {"planes": batch.observations.shape[3], "action_size": batch.actions.shape[3]}
        self.design = Design.parse(settings.model_dump(include=set(Design.model_fields)) | shapes)

        self.modules = nn.ModuleDict()  # its keys prefix the keys of the saved state
        with seed_global_generator(derive_seed("weights", settings.seed), device):
            self.model = self.modules["model"] = build_model(self.design).to(device).eval()
            check_batch_fits(self.model, batch, settings)
            with torch.no_grad():
                self.latent_batch_shape = self.model.encode(batch.observations[:, :, 0].flatten(0, 1)).code.shape
            self.inverse_head = None
            if settings.inverse:
                head = build_inverse_dynamics_head(self.latent_batch_shape[1:].numel(), self.design.action_size)
                self.inverse_head = self.modules["inverse"] = head.to(device)
        self.modules.train()
        self.model.locator.requires_grad_(False)

        self.learning_rate = torch.tensor(settings.rate, device=device)
        self.optimizer = FusedAdam(parameter for parameter in self.modules.parameters() if parameter.requires_grad)
        self.loss_weights = settings.get_loss_weights()
        self._fused_step = None if self.plugin_losses else FusedStep(self.model, self.loss_weights)
        # Keyed by whether the losses on smoothed latents have begun.
        self.updates = {
            with_smoothing: CudaGraphFunction(partial(self._update, with_smoothing), self.modules)
            for with_smoothing in (False, True)
        }

    def run(self) -> Iterator[TrainStep]:
        """Train from `self.step` to the end, or until the loss is not finite."""
        settings = self.settings
        generator = torch.Generator(self.device)
        while self.step < settings.steps:
            progress = self.step / settings.steps
            warmup = min(1, (self.step + 1) / WARMUP_STEPS)
            self.learning_rate.fill_(settings.rate * warmup * math.cos(progress * math.pi / 2) ** 2)
            generator.manual_seed(derive_seed("jitter", settings.seed, self.step))
            noise = [settings.jitter * torch.randn(self.latent_batch_shape, generator=generator, device=self.device)]
            if settings.sigreg:
                noise.append(sample_sigreg_projections(self.latent_batch_shape[1:], generator))
            update = self.updates[progress >= self.model.smoothing_start_fraction]
            with self._seed_plugins():
                (loss_values,) = update(*self.dataset.get_batch(self.step), *noise)
            self.step += 1
            if self.step % LOG_INTERVAL == 0 or self.step == settings.steps:
                losses = dict(zip(self._loss_names, loss_values.tolist(), strict=True))
                total = sum(self.loss_weights.get(name, 1) * value for name, value in losses.items())
                losses = {"total": total} | losses
                if not math.isfinite(losses["total"]):
                    yield TrainStep(self.step, losses, NAN_LOSS_ALARM)
                    return
                is_collapsing = self.step > COLLAPSE_ALARM_START and losses["spread"] > COLLAPSE_ALARM_LOSS
                yield TrainStep(self.step, losses, COLLAPSE_ALARM if is_collapsing else None)

    def _seed_plugins(self) -> AbstractContextManager[None]:
        """Dropout in a plug-in draws from the default generator, which must depend only on the seed and the step."""
        if not (is_plugin(self.settings.model) or self.plugin_losses):
            return nullcontext()
        return seed_global_generator(derive_seed("plug-ins", self.settings.seed, self.step), self.device)

    def _update(
        self,
        with_smoothing: bool,
        observations: Tensor,
        actions: Tensor,
        jitter: Tensor,
        sigreg_projections: Tensor | None = None,
    ) -> tuple[Tensor]:
        weights = self.loss_weights if with_smoothing else self.loss_weights | {"covariance": 0, "time_similarity": 0}
        batch = SequenceBatch(observations, actions)
        terms = self._fused_step and self._fused_step.backpropagate(batch, jitter)
        if not terms:
            with torch.enable_grad():
                terms = jepa_losses(
                    self.model, batch, jitter, weights, self.inverse_head, self.plugin_losses, sigreg_projections
                )
                # A term of weight 0 is only logged, so its gradient is not computed.
                weighted_terms = [weight * term for name, term in terms.items() if (weight := weights.get(name, 1))]
                torch.stack(weighted_terms).sum().backward()
        self.optimizer.step(self.learning_rate)
        self._loss_names = list(terms)
        return (torch.stack([term.detach() for term in terms.values()]),)

    def get_state(self) -> dict[str, Tensor]:
        """A CPU copy of all that `restore` needs to resume exactly."""
        return get_training_state(self.modules, self.optimizer, step=torch.tensor(self.step))

    def restore(self, state: dict[str, Tensor]) -> None:
        """Resume from a `state` that `get_state` returned."""
        self.step = int(state["step"])
        restore_training_state(self.modules, self.optimizer, state)

    def finish(self, name: str = "trained") -> Checkpoint:
        """Freeze the model, fit its position probe and validate it. The verdict is in `metadata.health`."""
        settings = self.settings
        rooms = self.dataset.rooms if isinstance(self.dataset, SimulatedDataset) else []
        metadata = CheckpointMetadata(
            design=self.design,
            intake=self.dataset.preprocessor,
            training=settings.model_dump(),
            doors=tuple(room.door for room in rooms if room.door is not None),
            rooms=tuple(TrainingRoom(name=room.name, walls=room.walls) for room in rooms if room.door is None),
            env=self.dataset.env_name,
        )
        self.model.eval().requires_grad_(False)
        return finalize_checkpoint(Checkpoint(name, self.model, metadata), self.dataset, first_batch=settings.steps)
