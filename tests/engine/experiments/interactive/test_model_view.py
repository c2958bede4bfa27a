import numpy as np
import pytest
import torch

from engine.envs.oracle import open_model
from engine.experiments.interactive.room_episode import InteractiveEpisode
from engine.strategy import PlanSettings
from engine.world.camera import render
from engine.world.episodes import EpisodeSpec
from engine.world.room import standard_room

ROOM = standard_room(0.5)
SPEC = EpisodeSpec((0.2, 0.8), (0.8, 0.2))


def drive_one_step(model):
    """Return the checkpoint, and the snapshots before and after the action (1, 0), which leads to (0.25, 0.8)."""
    checkpoint = open_model(model)
    episode = InteractiveEpisode(checkpoint, ROOM, SPEC, PlanSettings(), 0)
    before = episode.get_snapshot("none")
    episode.step((1.0, 0.0))
    return checkpoint, before, episode.get_snapshot("code")


def locate_agent(image):
    """The brightest pixel of the red channel, as fractions with y up."""
    row, column = np.unravel_index(image[..., 0].argmax(), image.shape[:2])
    return (column + 0.5) / 32, 1 - (row + 0.5) / 32


@pytest.mark.parametrize("name", ["spatial", "vector"])
def test_latents_match_encoder_and_predictor(name):
    checkpoint, before, after = drive_one_step(name)
    model = checkpoint.model
    encoded = model.encode(render(ROOM, torch.tensor([SPEC.start, (0.25, 0.8), SPEC.goal])))
    predicted = model.predictor(encoded.scene[:1])(encoded.code[:1], torch.tensor([[1.0, 0.0]]))[0]
    view = after.model_view
    assert before.model_view.predicted is None
    assert np.allclose(view.actual.values, encoded.code[1], atol=0.05)
    assert np.allclose(view.goal.values, encoded.code[2], atol=0.05)
    assert np.allclose(view.predicted.values, predicted, atol=0.05)
    error = np.sqrt(np.mean((view.predicted.values - view.actual.values) ** 2)) / model.latent_scale
    assert after.prediction_errors == pytest.approx([error], rel=1e-3)
    assert (after.heatmap is None) == (name == "vector")


def test_images_and_keypoints_are_upright():
    view = drive_one_step("keypoint")[2].model_view
    assert locate_agent(view.observation) == pytest.approx((0.25, 0.8), abs=1 / 32)
    assert locate_agent(view.goal_image) == pytest.approx(SPEC.goal, abs=1 / 32)
    assert view.actual.keypoint.image_position == pytest.approx((0.25, 0.8), abs=1 / 32)
    assert view.predicted.keypoint.image_position == pytest.approx((0.25, 0.8), abs=1 / 32)
