"""Fitting the patch predictor to open-loop rollouts of its own latent."""

from copy import deepcopy
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from engine.experiments.train.keypoint.motion import (
    compute_free_errors,
    filter_free_velocities,
    get_collision_threshold,
)
from engine.experiments.train.keypoint.optimization import ScheduledUpdate
from engine.experiments.train.keypoint.tracks import Tracks
from engine.models.keypoint.dispatch import compute_prediction_loss
from engine.models.keypoint.model import KeypointModel
from engine.models.keypoint.sampling import crop_images, get_dihedral_matrices
from engine.models.optimizer import FusedAdam

COLLISION_FRACTION = 0.5  # of a batch, whose sequences hold a collision


class PredictorData:
    """Tracks with their free-space maps and filtered velocities, from which sequences of `horizon` steps are drawn."""

    @torch.no_grad()
    def __init__(self, model: KeypointModel, tracks: Tracks, horizon: int) -> None:
        self.model = model
        self.dynamics = model.dynamics
        self.tracks = tracks
        self._transforms = get_dihedral_matrices()
        self.horizon = min(horizon, int(tracks.step_mask.sum(1).median()))
        encoder, motion = model.scene_encoder, model.dynamics.motion
        self.free_space = torch.cat(
            [encoder.compute_free_space(encoder(some)) for some in tracks.backgrounds.split(32)]
        )
        reach = 1.5 * self.horizon * motion.speed + self.dynamics.get_patch_radius() + 1
        height, width = self.free_space.shape[2:]
        self.crop_side = min(2 * int(reach.ceil()) + 1, max(height, width))
        self.free_space = pad(self.free_space, (0, max(0, self.crop_side - width), 0, max(0, self.crop_side - height)))
        self.velocities = filter_free_velocities(motion, tracks.positions, tracks.actions)
        self.is_collision = compute_free_errors(motion, tracks.positions, tracks.actions) > get_collision_threshold(
            motion
        )
        typical_move = tracks.positions.diff(dim=1).norm(dim=-1)[tracks.step_mask].quantile(0.6)
        # A jump of several moves is a reset or a misdetection, which no dynamics explain.
        is_plausible = tracks.positions.diff(dim=1).norm(dim=-1) < (4 * motion.speed).minimum(typical_move * 10) + 2
        self.jump_fraction = float((~is_plausible)[tracks.step_mask].float().mean())
        self.is_start = (tracks.step_mask & is_plausible).unfold(1, self.horizon, 1).all(-1)
        # Sliding along a wall is common and an impact is rare, so an impact counts for more.
        is_impact = self.is_collision & ~self.is_collision.roll(1, 1)
        collision_weights = (self.is_collision + 2 * is_impact).unfold(1, self.horizon, 1).sum(-1) * self.is_start
        self.weights = (
            COLLISION_FRACTION * collision_weights / collision_weights.sum().clamp(min=1)
            + (1 - COLLISION_FRACTION) * self.is_start / self.is_start.sum().clamp(min=1)
        ) * (tracks.is_complete[:, None] + 0.05) + 1e-20

    @torch.no_grad()
    def refresh_velocities(self) -> None:
        """Filter the velocities through the current predictor, as the controller does after each real step."""
        dynamics = deepcopy(self.dynamics).cpu()  # it may be training on a GPU
        positions = self.tracks.positions
        for step, actions in enumerate(self.tracks.actions.unbind(1)):
            states = torch.cat([positions[:, step], self.velocities[:, step]], 1)
            predicted = dynamics(self.free_space, states[:, None], actions[:, None])[:, 0]
            errors = positions[:, step + 1] - predicted[:, :2]
            self.velocities[:, step + 1] = dynamics.motion.correct_velocity(predicted[:, 2:], errors)

    def get_sequences(self, indices: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Maps, start states [n, 4], actions and real positions [n, horizon, ...] for flat `indices` [n] of starts."""
        segment_indices, starts = indices // self.weights.shape[1], indices % self.weights.shape[1]
        steps = segment_indices[:, None], starts[:, None] + torch.arange(self.horizon)
        states = torch.cat(
            [self.tracks.positions[segment_indices, starts], self.velocities[segment_indices, starts]], 1
        )
        # Only the part of each map that a sequence can reach is copied, and positions count from its corner.
        size = torch.tensor(self.free_space.shape[:1:-1])
        corners = (states[:, :2].round().long() - self.crop_side // 2).minimum(size - self.crop_side).clamp(min=0)
        states[:, :2] -= corners
        targets = self.tracks.positions[:, 1:][steps] - corners[:, None]
        return (
            crop_images(self.free_space, segment_indices, corners, self.crop_side),
            states,
            self.tracks.actions[steps],
            targets,
        )

    def predict_free_positions(self, states: Tensor, actions: Tensor) -> Tensor:
        """`PatchPredictor.predict_positions` by the free motion alone, which knows no obstacles."""
        motion, velocities = self.dynamics.motion, states[:, 2:]
        moves = []
        for step_actions in actions.unbind(1):
            moves.append(velocities + motion.get_command(step_actions))
            velocities = motion.get_next_velocity(moves[-1], step_actions)
        return states[:, None, :2] + torch.stack(moves, 1).cumsum(1)

    def sample_batch(self, batch_size: int, generator: torch.Generator) -> tuple[Tensor, ...]:
        """`get_sequences` of random starts, and a random rotation or reflection [n, 2, 2] for each."""
        indices = torch.multinomial(self.weights.flatten(), batch_size, replacement=True, generator=generator)
        return *self.get_sequences(indices), self._transforms[torch.randint(8, (batch_size,), generator=generator)]

    def make_update(self, optimizer: FusedAdam, learning_rate: float, step_count: int) -> ScheduledUpdate:
        """The update of the predictor, on its present device, from a batch of `sample_batch`."""
        compute_loss = partial(compute_prediction_loss, self.model)
        return ScheduledUpdate(self.dynamics, compute_loss, {optimizer: learning_rate}, step_count)
