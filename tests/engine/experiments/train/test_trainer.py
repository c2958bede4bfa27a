from pathlib import Path

import pytest
import torch
from safetensors.torch import load, save

from engine.errors import InputError
from engine.experiments.adapt import Adaptation
from engine.experiments.evaluate.evaluation import run_evaluation
from engine.experiments.train import memory, validation
from engine.experiments.train.trainer import Trainer
from engine.models.checkpoint import load_checkpoint, serialize_checkpoint
from engine.settings import AdaptSettings, EvalSettings, TrainSettings
from engine.world.room import THREE_DOORS, standard_room

TIED_MODEL = f"{Path(__file__).with_name('tied_model.py')}:TiedModel"


@pytest.fixture
def short_validation(monkeypatch):
    monkeypatch.setattr(validation, "FRAME_COUNT", 100)
    monkeypatch.setattr("engine.models.locator.Locator.fit_steps", 10)


def make_trainer(**values):
    return Trainer(TrainSettings.parse(values), torch.device("cpu"))


def train_checkpoint(**values):
    trainer = make_trainer(**values)
    assert [record.alarm for record in trainer.run()][-1] is None
    return trainer.finish()


@pytest.mark.parametrize(
    "values",
    [
        {"ts_weight": 10},
        {"model": "vector"},
        {"model": "vector", "inverse": 1, "clip_spread": 1, "ts_weight": 1},
        {"model": "vector", "sigreg": 0.1, "spread": 0, "room": "maze:1-2", "history": 2, "action_repeat": 2},
        {"model": TIED_MODEL},
    ],
)
def test_resuming_twice_is_bit_exact(values):
    uninterrupted = make_trainer(steps=40, clips=4, **values)
    expected_record = list(uninterrupted.run())[-1]
    state = None
    for stop_step in (10, 30, 40):
        torch.rand(stop_step)  # the caller's use of the default generator must not matter
        resumed = make_trainer(steps=40, clips=4, **values)
        if state:
            resumed.restore(load(state))
        actual_record = next(record for record in resumed.run() if record.step == stop_step)
        state = save(resumed.get_state())
    assert actual_record == expected_record
    assert ("sigreg" in actual_record.losses) == ("sigreg" in values)
    assert state == save(uninterrupted.get_state())


def test_training_preserves_global_generator():
    expected = torch.get_rng_state()
    list(make_trainer(model=TIED_MODEL, steps=2).run())
    assert torch.get_rng_state().equal(expected)


@pytest.mark.usefixtures("short_validation")
def test_tied_model_saves_loads_and_adapts(tmp_path):
    trained = train_checkpoint(model=TIED_MODEL, steps=10, clips=4)
    path = tmp_path / "tied.safetensors"
    path.write_bytes(serialize_checkpoint(trained))
    loaded = load_checkpoint(f"{path}@{TIED_MODEL}")
    assert loaded.digest == trained.digest
    assert loaded.model.tied.weight is loaded.model.shared.weight
    assert loaded.model.norm.num_batches_tracked == 10  # neither construction nor validation ran in training mode

    adaptation = Adaptation(loaded, standard_room(0.8), AdaptSettings(steps=10, replay=False))
    list(adaptation.run())
    path.write_bytes(serialize_checkpoint(adaptation.checkpoint()))
    adapted = load_checkpoint(f"{path}@{TIED_MODEL}").model
    assert not adapted.shared.weight.equal(loaded.model.shared.weight)
    assert adapted.norm.running_mean.equal(loaded.model.norm.running_mean)


@pytest.mark.usefixtures("short_validation")
def test_checkpoint_stores_shapes_and_rooms(tmp_path):
    values = {"image_size": 48, "history": 3, "action_repeat": 2}
    path = tmp_path / "model.safetensors"
    path.write_bytes(serialize_checkpoint(train_checkpoint(model="vector", steps=1, room="zigzag", **values)))
    checkpoint = load_checkpoint(path)
    metadata = checkpoint.metadata
    assert (values | {"planes": 6}).items() <= metadata.design.model_dump().items()
    assert (metadata.doors, [room.name for room in metadata.rooms]) == ((), ["zigzag"])
    assert checkpoint.model.encode(torch.zeros(5, 6, 48, 48)).code.shape == (5, 32)


def test_ts_weight_does_not_change_initial_weights():
    plain, smoothed = (make_trainer(ts_weight=weight).get_state() for weight in (0, 10))
    assert save(plain) == save(smoothed)


def test_batch_larger_than_memory_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "get_available_bytes", lambda device: 16 * 2**30)
    with pytest.raises(InputError, match=r"clips=1024, horizon=16, width=512 .* has 16.0 GiB available"):
        make_trainer(clips=1024, horizon=16, width=512)


def test_memory_estimate_matches_activation_count():
    trainer = make_trainer(width=256, horizon=16)
    hidden_map_bytes = 256 * 16 * 16 * 4
    expected = 3 * 16 * hidden_map_bytes  # each step saves the FiLM input and two ReLU outputs
    actual = memory.estimate_bytes_per_sequence(trainer.model, trainer.dataset.get_batch(0))
    assert actual == pytest.approx(expected, rel=0.05)


@pytest.mark.slow
def test_fresh_spatial_model_reaches_goals():
    checkpoint = train_checkpoint(ts_weight=10, seed=7)
    assert checkpoint.metadata.health.verdict == "passed"
    assert run_evaluation(checkpoint, EvalSettings(doors=THREE_DOORS, measure="code", seed=1)).reached >= 47
    assert run_evaluation(checkpoint, EvalSettings(seed=1)).reached >= 205
