"""Checkpoint metadata, and the resolution of MODEL names to checkpoint files. Importing this loads no torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import Field
from safetensors import SafetensorError, safe_open

from engine import __version__
from engine.data.preprocessing import Preprocessor
from engine.errors import InputError, make_unknown_name_error
from engine.files import expand_user, get_asset_path
from engine.plugins import is_plugin
from engine.schema import DEFAULT_IMAGE_SIZE, Schema, parse_stored_json

FORMAT = 2
METADATA_KEY = "two_rooms_lab"  # in the safetensors header
MODEL_FILE = "model.safetensors"  # in a run directory
RUN_FILE = "run.json"  # marks a run directory, finished or not
SIMULATOR = "simulator"  # the oracle model: the true dynamics in place of a learned model
BUNDLED_PREFIX = "bundled:"  # `bundled:spatial` is the bundled model, whatever the working directory holds
DEFAULT_MODEL = f"{BUNDLED_PREFIX}spatial"
MAX_LOCATOR_ERROR = 0.2  # relative to the median action; a less accurate position probe cannot support a wavefront
MAX_EXPERTS = 8

type Walls = Sequence[Sequence[float]]
type SmoothnessTarget = Literal["smoothing", "encoder"]
type Verdict = Literal["passed", "diverged", "undertrained", "collapsed", "cannot plan"]


class Design(Schema):
    """The model configuration: all that is needed to build a model before its weights are loaded."""

    model: str  # a built-in architecture, or file.py:Name
    planes: int = Field(2, ge=1, le=64)  # channels of an observation as `encode` receives it, history included
    width: int = Field(ge=2, le=2048)  # of the predictor's hidden layers
    blur: float = Field(0, ge=0)
    ts_target: SmoothnessTarget = "smoothing"
    border_weights: bool = True
    door_input: bool = False
    image_size: int = Field(DEFAULT_IMAGE_SIZE, ge=8, le=512)  # side of an observation, in pixels
    history: int = Field(1, ge=1, le=8)  # frames stacked along an observation's channels, oldest first
    action_repeat: int = Field(1, ge=1, le=64)  # environment steps per model step
    action_size: int = Field(2, ge=1, le=256)
    expert_count: int = Field(1, ge=1, le=MAX_EXPERTS)  # of a keypoint model: one per world that it has learned


class ValidationMetrics(Schema):
    """The result of validation on held-out sequences. A metric that is undefined or not valid is None."""

    failure: str | None = None  # the symptom, the likely cause and the remedy
    verdict: Verdict | None = None  # None in format 1
    spread: float | None = None  # standard deviation of the latents; training aims at 1, and 0 is collapse
    prediction_error: float | None = None  # open-loop MSE, relative to that of predicting no change
    shuffled_action_error: float | None = None  # the same, when the model is given another sequence's actions
    error_autocorrelation: float | None = None  # of consecutive one-step errors; negative if frames are noisy
    action_lag: float | None = None  # how much the previous action explains of the one-step error; momentum raises it
    planning_error: float | None = None  # of the cost function's ranking of action sequences; 1 is chance
    locator_error: float | None = None  # median displacement error of the position probe, relative to the action
    has_position_latent: bool = False  # the latent holds the position itself, so no probe is needed
    sampling_measure: Literal["code", "closest"] = "code"  # the default cost function if positions are unavailable
    bumps_foreseen: float | None = None  # fraction of collisions that the model predicts
    open_right: float | None = None  # fraction of open heights at which the model predicts a crossing
    blocked_right: float | None = None  # fraction of blocked heights at which it predicts none
    clips_bumping: float | None = None  # fraction of training sequences with a collision
    clips_crossing: float | None = None  # fraction of training sequences that cross the wall

    @property
    def can_locate(self) -> bool:
        """Whether positions are accurate enough for the wavefront cost."""
        return self.has_position_latent or (self.locator_error is not None and self.locator_error < MAX_LOCATOR_ERROR)

    def get_default_planning(self) -> "DefaultPlanning":
        """The cost function and the planner that a model with these metrics uses unless others are named."""
        if self.has_position_latent:
            return DefaultPlanning("wavefront", "greedy", "the latent holds the agent's position")
        if self.can_locate:
            return DefaultPlanning("wavefront", "greedy", "the locator reads positions from the latents")
        if self.locator_error is None:
            reason = "the wavefront needs a locator, and none could be fitted to these actions"
        else:
            reason = (
                f"the wavefront needs a locator error below {MAX_LOCATOR_ERROR}, "
                f"and this model's is {self.locator_error:.2f}"
            )
        return DefaultPlanning(self.sampling_measure, "cem-reduced", reason)


class DefaultPlanning(NamedTuple):
    """A cost function and a planner, by their option values, and the reason for that choice."""

    measure: str
    planner: str
    reason: str


class TrainingRoom(Schema):
    """A layout that a model was trained in."""

    name: str
    walls: tuple[tuple[float, ...], ...]


class CheckpointMetadata(Schema):
    """All that a checkpoint stores besides its weights."""

    format: int = FORMAT
    version: str = __version__
    design: Design
    intake: Preprocessor | None = None  # set for a model of recorded data
    training: dict[str, Any] = Field(default_factory=dict)  # the resolved TrainSettings
    doors: tuple[float, ...] = ()  # door heights of the standard room that it was trained on
    rooms: tuple[TrainingRoom, ...] = ()  # other layouts that it was trained on
    env: str | None = None  # the preset that its data came from; never a file or a Gymnasium id
    health: ValidationMetrics = ValidationMetrics()
    adapted: tuple[dict[str, Any], ...] = ()  # one entry per adaptation

    @property
    def can_locate(self) -> bool:
        """Whether the position probe is accurate enough for the wavefront cost."""
        return self.health.can_locate

    def get_default_planning(self) -> DefaultPlanning:
        """The cost function and the planner that this model uses unless others are named, and why."""
        return self.health.get_default_planning()

    def is_adapted_to(self, walls: Walls) -> bool:
        """Whether the model was fine-tuned in the layout with these `walls`."""
        return any(_are_walls_equal(entry["walls"], walls) for entry in self.adapted if "walls" in entry)

    def get_distribution_shift(self, door: float | None, walls: Walls) -> str:
        """How the layout with these `walls` relates to the training distribution. `door` is the standard room's."""
        if any(_are_walls_equal(room.walls, walls) for room in self.rooms):
            return "trained"
        if door is None and self.is_adapted_to(walls):
            return "adapted"
        return classify_door(self.doors, door)


