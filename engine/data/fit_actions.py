"""The normalization of actions, from the data: their effective bounds, their neutral value and their scale."""

import math
from typing import NamedTuple

import numpy as np

from engine.action_space import ActionSpace
from engine.data.motion import Matrix, fit_linear, select_complete_rows, shift_rows
from engine.data.sample import DatasetSample

MAX_SCALE_ROWS = 200_000
MAX_LINEAR_ERROR = 0.2  # the relative error up to which motion counts as linear in the actions
ZERO_TOLERANCE = 0.05  # of the action range: a neutral action this close to 0 is 0
ROUNDING_TOLERANCE = 0.01


class ActionNormalization(NamedTuple):
    """An environment's action is `offset + scale * model action`, clipped to `bounds`."""

    offset: tuple[float, ...]
    scale: tuple[float, ...]
    bounds: ActionSpace


def fit_action_normalization(sample: DatasetSample) -> ActionNormalization:
    """Fit to the dataset's actions, and to the motion that they cause in `sample`."""
    dataset = sample.dataset
    low = np.nanmin(dataset.actions, 0).astype(np.float64)
    high = np.nanmax(dataset.actions, 0).astype(np.float64)
    if dataset.action_space is not None:
        low, high = np.clip([low, high], dataset.action_space.low, dataset.action_space.high)
    offset = _estimate_neutral_action(sample, low, high)
    if dataset.action_space is None:
        limits = _estimate_saturation(sample, offset, np.maximum(high - offset, offset - low))
        low, high = np.clip([low, high], offset - limits, offset + limits)
    low, high = _round_inward(low, high)

    actions = dataset.actions[~np.isnan(dataset.actions[:, 0])]
    deviations = np.abs(actions[:: len(actions) // MAX_SCALE_ROWS + 1].clip(low, high) - offset)
    # Planners keep actions of size 2 in the unit disc, and others in the box [-1, 1], which should span the range.
    quantile = 0.95 if len(offset) == 2 else 0.995
    scale = np.array([np.quantile(values[values > 0], quantile) if values.any() else 1 for values in deviations.T])
    if len(offset) == 2:  # the disc must fit within asymmetric bounds, or clipping would resemble a collision
        margin = np.minimum(high - offset, offset - low)
        scale = np.where(margin > 0.25 * scale, np.minimum(scale, margin), scale)
    bounds = ActionSpace(low=low.tolist(), high=high.tolist())
    return ActionNormalization(tuple(offset.tolist()), tuple(scale.tolist()), bounds)


def _estimate_neutral_action(sample: DatasetSample, low: Matrix, high: Matrix) -> Matrix:
    """The action that causes no motion. If the motion does not reveal it: 0 if that is interior, else the midpoint."""
    ranges = high - low
    default = np.where((low < 0) & (high > 0), 0, _round_values((low + high) / 2, ROUNDING_TOLERANCE * ranges))
    motion = sample.motion
    previous = shift_rows(motion.displacements, -1)
    rows = select_complete_rows(motion.displacements, sample.actions.clip(low, high) - default, previous)
    if rows is None or len(default) > 2 or not motion.has_static_background:
        return default
    displacements, actions, previous = rows
    fit = fit_linear(displacements, actions)
    if fit.error > MAX_LINEAR_ERROR:  # with momentum, the action explains only the change of the displacement
        fit = fit_linear(displacements, actions, previous)
        if fit.error > min(MAX_LINEAR_ERROR, 0.5 * fit_linear(displacements, previous).error):
            return default
    estimate = default + ranges * np.linalg.lstsq((ranges[:, None] * fit.coefficients[0]).T, -fit.intercept, 0.05)[0]
    is_zero = (np.abs(estimate) <= ZERO_TOLERANCE * ranges) & (low <= 0) & (high >= 0)
    return np.where(is_zero, 0, _round_values(estimate, ROUNDING_TOLERANCE * ranges)).clip(low, high)


def _estimate_saturation(sample: DatasetSample, offset: Matrix, max_limits: Matrix) -> Matrix:
    """For each axis, the distance from `offset` at which the environment clips actions; infinity if it does not."""
    no_limits = np.full(len(offset), np.inf)
    rows = select_complete_rows(sample.motion.displacements, sample.actions - offset)
    if rows is None or len(offset) > 2 or not sample.motion.has_static_background:
        return no_limits
    displacements, actions = rows
    unclipped = fit_linear(displacements, actions)
    if not 0.002 < unclipped.error < 0.5:
        return no_limits

    def compute_error(limits: Matrix) -> float:
        return fit_linear(displacements, actions.clip(-limits, limits)).absolute_error

    limits = max_limits
    for factors in (np.geomspace(1, 0.05, 16), np.geomspace(1.3, 0.7, 16)):
        for is_axis in np.eye(len(offset), dtype=bool):
            limits = min((np.where(is_axis, factor * limits, limits) for factor in factors), key=compute_error)
    if compute_error(limits) > 0.7 * unclipped.absolute_error:
        return no_limits
    # An environment that limits the norm preserves the direction, which clipping each axis would change.
    norms = np.linalg.norm(actions / (limits + 1e-12), axis=1, keepdims=True)
    norm_error = min(fit_linear(displacements, actions / norms.clip(min=radius)).absolute_error for radius in (1, 1.2))
    return no_limits if norm_error < 0.9 * compute_error(limits) else _round_values(limits, 0.04 * limits)


def _round_values(values: Matrix, tolerances: Matrix) -> Matrix:
    """For each of `values`, the number with the fewest digits within its tolerance."""
    rounded = values.copy()
    for index in np.flatnonzero(tolerances > 0):
        digit_count = -math.ceil(math.log10(tolerances[index])) - 1
        while abs(round(values[index], digit_count) - values[index]) > tolerances[index]:
            digit_count += 1
        rounded[index] = round(values[index], digit_count)
    return rounded


def _round_inward(low: Matrix, high: Matrix) -> tuple[Matrix, Matrix]:
    """The bounds as float32 values inside them, so that an action stays inside after its conversion to float32."""
    low32 = low.astype(np.float32)
    high32 = high.astype(np.float32)
    low32 = np.where(low32 < low, np.nextafter(low32, high32), low32)
    high32 = np.where(high32 > high, np.nextafter(high32, low32), high32)
    return low32.astype(np.float64), high32.astype(np.float64)
