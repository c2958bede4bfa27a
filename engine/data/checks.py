"""Label-free checks of a dataset before training.

A check fails only on positive evidence. Where motion is not linear in the actions (a pendulum, an arm), the
regressions find none, and the data is accepted.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

import numpy as np

from engine.data.motion import LinearFit, fit_linear, select_complete_rows, shift_rows
from engine.data.sample import DatasetSample
from engine.data.segments import format_frame_location
from engine.errors import InputError, make_unknown_name_error

JUMP_RATIO = 4  # to the usual step and to the neighboring steps
MIN_JUMP_DISTANCE = 0.15  # in frame widths
MIN_JUMP_COUNT = 3  # fewer are only a warning
MAX_LAG = 3
MAX_EXPLAINED_ERROR = 0.3  # the relative error up to which a regression explains the motion
SIGNIFICANT_RATIO = 0.5  # of the errors of two regressions
MAX_RESIDUAL_EFFECT = 0.15  # of the action in row i, relative to that of a shifted one
MIN_MOMENTUM = 0.3  # the fraction of a displacement that carries over to the next

type Status = Literal["passed", "inconclusive", "warning", "failed"]
type Verdict = tuple[Status, str]

NO_STATIC_BACKGROUND: Verdict = ("inconclusive", "the background is not static, so motion cannot be tracked")
TOO_FEW_TRANSITIONS: Verdict = ("inconclusive", "too few transitions")
ABSOLUTE_TARGETS: Verdict = (
    "failed",
    "the actions are absolute target positions, not displacements or forces: record the target minus the position",
)


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check. `name` is the value for `--ignore-check`."""

    name: str
    status: Status
    message: str


def check_motion(sample: DatasetSample) -> Verdict:
    """The frames must change by more than noise."""
    before = sample.thumbnails[sample.transition_indices]
    if np.array_equal(before, sample.thumbnails[sample.transition_indices + 1]):
        return "failed", "nothing moves from one frame to the next"
    # Independent noise is as large between neighboring frames as between a segment's ends, and has no outliers.
    stops = sample.segment_lengths.cumsum()
    long_range_changes = np.abs(sample.thumbnails[stops - 1] - sample.thumbnails[stops - sample.segment_lengths])
    noise_std = sample.motion.noise_std
    has_scene = sample.thumbnails.mean(0).std((1, 2)).max() > noise_std
    if has_scene and np.quantile(long_range_changes.max((1, 2, 3)), 0.9) < 5 * noise_std:
        return "failed", "nothing moves from one frame to the next, apart from noise"
    return "passed", "the frames change"


def check_action_variation(sample: DatasetSample) -> Verdict:
    """The actions must vary, or their effect cannot be learned."""
    actions = sample.dataset.actions
    low = np.nanmin(actions, 0)
    constant_axes = np.flatnonzero(low == np.nanmax(actions, 0))
    if len(constant_axes) == len(low):
        return "failed", f"every action is {low.tolist()}"
    if len(constant_axes):
        return "warning", f"the actions are constant along axes {constant_axes.tolist()}, and the agent's will be too"
    return "passed", "the actions vary"


def check_blank_frames(sample: DatasetSample) -> Verdict:
    """No frame may be all zero, unless the scene is mostly zero anyway."""
    nonzero_fractions = sample.thumbnails.any(1).mean((1, 2))
    is_blank = nonzero_fractions == 0
    if is_blank.any() and not is_blank.all() and np.median(nonzero_fractions[~is_blank]) > 0.5:
        location = format_frame_location(sample.dataset, int(sample.frame_indices[is_blank.argmax()]))
        return "failed", (
            f"{is_blank.sum()} of {len(is_blank):,} sampled frames are all zero, such as {location}: "
            "remove padding or dropped frames from inside the episodes"
        )
    return "passed", "no blank frames inside episodes"


def check_absolute_targets(sample: DatasetSample) -> Verdict:
    """The motion must not follow the difference between the action and the agent's position."""
    motion = sample.motion
    if not motion.has_static_background:
        return NO_STATIC_BACKGROUND
    if sample.actions.shape[1] < 2:
        return "passed", "an action of size 1 is no target position"
    rows = select_complete_rows(
        motion.displacements, sample.actions, motion.positions, shift_rows(motion.displacements, -1)
    )
    if rows is None:
        return TOO_FEW_TRANSITIONS
    displacements, actions, positions, previous = rows
    if fit_linear(actions, positions).error < 0.02 and fit_linear(displacements, actions).error > 0.4:
        return ABSOLUTE_TARGETS  # nearby targets: the action reveals where the agent is, and not how it moves

    # A feedback policy in a world with momentum also ties motion to position, and the previous displacement accounts
    # for that. Actions that never change sign are suspect enough to be tested without it as well.
    is_one_sided = (actions.min(0) >= 0).all()
    for controls in ([previous], []) if is_one_sided else ([previous],):
        joint = fit_linear(displacements, actions, positions, *controls)
        partial_error = min(fit_linear(displacements, values, *controls).error for values in (actions, positions))
        if joint.error > min(MAX_EXPLAINED_ERROR, SIGNIFICANT_RATIO * partial_error):
            continue
        action_effects = (actions - actions.mean(0)) @ joint.coefficients[0]
        position_effects = (positions - positions.mean(0)) @ joint.coefficients[1]
        do_effects_cancel = np.corrcoef(action_effects.ravel(), position_effects.ravel())[0, 1] < -0.5
        if do_effects_cancel or not (controls and _has_momentum(joint)):
            return ABSOLUTE_TARGETS
    return "passed", "the actions are not absolute positions"


