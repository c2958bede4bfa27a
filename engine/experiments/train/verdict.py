"""The verdict on a trained model: whether its validation metrics pass, and if not, the likely cause and a remedy."""

from engine.card import CheckpointMetadata, ValidationMetrics, Verdict
from engine.settings import TrainSettings

MIN_SPREAD = 0.3
MAX_PREDICTION_ERROR = 0.8  # relative to predicting no change
MAX_SHUFFLED_RATIO = 0.7  # of the prediction error to the error with shuffled actions
MAX_PLANNING_ERROR = 0.2
MAX_WAVEFRONT_PLANNING_ERROR = 0.6  # it rests on few goals, and other criteria cover the wavefront
MIN_WALL_ACCURACY = 0.5
# The mean of the accuracies at a door's 7 open and 30 blocked heights. Guessing gives 0.5, with a deviation of 0.1.
MIN_BALANCED_CROSSING_ACCURACY = 0.7
MIN_CONSTANT_ACCURACY = 0.9  # at one kind of height; the other is then at or below MIN_WALL_ACCURACY
# Without a locator, long open-loop rollouts are all that a planner has.
MAX_SPATIAL_ERROR_WITHOUT_LOCATOR = 0.08
MAX_ERROR_WITH_MOMENTUM = 0.15

MOMENTUM_ACTION_LAG = 0.15
NOISE_AUTOCORRELATION = -0.25
UNINFORMATIVE_SHUFFLED_RATIO = 0.9
MAX_RATE_RATIO = 10  # relative to the recipe's learning rate

# At the recipe's learning rate, a healthy model has reached its spread by this step, and responds to actions.
MIN_STEPS_TO_DIAGNOSE = 150
MIN_STEPS_TO_JUDGE = 500


def add_verdict(health: ValidationMetrics, metadata: CheckpointMetadata) -> ValidationMetrics:
    """`health` with `verdict` set, and `failure` too unless the model passes."""
    verdict, explanation = _judge_model(health, metadata)
    return health.copy_with(verdict=verdict, failure=explanation and f"{verdict}: {explanation}")


def _judge_model(health: ValidationMetrics, metadata: CheckpointMetadata) -> tuple[Verdict, str | None]:
    if health.spread is None:
        return "diverged", "the model's latents are NaN or infinite. Lower --rate"
    settings = TrainSettings.parse(metadata.training)
    recipe = TrainSettings.parse({"model": settings.model})
    rate_ratio = settings.rate / recipe.rate
    effective_steps = settings.steps * min(1, rate_ratio)
    is_constant = health.spread < MIN_SPREAD or health.prediction_error is None
    if is_constant:
        symptom = f"the latent barely varies within a room (spread {health.spread:.2f}, where 1 is the target)"
    elif not (symptom := _find_symptom(health, metadata) or ""):
        return "passed", None

    failed: Verdict = "collapsed" if is_constant else "cannot plan"
    if is_constant and not (settings.spread or settings.clip_spread or settings.sigreg):
        return failed, f"{symptom}, and no loss prevents that. Give --spread or --sigreg a weight"
    if rate_ratio > MAX_RATE_RATIO:
        return failed, f"{symptom}. The rate is {rate_ratio:.0f} times the default: lower --rate"
    if effective_steps >= MIN_STEPS_TO_DIAGNOSE:
        if is_constant:
            return failed, f"{symptom}. Raise --spread or --sigreg, or check that something moves in the frames"
        if cause := _find_cause_in_data(health, settings):
            return failed, f"{symptom}. {cause}"
    if settings.steps < recipe.steps or effective_steps < MIN_STEPS_TO_DIAGNOSE:
        remedy = "Raise --steps" if settings.steps < recipe.steps else "Raise --rate"
        return "undertrained", f"after {settings.steps:,} steps (the default is {recipe.steps:,}), {symptom}. {remedy}"
    if metadata.adapted:
        return "undertrained", f"after adaptation, {symptom}. Adapt for more --steps"
    if _are_crossings_at_chance(health, metadata) and not health.can_locate:
        return failed, f"{symptom}. The latent has likely dropped one axis of motion: raise --covariance or --inverse"
    if _has_momentum(health):
        return failed, f"{symptom}. The model has not inferred the velocity: raise --steps, --history or --image-size"
    remedy = "more episodes, --steps or --width" if settings.is_recorded else "more --steps or --width"
    return failed, f"{symptom}. Try {remedy}"


