import io
import zipfile
import zlib

import numpy as np
import pytest
from numpy.lib import format as npy

from engine.data.readers import npy_member, npz, open_dataset
from engine.errors import InputError

FRAMES = np.random.default_rng(0).integers(1, 256, size=(3, 6, 16, 20, 3), dtype=np.uint8)
ACTIONS = np.random.default_rng(1).uniform(-1, 1, (3, 5, 2)).astype(np.float32)
FLAT_FRAMES = FRAMES.reshape(18, 16, 20, 3)
FLAT_ACTIONS = np.pad(ACTIONS, ((0, 0), (0, 1), (0, 0)), constant_values=0.5).reshape(18, 2)
IS_LAST = np.arange(18) % 6 == 5


def save_and_open(directory, arrays, save=np.savez, **keys):
    save(directory / "é x.npz", **{key: value for key, value in arrays.items() if value is not None})
    return open_dataset(directory / "é x.npz", **keys)


def assert_episodes(dataset, frames, actions):
    assert dataset.episode_lengths.tolist() == [len(episode) for episode in frames]
    np.testing.assert_array_equal(dataset.read_frames(np.arange(len(dataset.actions))), np.concatenate(frames))
    expected = [np.vstack([episode, np.full_like(episode[:1], np.nan)]) for episode in actions]
    np.testing.assert_array_equal(dataset.actions, np.concatenate(expected))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("dtype", ["u1", "u2", "i8", ">f8", "f2", "bool"])
def test_reads_any_dtype(tmp_path, save, dtype):
    frames = FRAMES > 99 if dtype == "bool" else FRAMES.astype(dtype)
    dataset = save_and_open(tmp_path, {"frames": frames, "actions": ACTIONS, "rewards": [1]}, save)
    assert_episodes(dataset, frames, ACTIONS)


@pytest.mark.parametrize(
    "arrays",
    [
        {"frames": np.moveaxis(FRAMES, -1, 2).copy(), "actions": ACTIONS},
        {"frames": np.asfortranarray(FRAMES), "actions": np.asfortranarray(ACTIONS)},
        {"frames": FRAMES, "actions": FLAT_ACTIONS.reshape(3, 6, 2)},
        {"frames": FRAMES, "actions": np.pad(ACTIONS, ((0, 0), (0, 1), (0, 0)), constant_values=np.nan)},
        {"pixels": FRAMES, "action": ACTIONS, "states": np.ones((3, 6, 4)), "done": np.ones(3)},
        {"frames": FRAMES, "actions": ACTIONS, "dones": IS_LAST.reshape(3, 6)[:, 1:]},
        {"observations": FLAT_FRAMES, "next_observations": FLAT_FRAMES, "actions": FLAT_ACTIONS, "terminals": IS_LAST},
        {"observations": FLAT_FRAMES, "actions": FLAT_ACTIONS, "terminals": np.zeros(18), "timeouts": IS_LAST},
        {"observations": np.moveaxis(FLAT_FRAMES, -1, 1), "actions": FLAT_ACTIONS, "terminals": IS_LAST[:, None]},
    ],
)
def test_layouts_give_the_same_episodes(tmp_path, arrays):
    assert_episodes(save_and_open(tmp_path, arrays), FRAMES, ACTIONS)


@pytest.mark.parametrize("action_shape", [(), (1,), (2,), (7,)])
@pytest.mark.parametrize("is_gray", [False, True])
@pytest.mark.parametrize("is_flat", [False, True])
def test_reads_any_action_size(tmp_path, action_shape, is_gray, is_flat):
    actions = np.random.default_rng(0).normal(size=(3, 5, *action_shape)).astype(np.float32)
    frames = FRAMES[..., 0] if is_gray else FRAMES
    episodes = 0 if is_flat else slice(None)
    dataset = save_and_open(tmp_path, {"frames": frames[episodes], "actions": actions[episodes]})
    count = 1 if is_flat else 3
    assert_episodes(dataset, frames.reshape(3, 6, 16, 20, -1)[:count], actions.reshape(3, 5, -1)[:count])


@pytest.mark.parametrize("max_scanned_bytes", [0, 1 << 30])
@pytest.mark.parametrize(("frame_fill", "action_fill"), [(0, 0), (np.nan, np.nan), (0, np.nan), (None, 0)])
def test_padding_is_trimmed(tmp_path, monkeypatch, max_scanned_bytes, frame_fill, action_fill):
    monkeypatch.setattr(npz, "MAX_SCANNED_BYTES", max_scanned_bytes)
    frames = FRAMES.astype(np.float32)
    actions = ACTIONS.copy()
    frames[1, 3:] = frames[1, 2] if frame_fill is None else frame_fill
    actions[1, 2:] = action_fill
    dataset = save_and_open(tmp_path, {"frames": frames, "actions": actions})
    assert_episodes(dataset, [FRAMES[0], FRAMES[1, :3], FRAMES[2]], [ACTIONS[0], ACTIONS[1, :2], ACTIONS[2]])


