from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from engine import Agent
from engine.data import recorded, segments
from engine.data.prepare import prepare_dataset
from engine.data.readers.stored import StoredDataset
from engine.data.recorded import RecordedDataset
from engine.errors import InputError
from engine.runs.directory import create_run
from engine.settings import TrainSettings
from tests.engine.data.foreign_worlds import WORLDS
from tests.engine.data.synthetic import render_points, sample_actions, simulate_point

WHITE = WORLDS["white"]
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def recording():
    return WHITE.record(40, 10, doors=(0.3, 0.7))


def make_settings(directory, arrays, **settings):
    np.savez(directory / "a.npz", **arrays)
    return TrainSettings.parse({"data": str(directory / "a.npz"), **settings})


def make_dataset(directory, arrays, **settings):
    return RecordedDataset(make_settings(directory, arrays, **settings), CPU)


def make_indexed_dataset(directory, episode_lengths, **settings):
    """A dataset whose frames and actions reveal their row. Returns it, and a function that decodes a batch."""
    rows = np.arange(sum(episode_lengths))
    arrays = {
        "frames": np.ones((len(rows), 8, 8, 1)) * (rows[:, None, None, None] + 1),
        "actions": rows[:, None] + 0.5,
        "terminals": np.isin(rows, np.cumsum(episode_lengths) - 1),
    }
    dataset = make_dataset(directory, arrays, model="vector", image_size=8, **settings)

    def decode_batch(batch):
        preprocessor = dataset.preprocessor
        values = batch.observations.flatten(0, 1)[..., 0, 0].numpy() / preprocessor.planes[0][0]
        actions = preprocessor.to_env_actions(batch.actions.flatten(0, 1))[..., 0]
        return (values + preprocessor.background[0] - 1).round().astype(int), actions - 0.5

    return dataset, decode_batch


@pytest.mark.parametrize(("history", "action_repeat"), [(1, 1), (3, 1), (1, 4), (2, 3)])
def test_sequences_match_a_plain_reference(tmp_path, history, action_repeat):
    lengths = [20, 3, 150, 13, 40, 90]
    dataset, decode_batch = make_indexed_dataset(
        tmp_path, lengths, horizon=3, history=history, action_repeat=action_repeat, clips=500
    )
    episode_starts = np.repeat(np.cumsum(lengths) - lengths, lengths)
    for batch in (dataset.get_batch(0), dataset.get_validation_batch(0)):
        for rows, actions in zip(*decode_batch(batch), strict=True):
            steps = rows[0, -1] + action_repeat * np.arange(4)
            (episode_start,) = set(episode_starts[steps])
            expected = [
                [max(step - lag * action_repeat, episode_start) for lag in range(history)][::-1] for step in steps
            ]
            assert rows.tolist() == expected
            np.testing.assert_allclose(actions, steps[:-1] + (action_repeat - 1) / 2, atol=1e-3)


@pytest.mark.parametrize("lengths", [[12] * 40, [500], [200, 150, 9], [5, 5]])
def test_training_samples_all_frames_but_the_held_out_ones(tmp_path, lengths):
    dataset, decode_batch = make_indexed_dataset(tmp_path, lengths, horizon=4, clips=1000)
    training = {row for index in range(8) for row in decode_batch(dataset.get_batch(index))[0].flat}
    validation = set(decode_batch(dataset.get_validation_batch(0))[0].flat)
    assert not training & validation
    assert training | validation == set(range(sum(lengths)))
    assert len(validation) == pytest.approx(max(5, 0.1 * sum(lengths)), rel=0.1)