def _find_symptom(health: ValidationMetrics, metadata: CheckpointMetadata) -> str | None:
    """The first criterion on prediction and planning that `health` fails, with its values."""
    error = health.prediction_error
    if error is None or health.shuffled_action_error is None:
        return "the latent is the same in every frame"
    if error > MAX_PREDICTION_ERROR:
        return f"the model predicts no better than assuming no change ({error:.0%} of that error)"
    if error > MAX_SHUFFLED_RATIO * health.shuffled_action_error:
        return "the model predicts nearly as well from shuffled actions as from the true ones"

    measure = health.get_default_planning().measure
    if (health.planning_error or 0) > (MAX_WAVEFRONT_PLANNING_ERROR if health.can_locate else MAX_PLANNING_ERROR):
        return f"the {measure} measure often scores wrong actions better than those that reach a held-out goal"
    if not health.can_locate:
        is_inaccurate = _has_momentum(health) and error > MAX_ERROR_WITH_MOMENTUM
        if metadata.design.model == "spatial":
            is_inaccurate = _has_momentum(health) or error > MAX_SPATIAL_ERROR_WITHOUT_LOCATOR
        if is_inaccurate:
            return f"the locator fails, and long plans drift (prediction error {error:.0%} of assuming no change)"

    if health.blocked_right is not None and health.open_right is not None:
        if _are_crossings_at_chance(health, metadata):
            return (
                f"the model predicts crossings no better than chance ({health.open_right:.0%} of the open heights "
                f"and {health.blocked_right:.0%} of the blocked ones)"
            )
        if health.blocked_right <= MIN_WALL_ACCURACY:
            return "the model has not learned the wall: it predicts walking through it"
        if health.open_right <= MIN_WALL_ACCURACY:
            return "the model has not learned the door: it predicts that open paths are blocked"
    elif health.bumps_foreseen is not None and health.bumps_foreseen < MIN_WALL_ACCURACY:
        return f"the model has not learned the wall: it predicts {health.bumps_foreseen:.0%} of the collisions"
    return None


def _are_crossings_at_chance(health: ValidationMetrics, metadata: CheckpointMetadata) -> bool:
    """Whether the predicted side of the standard wall is a guess, as opposed to always the same side."""
    if health.open_right is None or health.blocked_right is None or not metadata.doors:
        return False
    accuracies = health.open_right, health.blocked_right
    return sum(accuracies) / 2 < MIN_BALANCED_CROSSING_ACCURACY and max(accuracies) < MIN_CONSTANT_ACCURACY


def _has_momentum(health: ValidationMetrics) -> bool:
    return (health.action_lag or 0) > MOMENTUM_ACTION_LAG


def _find_cause_in_data(health: ValidationMetrics, settings: TrainSettings) -> str | None:
    """A property of the data that more training would not overcome, with its remedy."""
    if _has_momentum(health) and settings.history == 1:
        model = "vector" if settings.model == "spatial" else "this model"
        return (
            "The previous action explains part of each step, so the world likely has momentum or a delay: "
            f"train keypoint, or {model} with --history 2"
        )
    if (health.prediction_error or 0) > UNINFORMATIVE_SHUFFLED_RATIO * (health.shuffled_action_error or 0):
        return "The actions do not explain the motion: check with lab data that they are aligned with the frames"
    if (health.error_autocorrelation or 0) < NOISE_AUTOCORRELATION:
        return (
            "Consecutive errors cancel, so the frames are likely noisy relative to one step: "
            "record cleaner frames, or raise --action-repeat"
        )
    return None
