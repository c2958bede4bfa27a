import pytest
import torch

from engine.data.simulated import SimulatedDataset, sample_start_positions
from engine.errors import InputError
from engine.settings import TrainSettings
from engine.world.camera import render
from engine.world.catalog import find_room
from engine.world.room import STEP_SIZE, Room, standard_room
from engine.world.simulator import is_free, roll
from engine.world.trajectories import sample_trajectories


def make_dataset(**values):
    return SimulatedDataset(TrainSettings.parse(values), torch.device("cpu"))


def compute_agent_positions(observations):
    """The center of mass of channel 0."""
    centers = (torch.arange(32) + 0.5) / 32
    agent = observations[..., 0, :, :]
    return torch.stack([agent.sum(-2) @ centers, agent.sum(-1) @ centers], -1) / agent.sum((-1, -2))[..., None]


def test_rotation_keeps_frames_actions_and_walls_consistent():
    dataset = make_dataset()
    orientations = set()
    for index in range(90, 130):
        observations, actions = dataset.get_batch(index)
        positions = compute_agent_positions(observations)
        wall_images = observations[:, 0, 0, 1:]
        wall = torch.nn.functional.grid_sample(wall_images, 2 * positions - 1, align_corners=False)[:, 0]
        is_clear = ((positions - 0.5).abs() < 0.42).all(-1) & (wall == 0)
        is_free_step = is_clear[:, :, 1:] & is_clear[:, :, :-1]
        assert (positions.diff(dim=2) - STEP_SIZE * actions)[is_free_step].norm(dim=-1).median() < 1e-3
        assert wall.max() < 0.7  # a wall's face reads 0.5
        assert wall_images.sum((1, 2, 3)).tolist() == pytest.approx([52, 52], rel=0.08)
        orientations.add(bool(wall_images[0, 0, 0, 15] > 0.5))
    assert orientations == {True, False}


def test_door_channel_matches_each_groups_door():
    dataset = make_dataset(model="vector", doors=[0.3, 0.5, 0.7], door_input=True)
    observations = dataset.get_batch(3).observations[:, 0, 0]
    gaps = 1 - observations[:, 1, :, 15]
    doors = gaps @ ((torch.arange(32) + 0.5) / 32) / gaps.sum(1)
    assert sorted(doors.tolist()) == pytest.approx([0.3, 0.5, 0.7], abs=0.005)
    torch.testing.assert_close(observations[:, 2, 0, 0] + 0.5, doors, atol=0.005, rtol=0)


@pytest.mark.parametrize("room_name", ["zigzag", "maze:3"])
def test_history_and_action_repeat_follow_simulator(room_name):
    room = find_room(room_name)
    observations, actions = make_dataset(model="vector", room=room_name, history=2, action_repeat=3).get_batch(0)
    older, newer = observations.chunk(2, 3)
    assert older[:, :, 1:].equal(newer[:, :, :-1])
    assert newer[0, 0, 0, 1].equal(render(room, torch.zeros(2))[1])
    positions = compute_agent_positions(newer)
    expected = roll(room, positions[:, :, :-1], actions[..., None, :].expand(-1, -1, -1, 3, -1))[..., -1, :]
    assert (positions[:, :, 1:] - expected).norm(dim=-1).median() < 1e-3


def test_validation_shares_no_sequence_with_training():
    dataset = make_dataset(model="vector", steps=150)
    training = torch.cat([dataset.get_batch(index).actions[0] for index in range(250)])
    validation = torch.cat([dataset.get_validation_batch(index).actions[0] for index in range(20)])
    assert torch.cdist(training.flatten(1), validation.flatten(1)).min() > 0.1


@pytest.mark.parametrize("walls", [(), ((0.0, 0.2, 0.8, 0.25),), ((0.0, 0.0, 1.0, 0.9),)])
def test_start_positions_are_free(walls):
    room = Room(walls=walls)
    starts = sample_start_positions(room, 500, torch.Generator().manual_seed(0))
    assert starts.shape == (500, 2)
    assert is_free(room, starts).all()


def test_start_positions_oversample_wall_ends():
    starts = sample_start_positions(Room(walls=((0.0, 0.2, 0.7, 0.25),)), 1000, torch.Generator().manual_seed(0))
    is_near_end = ((starts - torch.tensor([0.7, 0.225])).abs() < 0.15).all(1)
    assert is_near_end.float().mean() > 0.35  # its share of the area is 0.1


def test_room_without_free_space_is_refused():
    with pytest.raises(InputError, match="too little free space"):
        sample_start_positions(Room(walls=((0.0, 0.0, 1.0, 1.0),)), 4, torch.Generator())


@pytest.mark.parametrize("tilt", [False, True])
def test_walls_stay_on_the_pixel_grid_only_without_tilt(tilt):
    walls = (
        SimulatedDataset(TrainSettings.parse({"tilt": tilt}), torch.device("cpu"))
        .get_batch(0)
        .observations[..., 1, :, :]
    )
    assert torch.allclose(walls, walls.round(), atol=1e-3) != tilt


@pytest.mark.parametrize(("door_starts", "expected_fraction"), [(True, 0.4 + 0.6 * 0.4), (False, 0.4)])
def test_fraction_of_starts_at_the_doors_height(door_starts, expected_fraction):
    positions, _ = sample_trajectories(standard_room(0.5), 4000, 1, torch.Generator().manual_seed(0), door_starts)
    assert ((positions[:, 0, 1] - 0.5).abs() < 0.2).float().mean() == pytest.approx(expected_fraction, abs=0.03)
