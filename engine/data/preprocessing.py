"""Preprocessing between a dataset's own frames and actions and those of the model. It needs no torch."""

from functools import lru_cache
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, model_validator

from engine.action_space import ActionSpace
from engine.data.episodes import MAX_SIDE
from engine.errors import InputError
from engine.schema import DEFAULT_IMAGE_SIZE, Schema

MAX_RANGE_RATIO = 20  # between a frame's largest value and the dataset's; catches 0..1 given for 0..255

type FloatArray = NDArray[np.float32]
# unmix: resize, then separate the moving color (channel 0) from the static ones
# resize: resize, then center and scale
# native: scale only
type PreprocessingMode = Literal["unmix", "resize", "native"]


class Preprocessor(Schema):
    """Fitted to a dataset once, and stored as `intake` in the checkpoint. The field names are stored keys."""

    mode: PreprocessingMode = "unmix"
    image_size: int = Field(DEFAULT_IMAGE_SIZE, ge=1, le=MAX_SIDE)  # of the output; unused in native mode
    height: int = Field(ge=1, le=MAX_SIDE)  # of the recorded frames
    width: int = Field(ge=1, le=MAX_SIDE)
    brightest: float  # the largest recorded magnitude
    background: tuple[float, ...]  # the color that maps to 0
    planes: tuple[tuple[float, ...], ...]  # the matrix [output channels, input channels]
    contrast: float = 0  # the agent's value in channel 0, if that also shows the walls (gray frames); otherwise 0
    noise_floor: float = Field(0, ge=0, lt=1)  # the soft threshold of the unmixed channels
    action_scale: tuple[float, ...]  # the change of the environment's action for a model action of 1
    action_offset: tuple[float, ...] | None = None  # the neutral action; None is zero
    action_bounds: ActionSpace | None = None  # the range of the recorded actions that had an effect
    action_space: ActionSpace | None = None  # the environment's bounds, if the dataset records them
    dataset_fingerprint: str | None = None  # of the dataset that it was fitted to; None in format 1

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if {len(row) for row in self.planes} != {len(self.background)}:
            raise ValueError(f"each row of planes must have {len(self.background)} values, as background has")
        action_fields = (self.action_offset, self.action_bounds.low if self.action_bounds else None)
        if any(values is not None and len(values) != self.action_size for values in action_fields):
            raise ValueError(f"action_offset and action_bounds must have the size of action_scale, {self.action_size}")
        return self

    @property
    def action_size(self) -> int:
        return len(self.action_scale)

    @property
    def channel_count(self) -> int:
        """Of one processed frame. Background subtraction adds a channel."""
        return len(self.planes) + (1 if self.contrast else 0)

    @property
    def output_shape(self) -> tuple[int, int, int]:
        """Channels, height and width of a processed frame of the recorded size."""
        if self.mode == "native":
            return self.channel_count, self.height, self.width
        return self.channel_count, self.image_size, self.image_size

    def process_frames(self, frames: ArrayLike, reference_frames: ArrayLike | None = None) -> FloatArray:
        """Observations [n, channels, height, width] for `frames` [n, ...], with channels first, last or absent.

        `reference_frames` [n, k, ...] show each frame's layout with the agent at k other positions. They are read only
        if color does not separate the agent from the walls (`contrast` is not 0).
        """
        images = self.transform_frames(self._validate_frames(np.asarray(frames)))
        if not self.contrast:
            return self.suppress_noise(images)
        reference_images = images[:, None]
        if reference_frames is not None:
            references = np.asarray(reference_frames)
            flat_references = self._validate_frames(references.reshape(-1, *references.shape[2:]))
            reference_images = self.transform_frames(flat_references).reshape(len(images), -1, *images.shape[1:])
        return self.suppress_noise(self.split_foreground(images, self.estimate_background(reference_images)))

    def transform_frames(self, frames: NDArray[Any]) -> FloatArray:
        """The linear stage: `frames` [n, height, width, channels], resized and mapped to the output colors."""
        scale = self.planes[0][0]
        is_scaling = not any(self.background) and np.array_equal(self.planes, scale * np.eye(len(self.background)))
        if self.mode == "native" and is_scaling:  # one pass over a large frame, which keeps its layout in memory
            return np.multiply(frames, np.float32(scale), dtype=np.float32).transpose(0, 3, 1, 2)
        height, width = frames.shape[1:3] if self.mode == "native" else self.output_shape[1:]
        return self.transform_colors(resize_frames(frames, height, width))

    def transform_colors(self, images: FloatArray) -> FloatArray:
        """`images` [n, input channels, height, width] as [n, output channels, height, width]."""
        colors = images.reshape(*images.shape[:2], -1) - np.array(self.background, np.float32)[:, None]
        return (np.array(self.planes, np.float32) @ colors).reshape(len(images), -1, *images.shape[2:])

    def estimate_background(self, images: FloatArray) -> FloatArray:
        """For each pixel, the value among `images` [..., k, channels, height, width] that least resembles the agent."""
        indices = (images[..., :1, :, :] * self.contrast).argmin(-4, keepdims=True)
        return np.take_along_axis(images, indices, -4).squeeze(-4)

    def split_foreground(self, images: FloatArray, background: FloatArray) -> FloatArray:
        """A foreground channel, followed by the channels of `background`."""
        foreground = (images - background)[..., :1, :, :] / self.contrast
        return np.concatenate([foreground, np.broadcast_to(background, images.shape)], -3)

    def suppress_noise(self, images: FloatArray) -> FloatArray:
        """Soft thresholding at `noise_floor`, rescaled so that 1 stays 1."""
        if not self.noise_floor:
            return images
        return (images - images.clip(-self.noise_floor, self.noise_floor)) / (1 - self.noise_floor)

    def to_env_actions(self, model_actions: ArrayLike) -> FloatArray:
        """`model_actions` [n, action_size] in the environment's units, within the recorded bounds."""
        actions = np.asarray(model_actions) * self.action_scale + (self.action_offset or 0.0)
        return self._clip_to_bounds(actions).astype(np.float32)

    def to_model_actions(self, env_actions: ArrayLike) -> FloatArray:
        """The inverse of `to_env_actions`. An action beyond the bounds counts as clipped to them."""
        actions = self._clip_to_bounds(np.asarray(env_actions, np.float64))
        return ((actions - (self.action_offset or 0.0)) / self.action_scale).astype(np.float32)

    def _clip_to_bounds(self, actions: NDArray[np.float64]) -> NDArray[np.float64]:
        bounds = self.action_bounds
        return actions if bounds is None else actions.clip(bounds.low, bounds.high)

    def _validate_frames(self, frames: NDArray[Any]) -> NDArray[Any]:
        """`frames` as [n, height, width, channels], if their shape and range fit the dataset's."""
        layouts = [frames[..., None]] if frames.ndim == 3 else []
        if frames.ndim == 4:
            layouts = [frames, np.moveaxis(frames, 1, -1)]
        matches = [layout for layout in layouts if self._accepts_shape(*layout.shape[1:])]
        if not matches:
            expected = [self.height, self.width, len(self.background)]
            suffix = " or larger" if self.mode == "native" else ""
            raise InputError(f"this model takes frames of shape {expected}{suffix}, not {list(frames.shape[1:])}")
        if frames.dtype.kind not in "buif":
            raise InputError(f"frames must be numeric, not {frames.dtype}")
        magnitudes = compute_magnitudes(frames)
        if not np.isfinite(magnitudes).all():
            raise InputError("the frame holds NaN or infinity")
        for magnitude in magnitudes[magnitudes > 0]:
            if not self.brightest / MAX_RANGE_RATIO <= magnitude <= self.brightest * MAX_RANGE_RATIO:
                raise InputError(
                    f"this model was trained on pixel values up to {self.brightest:g}, "
                    f"but the frame's maximum is {magnitude:g}"
                )
        return matches[0]

    def _accepts_shape(self, height: int, width: int, channels: int) -> bool:
        if channels != len(self.background):
            return False
        if self.mode == "native":
            return height >= self.height and width >= self.width
        return (height, width) == (self.height, self.width)


