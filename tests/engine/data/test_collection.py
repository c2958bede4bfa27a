import errno
import signal
import subprocess
import sys

import numpy as np
import pytest

from engine.action_space import ActionSpace
from engine.data import collection
from engine.data.collection import CollectSettings, collect_episodes
from engine.data.readers import open_dataset
from engine.envs.adapter import derive_reset_seed
from engine.envs.random_policy import CorrelatedRandomPolicy
from engine.errors import InputError
from tests.engine.envs.helpers import TOY_ENVS, write_config
from tests.engine.envs.toy_envs import DotEnv

ENV = f"{TOY_ENVS}:DotEnv"
SETTINGS = CollectSettings(episodes=17, steps=99)  # shards of 5, 5, 5 and 2 episodes


def collect(directory, env=ENV, workers=1, **values):
    return list(collect_episodes(env, directory, SETTINGS.copy_with(**values), workers))


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture(scope="module")
def expected_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("expected")
    collect(directory)
    return read_files(directory)


@pytest.fixture
def dataset_directory(tmp_path, expected_files):
    directory = tmp_path / "data"
    directory.mkdir()
    for name, content in expected_files.items():
        (directory / name).write_bytes(content)
    return directory


@pytest.mark.parametrize("image_format", ["channels_last", "float"])
def test_dataset_replays_in_plain_gymnasium(tmp_path, image_format):
    env = write_config(tmp_path, "DotEnv", arguments={"image_format": image_format})
    assert collect(tmp_path / "data", env, seed=4)[-1] == (17, 17, 1700)
    dataset = open_dataset(tmp_path / "data")
    assert dataset.episode_lengths.tolist() == [100] * 17
    assert dataset.action_space == ActionSpace(low=(-1, -1), high=(1, 1))
    reference = DotEnv(image_format)
    frames = []
    for episode_index, actions in enumerate(dataset.actions.reshape(17, 100, 2)):
        frames.append(reference.reset(seed=derive_reset_seed(4, episode_index, "train"))[0])
        frames += [reference.step(action)[0] for action in actions[:-1]]
    indices = np.random.default_rng(0).integers(1700, size=3000)
    assert np.array_equal(dataset.read_frames(indices), np.array(frames)[indices])


def test_bytes_do_not_depend_on_workers(tmp_path, expected_files):
    collect(tmp_path, workers=3)
    assert read_files(tmp_path) == expected_files


def test_extension_equals_one_collection(tmp_path, expected_files):
    collect(tmp_path, episodes=7)
    fingerprint = open_dataset(tmp_path).fingerprint
    assert collect(tmp_path)[0].episodes_done == 5
    assert read_files(tmp_path) == expected_files
    assert open_dataset(tmp_path).fingerprint != fingerprint


def test_smaller_request_keeps_dataset(dataset_directory, expected_files):
    assert collect(dataset_directory, episodes=3) == [(17, 17, 1700)]
    assert read_files(dataset_directory) == expected_files


def test_interrupted_extension_keeps_dataset_readable(dataset_directory):
    progress = collect_episodes(ENV, dataset_directory, SETTINGS.copy_with(episodes=40), 1)
    assert [next(progress).episodes_done for _ in range(2)] == [15, 20]
    progress.close()
    assert len(open_dataset(dataset_directory).episode_lengths) == 17


