"""Recognize images among observations, and convert them to one layout."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

MIN_IMAGE_SIDE = 8
MAX_CHANNELS = 16


def to_array(value: Any) -> NDArray[Any]:
    """Convert an array-like value, or a torch tensor on any device, to NumPy."""
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def to_frame(value: Any) -> NDArray[Any] | None:
    """A copy of `value` as [height, width, channels] in its own dtype, or `None` if it is not an image.

    Accepts gray, channels-first and channels-last images. Of a stack of color frames it takes the last.
    """
    try:
        array = to_array(value)
    except ValueError:  # a ragged sequence
        return None
    if array.dtype.kind not in "buif" or array.size == 0:
        return None
    if array.ndim == 4:
        array = array[-1]
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim != 3:
        return None
    if array.shape[0] < array.shape[2]:
        array = np.moveaxis(array, 0, -1)
    if min(array.shape[:2]) < MIN_IMAGE_SIDE or array.shape[2] > MAX_CHANNELS:
        return None
    return np.array(array, order="C")


def estimate_value_range(frame: NDArray[Any]) -> tuple[float, float]:
    """The values that display as black and white: the narrowest usual range that contains `frame`."""
    if frame.dtype == np.uint8:
        return 0.0, 255.0
    minimum = float(frame.min())
    maximum = float(frame.max())
    for low, high in ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0)):
        if low <= minimum and maximum <= high:
            return low, high
    return min(minimum, 0.0), max(maximum, 1.0)


def convert_to_rgb(frames: NDArray[Any], value_range: tuple[float, float]) -> NDArray[np.uint8]:
    """Convert frames [..., channels] to RGB uint8 [..., 3] for display."""
    if frames.dtype != np.uint8:
        low, high = value_range
        frames = np.rint(np.clip((frames.astype(np.float32) - low) / (high - low), 0, 1) * 255).astype(np.uint8)
    channel_indices = np.minimum(np.arange(3), frames.shape[-1] - 1)
    return np.ascontiguousarray(frames[..., channel_indices])


def downsample_by_two(image: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Average each 2×2 block of `image` [2 * height, 2 * width, channels]."""
    row_sums = image[0::2].astype(np.uint16) + image[1::2]
    return ((row_sums[:, 0::2] + row_sums[:, 1::2] + 2) >> 2).astype(np.uint8)
