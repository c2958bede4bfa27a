"""The settings of training, evaluation and adaptation, with their defaults and limits."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from engine.card import SmoothnessTarget
from engine.errors import make_unknown_name_error
from engine.plugins import is_plugin
from engine.schema import DEFAULT_IMAGE_SIZE, FloatField, IntField, Schema, Seed
from engine.strategy import PlanSettings
from engine.world.room import NINE_DOORS, standard_room

MAX_EPISODES = 1_000_000  # in one evaluation
MAX_BATCH_STEPS = 16_384  # clips × horizon
MAX_BATCH_ACTIVATIONS = 2**23  # clips × horizon × width
MAX_BATCH_PIXELS = 2**27  # clips × (horizon + 1) × history × image_size²
DEFAULT_DOORS = (0.5,)
DEFAULT_EVAL_SEED = 100


def _check_door(height: float) -> float:
    standard_room(height)
    return height


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Weight = Annotated[FloatField, Field(ge=0, le=10_000)]
Door = Annotated[FloatField, AfterValidator(_check_door)]
Doors = Annotated[tuple[Door, ...], BeforeValidator(_wrap_in_list)]
Names = Annotated[tuple[str, ...], BeforeValidator(_wrap_in_list)]

MODELS: dict[str, dict[str, Any]] = {
    "spatial": {
        "width": 32,
        "clips": 16,
        "rate": 0.01,
        "spread": 2,
        "covariance": 0.2,
        "ts_weight": 1,
        "jitter": 0.08,
        "turn": True,
    },
    "vector": {"width": 128, "clips": 32, "rate": 0.004, "spread": 2, "covariance": 0.006, "steps": 4000},
    "keypoint": {"width": 64, "clips": 128, "horizon": 4, "rate": 0.01, "spread": 0, "steps": 1500},
}
# Time-similarity in the encoder pulls toward collapse and toward wide latents, so both regularizers are stronger.
ENCODER_TARGET_DEFAULTS = {"width": 16, "spread": 16, "covariance": 3}
ENCODER_TARGET_CONSTANCY = 30  # a trace of the agent in the context would change the conductances around it
SPATIAL_SETTINGS = ("blur", "ts_target", "border_weights")
# The keypoint model reads single frames at their own size, and has its own losses.
NON_KEYPOINT_SETTINGS = (
    *("image_size", "history", "action_repeat", "turn", "tilt", "door_starts", "jitter"),
    *("spread", "clip_spread", "covariance", "sigreg", "centring", "ts_weight", "inverse", "losses"),
)


class TrainSettings(Schema):
    """Values that are left out come from `MODELS`. A plug-in model starts from the vector model's."""

    model_config = ConfigDict(validate_default=True)  # a default weight is then a float, as it is when read back

    model: str = "spatial"

    # The source of the training sequences: the standard room with `doors`, unless `room`, `data` or `env` is set.
    doors: Doors = Field(DEFAULT_DOORS, min_length=1, max_length=100)
    room: str | None = None  # a room file, a bundled room or a maze
    data: str | None = None  # a recorded dataset
    frames_key: str | None = None  # the dataset's keys, where they are ambiguous
    actions_key: str | None = None
    ignore_checks: Names = ()  # checks of the dataset that must not stop training
    env: str | None = None  # an environment to collect a dataset from
    episodes: IntField | None = Field(None, ge=2, le=1_000_000)  # to collect
    episode_steps: IntField | None = Field(None, ge=1, le=100_000)  # model steps per collected episode, at most

    image_size: IntField = Field(DEFAULT_IMAGE_SIZE, ge=8, le=512)  # side of an observation, in pixels
    history: IntField = Field(1, ge=1, le=8)  # frames per observation
    action_repeat: IntField = Field(1, ge=1, le=64)  # environment steps per model step

    steps: IntField = Field(5000, ge=1, le=10_000_000)
    seed: Seed = 0
    width: IntField = Field(ge=2, le=2048)  # of the predictor's hidden layers
    clips: IntField = Field(ge=2, le=1024)  # batch size, in sequences
    horizon: IntField = Field(8, ge=1, le=128)  # actions per sequence
    rate: FloatField = Field(gt=0, le=10)  # peak learning rate
    turn: bool = False  # augment with rotations and reflections
    tilt: bool = True  # with turn: also rotate half of each batch by up to 12°
    door_starts: bool = True  # start 40% of the sequences near a door
    jitter: Weight = 0  # standard deviation of the noise on each sequence's first latent
    door_input: bool = False  # give the vector model the door's height as a channel
    blur: Weight = 0  # fix the spatial model's diffusion at this conductance, instead of learning it
    ts_target: SmoothnessTarget = "smoothing"  # what ts_weight trains: the diffusion alone, or the whole encoder
    border_weights: bool = True  # weight the map's outer cells before smoothing

    spread: Weight  # VICReg's variance loss, over the batch
    clip_spread: Weight = 0  # the same within each sequence
    covariance: Weight = 0  # VICReg's covariance loss
    sigreg: Weight = 0  # LeJEPA's sketched isotropic Gaussian regularization
    centring: Weight = 0.1  # keeps static content out of a spatial latent
    ts_weight: Weight = 0  # temporal smoothness loss
    inverse: Weight = 0  # inverse dynamics loss
    losses: Names = ()  # plug-in losses, as file.py:Name

    @model_validator(mode="before")
    @classmethod
    def _apply_model_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        name = str(values.get("model", "spatial"))
        if name not in MODELS and not is_plugin(name):
            raise make_unknown_name_error("model", name, [*MODELS, "file.py:Name"])
        defaults = MODELS.get(name, MODELS["vector"])
        if values.get("ts_target") == "encoder":
            defaults = defaults | ENCODER_TARGET_DEFAULTS
        if values.get("data") or values.get("env"):
            defaults = defaults | {"turn": False}
        if values.get("env") and name not in ("spatial", "keypoint"):
            defaults = defaults | {"history": 2}  # most environments have momentum, which one frame does not show
        return defaults | values

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        sources = [key for key in ("room", "data", "env") if getattr(self, key)]
        if self.doors != DEFAULT_DOORS:
            sources.insert(0, "doors")
        if len(sources) > 1:
            raise ValueError(f"{sources[0]} and {sources[1]} are both sources of training data: give one of them")
        for key, source in (
            ("frames_key", "data"),
            ("actions_key", "data"),
            ("episodes", "env"),
            ("episode_steps", "env"),
        ):
            if getattr(self, key) is not None and not getattr(self, source):
                raise ValueError(f"{key}={getattr(self, key)} has no effect without {source}")
        if self.episode_steps is not None and self.episode_steps < self.horizon:
            raise ValueError(f"episode_steps={self.episode_steps} must be at least horizon={self.horizon}")
        if self.turn and self.is_recorded:
            raise ValueError("turn cannot be used with data or env: how actions rotate with those frames is unknown")
        if not self.tilt and not self.turn:
            raise ValueError("tilt=False has no effect without turn")
        if not self.door_starts and self.is_recorded:
            raise ValueError("door_starts=False has no effect with data or env, whose sequences are recorded")
        return self

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if self.door_input and (self.model != "vector" or self.is_recorded or self.room or self.turn):
            raise ValueError("door_input needs the vector model and the standard room, without turn")
        for key in SPATIAL_SETTINGS:
            if self.model != "spatial" and not self._has_default(key):
                raise ValueError(f"{key} is a setting of the spatial model, not of {self.model}")
        if self.ts_target == "encoder" and not self.border_weights:
            raise ValueError("border_weights=False has no effect with ts_target=encoder, which never uses them")
        if self.model == "spatial" and (self.image_size != DEFAULT_IMAGE_SIZE or self.history != 1):
            raise ValueError(
                f"the spatial model takes image_size={DEFAULT_IMAGE_SIZE} and history=1, not "
                f"image_size={self.image_size} and history={self.history}: train vector or a model of your own"
            )
        if self.model == "keypoint":
            for key in NON_KEYPOINT_SETTINGS:
                if not self._has_default(key):
                    raise ValueError(f"{key}={getattr(self, key)} does not apply to the keypoint model")
        batch_steps = self.clips * self.horizon
        if batch_steps > MAX_BATCH_STEPS or batch_steps * self.width > MAX_BATCH_ACTIVATIONS:
            raise ValueError(
                f"clips × horizon must be at most {MAX_BATCH_STEPS:,}, and times width at most "
                f"{MAX_BATCH_ACTIVATIONS:,}, not {batch_steps:,} and {batch_steps * self.width:,}"
            )
        batch_pixels = self.clips * (self.horizon + 1) * self.history * self.image_size**2
        if batch_pixels > MAX_BATCH_PIXELS:
            raise ValueError(
                f"clips × (horizon + 1) × history × image_size² must be at most {MAX_BATCH_PIXELS:,}, "
                f"not {batch_pixels:,}"
            )
        for loss in self.losses:
            if not is_plugin(loss):
                raise ValueError(f"the loss '{loss}' must be named as file.py:Name")
        return self

    def _has_default(self, key: str) -> bool:
        return bool(getattr(self, key) == MODELS.get(self.model, {}).get(key, type(self).model_fields[key].default))

    @property
    def is_recorded(self) -> bool:
        """Whether the sequences come from a dataset, given or collected, instead of the built-in simulator."""
        return bool(self.data or self.env)

    def get_loss_weights(self) -> dict[str, float]:
        """The weight of each loss term, by the term's name. A term that is not listed has weight 1."""
        weights = self.model_dump(include={"spread", "clip_spread", "covariance", "sigreg", "centring", "inverse"})
        if self.ts_target == "encoder":
            weights["constancy"] = ENCODER_TARGET_CONSTANCY
        return weights | {"time_similarity": self.ts_weight}