def compute_magnitudes(frames: NDArray[Any]) -> NDArray[np.float64]:
    """The largest absolute value [n] in each of `frames` [n, ...]. It is NaN if the frame holds one."""
    axes = tuple(range(1, frames.ndim))
    maxima = frames.max(axes).astype(np.float64)
    return maxima if frames.dtype.kind == "u" else np.maximum(maxima, -frames.min(axes).astype(np.float64))


def resize_frames(frames: NDArray[Any], height: int, width: int) -> FloatArray:
    """`frames` [n, H, W, channels] as [n, channels, height, width], by antialiased bilinear interpolation.

    Each frame has its own matrix products, so its result does not depend on the batch.
    """
    count, input_height, input_width, channels = frames.shape
    if (input_height, input_width) == (height, width):
        return np.ascontiguousarray(np.moveaxis(frames, 3, 1), np.float32)
    rows = _make_filter(input_height, height) @ frames.reshape(count, input_height, -1).astype(np.float32)
    columns = np.moveaxis(rows.reshape(count, height, input_width, channels), 3, 1).reshape(count, -1, input_width)
    return (columns @ _make_filter(input_width, width).T).reshape(count, channels, height, width)


@lru_cache
def _make_filter(input_size: int, output_size: int) -> FloatArray:
    """A triangle filter [output_size, input_size], as wide as the larger pixel so that motion stays smooth."""
    offsets = (np.arange(input_size) + 0.5) / input_size - (np.arange(output_size)[:, None] + 0.5) / output_size
    weights = np.maximum(0, 1 - np.abs(offsets) * min(input_size, output_size))
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)
