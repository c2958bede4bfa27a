"""Fitting a preprocessor to a sample of a dataset, from frames and actions alone."""

import numpy as np
from numpy.typing import NDArray

from engine.data.fit_actions import fit_action_normalization
from engine.data.preprocessing import FloatArray, PreprocessingMode, Preprocessor
from engine.data.sample import DatasetSample
from engine.errors import InputError
from engine.schema import DEFAULT_IMAGE_SIZE

COLOR_SAMPLE_SIZE = 2000  # transitions that the color transform is fitted to
MAX_NOISE_AMPLITUDE = 0.2  # of a color direction that holds only noise, relative to the moving object
MIN_NOISE_FLOOR = 0.02  # below this, the frames count as clean
MAX_NOISE_FLOOR = 0.3
PEER_COUNT = 64  # segments that are searched for one with the same layout


def fit_preprocessor(
    sample: DatasetSample, mode: PreprocessingMode, image_size: int = DEFAULT_IMAGE_SIZE
) -> Preprocessor:
    """The preprocessor of the given `mode` for the dataset that `sample` comes from."""
    height, width, channels = sample.dataset.frame_shape
    indices = np.random.default_rng(0).permutation(sample.transition_indices)[:COLOR_SAMPLE_SIZE]
    background = np.median(sample.thumbnails[indices[:200]], (0, 2, 3))
    centered = sample.thumbnails[indices] - background[:, None, None]
    if mode == "unmix":
        changes = sample.thumbnails[indices + 1] - sample.thumbnails[indices]
        if not changes.any():
            raise InputError(f"{sample.dataset.path}: nothing moves from one frame to the next")
        color_matrix = _fit_unmixing_matrix(centered, changes)
    elif mode == "resize":
        color_matrix = np.eye(channels) / (np.quantile(np.abs(centered).max((1, 2, 3)), 0.9) or 1)
    else:
        background = np.zeros(channels)
        is_8_bit = sample.dtype == np.uint8 and sample.max_magnitude > 16  # smaller values are masks or labels
        color_matrix = np.eye(channels) / (255 if is_8_bit else sample.max_magnitude or 1)

    normalization = fit_action_normalization(sample)
    preprocessor = Preprocessor(
        mode=mode,
        image_size=image_size,
        height=height,
        width=width,
        brightest=sample.max_magnitude,
        background=background.tolist(),
        planes=color_matrix.tolist(),
        action_scale=normalization.scale,
        action_offset=normalization.offset,
        action_bounds=normalization.bounds,
        action_space=sample.dataset.action_space,
    )
    if mode != "unmix":
        return preprocessor
    images = preprocessor.transform_colors(sample.thumbnails)
    segments = np.split(images, sample.segment_lengths.cumsum()[:-1])
    contrast = _estimate_contrast(segments)
    return preprocessor.copy_with(contrast=contrast, noise_floor=_estimate_noise_floor(images, indices, contrast))


