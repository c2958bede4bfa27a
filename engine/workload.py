"""Estimates of a command's work, from which `--device auto` decides whether a GPU's start-up is worth its time.

The estimates are seconds on two CPU cores, and only their order of magnitude matters. They depend on the settings
alone, so that one command selects the same type of device on every machine that has a GPU.
"""

import math

from engine.card import SIMULATOR, find_checkpoint, is_simulator, parse_model_name, read_metadata
from engine.schema import DEFAULT_IMAGE_SIZE
from engine.settings import TrainSettings
from engine.strategy import PlanSettings

MIN_GPU_SECONDS = 12  # twice the time to create a CUDA context, load its libraries and compile the Triton kernels
TYPICAL_EPISODE_STEPS = 50
# By architecture. A plug-in model's cost is unknown, and counts as infinite.
PREDICTION_SECONDS = {"spatial": 8e-6, "keypoint": 1e-6, "vector": 1e-6, SIMULATOR: 1e-6}  # one sample, one step
EPISODE_SECONDS = {"spatial": 0.04, "keypoint": 0.004, "vector": 0.04, SIMULATOR: 0.04}  # all but the planner
TRAINING_STEP_SECONDS = {"spatial": 0.01, "keypoint": 0.005, "vector": 0.004}  # at the default batch size
UPDATE_SECONDS = 0.01  # one step of adaptation


def select_device(name: str, cpu_seconds: float) -> str:
    """`cpu` if `name` is `auto` and work of `cpu_seconds` is too short for a GPU, and otherwise `name`."""
    return "cpu" if name == "auto" and cpu_seconds < MIN_GPU_SECONDS else name


def estimate_planning_seconds(model: str, settings: PlanSettings, episode_count: int = 1) -> float:
    """The seconds of `episode_count` episodes with the MODEL `model`."""
    metadata = None if is_simulator(model) else read_metadata(find_checkpoint(parse_model_name(model)[0]))
    architecture = metadata.design.model if metadata else SIMULATOR
    if architecture not in PREDICTION_SECONDS:
        return math.inf
    planner = settings.resolve_defaults(metadata).get_planner_settings()
    plan_count = TYPICAL_EPISODE_STEPS / min(planner.carry_out, planner.horizon)
    prediction_count = plan_count * planner.rounds * planner.samples * planner.horizon
    return episode_count * (EPISODE_SECONDS[architecture] + prediction_count * PREDICTION_SECONDS[architecture])


def estimate_training_seconds(settings: TrainSettings) -> float:
    """The seconds of a whole training run."""
    if settings.model not in TRAINING_STEP_SECONDS:
        return math.inf
    defaults = TrainSettings.parse({"model": settings.model})
    batch_ratio = math.prod(
        getattr(settings, key) / getattr(defaults, key) for key in ("clips", "horizon", "width", "history")
    )
    pixel_ratio = (settings.image_size / DEFAULT_IMAGE_SIZE) ** 2
    return settings.steps * TRAINING_STEP_SECONDS[settings.model] * batch_ratio * pixel_ratio