def test_a_bounded_pool_covers_the_dataset_and_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(recorded, "MAX_SHARD_FRAMES", 40)
    monkeypatch.setattr(recorded, "POOL_BYTES", 3 * 40 * 8 * 8 * 2)
    dataset, decode_batch = make_indexed_dataset(tmp_path, [10] * 60, horizon=4, clips=16)
    read_counts = []
    read_frames = StoredDataset.read_frames
    monkeypatch.setattr(
        StoredDataset,
        "read_frames",
        lambda self, indices: read_counts.append(len(indices)) or read_frames(self, indices),
    )
    batches = [dataset.get_batch(index) for index in range(120)]
    rows = [decode_batch(batch)[0] for batch in batches]
    assert len(np.unique(rows)) == 540
    assert max(len(np.unique(batch_rows // 10)) for batch_rows in rows) <= 12
    assert 540 < sum(read_counts) < 120 * 16 * 5 / 6  # evicted shards are read again, and each load is reused

    resumed = RecordedDataset(dataset.settings, CPU)
    for index in (77, 3):
        torch.testing.assert_close(resumed.get_batch(index), batches[index], rtol=0, atol=0)


def test_a_compressed_file_is_sampled_from_its_start(tmp_path, monkeypatch, recording):
    monkeypatch.setattr(segments, "SEQUENTIAL_BLOCK_VALUES", recording["frames"][:10].size)
    np.savez_compressed(tmp_path / "a.npz", **recording)
    prepared = prepare_dataset(TrainSettings.parse({"data": str(tmp_path / "a.npz")}))
    assert np.vstack([prepared.validation_segments, prepared.training_segments[:6]]).max() == 10 * 11


@pytest.mark.parametrize(
    ("lengths", "settings", "message"),
    [([3, 3], {}, "set the horizon to 2"), ([3, 3], {"action_repeat": 4}, "action_repeat"), ([12], {}, "one episode")],
)
def test_too_short_episodes_are_named(tmp_path, lengths, settings, message):
    with pytest.raises(InputError, match=message):
        make_indexed_dataset(tmp_path, lengths, **settings)


def test_each_row_has_one_layout(tmp_path, recording):
    dataset = make_dataset(tmp_path, recording, horizon=3)
    recorded_actions = np.lib.stride_tricks.sliding_window_view(recording["actions"], (3, 2), (1, 2))[:, :, 0]
    batch = dataset.get_batch(5)
    assert batch.observations.shape == (4, 4, 4, 2, 32, 32)
    for row in zip(batch.observations.numpy(), dataset.preprocessor.to_env_actions(batch.actions), strict=True):
        layouts = set()
        for observations, actions in zip(*row, strict=True):
            ((episode, step),) = np.argwhere(np.isclose(recorded_actions, actions, atol=1e-5).all((2, 3)))
            expected = dataset.preprocessor.process_frames(recording["frames"][episode, step : step + 4])
            np.testing.assert_allclose(observations, expected, atol=5e-3)
            layouts.add(episode % 2)
        assert len(layouts) == 1


def test_gray_training_frames_have_the_empty_layout_as_background(tmp_path):
    world = WORLDS["gray"]
    dataset = make_dataset(tmp_path, world.record(30, 8, doors=(0.3, 0.7)))
    empty_frames = np.stack([world.render(np.array([-9.0, -9]), door) for door in (0.3, 0.7)])
    expected = dataset.preprocessor.process_frames(empty_frames)[:, 1]
    observations = dataset.get_batch(0).observations.flatten(0, 2).numpy()
    assert np.abs(observations[:, None, 1] - expected).max((2, 3)).min(1).max() < 0.05
    assert observations[:, 0].max((1, 2)).min() > 0.3


def test_equivalent_recordings_give_the_same_batches(tmp_path):
    actions = sample_actions(0).astype(np.float32)
    frames = render_points(simulate_point(actions))
    expected = make_dataset(tmp_path, {"frames": frames, "actions": actions}).get_batch(0)
    padding = [(0, 0), (0, 4), (0, 0), (0, 0), (0, 0)]
    for arrays in (
        {"frames": np.pad(frames, padding), "actions": np.pad(actions, padding[:3])},
        {"frames": np.moveaxis(frames, -1, 2), "actions": (actions + 1) / 2},
    ):
        torch.testing.assert_close(make_dataset(tmp_path, arrays).get_batch(0), expected)


def test_collisions_are_detected_without_labels(tmp_path):
    """Every tenth action is blocked."""
    angles = np.random.default_rng(0).uniform(0, 7, (100, 10))
    actions = np.stack([np.cos(angles), np.sin(angles)], -1)
    displacements = np.insert(actions[:, :9], [0, 9], 0, 1)
    arrays = {"frames": WHITE.render(16 + displacements.cumsum(1), 0.5), "actions": actions}
    assert make_dataset(tmp_path, arrays, horizon=1).compute_collision_rates() == (pytest.approx(0.1, abs=0.02), None)


def test_a_narrow_door_is_oversampled(tmp_path):
    arrays = replace(WHITE, door_half_height=5, collision_radius=2.5).record(300, 4)
    dataset = make_dataset(tmp_path, arrays, horizon=1, clips=1000)
    all_observations = dataset.preprocessor.process_frames(np.concatenate(arrays["frames"]))
    recorded_rate, sampled_rate = (
        (observations[..., 0, 14:18, 15:17].max((-2, -1)) > 0.8).mean()
        for observations in (all_observations, dataset.get_batch(0).observations.numpy())
    )
    assert sampled_rate > 3 * recorded_rate > 0


def test_invisible_walls_leave_one_channel(tmp_path):
    arrays = replace(WHITE, wall_color=WHITE.floor_color).record(10, 4)
    observations = make_dataset(tmp_path, arrays, horizon=2).get_batch(0).observations
    assert observations.shape[3] == 1
    assert observations.isfinite().all()


@pytest.mark.parametrize(
    ("image_size", "is_static", "mode"), [(32, True, "unmix"), (40, True, "resize"), (32, False, "resize")]
)
def test_mode_follows_image_size_and_scene(tmp_path, recording, image_size, is_static, mode):
    if not is_static:
        recording = recording | {"frames": np.random.default_rng(0).permuted(recording["frames"], axis=3)}
    settings = make_settings(tmp_path, recording, model="vector", image_size=image_size)
    assert prepare_dataset(settings).preprocessor.mode == mode


def test_agent_uses_the_recorded_layout_and_units(lab, recording):
    frames = recording["frames"][:, :, 8:, :, 1]
    np.savez("a.npz", frames=frames, actions=recording["actions"] * [4, 400])
    run = lab.json("train", "--data", "a.npz", "--steps", 10, "--width", 8)["run"]
    Path("a.npz").unlink()
    with pytest.warns(UserWarning, match="failed validation"):
        agent = Agent.load(run, planner="random")
    agent.reset(frames[0, 0])
    actions = np.stack([agent.act(torch.tensor(frame)) for frame in frames[:, 1]])
    assert actions.dtype == np.float32
    np.testing.assert_allclose(np.abs(actions / [10, 1000]).max(0), 0.85, atol=0.15)
    with pytest.raises(InputError, match=r"shape \[56, 64, 1\], not \[64, 56\]"):
        agent.reset(frames[1, 0].T)


def test_resume_refuses_a_changed_dataset(lab, recording):
    np.savez("a.npz", **recording)
    create_run(TrainSettings.parse({"data": "a.npz"}), "cpu", Path("run"))[1].close()
    np.savez("a.npz", **recording | {"actions": -recording["actions"]})
    assert "has changed" in lab.refusal("runs", "resume", "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "episode_count", "step_count"), [("white", 1200, 16), ("large", 600, 24), ("gray", 1200, 16)]
)
def test_agent_generalizes_to_other_doors(lab, name, episode_count, step_count):
    world = WORLDS[name]
    np.savez_compressed("world.npz", **world.record(episode_count, step_count, seed=100))
    record = lab.json("train", "spatial", "--data", "world.npz", "--seed", 100)
    agent = Agent.load(record["run"])
    successes = [world.run_episode(agent, door, seed) for door in (0.2, 0.35, 0.65, 0.8) for seed in range(100, 125)]
    print(f"{name}: {sum(successes)} of {len(successes)}")
    assert record["state"] == "done"
    assert sum(successes) >= 0.95 * len(successes)
