"""Gymnasium's Pendulum-v1 as a goal-reaching task from pixels."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.classic_control.pendulum import PendulumEnv, angle_normalize
from numpy.typing import NDArray

from engine.envs.frames import downsample_by_two
from engine.envs.presets.catalog import NoArguments, Split

# Angles are in radians from the hanging position. Constant maximum torque from rest reaches 0.85.
START_ANGLE_RANGE = (-0.2, 0.2)
GOAL_ANGLE_RANGE = (1.2, 1.7)
SUCCESS_ANGLE = 0.15
SCREEN_SIZE = 240
CROP = slice(56, 184)  # the central 128 px, which contain the rod at every angle


class PendulumTask(gymnasium.Env):
    """Swing from rest to a goal angle on either side. The motor is too weak to lift the rod there directly."""

    def __init__(self, split: Split, arguments: NoArguments) -> None:
        self.split = split
        self.env = PendulumEnv(render_mode="rgb_array")
        self.env.screen_dim = SCREEN_SIZE
        self.action_space = self.env.action_space
        self.observation_space = self.env.observation_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._goal_angle = np.pi + self.np_random.choice([-1, 1]) * self.np_random.uniform(*GOAL_ANGLE_RANGE)
        self.env.state = np.array([self._goal_angle, 0.0])
        goal_frame = self.render()
        start_range = (-np.pi, np.pi) if self.split == "train" else START_ANGLE_RANGE
        self.env.state = np.array([np.pi + self.np_random.uniform(*start_range), 0.0])
        goal_position = _compute_tip_position(self._goal_angle)
        position = _compute_tip_position(self.env.state[0])
        observation = np.array([np.cos(self.env.state[0]), np.sin(self.env.state[0]), 0.0], np.float32)
        return observation, {"goal": goal_frame, "position": position, "goal_position": goal_position}

    def step(self, action: NDArray[Any]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation = self.env.step(action)[0]
        angle = self.env.state[0]
        success = bool(abs(angle_normalize(angle - self._goal_angle)) <= SUCCESS_ANGLE)
        return observation, float(success), success, False, {"position": _compute_tip_position(angle)}

    def render(self) -> Any:
        self.env.last_u = None  # hides the torque arrow, which would show the action in the frame
        image: Any = self.env.render()
        return downsample_by_two(image[CROP, CROP])


def _compute_tip_position(angle: float) -> NDArray[np.float64]:
    """The rod's tip (x right, y up) for Pendulum-v1's `angle`, which is counterclockwise from upright."""
    return np.array([-np.sin(angle), np.cos(angle)])