class EvalSettings(PlanSettings):
    """With no `doors`, `rooms` or `env`, the nine standard doors are evaluated."""

    doors: Doors = Field((), max_length=1000)
    rooms: Names = Field((), max_length=1000)
    env: str | None = None  # an outside environment, instead of doors and rooms
    trips: IntField = Field(24, ge=1, le=MAX_EPISODES)  # episodes per door or room
    seed: Seed = DEFAULT_EVAL_SEED

    @model_validator(mode="before")
    @classmethod
    def _apply_default_doors(cls, values: dict[str, Any]) -> dict[str, Any]:
        has_doors = values.get("doors") not in (None, (), [])
        return values if has_doors or values.get("rooms") or values.get("env") else values | {"doors": NINE_DOORS}

    @model_validator(mode="after")
    def _check_env(self) -> Self:
        if self.env and (self.doors or self.rooms):
            raise ValueError(f"env '{self.env}' cannot be combined with doors or rooms, which are the built-in world's")
        return self


AdaptPart = Literal["curiosity", "domain-offset", "stitching", "start-noise", "displacement-loss", "preconditioning"]


class AdaptSettings(Schema):
    """The settings of online adaptation to a changed room or environment."""

    steps: IntField = Field(1000, ge=10, le=20_000)  # model steps, in one walk
    replay: bool = True  # keep the world that the model was trained in
    replay_size: IntField = Field(12_288, ge=1, le=1_000_000)  # old transitions in the replay buffer, at most
    wander: Literal["curious", "plain"] = "curious"  # our form, or the published one
    ablate: tuple[AdaptPart, ...] = ()  # parts of the curious form to leave out
    seed: Seed = 0

    @model_validator(mode="after")
    def _check_ablation(self) -> Self:
        if self.ablate and self.wander == "plain":
            raise ValueError(f"ablate={list(self.ablate)} needs wander=curious: the plain form has none of these parts")
        return self
