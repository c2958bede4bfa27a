"""Validation of a keypoint model on held-out segments. A failure names the assumption that the data breaks."""

import math

import torch

from engine.card import ValidationMetrics, Verdict
from engine.experiments.train.keypoint.detector import DetectorReport
from engine.experiments.train.keypoint.predictor import PredictorData
from engine.experiments.train.keypoint.tracks import Tracks
from engine.experiments.train.verdict import MIN_STEPS_TO_JUDGE, MIN_WALL_ACCURACY
from engine.models.keypoint.model import KeypointModel

MIN_HORIZON = 8
MAX_SEQUENCES = 1024
MIN_COLLISIONS = 20  # sequences, for `bumps_foreseen` to be measured
MAX_PREDICTION_ERROR = 0.35  # relative to predicting no change
MAX_SHUFFLED_RATIO = 0.7
MAX_MOVING_FRACTION = 0.4  # of the pixels
MIN_AGENT_FRACTION = 0.75  # of the foreground
MAX_JUMP_FRACTION = 0.05  # of the steps
MIN_AXIS_RATIO = 0.1  # of the actions' effect along the weakest direction of the image to that along the strongest


@torch.no_grad()
def validate_keypoint_model(
    model: KeypointModel, tracks: Tracks, report: DetectorReport, step_count: int
) -> ValidationMetrics:
    """The metrics of `model` on held-out `tracks` after `step_count` training steps, with a verdict."""
    if not all(tensor.isfinite().all() for tensor in model.state_dict().values()):
        return ValidationMetrics(verdict="diverged", failure="diverged: the weights are NaN or infinite. Lower --rate")
    data = PredictorData(model, tracks, max(MIN_HORIZON, 2 * model.locator.steps_per_edge))
    data.refresh_velocities()
    metrics = _measure_predictions(data)
    health = ValidationMetrics.parse({name: value for name, value in metrics.items() if math.isfinite(value)})
    health = health.copy_with(has_position_latent=True)
    symptom = _find_symptom(health)
    if symptom is None and data.jump_fraction > MAX_JUMP_FRACTION:
        symptom = f"the keypoint jumps in {data.jump_fraction:.0%} of the steps"
    is_trained = step_count >= MIN_STEPS_TO_JUDGE
    cause = _find_broken_assumption(model, report, symptom is not None, is_trained)
    if symptom is None and cause is None:
        return health.copy_with(verdict="passed")
    verdict: Verdict = "cannot plan"
    if cause is None and not is_trained:
        verdict = "undertrained"
        explanation = f"{symptom}, after only {step_count:,} steps. Raise --steps"
    elif cause is None and symptom is not None and _predicts_free_motion(health):
        explanation = f"the keypoint model assumes that obstacles differ from the floor in color, but {symptom}"
    else:
        cause = cause or "the agent is a point that the actions push in the image plane, but what moves here is not"
        explanation = f"the keypoint model assumes that {cause}" + (f": {symptom}" if symptom else "")
    return health.copy_with(verdict=verdict, failure=f"{verdict}: {explanation}")


def _measure_predictions(data: PredictorData) -> dict[str, float]:
    """Open-loop errors, by the names of `ValidationMetrics`. One that is undefined is NaN or left out."""
    generator = torch.Generator().manual_seed(0)
    indices = data.is_start.flatten().nonzero()[:, 0]
    indices = indices[torch.randperm(len(indices), generator=generator)[:MAX_SEQUENCES]]
    if not len(indices):
        return {}
    parts = []
    for chunk in indices.split(256):
        free_space, states, actions, targets = data.get_sequences(chunk)
        predictions = [
            states[:, None, :2],
            data.dynamics.predict_positions(free_space, states, actions),
            data.dynamics.predict_positions(free_space, states, actions.roll(1, 0)),
            data.predict_free_positions(states, actions),
        ]
        parts.append(torch.stack([(positions - targets).norm(dim=-1) for positions in predictions]))
    unchanged_errors, errors, shuffled_errors, free_errors = torch.cat(parts, 1)
    metrics = {
        "prediction_error": errors.square().mean() / unchanged_errors.square().mean(),
        "shuffled_action_error": shuffled_errors.square().mean() / unchanged_errors.square().mean(),
        "locator_error": errors[:, -1].median() / unchanged_errors[:, -1].median(),
    }
    has_collided = free_errors[:, -1] > max(1.5, 4 * float(free_errors[:, -1].quantile(0.2)))
    if has_collided.sum() >= MIN_COLLISIONS:
        metrics["bumps_foreseen"] = (errors < free_errors / 2)[has_collided, -1].float().mean()
    return {name: float(value) for name, value in metrics.items()}


def _predicts_free_motion(health: ValidationMetrics) -> bool:
    return health.can_locate and health.bumps_foreseen is not None and health.bumps_foreseen < MIN_WALL_ACCURACY


def _find_symptom(health: ValidationMetrics) -> str | None:
    """The first criterion that `health` fails, with its values."""
    if health.prediction_error is None or health.shuffled_action_error is None:
        return "the keypoint is the same in every frame"
    if health.prediction_error > MAX_PREDICTION_ERROR:
        return f"its prediction error is {health.prediction_error:.0%} of the error of assuming no change"
    if health.prediction_error > MAX_SHUFFLED_RATIO * health.shuffled_action_error:
        return "it predicts nearly as well from shuffled actions as from the true ones"
    if health.bumps_foreseen is not None and health.bumps_foreseen < MIN_WALL_ACCURACY:
        return f"it predicts only {health.bumps_foreseen:.0%} of the collisions"
    return None


def _find_broken_assumption(
    model: KeypointModel, report: DetectorReport, has_symptom: bool, is_trained: bool
) -> str | None:
    """The assumption that the data visibly breaks. Those that the model can survive count only with a symptom."""
    motion = model.dynamics.motion
    action_size = len(motion.action_to_move)
    if has_symptom and report.moving_fraction == 0:
        return "an agent moves in the frames, but nothing moves"
    if action_size < 2:
        return f"the actions push the agent along two axes, but an action has size {action_size}"
    if report.moving_fraction > MAX_MOVING_FRACTION / (2 if has_symptom else 1):
        return f"the camera is fixed, but {report.moving_fraction:.0%} of the pixels change, as under a moving camera"
    if not is_trained:  # the remaining evidence comes from the model
        return None
    if has_symptom and report.agent_fraction < MIN_AGENT_FRACTION:
        return "one thing moves, or that the agent looks unlike the rest, but several things move"
    if has_symptom and action_size > 2:
        return f"the actions push a point along two axes, but these of size {action_size} do something else"
    strongest, weakest = torch.linalg.svdvals(motion.action_to_move + motion.action_to_velocity).tolist()
    if not has_symptom and weakest < MIN_AXIS_RATIO * strongest:
        return "the agent is a point that the actions push in the image plane, but they push it along one line only"
    return None
