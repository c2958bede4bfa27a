import math

import pytest
import torch

from engine.card import CheckpointMetadata, Design
from engine.data.simulated import SimulatedDataset
from engine.experiments.train import validation
from engine.experiments.train.trainer import Trainer
from engine.models.base import SequenceBatch, View, WorldModel
from engine.models.checkpoint import Checkpoint, load_checkpoint, serialize_checkpoint
from engine.models.locator import VectorLocator
from engine.settings import TrainSettings
from tests.engine.experiments.train.point_worlds import PointDataset

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def short_validation(monkeypatch):
    monkeypatch.setattr(validation, "FRAME_COUNT", 3000)


def validate_bundled(checkpoint):
    dataset = SimulatedDataset(TrainSettings.parse(checkpoint.metadata.training), CPU)
    return validation.validate_model(checkpoint, dataset)


def train_and_validate(world=None, **values):
    settings = TrainSettings.parse(values)
    trainer = Trainer(settings, CPU, world and PointDataset(settings, **world))
    list(trainer.run())
    return trainer.finish().metadata.health


class StateModel(WorldModel):
    """The latent is the newest frame and its difference from the previous one. The dynamics are a double integrator."""

    def __init__(self):
        super().__init__()
        self.locator = VectorLocator(4)

    def encode(self, observations):
        previous, position = observations.flatten(1).chunk(2, 1)
        return View(torch.cat([position, position - previous], 1), observations[:, :0, 0, 0])

    def predictor(self, scene):
        def predict(latents, actions):
            velocity = latents[:, 2:] + actions
            return torch.cat([latents[:, :2] + velocity, velocity], 1)

        return predict


class DoubleIntegratorDataset:
    """Each frame is one pixel that holds the position."""

    def get_batch(self, index):
        actions = 0.3 * torch.randn(1, 64, 5, 2, generator=torch.Generator().manual_seed(index))
        positions = torch.nn.functional.pad(actions, (0, 0, 1, 0)).cumsum(2).cumsum(2)
        observations = torch.cat([positions[:, :, :-1], positions[:, :, 1:]], 3)
        return SequenceBatch(observations[..., None, None], actions[:, :, 1:])

    def get_validation_batch(self, index):
        return self.get_batch(1000 + index)

    def compute_collision_rates(self):
        return None, None


@pytest.mark.parametrize("name", ["spatial", "spatial-plain", "spatial-ts10", "vector"])
def test_bundled_model_passes_and_is_not_modified(name):
    checkpoint = load_checkpoint(name)
    content = serialize_checkpoint(checkpoint)
    health = validate_bundled(checkpoint)
    assert (health.verdict, health.failure, health.can_locate) == ("passed", None, True)
    assert health.shuffled_action_error > 10 * health.prediction_error
    assert serialize_checkpoint(checkpoint) == content


@pytest.mark.parametrize(
    ("damage", "verdict", "message"),
    [
        (lambda model: model.sort.weight.zero_(), "collapsed", "barely varies"),
        (lambda model: model.scatter.weight.zero_(), "cannot plan", "no better than assuming no change"),
        (lambda model: model.look.weight[:, 1].zero_(), "cannot plan", "walking through"),
        (lambda model: model.mix.bias.fill_(math.nan), "diverged", "NaN"),
    ],
)
def test_damaged_model_fails(damage, verdict, message):
    checkpoint = load_checkpoint("spatial")
    damage(checkpoint.model)
    health = validate_bundled(checkpoint)
    assert health.verdict == verdict
    assert message in health.failure


def test_planning_error_is_chance_if_actions_are_ignored():
    checkpoint = load_checkpoint("vector")
    checkpoint.model.change[0].weight[:, -2:] = 0
    health = validate_bundled(checkpoint)
    assert health.planning_error == pytest.approx(1, abs=0.1)
    assert health.shuffled_action_error == pytest.approx(health.prediction_error)


def test_probe_of_velocity_is_not_accepted_as_position():
    design = Design(model="vector", width=2, planes=4, history=2)
    checkpoint = Checkpoint("exact", StateModel(), CheckpointMetadata(design=design, training={"model": "vector"}))
    dataset = DoubleIntegratorDataset()
    health = validation.finalize_checkpoint(checkpoint, dataset).metadata.health
    observations, actions = dataset.get_batch(0)
    latents = checkpoint.model.encode(observations.flatten(0, 2)).code.unflatten(0, (64, 5))
    assert (checkpoint.model.locator(latents).diff(dim=1) - actions[0]).abs().median() < 0.02
    assert (health.verdict, health.planning_error, health.bumps_foreseen) == ("passed", 0, None)
    assert health.get_default_planning()[:2] == ("closest", "cem-reduced")


@pytest.mark.parametrize("model", ["spatial", "vector"])
def test_short_run_is_undertrained(model):
    health = train_and_validate(model=model, steps=20)
    assert health.verdict == "undertrained"
    assert "collapse" not in health.failure


def test_run_without_regularizer_collapses():
    health = train_and_validate(model="vector", steps=20, spread=0)
    assert health.verdict == "collapsed"
    assert "--spread or --sigreg" in health.failure


@pytest.mark.parametrize(
    ("model", "world", "cause"),
    [
        ("spatial", {"momentum": 0.5}, "momentum"),
        ("vector", {"momentum": 0.8}, "--history 2"),
        ("vector", {"shuffle_actions": True}, "actions do not explain the motion"),
        ("vector", {"position_noise": 0.04}, "noisy"),
    ],
)
def test_unsuitable_data_is_named(model, world, cause):
    health = train_and_validate(world, model=model, steps=200)
    assert health.verdict == "cannot plan"
    assert cause in health.failure
    assert health.bumps_foreseen is None  # it would rest on the locator, which has failed
