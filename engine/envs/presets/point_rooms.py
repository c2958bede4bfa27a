"""Two rooms in NumPy, with visual nuisances: compression, noise, a goal marker, or a second moving object.

Lengths are in pixels, and a position is (x, y) from the top left corner of the frame.
"""

import io
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from engine.envs.presets.catalog import NoArguments, Split

SIZE = 48
WALL_X_RANGE = (22.5, 25.5)
DOOR_HALF_HEIGHT = 5.0
TRAIN_DOORS = tuple(range(8, 41, 8))  # the y of the door's center
TEST_DOORS = tuple(door for door in range(8, 41) if door not in TRAIN_DOORS)
RADIUS = 2.0  # of every disc
SUCCESS_RADIUS = 2.0
AGENT_SPEED = 1.5  # along each axis, for an action of 1
DISTRACTOR_SPEED = 1.2
SUBSTEP_COUNT = 4

FLOOR_COLOR = (230, 225, 210)
WALL_COLOR = (60, 60, 90)
AGENT_COLOR = (220, 40, 40)
MARKER_COLOR = (40, 200, 60)
DISTRACTOR_COLOR = (30, 60, 240)
PIXEL_CENTERS = np.arange(SIZE) + 0.5

type Position = NDArray[np.float64]


class PointRoomsTask(gymnasium.Env):
    """Move a disc through a door to a goal in the other room. The distractor ignores the wall and the agent."""

    def __init__(
        self,
        split: Split,
        arguments: NoArguments,
        jpeg_quality: int | None = None,
        noise_std: float = 0,
        has_marker: bool = False,
        has_distractor: bool = False,
    ) -> None:
        self.doors = TRAIN_DOORS if split == "train" else TEST_DOORS
        self.jpeg_quality = jpeg_quality
        self.noise_std = noise_std
        self.has_marker = has_marker
        self.has_distractor = has_distractor
        self.action_space = gymnasium.spaces.Box(-1, 1, (2,), np.float32)
        self.observation_space = gymnasium.spaces.Box(0, 255, (SIZE, SIZE, 3), np.uint8)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.door = int(self.np_random.choice(self.doors))
        self._background = _render_background(self.door)
        start_side = int(self.np_random.choice([-1, 1]))
        self.position = self._sample_position(start_side)
        self.goal = self._sample_position(-start_side)
        self._reset_distractor()
        goal_frame = self._render_frame(self.goal)
        self._reset_distractor()  # so that the goal frame does not predict the distractor
        info = {"goal": goal_frame, "position": self.position, "goal_position": self.goal}
        return self._render_frame(self.position), info

    def step(self, action: NDArray[Any]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        axis_moves = np.diag(np.clip(action, -1, 1)) * AGENT_SPEED / SUBSTEP_COUNT
        for _ in range(SUBSTEP_COUNT):
            for move in axis_moves:  # one axis at a time, so that the agent slides along a wall
                if self._is_free(self.position + move):
                    self.position = self.position + move
        self._move_distractor()
        success = bool(np.linalg.norm(self.position - self.goal) <= SUCCESS_RADIUS)
        return self._render_frame(self.position), float(success), success, False, {"position": self.position}

    def _is_free(self, position: Position) -> bool:
        x, y = position
        x_gap = max(WALL_X_RANGE[0] - x, x - WALL_X_RANGE[1], 0)
        y_gap = max(DOOR_HALF_HEIGHT - abs(y - self.door), 0)
        return bool(min(x, y) >= RADIUS and max(x, y) <= SIZE - RADIUS and np.hypot(x_gap, y_gap) >= RADIUS)

    def _sample_position(self, side: int) -> Position:
        """A uniform position in the left (`side` -1) or the right (1) room."""
        offset = self.np_random.uniform(WALL_X_RANGE[1] - SIZE / 2 + RADIUS, SIZE / 2 - RADIUS)
        return np.array([SIZE / 2 + side * offset, self.np_random.uniform(RADIUS, SIZE - RADIUS)])

    def _reset_distractor(self) -> None:
        heading = self.np_random.uniform(0, 2 * np.pi)
        self.distractor_position = self.np_random.uniform(RADIUS, SIZE - RADIUS, 2)
        self._distractor_velocity = DISTRACTOR_SPEED * np.array([np.cos(heading), np.sin(heading)])

    def _move_distractor(self) -> None:
        would_leave = np.abs(self.distractor_position + self._distractor_velocity - SIZE / 2) > SIZE / 2 - RADIUS
        self._distractor_velocity[would_leave] *= -1
        self.distractor_position = self.distractor_position + self._distractor_velocity

    def _render_frame(self, agent_position: Position) -> NDArray[np.uint8]:
        image = self._background.copy()
        if self.has_marker:
            _draw_disc(image, self.goal, MARKER_COLOR)
        if self.has_distractor:
            _draw_disc(image, self.distractor_position, DISTRACTOR_COLOR)
        _draw_disc(image, agent_position, AGENT_COLOR)
        if self.noise_std:
            image += self.np_random.normal(0, self.noise_std, image.shape)
        frame = image.round().clip(0, 255).astype(np.uint8)
        if self.jpeg_quality is None:
            return frame
        buffer = io.BytesIO()
        Image.fromarray(frame).save(buffer, "JPEG", quality=self.jpeg_quality)
        return np.array(Image.open(buffer))


def _render_background(door: int) -> NDArray[np.float64]:
    """The floor and the wall, [height, width, 3]. A pixel's color is the mean over its area."""
    wall_columns = np.minimum(PIXEL_CENTERS - WALL_X_RANGE[0], WALL_X_RANGE[1] - PIXEL_CENTERS) + 0.5
    wall_rows = np.abs(PIXEL_CENTERS - door) - DOOR_HALF_HEIGHT + 0.5
    coverage = np.outer(wall_rows.clip(0, 1), wall_columns.clip(0, 1))
    return FLOOR_COLOR + coverage[..., None] * np.subtract(WALL_COLOR, FLOOR_COLOR)


def _draw_disc(image: NDArray[np.float64], center: Position, color: tuple[int, int, int]) -> None:
    distances = np.hypot(PIXEL_CENTERS - center[0], PIXEL_CENTERS[:, None] - center[1])
    image += (RADIUS + 0.5 - distances).clip(0, 1)[..., None] * (color - image)