def classify_door(trained_doors: Sequence[float], door: float | None) -> str:
    """Whether `door` is "trained", "between" or "beyond" the `trained_doors`; "unseen" if either is absent."""
    if door is None or not trained_doors:
        return "unseen"
    if any(abs(door - trained_door) < 1e-6 for trained_door in trained_doors):
        return "trained"
    return "between" if min(trained_doors) < door < max(trained_doors) else "beyond"


def _are_walls_equal(first: Walls, second: Walls) -> bool:
    return [tuple(wall) for wall in first] == [tuple(wall) for wall in second]


def list_bundled_models() -> list[str]:
    """The short names of the checkpoints that ship with the package."""
    return sorted(path.stem for path in get_asset_path("checkpoints").glob("*.safetensors"))


def format_bundled_name(name: str) -> str:
    """The shortest MODEL that means the bundled model `name`, or the simulator, in the working directory."""
    return BUNDLED_PREFIX + name if _is_local_model(Path(name)) else name


def parse_bundled_name(name: str | Path, directory: Path = Path()) -> str | None:
    """The short name of the bundled model or the simulator that `name` means, or None if `name` is a path.

    Raises InputError if `name` also means a run or a file in `directory`.
    """
    if not isinstance(name, str):
        return None
    bundled_names = [*list_bundled_models(), SIMULATOR]
    if name.startswith(BUNDLED_PREFIX):
        if name.removeprefix(BUNDLED_PREFIX) not in bundled_names:
            raise make_unknown_name_error("model", name, [BUNDLED_PREFIX + short_name for short_name in bundled_names])
        return name.removeprefix(BUNDLED_PREFIX)
    if name not in bundled_names:
        return None
    if _is_local_model(directory / name):
        raise InputError(
            f"the model name '{name}' is ambiguous: write ./{name} for {(directory / name).absolute()}, "
            f"or {BUNDLED_PREFIX}{name} for the bundled one"
        )
    return name


