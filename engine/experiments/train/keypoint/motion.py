"""Fitting the free-motion model to keypoint tracks, robustly against collisions and detector noise."""

import math

import torch
from torch import Tensor

from engine.models.keypoint.motion import FreeMotion

WINDOW_STEPS = 8
MAX_WINDOWS = 3000
MOMENTUM_GRID = (0.0, 0.15, 0.3, 0.45, 0.6, 0.7, 0.78, 0.85, 0.9, 0.93, 0.96, 0.98, 0.99, 1.0)
GAIN_GRID = (0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1.0)
FREE_STEP_FRACTION = 0.6  # of the steps, which the fit of the filter takes to be free of collisions
INLIER_FRACTION = 0.25  # of the windows, which the trimmed regression takes to be free of collisions


def fit_free_motion(motion: FreeMotion, positions: Tensor, actions: Tensor, step_mask: Tensor) -> None:
    """Fit `motion` to `positions` [n, steps + 1, 2], `actions` [n, steps, action_size] and `step_mask` [n, steps].

    A one-step regression confuses detector noise with momentum. So each momentum of a grid is fitted to windows
    of several steps, each with its own free start and starting velocity, by least trimmed squares.
    """
    motion.speed.copy_(positions.diff(dim=1).norm(dim=-1)[step_mask].quantile(0.9).clamp(min=1e-3))
    window_positions, window_actions = get_moving_windows(positions, actions, step_mask)
    fits = [_fit_windows(window_positions, window_actions, momentum) for momentum in MOMENTUM_GRID]
    errors = [error for error, _ in fits]
    # A positive momentum has one more free parameter in each window, so it must win by a margin.
    best_index = 0 if errors[0] < 1.15 * min(errors) else errors.index(min(errors))
    coefficients = fits[best_index][1]
    action_size = actions.shape[-1]
    motion.momentum.fill_(MOMENTUM_GRID[best_index])
    motion.action_to_move.copy_(coefficients[:action_size])
    motion.action_to_velocity.copy_(coefficients[action_size:-1])
    motion.drift.copy_(coefficients[-1])
    _fit_filter(motion, positions, actions, step_mask)


