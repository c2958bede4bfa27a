import numpy as np
import pytest
import torch
from scipy import ndimage

from engine.card import Design
from engine.models.base import View
from engine.models.checkpoint import load_checkpoint
from engine.models.keypoint.model import FREE_SPACE, NOVELTY, KeypointModel
from engine.models.keypoint.sampling import get_dihedral_matrices, sample_bilinear
from engine.models.keypoint.scene import FREE_THRESHOLD, SceneEncoder
from engine.world.camera import render
from engine.world.geometry import rasterize_walls
from engine.world.maze import generate_maze
from engine.world.room import standard_room
from engine.world.simulator import is_free, roll


@pytest.fixture(scope="module")
def model():
    return load_checkpoint("bundled:keypoint").model


def sample_free_positions(room, count):
    positions = 0.08 + 0.84 * torch.rand(3 * count, 2, generator=torch.Generator().manual_seed(0))
    return positions[is_free(room, positions)][:count]


def test_bilinear_sampling_matches_scipy():
    rng = np.random.default_rng(0)
    image = rng.random((5, 9), np.float32)
    positions = rng.uniform(-2, 10, (200, 2)).astype(np.float32)
    actual = sample_bilinear(torch.from_numpy(image)[None, None], torch.from_numpy(positions)[None, None])
    expected = ndimage.map_coordinates(image, positions.T[::-1], order=1, mode="grid-constant")
    np.testing.assert_allclose(actual[0, 0, 0], expected, atol=1e-5)


def test_dihedral_matrices_are_distinct_and_orthogonal():
    matrices = get_dihedral_matrices()
    assert len(matrices.unique(dim=0)) == 8
    assert (matrices @ matrices.mT == torch.eye(2)).all()


@pytest.mark.parametrize("shape", [(11, 27), (32, 32), (40, 12)])
@torch.no_grad()
def test_overlap_matches_direct_convolution(shape):
    torch.manual_seed(0)
    encoder = SceneEncoder(3)
    encoder.footprint.normal_(-3)
    obstacles = torch.rand(1, 1, *shape)
    obstacle_kernel, outside_kernel = encoder.get_kernel()[0].numpy()
    expected = ndimage.convolve(obstacles[0, 0].numpy(), obstacle_kernel, mode="constant")
    expected += ndimage.convolve(np.zeros(shape), outside_kernel, mode="constant", cval=1)
    np.testing.assert_allclose(
        encoder.compute_overlap(obstacles, torch.ones_like(obstacles))[0, 0], expected, atol=1e-4
    )


def test_keypoint_is_the_true_position(model):
    room = generate_maze(3)
    positions = sample_free_positions(room, 100)
    view = model.encode(render(room, positions))
    assert 32 * (model.get_image_positions(view.code) - positions).abs().max() < 0.15
    assert not view.code[:, NOVELTY].any()


@pytest.mark.parametrize("seed", range(3))
def test_free_space_matches_the_walls_of_an_unseen_maze(model, seed):
    room = generate_maze(seed)
    is_blocked = model.encode(render(room, sample_free_positions(room, 1))).scene[0, FREE_SPACE][0] <= FREE_THRESHOLD
    coverage = torch.from_numpy(rasterize_walls(room, 32))
    assert is_blocked[coverage > 0.9].all()
    assert not is_blocked[1:-1, 1:-1][coverage[1:-1, 1:-1] < 0.2].any()


def test_rollout_follows_the_simulator_into_walls(model):
    room = standard_room(0.2)
    starts = sample_free_positions(room, 200)
    actions = torch.tensor([[0.9, 0.3]]).expand(200, 6, 2)
    expected = roll(room, starts, actions)[:, -1]
    actual = model.get_image_positions(model.rollout(model.encode(render(room, starts)), actions[:, None]))[:, 0, -1]
    has_collided = (starts + 0.05 * actions.sum(1) - expected).norm(dim=1) > 0.05
    assert has_collided.sum() > 40
    assert 32 * (actual - expected).norm(dim=1)[has_collided].quantile(0.85) < 0.6


def test_rollout_keeps_each_episode_in_its_own_scene(model):
    position = torch.tensor([[0.4, 0.2]])
    view = model.encode(torch.cat([render(standard_room(door), position) for door in (0.2, 0.8)]))
    actions = torch.tensor([1.0, 0.0]).expand(2, 3, 5, 2)
    final_x = model.get_image_positions(model.rollout(view, actions))[:, :, -1, 0]
    assert (final_x[0] > 0.6).all()
    assert (final_x[1] < 0.5).all()


def test_context_changes_with_the_door_and_not_with_the_agent(model):
    positions = torch.tensor([[0.2, 0.2], [0.46, 0.8]])
    first, moved = (model.encode(frame[None]) for frame in render(standard_room(0.5), positions))
    assert not model.detect_context_change(first, moved)
    assert model.detect_context_change(first, model.encode(render(standard_room(0.6), positions[:1])))


@torch.no_grad()
def test_image_positions_follow_the_size_of_each_frame():
    model = KeypointModel(Design(model="keypoint", planes=1, width=8))
    model.downsampling.fill_(4)
    latents = model.encode(torch.zeros(1, 1, 50, 90)).code
    latents[:, :2] = torch.tensor([2.0, 5.0])
    assert model.get_image_positions(latents)[0].tolist() == pytest.approx([10 / 90, 22 / 50])


def test_scene_under_the_agent_comes_from_the_goal_frame(model):
    view, goal = (
        model.encode(frame[None]) for frame in render(standard_room(), torch.tensor([[0.2, 0.2], [0.8, 0.8]]))
    )
    obstacles = view.scene[:, :1].clone()
    obstacles[..., 5:8, 5:8] = 1  # an agent of the walls' color
    filled = model.initialize_state(View(view.code, model.build_scene(obstacles)), goal)
    torch.testing.assert_close(filled.scene, view.scene, atol=0.1, rtol=0)
