"""Adaptation in outside environments, for models with a learned latent."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from engine.envs.gymnasium_env import open_env
from engine.errors import InputError
from engine.experiments.adapt import Adaptation, finetuning
from engine.experiments.adapt.exploration import ExplorationBuffer
from engine.experiments.adapt.source import open_source_domain
from engine.experiments.train import validation
from engine.experiments.train.factory import make_trainer
from engine.models.checkpoint import load_checkpoint, serialize_checkpoint
from engine.settings import AdaptSettings, TrainSettings
from tests.engine.experiments.adapt.changed_envs import write_config


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A directory with `model`, a vector model of `PointEnv`, and with its dataset `data`."""
    directory = tmp_path_factory.mktemp("trained")
    env = str(write_config(directory / "old.toml", "PointEnv"))
    values = {"model": "vector", "env": env, "episodes": 100, "episode_steps": 30, "steps": 400, "history": 1}
    trainer = make_trainer(TrainSettings.parse(values), torch.device("cpu"), directory / "data")
    list(trainer.run())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(validation, "FRAME_COUNT", 1000)
        (directory / "model").write_bytes(serialize_checkpoint(trainer.finish()))
    return directory


@pytest.mark.slow
def test_reversed_actions_are_learned_without_replay(lab, trained, monkeypatch):
    monkeypatch.setattr(finetuning, "ANNEALING_UPDATES", 400)
    env = write_config("new.toml", "PointEnv", gain=-1.0, episode_steps=25)
    result = lab.json(
        "adapt", trained / "model", "--env", env, "--steps", 300, "--no-replay", "--data", trained / "data"
    )
    before = result["before"]
    after = result["after"]
    assert before["new"]["share"] < 0.1 < 0.3 < after["new"]["share"]
    assert after["old"]["share"] < 0.2 < 0.6 < before["old"]["share"]
    assert (result["checkpoint"], result["env"]) == ("runs/model-new.safetensors", "new.toml")
    assert len(result["scores"]) == 21


@pytest.mark.usefixtures("short_updates")
def test_no_training_sequence_crosses_a_reset(trained, tmp_path, monkeypatch):
    starts = []
    get_sequences = ExplorationBuffer.get_sequences
    monkeypatch.setattr(
        ExplorationBuffer,
        "get_sequences",
        lambda self, indices, length: starts.extend(indices.tolist()) or get_sequences(self, indices, length),
    )
    with open_env(write_config(tmp_path / "new.toml", "PointEnv", episode_steps=9), 1, "train") as env:
        adaptation = Adaptation(load_checkpoint(trained / "model"), env, AdaptSettings(steps=30), trained / "data")
        list(adaptation.run())
    assert set(starts) == {0, 1, 2, 9, 10, 11, 18, 19, 20}


@pytest.mark.usefixtures("short_updates")
def test_worker_crash_keeps_work_and_resumes_exactly(lab, trained):
    env = write_config("new.toml", "PointEnv", crash_file=str(Path("crash").absolute()))
    command = ("adapt", trained / "model", "--env", env, "--steps", 50, "--data", trained / "data", "--out")
    Path("crash").touch()
    assert "environment new.toml" in lab.refusal(*command, "resumed")
    assert len(list(Path().glob(".resumed.adapting/*.state"))) == 1
    Path("crash").unlink()
    assert lab.json(*command, "resumed")["scores"] == lab.json(*command, "uninterrupted")["scores"]
    assert Path("resumed").read_bytes() == Path("uninterrupted").read_bytes()


@pytest.mark.usefixtures("short_updates")
def test_replay_data_is_found_in_run_directory_and_verified(lab, trained):
    env = write_config("env.toml", "PointEnv")
    lab("train", "vector", "--env", env, "--episodes", 20, "--episode-steps", 20, "--steps", 2, "--out", "run")
    first = lab.json("adapt", "run", "--env", env, "--steps", 10)
    assert lab.json("adapt", first["checkpoint"], "--env", env, "--steps", 10)["after"]["old"]["of"] > 0

    shutil.rmtree("run/data")
    shutil.copytree(trained / "data", "run/data")
    assert "has changed at" in lab.refusal("adapt", "run", "--env", env, "--steps", 10)
    assert "its fingerprint is" in lab.refusal("adapt", "run", "--env", env, "--steps", 10, "--data", "run/data")
    shutil.rmtree("run/data")
    assert "pass --data with its path, or --no-replay" in lab.refusal("adapt", "run", "--env", env, "--steps", 10)
    assert "old world has no score" in lab.text("adapt", "run", "--env", env, "--steps", 10, "--no-replay")


def test_dataset_without_stored_fingerprint_is_replayed_only_if_named(trained):
    checkpoint = load_checkpoint(trained / "model")
    metadata = checkpoint.metadata.copy_with(
        intake=checkpoint.metadata.intake.model_dump(exclude={"dataset_fingerprint"}),
        training={"model": "vector", "data": str(trained / "data")},
    )
    checkpoint = replace(checkpoint, metadata=metadata)
    with pytest.raises(InputError, match="stores no fingerprint"):
        open_source_domain(checkpoint, None).open_sequences()
    record = open_source_domain(checkpoint, trained / "data").get_record()
    adapted = replace(checkpoint, metadata=metadata.copy_with(adapted=[record]))
    assert open_source_domain(adapted, None).get_record() == record


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"action_size": 2}, "its actions have size 3"),
        ({"side": 30}, "frames of shape"),
        ({"episode_steps": 4}, "episodes of .* are too short"),
    ],
)
def test_unfit_environment_is_refused(trained, tmp_path, arguments, cause):
    config = write_config(tmp_path / "new.toml", "PointEnv", **arguments)
    with open_env(config, 1, "train") as env, pytest.raises(InputError, match=cause):
        Adaptation(load_checkpoint(trained / "model"), env, AdaptSettings(replay=False))