def subtract_backgrounds(preprocessor: Preprocessor, segments: list[FloatArray]) -> list[FloatArray]:
    """Each of `segments` [frames, channels, size, size], split into its foreground and its layout's background."""
    backgrounds = np.stack([preprocessor.estimate_background(segment) for segment in segments])
    peer_indices = np.arange(0, len(segments), len(segments) // PEER_COUNT + 1)
    peers = backgrounds[peer_indices]
    results = []
    for index, (segment, background) in enumerate(zip(segments, backgrounds, strict=True)):
        # An agent that barely moved is part of its own background. A peer with the same layout shows the floor there.
        excess = np.maximum((peers - background)[:, 0] * preprocessor.contrast, 0).sum((1, 2))
        excess[peer_indices == index] = np.inf
        shared_background = preprocessor.estimate_background(np.stack([background, peers[excess.argmin()]]))
        results.append(preprocessor.split_foreground(segment, shared_background))
    return results


def _fit_unmixing_matrix(images: FloatArray, changes: FloatArray) -> NDArray[np.float64]:
    """A matrix [output channels, channels] that orders colors from moving to static, each with a peak of 1.

    Its rows are the generalized eigenvectors of the covariances of `changes` and `images`. The agent covers a tiny
    fraction of a frame, so a model of the raw colors would spend its latent on the walls.
    """
    count, channels = images.shape[:2]
    colors = np.moveaxis(images, 1, 0).reshape(channels, count, -1).astype(np.float64)
    color_changes = np.moveaxis(changes, 1, 0).reshape(channels, -1).astype(np.float64)
    flat_colors = colors.reshape(channels, -1)
    powers, directions = np.linalg.eigh(flat_colors @ flat_colors.T)

    # Whitening would amplify a direction that holds only noise or JPEG artifacts: one that is weak and never static.
    amplitude = np.quantile(np.linalg.norm(np.diff(colors, axis=1, append=colors[:, :1]), axis=0).max(1), 0.9)
    direction_peaks = np.quantile(np.abs(directions.T @ flat_colors).reshape(channels, count, -1).max(2), 0.9, 1)
    is_static = np.square(directions.T @ color_changes).sum(1) < 0.1 * powers
    is_used = (powers > 1e-4 * powers.max()) & (is_static | (direction_peaks > MAX_NOISE_AMPLITUDE * amplitude))
    is_used[-1] = True
    whitening = directions[:, is_used].T / np.sqrt(powers[is_used])[:, None]

    change_norms = np.linalg.norm(color_changes, axis=0)
    large_changes = color_changes[:, change_norms > 0.3 * np.quantile(change_norms.reshape(count, -1).max(1), 0.9)]
    rotation = np.linalg.eigh(whitening @ (large_changes @ large_changes.T) @ whitening.T).eigenvectors
    matrix = rotation.T[::-1] @ whitening
    unmixed = (matrix @ flat_colors).reshape(len(matrix), count, -1)
    highs = np.quantile(unmixed.max(2), 0.9, 1)
    lows = np.quantile(unmixed.min(2), 0.1, 1)
    peaks = np.where(highs > -lows, highs, lows)
    strengths = np.abs(peaks) / np.linalg.norm(matrix, axis=1)
    is_kept = strengths > 0.05 * strengths.max()
    return matrix[is_kept] / peaks[is_kept, None]


def _estimate_contrast(segments: list[FloatArray]) -> float:
    """The agent's value in channel 0 if static objects show in that channel too; otherwise 0."""
    highs = np.stack([segment[:, 0].max(0).ravel() for segment in segments])
    lows = np.stack([segment[:, 0].min(0).ravel() for segment in segments])
    crossed_pixels = (highs - lows).argmax(1)[:, None]  # these have shown both the agent and the floor, which is 0
    contrast = float(np.median(np.take_along_axis(highs + lows, crossed_pixels, 1)))
    static_level = np.median(np.quantile(np.minimum(abs(highs), abs(lows)), 0.985, 1))
    return 0.0 if static_level < 0.25 * abs(contrast) else contrast


def _estimate_noise_floor(images: FloatArray, transition_indices: NDArray[np.int64], contrast: float) -> float:
    """The level that noise in the agent's channel rarely exceeds."""
    if contrast:  # the agent changes few pixels, so a high quantile of the change is noise
        changes = np.abs(images[transition_indices + 1, 0] - images[transition_indices, 0]) / abs(contrast)
        level = 2 * np.median(np.quantile(changes, 0.8, axis=(1, 2)))
    else:  # the agent is positive, so negative values that do not persist are noise
        changes = images[transition_indices + 1, 0].clip(max=0) - images[transition_indices, 0].clip(max=0)
        level = np.median(np.abs(changes).max((1, 2)))
    return min(float(level), MAX_NOISE_FLOOR) if level > MIN_NOISE_FLOOR else 0.0
