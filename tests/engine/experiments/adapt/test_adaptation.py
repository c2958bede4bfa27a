"""Adaptation in the built-in rooms."""

import copy
from dataclasses import replace
from typing import get_args

import pytest
import torch
from torch import nn

from engine.card import TrainingRoom
from engine.data.simulated import SimulatedDataset
from engine.experiments.adapt import Adaptation, replay
from engine.experiments.adapt.plain_learner import PlainLearner
from engine.experiments.adapt.source import SimulatedSource
from engine.experiments.adapt.validation import MixedDataset
from engine.experiments.diagnose.crossings import count_straight_runs, count_wall_crossings
from engine.experiments.train.trainer import Trainer
from engine.models.base import View
from engine.models.checkpoint import load_checkpoint
from engine.models.vector import VectorModel
from engine.settings import AdaptPart, AdaptSettings, TrainSettings
from engine.world.camera import render
from engine.world.catalog import find_room
from engine.world.room import STEP_SIZE, standard_room
from engine.world.simulator import is_free, step

MOVED_DOOR = standard_room(0.8)


def run_adaptation(checkpoint="vector", room=MOVED_DOOR, **settings):
    checkpoint = load_checkpoint(checkpoint) if isinstance(checkpoint, str) else checkpoint
    adaptation = Adaptation(checkpoint, room, AdaptSettings(**settings))
    return adaptation, list(adaptation.run())


def load_vector_with(**metadata_values):
    checkpoint = load_checkpoint("vector")
    return replace(checkpoint, metadata=checkpoint.metadata.copy_with(**metadata_values))


@pytest.mark.slow
def test_moved_door_is_learned_and_only_replay_keeps_old_door():
    adaptation, _ = run_adaptation(steps=300)
    original = load_checkpoint("vector")
    adapted = adaptation.checkpoint()
    assert adaptation.original.digest == original.digest
    assert count_wall_crossings(original, MOVED_DOOR).open_right == 0
    assert count_wall_crossings(adapted, MOVED_DOOR).open_right >= 5
    assert count_wall_crossings(adapted, MOVED_DOOR).right >= 28
    assert count_wall_crossings(adapted, standard_room(0.5)).right >= 33
    assert adapted.metadata.doors == (0.5, 0.8)
    assert adapted.metadata.health.failure is None
    assert adapted.metadata.can_locate
    assert adapted.metadata.adapted[0]["from"] == original.digest

    without_replay, _ = run_adaptation(steps=300, replay=False)
    assert without_replay.scores[-1].old.right <= 30
    assert without_replay.checkpoint(validate=False).metadata.doors == (0.8,)


@pytest.mark.usefixtures("short_updates")
@pytest.mark.parametrize("wander", ["curious", "plain"])
def test_progress_forms_one_trajectory_of_legal_actions(wander):
    adaptation, records = run_adaptation("spatial", steps=25, wander=wander)
    assert [(record.step, len(record.surprises)) for record in records] == [(10, 10), (20, 10), (25, 5)]
    positions = torch.tensor(
        [records[0].trajectory[0], *(point for record in records for point in record.trajectory[1:])]
    )
    actions = adaptation.target.trajectory.actions
    assert actions.norm(dim=1).max() <= 1 + 1e-6
    torch.testing.assert_close(step(MOVED_DOOR, positions[:-1], actions), positions[1:])
    assert adaptation.learner.prediction_errors.median() < 0.2


@pytest.mark.usefixtures("short_updates")
@pytest.mark.parametrize("wander", ["curious", "plain"])
def test_no_replay_opens_no_old_data(wander, monkeypatch):
    monkeypatch.delattr(SimulatedSource, "open_sequences")
    adaptation, _ = run_adaptation(steps=20, wander=wander, replay=False)
    assert adaptation.checkpoint().metadata.adapted[0]["replay_transitions"] == 0


