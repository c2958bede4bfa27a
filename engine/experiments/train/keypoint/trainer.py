"""The trainer of the keypoint model. Its stages run in turn, each on the frozen result of those before it."""

import math
from collections.abc import Generator, Iterator
from dataclasses import astuple
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from engine.card import CheckpointMetadata, Design, TrainingRoom
from engine.experiments.train.keypoint.detector import DetectorReport, choose_downsampling, fit_detector
from engine.experiments.train.keypoint.motion import fit_free_motion
from engine.experiments.train.keypoint.optimization import train_on_device
from engine.experiments.train.keypoint.predictor import PredictorData
from engine.experiments.train.keypoint.scene import fit_scene_encoder
from engine.experiments.train.keypoint.sources import open_frame_source
from engine.experiments.train.keypoint.tracks import Tracks, extract_tracks
from engine.experiments.train.keypoint.validation import validate_keypoint_model
from engine.experiments.train.protocol import LOG_INTERVAL, NAN_LOSS_ALARM, TrainStep
from engine.models.checkpoint import Checkpoint
from engine.models.keypoint.model import KeypointModel
from engine.models.optimizer import FusedAdam
from engine.models.training_state import get_training_state, restore_training_state
from engine.seeding import derive_seed
from engine.settings import TrainSettings

# The first two stages take these shares of the steps, up to a limit. The predictor takes the rest.
DETECTOR_SHARE = 0.14
SCENE_SHARE = 0.26
MAX_STAGE_STEPS = 1000
VELOCITY_REFRESH_INTERVAL = 200  # predictor steps

type StageLoss = tuple[str, Tensor]


class KeypointTrainer:
    """A `TrainerProtocol`. The updates run on `device`, and the data and the closed-form fits stay on the CPU.

    With `settings.env`, `data_path` is the dataset that was collected from it.
    """

    _updates: Iterator[StageLoss]  # the remaining steps

    def __init__(self, settings: TrainSettings, device: torch.device, data_path: Path | None = None) -> None:
        self.settings = settings
        self.device = device
        self.step = 0
        self.source = open_frame_source(settings.model_copy(update={"data": str(data_path)}) if data_path else settings)
        self.warnings = self.source.warnings
        segments = self.source.training
        self.design = Design(
            model=settings.model,
            planes=segments.read_frames(segments.frame_indices[0, :1]).shape[1],
            width=settings.width,
            action_size=segments.actions.shape[2],
        )
        self.detector_step_count = min(int(DETECTOR_SHARE * settings.steps), MAX_STAGE_STEPS)
        self.scene_step_count = min(int(SCENE_SHARE * settings.steps), MAX_STAGE_STEPS)
        self.predictor_start = self.detector_step_count + self.scene_step_count
        self._reset()

    def run(self) -> Iterator[TrainStep]:
        """Train from `step` to the end, or until the loss is not finite."""
        for stage, loss in self._updates:
            self.step += 1
            if self.step % LOG_INTERVAL == 0 or self.step == self.settings.steps:
                losses = dict.fromkeys(("total", stage), loss.item())
                if not math.isfinite(losses["total"]):
                    yield TrainStep(self.step, losses, NAN_LOSS_ALARM)
                    return
                yield TrainStep(self.step, losses, None)

    def get_state(self) -> dict[str, Tensor]:
        """A CPU copy of all that `restore` needs to resume exactly."""
        return get_training_state(
            self.model,
            self.optimizer,
            step=torch.tensor(self.step),
            report=torch.tensor(astuple(self.report), dtype=torch.float64),
            velocities=self.velocities,
        )

    def restore(self, state: dict[str, Tensor]) -> None:
        """Resume from `state`. The stages before the predictor are short and deterministic, so they are replayed."""
        self._reset()
        self.step = int(state["step"])
        if self.step <= self.predictor_start:
            self._updates = islice(self._updates, self.step, None)
            return
        restore_training_state(self.model, self.optimizer, state)
        self.report = DetectorReport(*state["report"].tolist())
        self.velocities = state["velocities"].clone()
        self._updates = self._fit_predictor()

    def finish(self, name: str = "trained") -> Checkpoint:
        """Freeze the model and validate it on held-out segments. The verdict is in `metadata.health`."""
        source = self.source
        self.model.cpu().eval().requires_grad_(False)
        tracks = extract_tracks(self.model, source.validation)
        metadata = CheckpointMetadata(
            design=self.design,
            intake=source.preprocessor,
            training=self.settings.model_dump(),
            doors=tuple(room.door for room in source.rooms if room.door is not None),
            rooms=tuple(TrainingRoom(name=room.name, walls=room.walls) for room in source.rooms if room.door is None),
            env=source.env_name,
            health=validate_keypoint_model(self.model, tracks, self.report, self.step),
        )
        return Checkpoint(name, self.model.to(self.device), metadata)

    def _reset(self) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed("weights", self.settings.seed))
            self.model = KeypointModel(self.design).requires_grad_(False)
        self.optimizer = FusedAdam(self.model.dynamics.parameters())
        self.report = DetectorReport(math.nan, math.nan, math.nan)
        self.velocities = torch.empty(0)  # filtered through the predictor as it was at the last refresh
        self._updates = self._run_stages()

    def _run_stages(self) -> Iterator[StageLoss]:
        model, segments, seed = self.model, self.source.training, self.settings.seed
        model.downsampling.fill_(choose_downsampling(segments))
        for loss in self._fit_detector():
            yield "detector", loss
        tracks = extract_tracks(model, segments)
        fit_free_motion(model.dynamics.motion, tracks.positions, tracks.actions, tracks.step_mask)
        model.set_planning_horizon()
        for loss in fit_scene_encoder(model, [tracks], self.scene_step_count, seed, device=self.device):
            yield "scene", loss
        yield from self._fit_predictor(tracks)

    def _fit_detector(self) -> Generator[Tensor]:
        segments, seed = self.source.training, self.settings.seed
        self.report = yield from fit_detector(self.model, segments, self.detector_step_count, seed, self.device)

    def _fit_predictor(self, tracks: Tracks | None = None) -> Iterator[StageLoss]:
        settings, dynamics = self.settings, self.model.dynamics
        if self.step == settings.steps:
            return
        data = PredictorData(self.model, tracks or extract_tracks(self.model, self.source.training), settings.horizon)
        if self.velocities.numel():
            data.velocities = self.velocities
        self.velocities = data.velocities
        step_count = settings.steps - self.predictor_start
        with train_on_device(dynamics, self.device):
            self.optimizer.move_state()
            update = data.make_update(self.optimizer, settings.rate, step_count)
            for step in range(max(0, self.step - self.predictor_start), step_count):
                if step and step % VELOCITY_REFRESH_INTERVAL == 0:
                    data.refresh_velocities()
                generator = torch.Generator().manual_seed(derive_seed("keypoint predictor", settings.seed, step))
                yield "prediction", update(step, *data.sample_batch(settings.clips, generator))
