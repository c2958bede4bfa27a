"""An environment of your own: a red disc in two rooms, whose door moves in every episode.

Try it: lab train keypoint --env examples/world.py:make_env
"""

from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

IMAGE_SIZE = 48  # all lengths are in pixels
AGENT_RADIUS = 2.0
DOOR_HEIGHT = 12
WALL_COLUMNS = slice(22, 26)
STEP_SIZE = 1.5  # of an action of 1
SUCCESS_RADIUS = 2.0
PIXEL_CENTERS = np.stack(np.meshgrid(np.arange(IMAGE_SIZE), np.arange(IMAGE_SIZE)), -1)  # [row, column, (x, y)]


class DoorWorld(gymnasium.Env):
    """The lab reads the image, `info["goal"]` and `terminated`, and never the reward."""

    observation_space = gymnasium.spaces.Box(0, 255, (IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
    action_space = gymnasium.spaces.Box(-1, 1, (2,))
    max_steps = 100

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[NDArray[np.uint8], dict[str, Any]]:
        super().reset(seed=seed)
        door_row = self.np_random.integers(4, IMAGE_SIZE - DOOR_HEIGHT - 3)
        self.is_wall = np.ones((IMAGE_SIZE, IMAGE_SIZE), bool)
        self.is_wall[2:-2, 2:-2] = False
        self.is_wall[:, WALL_COLUMNS] = True
        self.is_wall[door_row : door_row + DOOR_HEIGHT, WALL_COLUMNS] = False
        points = self.np_random.uniform([[5, 5], [29, 5]], [[18, 42], [42, 42]])  # one in each room
        self.position, self.goal = self.np_random.permutation(points)
        return self._render_at(self.position), {"goal": self._render_at(self.goal)}

    def step(self, action: NDArray[np.float32]) -> tuple[NDArray[np.uint8], float, bool, bool, dict[str, Any]]:
        for move in np.diag(STEP_SIZE * action):  # one axis at a time, so that the disc slides along a wall
            if not self.is_wall[_compute_distances(self.position + move) < AGENT_RADIUS].any():
                self.position = self.position + move
        success = bool(np.linalg.norm(self.position - self.goal) < SUCCESS_RADIUS)
        return self._render_at(self.position), float(success), success, False, {}

    def _render_at(self, position: NDArray[np.float64]) -> NDArray[np.uint8]:
        background = np.where(self.is_wall, 40, 230)[..., None]
        coverage = (AGENT_RADIUS + 0.5 - _compute_distances(position)).clip(0, 1)[..., None]
        return (background * (1 - coverage) + np.array([220, 30, 30]) * coverage).astype(np.uint8)


def _compute_distances(position: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.linalg.norm(PIXEL_CENTERS - position, axis=-1)


def make_env() -> gymnasium.Env:
    """The function that `--env` names."""
    return DoorWorld()