@pytest.mark.usefixtures("short_updates")
def test_plain_form_trains_every_layer_on_stored_training_sequences(monkeypatch):
    batches = []
    backpropagate = PlainLearner._backpropagate
    monkeypatch.setattr(
        PlainLearner,
        "_backpropagate",
        lambda self, batch, rng: batches.append(batch) or backpropagate(self, batch, rng),
    )
    original = load_checkpoint("vector")
    adaptation = Adaptation(original, MOVED_DOOR, AdaptSettings(steps=20, wander="plain", replay_size=192))
    assert adaptation.adapted.digest == original.digest
    list(adaptation.run())
    for name, weight in adaptation.adapted.model.named_parameters():
        assert weight.equal(original.model.get_parameter(name)) == name.startswith("locator"), name

    training_batch = SimulatedDataset(TrainSettings.parse(original.metadata.training), torch.device("cpu")).get_batch(0)
    walk_frames = adaptation.target.trajectory.read_frames(torch.arange(21)).flatten(1)
    assert len(batches) == 6
    for observations, actions in batches:
        assert (observations[0].flatten(0, 1).flatten(1)[:, None] == walk_frames).all(2).any(1).all()
        assert actions[1].equal(training_batch.actions[0, :, :6])
        torch.testing.assert_close(observations[1], training_batch.observations[0, :, :7], atol=1e-3, rtol=0)


@pytest.mark.usefixtures("short_updates")
@pytest.mark.parametrize("wander", ["curious", "plain"])
def test_restored_state_gives_same_weights(wander):
    settings = AdaptSettings(steps=30, wander=wander)
    first, second = (Adaptation(load_checkpoint("vector"), MOVED_DOOR, settings) for _ in range(2))
    phases = first.run()
    next(phases)
    second.restore(first.get_state())
    assert list(phases) == list(second.run())
    assert first.adapted.digest == second.adapted.digest


@pytest.mark.slow
@pytest.mark.usefixtures("short_updates")
def test_each_ablation_changes_the_result(monkeypatch):
    monkeypatch.setattr(replay, "MAX_REPLAY_BYTES", 1 << 30)
    ablations = [(), *((part,) for part in get_args(AdaptPart))]
    assert len({run_adaptation(steps=40, ablate=parts)[0].adapted.digest for parts in ablations}) == len(ablations)


def test_domain_offset_shifts_new_latents_and_keeps_old_ones():
    original = load_checkpoint("vector").model
    model = copy.deepcopy(original)
    old_room = standard_room(0.5)
    positions = torch.rand(3000, 2, generator=torch.Generator().manual_seed(0))
    positions = positions[is_free(old_room, positions) & is_free(MOVED_DOOR, positions)]
    source_observations = render(old_room, positions[500:])
    positions = positions[:500]
    assert not model.add_domain_offset(source_observations, render(old_room, positions[0])).any()

    offset = model.add_domain_offset(source_observations, render(MOVED_DOOR, positions[0]))
    latents = original.encode(render(old_room, positions)).code
    assert offset.norm() == pytest.approx(8, abs=0.01)
    torch.testing.assert_close(model.encode(render(old_room, positions)).code, latents, atol=0.02, rtol=0)
    torch.testing.assert_close(model.encode(render(MOVED_DOOR, positions)).code, latents + offset, atol=0.02, rtol=0)
    displacements = model.locator(latents + offset).diff(dim=0)
    assert (displacements - positions.diff(dim=0) / STEP_SIZE).norm(dim=1).median() < 0.5


@pytest.mark.usefixtures("short_updates")
def test_old_room_stays_first_trained_over_chain_without_replay():
    checkpoint = load_checkpoint("vector")
    for door in (0.8, 0.2, 0.7):
        adaptation, _ = run_adaptation(checkpoint, standard_room(door), steps=10, replay=False)
        assert adaptation.old_doors == (0.5,)
        assert adaptation.scores[0].old == count_wall_crossings(checkpoint, standard_room(0.5))
        checkpoint = adaptation.checkpoint(validate=False)
        assert checkpoint.metadata.doors == (door,)


