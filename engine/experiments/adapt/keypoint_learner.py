"""How the keypoint model adapts: it fits one more expert to the walk, and leaves those that it has frozen.

Only the stages that the walk contradicts are fitted again: the detector and the scene encoder for a new look, the
free motion for new physics, and the patch predictor for new contacts.
"""

from collections.abc import Generator
from copy import deepcopy
from itertools import pairwise
from math import ceil, nan

import torch
from torch import Tensor

from engine.card import MAX_EXPERTS
from engine.errors import InputError
from engine.experiments.adapt.exploration import sample_random_actions
from engine.experiments.adapt.target import EnvTarget, RoomTarget, TargetDomain
from engine.experiments.adapt.trajectory import HORIZON, Trajectory
from engine.experiments.train.keypoint.detector import DetectorReport, fit_detector
from engine.experiments.train.keypoint.motion import fit_free_motion
from engine.experiments.train.keypoint.predictor import PredictorData
from engine.experiments.train.keypoint.scene import fit_scene_encoder
from engine.experiments.train.keypoint.segments import FrameSegments
from engine.experiments.train.keypoint.sources import simulate_segments
from engine.experiments.train.keypoint.tracks import Tracks, extract_tracks
from engine.experiments.train.keypoint.validation import validate_keypoint_model
from engine.models.base import View
from engine.models.checkpoint import Checkpoint
from engine.models.keypoint.mixture import combine_experts, get_active_expert, get_experts
from engine.models.keypoint.model import NOVELTY, KeypointModel
from engine.models.optimizer import FusedAdam
from engine.seeding import derive_seed
from engine.settings import AdaptSettings, TrainSettings

MIN_FIT_STEPS = 100  # a shorter walk leaves the model as it is
SEGMENT_STEPS = 64
DETECTOR_STEPS = 150
SCENE_STEPS = 240
PREDICTOR_STEPS = 300
PREDICTOR_BATCH_SIZE = 64
PREDICTOR_HORIZON = 4
PREDICTOR_LEARNING_RATE = 0.002
ERROR_HORIZON = 8
MAX_NOVEL_FRACTION = 0.2  # of the frames of a familiar look
MAX_RELATIVE_ERROR = 0.15  # of an expert that needs no change
MIN_IMPROVEMENT = 1.5  # the ratio of two errors at which a new fit replaces the old one
VALIDATION_EPISODES = 60  # in a room


