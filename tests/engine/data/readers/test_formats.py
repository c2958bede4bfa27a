"""Files that each format's own library wrote."""

import json
import sys

import numpy as np
import pytest

from engine.data.readers import fingerprint, open_dataset
from engine.errors import InputError

LENGTHS = [5, 9, 3]


def make_episodes(seed=0):
    """Smooth frames, which JPEG preserves, and one action fewer than frames."""
    rng = np.random.default_rng(seed)
    gradient = np.add.outer(np.arange(32), np.arange(40))[..., None]
    return [
        ((gradient + rng.integers(150, size=(length, 1, 1, 3))).astype(np.uint8), rng.uniform(-1, 1, (length - 1, 2)))
        for length in LENGTHS
    ]


def write_swm(path, episodes, frame_keys=("pixels",)):
    formats = pytest.importorskip("stable_worldmodel.data.format")
    with formats.get_format({".h5": "hdf5", ".lance": "lance"}[path.suffix]).open_writer(
        path, mode="overwrite"
    ) as writer:
        writer.write_episodes(
            {key: list(frames) for key in frame_keys} | {"action": list(np.vstack([actions, [np.nan] * 2]))}
            for frames, actions in episodes
        )
    return path


def write_minari(path, episodes, data_format="hdf5", jpeg_encoding=True, is_nested=False, action_space=None):
    storage_module = pytest.importorskip("minari.dataset.minari_storage")
    from gymnasium import spaces
    from minari.data_collector import EpisodeBuffer

    image_space = spaces.Box(0, 255, (32, 40, 3), np.uint8)
    path.mkdir()
    storage = storage_module.MinariStorage.new(
        path / "data",
        spaces.Dict(camera=image_space, state=spaces.Box(-1, 1, (2,))) if is_nested else image_space,
        action_space or spaces.Box(-1, 2, (2,)),
        data_format=data_format,
        jpeg_encoding=jpeg_encoding,
    )
    for frames, actions in episodes:
        flags = [False] * len(actions)
        observations = {"camera": frames, "state": np.zeros((len(frames), 2), np.float32)} if is_nested else frames
        buffer = EpisodeBuffer(
            observations=observations,
            actions=actions.astype(storage.action_space.dtype),
            rewards=[0.0] * len(actions),
            terminations=flags,
            truncations=flags,
        )
        storage.update_episodes([buffer])
    return path


def assert_episodes(dataset, episodes, tolerance):
    frames = np.concatenate([frames for frames, _ in episodes])
    indices = np.random.default_rng(0).integers(len(frames), size=40)
    assert dataset.episode_lengths.tolist() == LENGTHS
    assert dataset.frame_shape == (32, 40, 3)
    np.testing.assert_allclose(dataset.read_frames(indices).astype(int), frames[indices], atol=tolerance)
    expected = np.concatenate([np.vstack([actions, [np.nan] * 2]) for _, actions in episodes])
    np.testing.assert_array_equal(dataset.actions, expected.astype(np.float32))


@pytest.mark.parametrize(("name", "tolerance"), [("a.h5", 0), ("a.lance", 4)])
def test_reads_stable_worldmodel(tmp_path, name, tolerance):
    write_swm(tmp_path / name, make_episodes(), ("pixels", "goal"))
    assert_episodes(open_dataset(tmp_path / name), make_episodes(), tolerance)
    assert open_dataset(tmp_path).path == tmp_path / name


@pytest.mark.parametrize("name", ["a.h5", "a.lance"])
def test_several_cameras_need_a_key(tmp_path, name):
    path = write_swm(tmp_path / name, make_episodes(), ("pixels_front", "pixels_wrist"))
    with pytest.raises(InputError, match="pixels_front, pixels_wrist: choose with --frames-key"):
        open_dataset(path)
    assert open_dataset(path, "pixels_front").fingerprint != open_dataset(path, "pixels_wrist").fingerprint


