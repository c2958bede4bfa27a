"""The doors and models that several studies name."""

from engine.studies.quantities import ProbeMetric, SuccessRate
from engine.studies.tasks import ProbeTask, StudySize, TrainedModel
from engine.world.room import THREE_DOORS

TRAINED_DOOR = (0.5,)
MOVED_DOOR = (0.8,)
FAR_DOORS = (0.1, 0.9)
VECTOR = TrainedModel("vector")
RADIUS_CAP = 0.5  # a wider code fills the agent's half of the room
RECIPE_NOTE = (
    "The encoder models give the verdict: as published, time-similarity shapes the code that the predictor works on. "
    "The spatial models are our improvement, in which it trains only a diffusion of that code."
)


def list_seeded_models(recipe: str, size: StudySize) -> list[TrainedModel]:
    """The model of `recipe` for each training seed of `size`."""
    return [TrainedModel(recipe, seed) for seed in size.training_seeds]


def list_three_door_rates(recipe: str, measure: str, size: StudySize) -> list[SuccessRate]:
    """The trips of each training run at three doors, by the reduced CEM and the cost function `measure`."""
    return [SuccessRate(model, THREE_DOORS, measure) for model in list_seeded_models(recipe, size)]


def make_radius_metric(model: TrainedModel) -> ProbeMetric:
    """The radius that holds 90% of the agent's effect on the latent."""
    return ProbeMetric(ProbeTask(model, "code"), "code radius", cap=RADIUS_CAP)