class KeypointLearner:
    """The `Learner` of the keypoint model. It fits once, after the last step, on the CPU."""

    def __init__(self, checkpoint: Checkpoint, target: TargetDomain, settings: AdaptSettings) -> None:
        assert isinstance(checkpoint.model, KeypointModel)
        if settings.ablate:
            raise InputError(f"ablate={list(settings.ablate)} does not apply to the keypoint model {checkpoint.name}")
        if settings.replay and len(get_experts(checkpoint.model)) == MAX_EXPERTS:
            raise InputError(
                f"{checkpoint.name} already has the maximum of {MAX_EXPERTS} experts, one for each world: "
                "adapt an earlier checkpoint, or pass --no-replay to drop them"
            )
        self.model = checkpoint.model
        self.prediction_errors = torch.zeros(settings.steps)
        self._training_step_count = TrainSettings.parse(checkpoint.metadata.training).steps
        self._target = target
        self._trajectory = target.trajectory
        self._settings = settings
        self._actions = sample_random_actions(
            settings.steps, self.model.action_size, derive_seed("adapt", settings.seed)
        )
        self._report = DetectorReport(nan, nan, nan)
        self._state = self._encode_last_frame()
        self._novel_frame_count = 0
        self._fitted_stages: list[str] = []

    def select_actions(self, max_step_count: int, generator: torch.Generator) -> Tensor:
        # The actions are open-loop, since a model that cannot see the agent cannot steer it.
        return self._actions[self._trajectory.step_count :][:max_step_count]

    @torch.no_grad()
    def observe(self) -> None:
        step = self._trajectory.step_count - 1
        encoded = self._encode_last_frame()
        self._novel_frame_count += int(encoded.code[0, NOVELTY])
        if self._trajectory.is_valid[step]:
            action = self._trajectory.actions[step, None]
            predicted = self.model.rollout(self._state, action[None, None])[:, 0, 0]
            self.prediction_errors[step] = float(self.model.compute_prediction_error(predicted, encoded))
            encoded = self.model.update_state(self._state, action, predicted, encoded)
        self._state = encoded

    def update(self, generator: torch.Generator, is_last_phase: bool) -> bool:
        if not is_last_phase or not self._has_enough_steps():
            return False
        base = self._copy_target_expert()
        downsampling = int(base.downsampling)
        segments = _cut_segments(self._trajectory, base)
        base.downsampling.fill_(1)  # the segments are downsampled already
        expert = self._fit_expert(base, segments)
        if expert is None:
            return False
        expert.downsampling.fill_(downsampling)
        kept_experts = get_experts(self.model) if self._settings.replay else []
        self.model = combine_experts([*kept_experts, expert.to(self.model.device)])
        return True

    def describe_update(self) -> str:
        if not self._has_enough_steps():
            return f"It is unchanged, since a fit needs {MIN_FIT_STEPS} steps."
        if not self._fitted_stages:
            return "It is unchanged, since it already predicts this world."
        old_world = "kept" if self._settings.replay else "dropped"
        return f"It learned new {' and '.join(self._fitted_stages)}, and {old_world} the old world."

    def validate(self, checkpoint: Checkpoint) -> Checkpoint:
        """Validate the expert that serves the target domain. The others are unchanged."""
        expert = self._copy_target_expert()
        if isinstance(self._target, EnvTarget):
            segments = _cut_segments(self._target.held_out, expert)
            expert.downsampling.fill_(1)
        else:
            assert isinstance(self._target, RoomTarget)
            segments = simulate_segments([self._target.room], VALIDATION_EPISODES, derive_seed("adapt validation"))
        tracks = extract_tracks(expert, segments)
        health = validate_keypoint_model(expert, tracks, self._report, self._training_step_count)
        return Checkpoint(checkpoint.name, checkpoint.model, checkpoint.metadata.copy_with(health=health))

    def get_state(self) -> dict[str, Tensor]:
        return {}

    def restore(self, state: dict[str, Tensor]) -> None:
        """The fit depends on the walk and the seed alone, so it is repeated."""
        self.update(torch.Generator(), is_last_phase=self._trajectory.step_count == self._settings.steps)

    def _copy_target_expert(self) -> KeypointModel:
        """A CPU copy of the expert that was fitted to the walk, or else of the one that predicts it best."""
        if self._fitted_stages:
            return deepcopy(get_experts(self.model)[-1]).cpu()
        return deepcopy(get_active_expert(self.model, self._state.code[0])).cpu()

    def _has_enough_steps(self) -> bool:
        lengths = [stop - start - 1 for start, stop in self._trajectory.get_episode_ranges()]
        return sum(length for length in lengths if length >= HORIZON) >= MIN_FIT_STEPS

    @torch.no_grad()
    def _encode_last_frame(self) -> View:
        return self.model.encode(self._trajectory.read_frames(torch.tensor([self._trajectory.step_count])))

    def _fit_expert(self, base: KeypointModel, segments: FrameSegments) -> KeypointModel | None:
        """An expert for the walk that starts from `base`, or None if `base` needs no change."""
        seed = self._settings.seed
        is_familiar = self._novel_frame_count <= MAX_NOVEL_FRACTION * self._trajectory.step_count
        expert = deepcopy(base)
        tracks = extract_tracks(expert, segments)
        error = torch.inf
        stages = []
        if is_familiar:
            if _refit_motion(expert, tracks):
                stages = ["physics"]
            error = _compute_relative_error(expert, tracks)
        if error > MAX_RELATIVE_ERROR:
            candidate = deepcopy(base)
            report = _run_to_end(fit_detector(candidate, segments, DETECTOR_STEPS, seed))
            candidate_tracks = extract_tracks(candidate, segments)
            has_new_physics = _refit_motion(candidate, candidate_tracks)
            _run_to_end(fit_scene_encoder(candidate, [candidate_tracks], SCENE_STEPS, seed, fit_footprint=False))
            candidate_error = _compute_relative_error(candidate, candidate_tracks)
            if not is_familiar or MIN_IMPROVEMENT * candidate_error < error:
                expert = candidate
                tracks = candidate_tracks
                error = candidate_error
                self._report = report
                stages = ["colors", "physics"] if has_new_physics else ["colors"]
        if error > MAX_RELATIVE_ERROR:
            # A short walk meets few corners, so a small gain on it is not worth what the predictor could forget.
            candidate = deepcopy(expert)
            _fine_tune_predictor(candidate, tracks, seed)
            if MIN_IMPROVEMENT * _compute_relative_error(candidate, tracks) < error:
                expert = candidate
                stages.append("collisions")
        self._fitted_stages = stages
        return expert if stages else None