def get_moving_windows(positions: Tensor, actions: Tensor, step_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Positions [m, steps + 1, 2] and actions [m, steps, action_size] of the faster half of all windows.

    An agent that is stuck in a corner fits any dynamics, so slow windows are left out.
    """
    step_count = min(WINDOW_STEPS, int(step_mask.sum(1).median()))
    is_complete = step_mask.unfold(1, step_count, 1).all(-1)
    window_positions = positions.unfold(1, step_count + 1, 1)[is_complete].mT
    window_actions = actions.unfold(1, step_count, 1)[is_complete].mT
    path_lengths = window_positions.diff(dim=1).norm(dim=-1).median(1).values
    indices = (path_lengths >= path_lengths.median()).nonzero()[:, 0]
    indices = indices[:: -(-len(indices) // MAX_WINDOWS)]
    return window_positions[indices], window_actions[indices]


def solve_trimmed(features: Tensor, targets: Tensor, inlier_fraction: float) -> tuple[Tensor, Tensor]:
    """Regress `targets` [m, rows, 2] on `features` [m, rows, k] over the best-fitting `inlier_fraction` of m.

    Returns the coefficients [k, 2] and the sum of squared residuals [m].
    """
    grams, moments = features.mT @ features, features.mT @ targets
    ridge = 1e-6 * torch.eye(features.shape[-1], dtype=features.dtype)
    inliers = torch.arange(len(features))
    for fraction in torch.linspace(0.8, inlier_fraction, 4).tolist() + [inlier_fraction] * 4:
        coefficients = torch.linalg.solve(grams[inliers].mean(0) + ridge, moments[inliers].mean(0))
        residuals = (features @ coefficients - targets).square().sum((1, 2))
        inliers = residuals.topk(max(1, round(fraction * len(features))), largest=False).indices
    return coefficients, residuals


def _fit_windows(positions: Tensor, actions: Tensor, momentum: float) -> tuple[float, Tensor]:
    """The residual variance at a low percentile, and the coefficients [2 * action_size + 1, 2], for one momentum."""
    positions, actions = positions.double(), actions.double()
    step_count = actions.shape[1]
    lags = torch.arange(step_count + 1)[:, None] - torch.arange(step_count)
    # The displacement at each time that a unit move at each step leads to.
    step_response = torch.cat([torch.zeros(1), momentum ** torch.arange(step_count)]).double().cumsum(0)
    response, delayed_response = step_response[lags.clamp(min=0)], step_response[(lags - 1).clamp(min=0)]
    drift_response = response.sum(1, keepdim=True).expand(len(actions), -1, -1)
    features = torch.cat([response @ actions, delayed_response @ actions, drift_response], -1)
    nuisance = torch.stack([torch.ones_like(step_response), step_response], 1)[:, : 2 if step_count > 2 else 1]
    projection = torch.eye(step_count + 1) - nuisance @ torch.linalg.pinv(nuisance)
    coefficients, residuals = solve_trimmed(projection @ features, projection @ positions, INLIER_FRACTION)
    return float(residuals.quantile(0.15)), coefficients.float()


def filter_free_velocities(motion: FreeMotion, positions: Tensor, actions: Tensor) -> Tensor:
    """The filtered velocity [n, steps + 1, 2] at each of `positions` [n, steps + 1, 2], ignoring obstacles."""
    moves, commands = positions.diff(dim=1), motion.get_command(actions)
    velocities = [(moves[:, 0] - commands[:, 0]) * (motion.momentum > 0)]
    for move, command, action in zip(moves.unbind(1), commands.unbind(1), actions.unbind(1), strict=True):
        free_move = velocities[-1] + command
        velocities.append(motion.correct_velocity(motion.get_next_velocity(free_move, action), move - free_move))
    return torch.stack(velocities, 1)


def compute_free_errors(motion: FreeMotion, positions: Tensor, actions: Tensor) -> Tensor:
    """The one-step error [n, steps] of the free motion. It is large at a collision."""
    free_moves = filter_free_velocities(motion, positions, actions)[:, :-1] + motion.get_command(actions)
    return (positions.diff(dim=1) - free_moves).norm(dim=-1)


def get_collision_threshold(motion: FreeMotion) -> float:
    """The one-step error of the free motion above which a step counts as a collision."""
    return max(3 * float(motion.error_scale), 0.15 * float(motion.speed))


def _fit_filter(motion: FreeMotion, positions: Tensor, actions: Tensor, step_mask: Tensor) -> None:
    """Choose the velocity gain with the least one-step error in free space, and record that error."""

    def measure_errors(gain: float) -> Tensor:
        motion.velocity_gain.fill_(gain)
        errors = compute_free_errors(motion, positions, actions)[step_mask]
        return errors.sort().values[: math.ceil(FREE_STEP_FRACTION * len(errors))]

    motion.error_scale.copy_(motion.speed)
    for _ in range(2):
        errors = measure_errors(min(GAIN_GRID, key=lambda gain: float(measure_errors(gain).square().mean())))
        motion.error_scale.copy_((1.5 * errors.mean()).maximum(0.01 * motion.speed))


def compute_action_score(positions: Tensor, actions: Tensor, step_mask: Tensor) -> float:
    """The fraction of a track's change of velocity that the actions explain: near 0 for what moves by itself."""
    window_positions, window_actions = get_moving_windows(positions, actions, step_mask)
    half = window_actions.shape[1] // 2
    targets = window_positions[:, half] - window_positions[:, 0]
    if half:
        targets = window_positions[:, 2 * half] - window_positions[:, half] - targets
    else:
        targets = window_positions[:, 1] - window_positions[:, 0]
    # Each half of the windows is scored with the coefficients of the other, so that chance explains nothing.
    features, targets = window_actions.flatten(1)[:, None].double(), targets[:, None].double()
    middle = len(features) // 2
    if middle == 0:
        return 0.0
    residuals = []
    for fitted, scored in ((slice(middle), slice(middle, None)), (slice(middle, None), slice(middle))):
        coefficients, _ = solve_trimmed(features[fitted], targets[fitted], 0.6)
        residuals.append((features[scored] @ coefficients - targets[scored]).norm(dim=-1))
    return max(0.0, 1 - float(torch.cat(residuals).median() / targets.norm(dim=-1).median().clamp(min=1e-6)))
