from dataclasses import replace

import numpy as np
import pytest
import torch

from engine.data.checks import CHECKS
from engine.experiments.train.factory import make_trainer
from engine.planning.batch_agent import BatchAgent
from engine.settings import TrainSettings
from engine.strategy import PlanSettings
from tests.engine.models.keypoint.point_worlds import PointWorld, run_episodes, save_dataset

UNSEEN_WALLS = ((12, 0, 15, 22), (24, 9, 27, 32))
SMALL_WORLD = PointWorld(width=20, height=16, walls=((9, 0, 11, 6),), gain=1.0)


def make_data_trainer(tmp_path, frames, actions, **settings):
    data = save_dataset(tmp_path / "episodes.npz", frames, actions)
    return make_trainer(TrainSettings.parse({"model": "keypoint", "data": data, **settings}), torch.device("cpu"))


def train(trainer):
    for _ in trainer.run():
        pass
    return trainer.finish()


def assert_solves_unseen_layout(tmp_path, world, **settings):
    checkpoint = train(make_data_trainer(tmp_path, *world.collect(80, 40)[:2], **settings))
    assert checkpoint.metadata.health.verdict == "passed"
    success, _ = run_episodes(BatchAgent(checkpoint, PlanSettings()), replace(world, walls=UNSEEN_WALLS), 8, 120)
    assert success.all()
    return checkpoint.model


def test_learns_a_noisy_world_with_momentum_and_a_distractor(tmp_path):
    world = PointWorld(
        momentum=0.7,
        gain=0.5,
        axes=((0.6, 0.8), (0.8, -0.6)),
        marker_color=(40, 200, 60),
        distractor_color=(30, 60, 240),
        noise_std=6,
        jpeg_quality=75,
    )
    model = assert_solves_unseen_layout(tmp_path, world, steps=600, clips=64)
    assert model.dynamics.motion.momentum == pytest.approx(0.7, abs=0.11)


@pytest.mark.slow
@pytest.mark.parametrize(
    "world",
    [
        PointWorld(floor_color=(0, 0, 0), wall_color=(255, 255, 255), agent_color=(255, 255, 255)),
        PointWorld(gain=4.0, radius=2.5),
        PointWorld(momentum=0.95, gain=0.15),
        PointWorld(distractor_color=(0, 0, 0), agent_color=(220, 140, 90)),
    ],
    ids=["agent of the walls' color", "long steps", "slippery", "distractor of higher contrast"],
)
def test_defaults_suit_other_worlds(tmp_path, world):
    assert_solves_unseen_layout(tmp_path, world)


def test_large_frames_are_downsampled(tmp_path):
    world = PointWorld(width=150, height=100, walls=(), radius=6, gain=4)
    frames, actions, positions = world.collect(12, 20)
    trainer = make_data_trainer(tmp_path, frames, actions, steps=600)
    next(record for record in trainer.run() if "scene" in record.losses)
    model = trainer.model
    assert model.downsampling == 3
    latents = model.encode(torch.from_numpy(trainer.source.preprocessor.process_frames(frames[:, -1]))).code
    np.testing.assert_allclose(model.get_image_positions(latents).numpy() * (150, 100), positions[:, -1], atol=1.5)


def test_resuming_in_any_stage_gives_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("engine.experiments.train.keypoint.detector.CANDIDATE_STEPS", 20)
    monkeypatch.setattr("engine.experiments.train.keypoint.trainer.VELOCITY_REFRESH_INTERVAL", 7)
    frames, actions, _ = replace(SMALL_WORLD, momentum=0.7, gain=0.4).collect(12, 20)
    trainer = make_data_trainer(tmp_path, frames, actions, steps=80, clips=8)
    states = {record.step: (list(record.losses)[1], trainer.get_state()) for record in trainer.run()}
    expected = trainer.finish()
    assert [states[step][0] for step in (10, 20, 60)] == ["detector", "scene", "prediction"]
    for step in (10, 20, 60, 80):
        resumed = make_trainer(trainer.settings, trainer.device)
        resumed.restore(states[step][1])
        actual = train(resumed)
        assert resumed.step == 80
        assert actual.digest == expected.digest
        assert actual.metadata == expected.metadata


def freeze_frames(frames, actions, positions):
    return frames[:, :1].repeat(frames.shape[1], 1), actions


def drop_action_axis(frames, actions, positions):
    return frames, actions[..., :1]


def move_camera(frames, actions, positions):
    rng = np.random.default_rng(0)
    texture = rng.integers(0, 255, (10, 10, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    corners = positions.astype(int).reshape(-1, 2)
    return np.stack([texture[y : y + 16, x : x + 20] for x, y in corners]).reshape(frames.shape), actions


def add_identical_object(frames, actions, positions):
    return np.minimum(frames, np.roll(frames, 1, 0)), actions


def rotate_actions_with_time(frames, actions, positions):
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, (len(actions), 1)) + 0.3 * np.arange(actions.shape[1])
    rotated = (actions[..., 0] + 1j * actions[..., 1]) * np.exp(1j * angles)
    return frames, np.stack([rotated.real, rotated.imag], -1)


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (freeze_frames, "nothing moves"),
        (drop_action_axis, "an action has size 1"),
        (move_camera, "moving camera"),
        (add_identical_object, "several things move"),
        (rotate_actions_with_time, "is a point that the actions push"),
    ],
)
def test_failure_names_the_broken_assumption(tmp_path, monkeypatch, corrupt, cause):
    monkeypatch.setattr("engine.experiments.train.keypoint.detector.CANDIDATE_STEPS", 30)
    monkeypatch.setattr("engine.experiments.train.keypoint.validation.MIN_STEPS_TO_JUDGE", 0)
    frames, actions = corrupt(*SMALL_WORLD.collect(40, 24))
    trainer = make_data_trainer(tmp_path, frames, actions, steps=60, clips=16, ignore_checks=list(CHECKS))
    health = train(trainer).metadata.health
    assert health.verdict == "cannot plan"
    assert cause in health.failure