def _cut_segments(trajectory: Trajectory, expert: KeypointModel) -> FrameSegments:
    """The episodes of `trajectory` as segments of at most `SEGMENT_STEPS`, downsampled for `expert`, on the CPU."""
    ranges = []
    for start, stop in trajectory.get_episode_ranges():
        step_count = stop - start - 1
        if step_count >= HORIZON:
            count = ceil(step_count / SEGMENT_STEPS)
            bounds = [start + step_count * index // count for index in range(count + 1)]
            ranges += [(first, last + 1) for first, last in pairwise(bounds)]
    chunks = torch.arange(trajectory.step_count + 1).split(32)
    frames = torch.cat([expert.downsample(trajectory.read_frames(chunk).cpu()) for chunk in chunks])
    return FrameSegments.from_ranges(frames.__getitem__, trajectory.actions.cpu().__getitem__, ranges)


def _run_to_end[Result](updates: Generator[Tensor, None, Result]) -> Result:
    while True:
        try:
            next(updates)
        except StopIteration as stop:
            return stop.value


@torch.no_grad()
def _compute_errors(expert: KeypointModel, tracks: Tracks) -> tuple[Tensor, Tensor, Tensor]:
    """The open-loop position errors [sequences, steps] of the expert, of its free motion, and of no change."""
    data = PredictorData(expert, tracks, ERROR_HORIZON)
    data.refresh_velocities()
    free_space, states, actions, targets = data.get_sequences(data.is_start.flatten().nonzero()[:, 0])
    return (
        (data.dynamics.predict_positions(free_space, states, actions) - targets).norm(dim=-1),
        (data.predict_free_positions(states, actions) - targets).norm(dim=-1),
        (states[:, None, :2] - targets).norm(dim=-1),
    )


def _compute_relative_error(expert: KeypointModel, tracks: Tracks) -> float:
    """The RMS open-loop error, relative to that of predicting no change. It is infinite if nothing moves."""
    errors, _, no_change_errors = _compute_errors(expert, tracks)
    return float((errors.norm() / no_change_errors.norm()).nan_to_num(torch.inf))


def _refit_motion(expert: KeypointModel, tracks: Tracks) -> bool:
    """Fit the free motion to `tracks`, and keep the fit only if it is clearly better. Returns whether it was kept."""

    def compute_free_error(model: KeypointModel) -> float:
        _, errors, no_change_errors = _compute_errors(model, tracks)
        is_moving = no_change_errors[:, -1] >= no_change_errors[:, -1].nanmedian()
        return float(errors[is_moving].mean(1).quantile(0.3)) if is_moving.any() else torch.inf  # most are collisions

    candidate = deepcopy(expert)
    fit_free_motion(candidate.dynamics.motion, tracks.positions, tracks.actions, tracks.step_mask)
    noise_floor = float(candidate.dynamics.motion.error_scale)
    if not compute_free_error(expert) > MIN_IMPROVEMENT * compute_free_error(candidate) + noise_floor:
        return False
    expert.dynamics = candidate.dynamics
    expert.set_planning_horizon()
    return True


def _fine_tune_predictor(expert: KeypointModel, tracks: Tracks, seed: int) -> None:
    data = PredictorData(expert, tracks, PREDICTOR_HORIZON)
    data.refresh_velocities()
    optimizer = FusedAdam(expert.dynamics.requires_grad_(True).parameters())
    generator = torch.Generator().manual_seed(derive_seed("adapt keypoint predictor", seed))
    update = data.make_update(optimizer, PREDICTOR_LEARNING_RATE, PREDICTOR_STEPS)
    for step in range(PREDICTOR_STEPS):
        update(step, *data.sample_batch(PREDICTOR_BATCH_SIZE, generator))
    expert.requires_grad_(False)
