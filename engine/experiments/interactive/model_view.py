"""What a model receives and what it computes at one step: its two images, and its predicted and actual latents."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from engine.models.keypoint.model import FREE_SPACE, POSITION, VELOCITY, KeypointModel
from engine.planning.mpc import MPCController
from engine.tensors import to_array
from engine.world.geometry import Array


@dataclass(frozen=True, eq=False)
class KeypointState:
    """The part of a keypoint model's latent that actions change, with the context that it lies in."""

    position: Array  # [2], in the model's pixels
    velocity: Array  # [2], in those pixels per step
    image_position: Array  # [2], as fractions of the image, with y up
    free_space: Array  # [rows, columns], row 0 at the bottom


@dataclass(frozen=True, eq=False)
class LatentSnapshot:
    """One latent. `values` is a map [channels, rows, columns] with row 0 at the bottom, or else a vector."""

    values: Array
    keypoint: KeypointState | None = None

    @property
    def is_map(self) -> bool:
        """Whether the latent's cells have positions in the image."""
        return self.values.ndim == 3


@dataclass(frozen=True, eq=False)
class ModelView:
    """The images are RGB [height, width, 3], with row 0 at the top."""

    architecture: str
    observation: NDArray[np.uint8]
    goal_image: NDArray[np.uint8]
    predicted: LatentSnapshot | None  # from the previous latent and the action; None before the first step
    actual: LatentSnapshot  # of `observation`
    goal: LatentSnapshot


def capture_latent(controller: MPCController, latents: Tensor, is_y_up: bool) -> LatentSnapshot:
    """The first of `latents` [batch, *latent]. `is_y_up` if row 0 of the model's input is the image's bottom row."""
    values = to_array(latents[0])
    rows = slice(None, None, 1 if is_y_up else -1)
    if values.ndim == 3:
        return LatentSnapshot(values[:, rows])
    if not isinstance(controller.model, KeypointModel):
        return LatentSnapshot(values.ravel())
    x, y = to_array(controller.model.get_image_positions(latents[0]))
    free_space = to_array(controller.view.scene[0, FREE_SPACE][0])[rows]
    image_position = np.array([x, y if is_y_up else 1 - y])
    return LatentSnapshot(values, KeypointState(values[POSITION], values[VELOCITY], image_position, free_space))
