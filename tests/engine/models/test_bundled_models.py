import pytest

from engine.experiments.diagnose import metrics
from engine.experiments.diagnose.crossings import count_wall_crossings
from engine.models.checkpoint import load_checkpoint
from engine.world.room import NINE_DOORS, standard_room


def test_plain_model_predicts_crossings_at_all_doors():
    checkpoint = load_checkpoint("spatial-plain")
    for door in NINE_DOORS:
        counts = count_wall_crossings(checkpoint, standard_room(door))
        assert counts.fraction >= 0.89
        assert counts.open_right > counts.open / 2


def test_observation_radius_matches_gaussian():
    # 90% of a squared Gaussian lies within 1.517 standard deviations.
    assert metrics.compute_observation_radius(standard_room(0.5)) == pytest.approx(1.517 / 32, rel=0.03)


def test_radius_and_range_increase_with_ts_weight():
    checkpoints = [load_checkpoint(name) for name in ("spatial-plain", "spatial", "spatial-ts10")]
    room = standard_room(0.5)
    radii = [metrics.compute_latent_radius(checkpoint, room) for checkpoint in checkpoints]
    curves = [metrics.compute_distance_curve(checkpoint, room) for checkpoint in checkpoints]
    ranges = [metrics.compute_distance_range(curve) for curve in curves]
    assert radii[0] < radii[1] < radii[2]
    assert ranges[0] < ranges[1] <= ranges[2]
