"""The patch predictor: a correction of the free motion from a small patch of the free-space map."""

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, smooth_l1_loss

from engine.models.keypoint.motion import FreeMotion
from engine.models.keypoint.sampling import sample_bilinear

PATCH_SIDE = 7
MIN_PATCH_RADIUS = 2.0  # pixels
HUBER_DELTA = 0.1  # of a typical move


def make_unit_offsets() -> Tensor:
    """The grid [49, 2] of a patch of radius 1."""
    line = torch.linspace(-1, 1, PATCH_SIDE)
    return torch.cartesian_prod(line, line)


def compute_huber_loss(errors: Tensor) -> Tensor:
    """The mean Huber loss of `errors`, which are in units of a typical move."""
    return smooth_l1_loss(errors, torch.zeros_like(errors), beta=HUBER_DELTA)


class PatchPredictor(nn.Module):
    """One step of the state (x, y, velocity x, velocity y). Its cost does not depend on the size of the frame."""

    unit_offsets: Tensor

    def __init__(self, action_size: int, hidden_dim: int) -> None:
        super().__init__()
        self.motion = FreeMotion(action_size)
        self.patch_layer = nn.Linear(PATCH_SIDE**2, hidden_dim)
        self.motion_layer = nn.Linear(4, hidden_dim, bias=False)
        self.hidden_layer = nn.Linear(hidden_dim, hidden_dim)
        self.output_layer = nn.Linear(hidden_dim, 4)
        nn.init.zeros_(self.output_layer.weight)  # begin by predicting the free motion
        nn.init.zeros_(self.output_layer.bias)
        self.register_buffer("unit_offsets", make_unit_offsets(), persistent=False)

    def get_patch_radius(self) -> Tensor:
        """Half of the patch's side in pixels, which covers a fast move."""
        return (1.25 * self.motion.speed + 0.5).clamp(min=MIN_PATCH_RADIUS)

    def embed_patches(self, free_space: Tensor, positions: Tensor, transforms: Tensor | None = None) -> Tensor:
        """Features [n, m, hidden_dim] of `free_space` [n, 1, height, width] around `positions` [n, m, 2]."""
        offsets = self.unit_offsets * self.get_patch_radius()
        if transforms is not None:
            offsets = (offsets @ transforms.mT)[:, None]
        patches = sample_bilinear(free_space, positions[:, :, None] + offsets)[:, 0]  # 0 outside the frame
        return self.patch_layer(2 - 2 * patches)

    def compute_corrections(self, patch_features: Tensor, velocities: Tensor, commands: Tensor) -> Tensor:
        """The corrections [..., 4] of the move and of the next velocity, for `velocities` and `commands` [..., 2]."""
        motion = torch.cat([velocities + commands, commands], -1) / self.motion.speed
        hidden = silu(self.hidden_layer(silu(patch_features + self.motion_layer(2 * motion))))
        return self.output_layer(hidden) * self.motion.speed

    def correct_moves(self, free_space: Tensor, positions: Tensor, velocities: Tensor, commands: Tensor) -> Tensor:
        """The correction [n, m, k, 2] of each of k moves from each of `positions` [n, m, 2], which share a patch.

        `free_space` is [n, 1, height, width], and `velocities` and `commands` are [k, 2].
        """
        return self.compute_corrections(self.embed_patches(free_space, positions)[:, :, None], velocities, commands)[
            ..., :2
        ]

    def forward(self, free_space: Tensor, states: Tensor, actions: Tensor, transforms: Tensor | None = None) -> Tensor:
        """The states [n, m, 4] after `actions` [n, m, action_size] in `free_space` [n, 1, height, width].

        Training passes orthogonal `transforms` [n, 2, 2], under which the network sees the patch and the motion.
        """
        positions, velocities = states[..., :2], states[..., 2:]
        commands = self.motion.get_command(actions)
        patch_features = self.embed_patches(free_space, positions, transforms)
        if transforms is None:
            corrections = self.compute_corrections(patch_features, velocities, commands)
        else:
            corrections = self.compute_corrections(patch_features, velocities @ transforms, commands @ transforms)
            corrections = (corrections.unflatten(-1, (2, 2)) @ transforms.mT[:, None]).flatten(-2)
        moves = velocities + commands + corrections[..., :2]
        next_velocities = self.motion.get_next_velocity(moves, actions) + self.motion.momentum * corrections[..., 2:]
        return torch.cat([positions + moves, next_velocities], -1)

    def predict_positions(
        self, free_space: Tensor, states: Tensor, actions: Tensor, transforms: Tensor | None = None
    ) -> Tensor:
        """The open-loop positions [n, horizon, 2] from `states` [n, 4] under `actions` [n, horizon, action_size]."""
        trajectory = [states[:, None]]
        for step_actions in actions.split(1, 1):
            trajectory.append(self(free_space, trajectory[-1], step_actions, transforms))
        return torch.cat(trajectory[1:], 1)[..., :2]

    def compute_loss(
        self, free_space: Tensor, states: Tensor, actions: Tensor, targets: Tensor, transforms: Tensor
    ) -> Tensor:
        """The training loss of `predict_positions` against the real positions `targets` [n, horizon, 2]."""
        predicted = self.predict_positions(free_space, states, actions, transforms)
        return compute_huber_loss((predicted - targets) / self.motion.speed)
