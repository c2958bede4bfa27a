"""The free-motion model: how the keypoint moves when it touches nothing.

    move     = velocity + action @ action_to_move + drift
    velocity = momentum * move + action @ action_to_velocity

`velocity` is the move that the next step makes under a zero action. All lengths are in pixels.
"""

import numpy as np
import torch
from torch import Tensor, nn


class FreeMotion(nn.Module):
    """The linear dynamics above, and the scales that the fit measured."""

    momentum: Tensor
    action_to_move: Tensor
    action_to_velocity: Tensor
    drift: Tensor
    velocity_gain: Tensor
    speed: Tensor
    error_scale: Tensor

    def __init__(self, action_size: int) -> None:
        super().__init__()
        self.register_buffer("momentum", torch.zeros(()))
        self.register_buffer("action_to_move", torch.eye(action_size, 2))
        self.register_buffer("action_to_velocity", torch.zeros(action_size, 2))
        self.register_buffer("drift", torch.zeros(2))
        self.register_buffer("velocity_gain", torch.tensor(0.5))  # of the filter that corrects the velocity
        self.register_buffer("speed", torch.ones(()))  # the 90th percentile of the length of a move
        self.register_buffer("error_scale", torch.tensor(0.1))  # the typical one-step error in free space

    def get_command(self, actions: Tensor) -> Tensor:
        """The part [..., 2] of the move that `actions` [..., action_size] and the drift contribute."""
        return actions @ self.action_to_move + self.drift

    def get_next_velocity(self, moves: Tensor, actions: Tensor) -> Tensor:
        """The velocities [..., 2] after `actions` [..., action_size] produced `moves` [..., 2]."""
        return self.momentum * moves + actions @ self.action_to_velocity

    def correct_velocity(self, velocities: Tensor, position_errors: Tensor) -> Tensor:
        """Filter predicted `velocities` [..., 2] by the measured minus the predicted positions [..., 2].

        An error far above the detector's noise is a collision and not noise, so it is applied in full.
        """
        noise = (6 * self.error_scale).square()
        squared_errors = position_errors.square().sum(-1, keepdim=True)
        gain = self.velocity_gain + (1 - self.velocity_gain) * squared_errors / (squared_errors + noise)
        return velocities + self.momentum * gain * position_errors

    def get_acceleration(self) -> float:
        """The move that a unit action adds for each step that it is held, averaged over the image axes."""
        matrix = (self.action_to_move + self.action_to_velocity).numpy(force=True)  # a GPU's solver is slow to load
        return float(np.linalg.svdvals(matrix).mean())