@pytest.mark.usefixtures("short_updates")
def test_old_rooms_come_from_metadata_and_no_named_file_is_opened(tmp_path):
    marker_path = tmp_path / "marker"
    code_path = tmp_path / "code.py"
    code_path.write_text(f"open({str(marker_path)!r}, 'w')")
    zigzag = find_room("zigzag")
    training = {"model": f"{code_path}:Model", "losses": [f"{code_path}:Loss"], "room": str(tmp_path / "gone.toml")}
    rooms = [TrainingRoom(name="gone", walls=zigzag.walls)]
    checkpoint = load_vector_with(training=training, doors=(), rooms=rooms, env=f"{code_path}:make_env")

    adaptation, _ = run_adaptation(checkpoint, find_room("trap"), steps=10)
    assert adaptation.scores[0].old == count_straight_runs(checkpoint, zigzag)
    assert (adaptation.source.name, adaptation.old_doors) == ("gone", ())
    second, _ = run_adaptation(adaptation.checkpoint(), steps=10)
    assert [room.walls for room in second.source.open_sequences(8).rooms] == [zigzag.walls, find_room("trap").walls]
    assert second.source.name == "gone"
    assert not marker_path.exists()


@pytest.mark.usefixtures("short_updates")
@pytest.mark.parametrize("locator_error", [0.05, 0.9])
def test_locator_affects_updates_only_if_it_passed_validation(locator_error):
    def adapt_predictor(locator_scale):
        checkpoint = load_vector_with(health={"locator_error": locator_error})
        checkpoint.model.locator.read[2].weight.mul_(locator_scale)
        return run_adaptation(checkpoint, steps=20)[0].adapted.model.change[0].weight

    assert adapt_predictor(1).equal(adapt_predictor(3)) == (locator_error == 0.9)


@pytest.mark.usefixtures("short_updates")
def test_validation_shares_no_frame_with_walk_or_probe(monkeypatch):
    frames = {"get_batch": set(), "get_validation_batch": set()}

    def record_frames(method_name):
        method = getattr(MixedDataset, method_name)

        def get_batch(dataset, index):
            batch = method(dataset, index)
            frames[method_name].update(frame.numpy().tobytes() for frame in batch.observations[:, :, 0].flatten(0, 1))
            return batch

        monkeypatch.setattr(MixedDataset, method_name, get_batch)

    for method_name in frames:
        record_frames(method_name)
    adaptation, _ = run_adaptation(steps=30)
    adaptation.checkpoint()
    walk_frames = {frame.numpy().tobytes() for frame in adaptation.target.trajectory.read_frames(torch.arange(31))}
    assert frames["get_batch"] & walk_frames
    assert len(frames["get_validation_batch"]) >= 64
    assert not frames["get_validation_batch"] & (frames["get_batch"] | walk_frames)


@pytest.mark.usefixtures("short_updates")
def test_walk_follows_image_size_history_and_action_repeat():
    values = {"model": "vector", "steps": 2, "clips": 4, "image_size": 16, "history": 2, "action_repeat": 3}
    trainer = Trainer(TrainSettings.parse(values), torch.device("cpu"))
    list(trainer.run())
    adaptation, (record,) = run_adaptation(trainer.finish(), steps=10)
    trajectory = adaptation.target.trajectory
    positions = torch.tensor(record.trajectory)
    expected_positions = positions[:-1]
    for _ in range(3):
        expected_positions = step(MOVED_DOOR, expected_positions, trajectory.actions)
    torch.testing.assert_close(positions[1:], expected_positions)
    frames = nn.functional.interpolate(render(MOVED_DOOR, positions), 16, mode="bilinear", antialias=True)
    expected_observations = torch.cat([frames[[0, 0, 4]], frames[[0, 1, 5]]], 1)
    torch.testing.assert_close(trajectory.read_observations(torch.tensor([0, 1, 5])), expected_observations)
    assert adaptation.checkpoint().digest != adaptation.original.digest


class SharedLayerModel(VectorModel):
    """Its encoder and its predictor both end in `shared`."""

    def __init__(self, design):
        super().__init__(design)
        self.shared = nn.Linear(32, 32)
        self.change.append(self.shared)

    def encode(self, observations):
        latents, context = super().encode(observations)
        return View(self.shared(latents), context)


@pytest.mark.usefixtures("short_updates")
def test_layer_shared_with_encoder_stays_frozen():
    checkpoint = load_checkpoint("vector")
    model = SharedLayerModel(checkpoint.metadata.design).eval().requires_grad_(False)
    adapted = run_adaptation(replace(checkpoint, model=model), standard_room(0.5), steps=10)[0].adapted.model
    assert adapted.shared.weight.equal(model.shared.weight)
    assert not adapted.change[0].weight.equal(model.change[0].weight)