def check_resets(sample: DatasetSample) -> Verdict:
    """No transition may be a jump that neither its action nor the neighboring steps explain."""
    motion = sample.motion
    if not (motion.magnitudes > 0).any():
        return TOO_FEW_TRANSITIONS
    action_norms = np.linalg.norm(sample.actions - np.nanmedian(sample.actions, 0), axis=1)
    usual_action_norm = np.quantile(action_norms[action_norms > 0], 0.75) if (action_norms > 0).any() else 1
    is_jump = np.zeros(len(action_norms), bool)
    for sizes in (np.linalg.norm(motion.displacements, axis=1), motion.magnitudes):
        usual_size = np.quantile(sizes[motion.magnitudes > 0], 0.75) * np.fmax(1, action_norms / usual_action_norm)
        neighbor_size = np.fmax(shift_rows(sizes, -1), shift_rows(sizes, 1))
        is_jump |= sizes > JUMP_RATIO * np.fmax(usual_size, neighbor_size)
    is_jump &= motion.extents > MIN_JUMP_DISTANCE
    if motion.has_static_background:  # where only a goal marker jumps, the agent continues from the same position
        gaps = np.linalg.norm(np.roll(motion.positions, -1, 0) - np.roll(motion.positions, 1, 0), axis=1)
        is_jump &= gaps > MIN_JUMP_DISTANCE
    if not is_jump.any():
        return "passed", "no jumps inside episodes"
    location = format_frame_location(sample.dataset, int(sample.frame_indices[is_jump.argmax()]))
    return "failed" if is_jump.sum() >= MIN_JUMP_COUNT else "warning", (
        f"the scene jumps in {is_jump.sum()} of {len(sample.transition_indices):,} sampled transitions, such as "
        f"{location}, as at a reset inside an episode: split the episodes at resets, or mark them in 'terminals'"
    )


def check_alignment(sample: DatasetSample) -> Verdict:
    """The motion from frame i must follow the action in row i, and not one in a neighboring row."""
    motion = sample.motion
    if not motion.has_static_background:
        return NO_STATIC_BACKGROUND
    previous_displacements = shift_rows(motion.displacements, -1)
    verdict = TOO_FEW_TRANSITIONS
    for lag in sorted({*range(-MAX_LAG, MAX_LAG + 1)} - {0}, key=lambda lag: (abs(lag), lag)):
        rows = select_complete_rows(
            motion.displacements, sample.actions, shift_rows(sample.actions, lag), previous_displacements
        )
        if rows is None:
            continue
        displacements, actions, shifted_actions, previous = rows
        for controls in ([], [previous]):  # with momentum, an action explains only the change of the displacement
            aligned = fit_linear(displacements, actions, *controls)
            shifted = fit_linear(displacements, shifted_actions, *controls)
            if shifted.error < MAX_EXPLAINED_ERROR and shifted.absolute_error < 0.8 * aligned.absolute_error:
                # Momentum lets earlier actions explain the motion too, but then row i has an effect of its own.
                joint = fit_linear(displacements, actions, shifted_actions, *([previous] if lag < 0 else controls))
                aligned_effect, shifted_effect = map(np.linalg.norm, joint.coefficients[:2])
                if aligned_effect < MAX_RESIDUAL_EFFECT * shifted_effect:
                    return _describe_shift(lag, joint)
            if aligned.error < MAX_EXPLAINED_ERROR and aligned.absolute_error < 0.95 * shifted.absolute_error:
                verdict = ("passed", "the action in row i explains the motion from frame i to frame i + 1")
            elif verdict is TOO_FEW_TRANSITIONS:
                verdict = ("inconclusive", "no row of actions explains the motion linearly and better than the others")
    return verdict


CHECKS: dict[str, Callable[[DatasetSample], Verdict]] = {
    "motion": check_motion,
    "action-variation": check_action_variation,
    "blank-frames": check_blank_frames,
    "absolute-targets": check_absolute_targets,
    "resets": check_resets,
    "alignment": check_alignment,
}


def run_checks(sample: DatasetSample) -> list[CheckResult]:
    """The results of all checks. An earlier failure is the likelier cause of a later one."""
    return [CheckResult(name, *check(sample)) for name, check in CHECKS.items()]


def enforce_checks(sample: DatasetSample, ignored_names: Collection[str] = ()) -> list[str]:
    """Raise `InputError` for the first failed check outside `ignored_names`. Returns the warnings."""
    for name in ignored_names:
        if name not in CHECKS:
            raise make_unknown_name_error("dataset check", name, CHECKS)
    results = [result for result in run_checks(sample) if result.name not in ignored_names]
    for result in results:
        if result.status == "failed":
            raise InputError(f"{sample.dataset.path}: {result.message} (if intended: --ignore-check {result.name})")
    return [f"{sample.dataset.path}: {result.message}" for result in results if result.status == "warning"]


def _has_momentum(fit: LinearFit) -> bool:
    """`fit` has the previous displacement as its last regressor."""
    return bool(np.trace(fit.coefficients[-1]) / 2 > MIN_MOMENTUM)


def _describe_shift(lag: int, fit: LinearFit) -> Verdict:
    distance = "one row" if abs(lag) == 1 else f"{abs(lag)} rows"
    message = (
        f"the actions are shifted {distance} {'early' if lag < 0 else 'late'}: the motion from frame i to i + 1 "
        f"follows the action in row i {'-' if lag < 0 else '+'} {abs(lag)}, not the one in row i"
    )
    if lag < 0 and _has_momentum(fit):  # explicit Euler integration gives the same data
        return "warning", f"{message}; this is correct only if the simulator updates position before velocity"
    return "failed", f"{message}; realign the actions with the frames"