def _is_local_model(path: Path) -> bool:
    return path.is_file() or (path / MODEL_FILE).exists() or (path / RUN_FILE).exists()


def is_simulator(name: str | Path, directory: Path = Path()) -> bool:
    """Whether the MODEL `name` means the oracle model. Raises InputError if it is ambiguous in `directory`."""
    return parse_bundled_name(name, directory) == SIMULATOR


def find_checkpoint(name: str | Path, directory: Path = Path()) -> Path:
    """The checkpoint file of a bundled name, a run directory or a path, which is relative to `directory`."""
    bundled_name = parse_bundled_name(name, directory)
    if bundled_name == SIMULATOR:
        raise InputError(
            f"'{SIMULATOR}' is the true dynamics of the built-in room and has no checkpoint: "
            f"name a trained model, such as {format_bundled_name('spatial')}"
        )
    if bundled_name:
        return get_asset_path("checkpoints", f"{bundled_name}.safetensors")
    path = directory / expand_user(name)
    if path.is_dir():
        if not (path / MODEL_FILE).is_file():
            raise InputError(f"{name} holds no {MODEL_FILE}: if it is a run, it has not finished (see lab runs list)")
        return path / MODEL_FILE
    if not path.is_file():
        choices = [*list_bundled_models(), SIMULATOR, "a run directory", "a checkpoint file"]
        raise make_unknown_name_error("model", str(name), [choice for choice in choices if choice != str(name)])
    return path


def parse_model_name(name: str) -> tuple[str, str | None]:
    """Split `runs/mine@file.py:Name` into the checkpoint's name and the plug-in, which is None if absent."""
    splits = [(name[:index], name[index + 1 :]) for index in range(1, len(name)) if name[index] == "@"]
    splits = [(checkpoint_name, plugin) for checkpoint_name, plugin in splits if is_plugin(plugin)]
    if not splits:
        return name, None
    # Either path may contain "@" itself. The separator is then the one that follows an existing path.
    return next((split for split in reversed(splits) if expand_user(split[0]).exists()), splits[-1])


def format_model_name(path: Path, plugin: str | None = None) -> str:
    """The MODEL that means the checkpoint or run at `path`: the inverse of `parse_model_name`.

    `plugin` is left out unless it is a `file.py:Name`, so the name of any architecture may be passed.
    """
    checkpoint_name = str(path) if len(path.parts) > 1 else f"./{path}"
    return f"{checkpoint_name}@{plugin}" if plugin and is_plugin(plugin) else checkpoint_name


def read_metadata(path: Path) -> CheckpointMetadata:
    """The metadata of the checkpoint at `path`, without its weights. Keys that format 1 lacks get defaults."""
    try:
        with safe_open(path, "numpy") as file:
            text = file.metadata()[METADATA_KEY]
    except (SafetensorError, KeyError, TypeError):
        raise InputError(f"{path} is cut off or is not a checkpoint of Two Rooms Lab") from None
    metadata = parse_stored_json(CheckpointMetadata, text.encode(), path, "a checkpoint of Two Rooms Lab")
    return metadata.model_copy(update={"format": FORMAT})
