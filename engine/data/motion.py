"""Label-free estimates of motion from frame differences, and robust regressions of that motion."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.data.preprocessing import FloatArray

NOISE_THRESHOLD_SIGMAS = 4
MAX_LOCAL_FRACTION = 0.25  # of the pixels that change in a transition, where the background counts as static
MIN_REGRESSION_ROWS = 100
INLIER_FRACTION = 0.75  # the others may be collisions

type Matrix = NDArray[np.float64]


@dataclass(frozen=True)
class Motion:
    """Row i describes the transition from frame i, and is NaN where there is none. Lengths are in frame widths."""

    displacements: Matrix  # [n, 2]: the first moment of the signed difference, or displacement × the object's mass
    positions: Matrix  # [n, 2]: the centroid of the absolute difference; NaN if nothing changed
    extents: Matrix  # [n]: twice its RMS radius, which is the distance that a small object jumped
    magnitudes: Matrix  # [n]: its sum
    noise_std: float  # of a pixel's difference, in the units of the frames
    has_static_background: bool


class LinearFit(NamedTuple):
    """A robust affine regression."""

    coefficients: list[Matrix]  # [regressor size, target size] for each regressor
    intercept: Matrix
    error: float  # the trimmed mean squared residual, relative to that of the intercept alone
    absolute_error: float  # the mean absolute residual


def estimate_motion(images: FloatArray, transition_indices: NDArray[np.int64]) -> Motion:
    """The motion in `images` [n, channels, size, size], from the frames at `transition_indices` to their successors."""
    count, channels, size, _ = images.shape
    unit = float(np.abs(images).max()) or 1.0
    color_changes = (images[transition_indices + 1] - images[transition_indices]).reshape(-1, channels, size * size)
    color_changes /= unit
    covariance = (color_changes @ color_changes.mT).sum(0, dtype=np.float64)
    changes = np.linalg.eigh(covariance).eigenvectors[:, -1].astype(np.float32) @ color_changes

    subset = np.abs(changes[:: len(changes) // 500 + 1])
    noise_std = float(np.median(subset)) / 0.6745
    peak = float(np.quantile(subset.max(1), 0.9))
    changed_fraction = float((subset > 0.2 * peak).mean())
    changes[np.abs(changes) <= max(NOISE_THRESHOLD_SIGMAS * noise_std, 0.02 * peak)] = 0

    coordinates = (np.indices((size, size)).reshape(2, -1).T + 0.5) / size
    weights = np.abs(changes)
    magnitudes = weights.sum(1, dtype=np.float64)
    with np.errstate(invalid="ignore"):
        positions = weights @ coordinates / magnitudes[:, None]
        variances = weights @ np.square(coordinates).sum(1) / magnitudes - np.square(positions).sum(1)
    # Centered on the change, so that a change of brightness has no moment.
    displacements = changes @ coordinates - changes.sum(1, keepdims=True) * np.nan_to_num(positions)

    def scatter_rows(values: Matrix) -> Matrix:
        rows = np.full((count, *values.shape[1:]), np.nan)
        rows[transition_indices] = values
        return rows

    return Motion(
        displacements=scatter_rows(displacements),
        positions=scatter_rows(positions),
        extents=scatter_rows(2 * np.sqrt(variances.clip(min=0))),
        magnitudes=scatter_rows(magnitudes),
        noise_std=noise_std * unit,
        has_static_background=changed_fraction < MAX_LOCAL_FRACTION and 2 * NOISE_THRESHOLD_SIGMAS * noise_std < peak,
    )


def shift_rows(values: NDArray[np.floating], lag: int) -> Matrix:
    """Row i of the result is row i + `lag` of `values`, or NaN if a NaN row, which ends a segment, lies on the way."""
    shifted = values.astype(np.float64)
    step = 1 if lag > 0 else -1
    for _ in range(abs(lag)):
        shifted = np.where(np.isnan(values), np.nan, np.roll(shifted, -step, 0))
    return shifted


def select_complete_rows(*arrays: NDArray[np.floating]) -> list[Matrix] | None:
    """`arrays` [n, size] without the rows where any is NaN, or None if too few remain for a regression."""
    is_complete = ~np.isnan(np.hstack(arrays)).any(1)
    if is_complete.sum() < max(MIN_REGRESSION_ROWS, 10 * sum(array.shape[1] for array in arrays)):
        return None
    return [array[is_complete].astype(np.float64) for array in arrays]


def fit_linear(targets: Matrix, *regressors: Matrix) -> LinearFit:
    """Regress `targets` [n, size] on `regressors` by iteratively reweighted least squares.

    The loss is L1 at first and then Cauchy. Each axis has its own weights, since a collision may block only one.
    """
    features = np.hstack(regressors)
    mean = features.mean(0)
    std = np.where(np.ptp(features, axis=0) > 0, features.std(0), 1)
    design = np.hstack([(features - mean) / std, np.ones((len(targets), 1))])
    ridge = 1e-6 * np.eye(design.shape[1])
    deviations = np.abs(targets - np.median(targets, 0))
    min_residual = 0.03 * deviations.mean() + 1e-12
    weights = np.ones(targets.shape)
    for exponent in (0.5, 0.5, 0.5, 1, 1, 1, 1, 1):
        weighted = design.T * (weights / weights.mean()).T[:, None]  # [size, features, n]
        solution = np.linalg.solve(weighted @ design + ridge, weighted @ targets.T[..., None])[..., 0].T
        residuals = np.abs(design @ solution - targets)
        weights = (np.square(residuals) + max(min_residual, residuals.mean() / 2) ** 2) ** -exponent
    slopes = solution[:-1] / std[:, None]
    baseline = _compute_trimmed_error(deviations)
    return LinearFit(
        coefficients=np.split(slopes, np.cumsum([regressor.shape[1] for regressor in regressors])[:-1]),
        intercept=solution[-1] - mean @ slopes,
        error=_compute_trimmed_error(residuals) / baseline if baseline else 1.0,
        absolute_error=float(residuals.mean()),
    )


def _compute_trimmed_error(residuals: Matrix) -> float:
    return float(np.square(np.sort(residuals, 0)[: round(INLIER_FRACTION * len(residuals))]).mean())
