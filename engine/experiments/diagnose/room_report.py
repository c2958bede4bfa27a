"""The latent space of a model in one built-in room, as `lab diagnose` and the studies report it."""

from dataclasses import dataclass

from engine.card import CheckpointMetadata
from engine.experiments.diagnose import metrics
from engine.models.checkpoint import Checkpoint
from engine.world.room import Room, standard_room


@dataclass(frozen=True)
class LatentSpaceReport:
    latent_std: float
    probe_scores: tuple[float, float]  # R² of x and of y
    latent_radius: float | None
    observation_radius: float
    distance_curve: dict[float, float]
    distance_range: float


def measure_latent_space(checkpoint: Checkpoint, room: Room) -> LatentSpaceReport:
    """Every metric of `metrics` but the error map."""
    curve = metrics.compute_distance_curve(checkpoint, room)
    return LatentSpaceReport(
        latent_std=metrics.compute_latent_std(checkpoint, room),
        probe_scores=metrics.fit_linear_probe(checkpoint, room),
        latent_radius=metrics.compute_latent_radius(checkpoint, room),
        observation_radius=metrics.compute_observation_radius(room),
        distance_curve=curve,
        distance_range=metrics.compute_distance_range(curve),
    )


def get_training_room(metadata: CheckpointMetadata) -> Room:
    """The first room that the model was trained in. For the simulator, the standard one."""
    if metadata.rooms and not metadata.doors:
        return Room.parse(metadata.rooms[0].model_dump())
    return standard_room(metadata.doors[0] if metadata.doors else 0.5)