def test_reads_blosc_and_follows_episode_offsets(tmp_path):
    h5py = pytest.importorskip("h5py")
    hdf5plugin = pytest.importorskip("hdf5plugin")
    episodes = make_episodes()
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        pixels = np.concatenate([frames for frames, _ in episodes[::-1]])
        file.create_dataset("pixels", data=np.moveaxis(pixels, -1, 1), **hdf5plugin.Blosc())
        file["action"] = np.concatenate([np.vstack([actions, [9, 9]]) for _, actions in episodes[::-1]])
        file["ep_len"] = LENGTHS
        file["ep_offset"] = [12, 3, 0]
    assert_episodes(open_dataset(tmp_path / "a.h5"), episodes, 0)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize(("jpeg_encoding", "is_nested"), [(True, False), (False, False), (True, True)])
def test_reads_minari(tmp_path, data_format, jpeg_encoding, is_nested):
    path = write_minari(tmp_path / "a-v0", make_episodes(), data_format, jpeg_encoding, is_nested)
    dataset = open_dataset(path)
    assert_episodes(dataset, make_episodes(), 6 if jpeg_encoding else 0)
    assert (dataset.action_space.low, dataset.action_space.high) == ((-1, -1), (2, 2))
    assert open_dataset(path / "data").fingerprint == dataset.fingerprint


def test_minari_discrete_actions_are_refused(tmp_path):
    spaces = pytest.importorskip("gymnasium.spaces")
    episodes = [(frames, np.ones(len(actions))) for frames, actions in make_episodes()]
    with pytest.raises(InputError, match="discrete"):
        open_dataset(write_minari(tmp_path / "a-v0", episodes, action_space=spaces.Discrete(3)))


def test_minari_never_constructs_an_environment(tmp_path):
    metadata_path = write_minari(tmp_path / "a-v0", make_episodes()) / "data" / "metadata.json"
    metadata = json.loads(metadata_path.read_text())
    del metadata["action_space"]
    metadata_path.write_text(json.dumps(metadata))
    with pytest.raises(InputError, match="lacks observation_space or action_space"):
        open_dataset(tmp_path / "a-v0")


@pytest.mark.parametrize("name", ["a.h5", "a.lance"])
def test_fingerprint_changes_with_one_frame(tmp_path, name):
    episodes = make_episodes()
    original = open_dataset(write_swm(tmp_path / name, episodes)).fingerprint
    assert open_dataset(tmp_path / name).fingerprint == original
    episodes[1][0][4] += 9
    assert open_dataset(write_swm(tmp_path / name, episodes)).fingerprint != original


def test_large_file_fingerprint_samples_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "MAX_HASHED_BYTES", 0)
    path = tmp_path / "file"
    path.write_bytes(bytes(10_000))
    original = fingerprint.compute_fingerprint([path], [])
    path.write_bytes(bytes(9_000) + b"x" * 1_000)
    assert fingerprint.compute_fingerprint([path], []) != original


@pytest.mark.parametrize("name", ["a.h5", "a.lance", "hdf5", "arrow"])
def test_truncated_file_gives_one_line(tmp_path, name):
    path = tmp_path / name
    write_swm(path, make_episodes()) if path.suffix else write_minari(path, make_episodes(), name)
    largest = max(fingerprint.list_files(path) if path.is_dir() else [path], key=lambda file: file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[: largest.stat().st_size // 2])
    with pytest.raises(InputError, match=r"^[^\n]*damaged[^\n]*$"):
        open_dataset(path).read_frames(np.arange(sum(LENGTHS)))


@pytest.mark.parametrize(("name", "module", "package"), [("a.h5", "h5py", "h5py"), ("a.lance", "lance", "pylance")])
def test_missing_library_names_install_command(tmp_path, monkeypatch, name, module, package):
    (tmp_path / "a.h5").touch()
    (tmp_path / "a.lance").mkdir()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=f"pip install {package}"):
        open_dataset(tmp_path / name)


def test_unusable_paths_are_named(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        open_dataset(tmp_path / "a.npz")
    (tmp_path / "notes.txt").write_text("text")
    for path in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(InputError, match="supported format"):
            open_dataset(path)
    (tmp_path / "a.npz").touch()
    (tmp_path / "b.h5").touch()
    with pytest.raises(InputError, match=r"2 datasets \(a.npz, b.h5\)"):
        open_dataset(tmp_path)
