"""The settings of planning: the cost function (`measure`) and the planner."""

from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, model_validator

from engine.errors import make_unknown_name_error
from engine.plugins import is_plugin
from engine.schema import FloatField, IntField, Schema

if TYPE_CHECKING:
    from engine.card import CheckpointMetadata

MAX_ROLLOUT_STEPS = 20_000_000  # samples × horizon in one iteration: planar actions alone then take 160 MB

SampleCount = Annotated[IntField, Field(ge=1, le=262_144)]
Horizon = Annotated[IntField, Field(ge=1, le=1000)]
IterationCount = Annotated[IntField, Field(ge=1, le=1000)]
Temperature = Annotated[FloatField, Field(gt=0)]
Scale = Annotated[FloatField, Field(ge=1e-6, le=1e6)]

PLANNERS: dict[str, dict[str, Any]] = {
    "cem": {"samples": 512, "horizon": 50, "rounds": 8, "elites": 48, "noise": 0.6},
    "cem-reduced": {"samples": 128, "horizon": 40, "rounds": 6, "elites": 12, "noise": 0.6},
    "mppi": {"samples": 512, "horizon": 40, "rounds": 15, "temperature": 0.3, "noise": 0.4, "cost_scale": 0.2},
    "greedy": {"samples": 16, "horizon": 2},
    "random": {"samples": 1, "horizon": 1},  # the random baseline
}
COST_FUNCTIONS = ("wavefront", "code", "closest", "experience", "walking", "straight")
PRIVILEGED_COST_FUNCTIONS = ("walking", "straight")  # these read the true room


class PlannerSettings(Schema):
    """Values that are left out come from `PLANNERS`. A user's own planner starts from the reduced CEM's."""

    name: str
    samples: SampleCount  # action sequences in an iteration
    horizon: Horizon
    rounds: IterationCount = 1
    elites: SampleCount = 1
    temperature: Temperature = 1  # MPPI's λ
    noise: Scale = 1  # the initial standard deviation of each component of a normalized action
    cost_scale: Scale = 1
    carry_out: Horizon = 5  # the receding horizon: actions applied before replanning

    @model_validator(mode="before")
    @classmethod
    def _apply_planner_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        name = str(values.get("name"))
        if name not in PLANNERS and not is_plugin(name):
            raise make_unknown_name_error("planner", name, [*PLANNERS, "file.py:Name"])
        return PLANNERS.get(name, PLANNERS["cem-reduced"]) | values

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.elites > self.samples and self.name in PLANNERS:
            raise ValueError(f"cannot keep {self.elites} elites of {self.samples} samples")
        if self.samples * self.horizon > MAX_ROLLOUT_STEPS:
            raise ValueError(
                f"samples × horizon must be at most {MAX_ROLLOUT_STEPS:,}, not {self.samples:,} × {self.horizon:,}"
            )
        return self


class PlanSettings(Schema):
    """How to plan. Whatever is left out becomes the best label-free choice for the model."""

    measure: str | None = None
    planner: str | None = None
    samples: SampleCount | None = None
    horizon: Horizon | None = None
    rounds: IterationCount | None = None
    elites: SampleCount | None = None
    temperature: Temperature | None = None
    noise: Scale | None = None
    cost_scale: Scale | None = None
    grid: IntField = Field(32, ge=4, le=320)  # cells a side of the grid that `walking` and `straight` decode to
    walk: IntField = Field(5000, ge=10, le=200_000)  # real steps that `experience` explores each room for

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if self.measure is not None and self.measure not in COST_FUNCTIONS and not is_plugin(self.measure):
            raise make_unknown_name_error("measure", self.measure, [*COST_FUNCTIONS, "file.py:Name"])
        if self.planner is not None:
            self.get_planner_settings()
        return self

    def resolve_defaults(self, metadata: "CheckpointMetadata | None" = None) -> Self:
        """A copy that names both `measure` and `planner`. Without `metadata`, for a model whose locator works."""
        measure = self.measure or (metadata.get_default_planning()[0] if metadata else "wavefront")
        return self.copy_with(measure=measure, planner=self.planner or self._choose_planner(measure))

    def explain(self, metadata: "CheckpointMetadata") -> str:
        """Which cost function and planner these settings select for a model, and why."""
        resolved = self.resolve_defaults(metadata)
        reason = "the measure was requested" if self.measure else metadata.get_default_planning()[2]
        return f"measure {resolved.measure} with planner {resolved.planner} ({reason})"

    def get_planner_settings(self) -> PlannerSettings:
        """Every setting of the planner, which must be named."""
        values = self.model_dump(include=set(PlannerSettings.model_fields), exclude_none=True)
        for key in values:
            if self.planner in PLANNERS and key not in PLANNERS[self.planner] and key != "cost_scale":
                raise ValueError(f"the {self.planner} planner has no {'lambda' if key == 'temperature' else key}")
        return PlannerSettings.parse(values | {"name": self.planner})

    def _choose_planner(self, measure: str) -> str:
        if self.temperature:
            return "mppi"
        has_sampling_settings = any((self.rounds, self.elites, self.noise, self.cost_scale))
        return "greedy" if measure == "wavefront" and not has_sampling_settings else "cem-reduced"