def test_resume_after_kill_during_write(tmp_path, expected_files):
    program = """
import os, sys
from pathlib import Path
from engine.data.collection import CollectSettings, collect_episodes
for progress in collect_episodes(sys.argv[1], Path(sys.argv[2]), CollectSettings(episodes=17, steps=99), 1):
    if progress.episodes_done:
        os.fsync = lambda descriptor: os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", program, ENV, tmp_path]).returncode == -signal.SIGKILL
    with pytest.raises(InputError, match="incomplete: run the same `lab collect`"):
        open_dataset(tmp_path)
    assert collect(tmp_path)[0].episodes_done == 5
    assert read_files(tmp_path) == expected_files


def test_resume_after_full_disk(tmp_path, expected_files, monkeypatch):
    write_atomic = collection.write_atomic

    def fail_at_third_shard(path, content):
        if "000002" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_atomic(path, content)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(collection, "write_atomic", fail_at_third_shard)
        collect(tmp_path)
    assert collect(tmp_path)[0].episodes_done == 10
    assert read_files(tmp_path) == expected_files


def test_worker_crash_keeps_finished_shards(tmp_path):
    marker = tmp_path / "repaired"
    arguments = {"failure": "signal", "failing_seed": derive_reset_seed(0, 12, "train"), "repair_marker": str(marker)}
    env = write_config(tmp_path, "FailingEnv", arguments=arguments)
    with pytest.raises(InputError, match=r"episode 12: .* signal 9"):
        collect(tmp_path / "data", env)
    marker.touch()
    assert [progress.episodes_done for progress in collect(tmp_path / "data", env)] == [10, 15, 17]


@pytest.mark.parametrize("damage", ["delete", "truncate", "actions", "frames"])
def test_damaged_shard_is_named_and_restored(dataset_directory, expected_files, damage):
    path = dataset_directory / "shard-000001.safetensors"
    content = bytearray(path.read_bytes())
    if damage == "delete":
        path.unlink()
    elif damage == "truncate":
        path.write_bytes(content[:-10])
    else:
        content[6000 if damage == "actions" else -500] ^= 0xFF
        path.write_bytes(content)
    with pytest.raises(InputError, match=r"shard-000001\.safetensors is missing or damaged"):
        open_dataset(dataset_directory).read_frames(np.arange(1700))
    collect(dataset_directory)
    assert read_files(dataset_directory) == expected_files


def test_different_settings_are_refused(dataset_directory, expected_files):
    with pytest.raises(InputError, match="seed 0, not 1; steps 99, not 5"):
        collect(dataset_directory, seed=1, steps=5)
    with pytest.raises(InputError, match="env_identity DotEnv@"):
        collect(dataset_directory, "pendulum")
    assert read_files(dataset_directory) == expected_files


def test_foreign_paths_are_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("keep")
    for path in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(InputError, match="is not a collected dataset"):
            collect(path)
    assert read_files(tmp_path) == {"notes.txt": b"keep"}


def test_concurrent_collection_is_refused(tmp_path):
    progress = collect_episodes(ENV, tmp_path, SETTINGS, 1)
    next(progress)
    with pytest.raises(InputError, match="another process is collecting"):
        collect(tmp_path)
    progress.close()


def test_user_policy_is_recorded_after_clipping(tmp_path):
    collect(tmp_path, episodes=1, steps=3, policy=f"{TOY_ENVS}:RightwardPolicy")
    assert open_dataset(tmp_path).actions[:-1].tolist() == [[1, 0.5]] * 3


def test_action_repeat_holds_actions(tmp_path):
    collect(tmp_path, episodes=1, steps=12, action_repeat=3)
    actions = open_dataset(tmp_path).actions[:-1].reshape(4, 3, 2)
    assert (actions == actions[:, :1]).all()
    assert len(np.unique(actions[:, 0], axis=0)) > 1


def test_random_policy_is_correlated_and_covers_box():
    space = ActionSpace(low=(2, -10), high=(3, 30))
    policies = [CorrelatedRandomPolicy(space, np.random.default_rng(seed)) for seed in range(200)]
    actions = np.array([[policy.act(None) for _ in range(50)] for policy in policies])
    for values, low, high in zip(actions.transpose(2, 0, 1), space.low, space.high, strict=True):
        assert (values.min(), values.max()) == (low, high)
        assert np.histogram(values, 10)[0].min() > 0.05 * values.size
        assert 0.65 < np.corrcoef(values[:, 1:].ravel(), values[:, :-1].ravel())[0, 1] < 0.85


@pytest.mark.parametrize(
    ("values", "expected"), [({"timeout_seconds": 99}, "point-jpeg"), ({"action_repeat": 3}, None)]
)
def test_only_an_unmodified_preset_is_remembered(tmp_path, values, expected):
    collect(tmp_path / "data", write_config(tmp_path, "point-jpeg", **values), episodes=1, steps=2)
    assert open_dataset(tmp_path / "data").env_name == expected