@pytest.mark.parametrize("max_scanned_bytes", [0, 1 << 30])
def test_compressed_frames_allow_random_access(tmp_path, monkeypatch, max_scanned_bytes):
    monkeypatch.setattr(npz, "MAX_SCANNED_BYTES", max_scanned_bytes)
    monkeypatch.setattr(npy_member, "BLOCK_BYTES", 700)
    monkeypatch.setattr(npy_member, "INPUT_BYTES", 50)
    dataset = save_and_open(tmp_path, {"frames": FRAMES // 64 + 1, "actions": ACTIONS}, np.savez_compressed)
    for indices in np.random.default_rng(0).integers(18, size=(40, 3)):
        np.testing.assert_array_equal(dataset.read_frames(indices), FLAT_FRAMES[indices] // 64 + 1)


def test_fingerprint_is_the_crc_of_frames_and_actions(tmp_path):
    expected = ""
    for array in (FRAMES, ACTIONS):
        np.save(buffer := io.BytesIO(), array)
        expected += f"{zlib.crc32(buffer.getvalue()):08x}"
    assert save_and_open(tmp_path, {"actions": ACTIONS, "frames": FRAMES, "rewards": [1]}).fingerprint == expected


def test_keys_select_among_candidates(tmp_path):
    arrays = {"front": FRAMES[::-1], "wrist": FRAMES, "torque": ACTIONS}
    assert_episodes(save_and_open(tmp_path, arrays, frames_key="wrist", actions_key="torque"), FRAMES, ACTIONS)
    with pytest.raises(InputError, match="no array 'side' for --frames-key: it holds front, torque, wrist"):
        save_and_open(tmp_path, arrays, frames_key="side")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"frames": None, "front": FRAMES, "wrist": FRAMES}, "any of front, wrist: choose with --frames-key"),
        ({"frames": None, "observations": np.ones((18, 4))}, "no array of images: it holds actions, observations"),
        ({"actions": None, "torque": ACTIONS}, "--actions-key"),
        ({"frames": FRAMES.astype(object)}, "pickled"),
        ({"actions": ACTIONS.astype(object)}, "pickled"),
        ({"frames": FRAMES[0, 0, 0]}, "must be images"),
        ({"frames": FRAMES[:0]}, "must be images"),
        ({"frames": FRAMES[:, :, :2]}, "sides of 4 to 4096"),
        ({"actions": ACTIONS[:, :3]}, r"\[3, 5 or 6, action_size\], not \[3, 3, 2\]"),
        ({"actions": ACTIONS.astype(str)}, "must be numbers"),
        ({"actions": ACTIONS * np.nan}, "only NaN actions"),
        ({"actions": ACTIONS.astype(float) * 1e300}, "infinity"),
        ({"actions": np.where(np.arange(5)[:, None] == 2, np.nan, ACTIONS)}, "inside episode 0, step 2"),
        ({"actions": np.arange(15).reshape(3, 5) % 4}, "discrete"),
        ({"actions": np.eye(4)[np.arange(15).reshape(3, 5) % 4]}, "discrete"),
        ({"terminals": np.zeros(7)}, "one flag for each frame"),
    ],
)
def test_invalid_arrays_are_named(tmp_path, arrays, message):
    with pytest.raises(InputError, match=message):
        save_and_open(tmp_path, {"frames": FRAMES, "actions": ACTIONS} | arrays)


@pytest.mark.parametrize(("episode_count", "message"), [(10**9, "limit"), (3, "cut off")])
def test_sizes_are_checked_from_headers(tmp_path, episode_count, message):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        for name, shape in (("frames", (episode_count, 5, 6, 8, 3)), ("actions", (episode_count, 4, 2))):
            npy.write_array_header_1_0(header := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape})
            archive.writestr(f"{name}.npy", header.getvalue())
    with pytest.raises(InputError, match=message):
        open_dataset(tmp_path / "a.npz")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damage_is_never_misread(tmp_path, save):
    path = tmp_path / "a.npz"
    frames = FRAMES[:, :, :6, :8]
    save(path, frames=frames, actions=ACTIONS)
    content = path.read_bytes()
    error_count = 0
    for offset in range(0, len(content), 7):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 0x55]) + content[offset + 1 :])
        try:
            assert_episodes(open_dataset(path), frames, ACTIONS)
        except InputError as error:
            assert "\n" not in str(error)
            error_count += 1
    assert error_count > 300
