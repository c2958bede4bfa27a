"""Dispatch: which inputs reach a kernel, which fall back to the module, and that both give the same result."""

import copy
import pickle

import pytest
import torch

from engine.card import Design
from engine.devices import untuned
from engine.models import dispatch
from engine.models.base import View
from engine.models.checkpoint import load_checkpoint
from engine.models.kernels.jit import get_cpu_targets
from engine.models.spatial import SpatialModel
from engine.models.vector import VectorModel
from engine.planning.measures import LatentDistanceCost
from engine.planning.nearest_neighbors import NearestNeighborIndex
from engine.world.camera import render
from engine.world.room import standard_room


@pytest.fixture(autouse=True)
def seed_and_disable_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def encode_random_positions(model, count):
    return model.encode(render(standard_room(0.3), 0.1 + 0.8 * torch.rand(count, 2)))


def make_rollout_inputs(name, batch_size=3):
    model = load_checkpoint(f"bundled:{name}").model
    return model, encode_random_positions(model, batch_size), 0.6 * torch.randn(batch_size, 4, 6, 2)


@pytest.mark.parametrize("name", ["spatial", "vector"])
def test_rollout_matches_module(name):
    model, view, actions = make_rollout_inputs(name)
    expected = model.rollout(view, actions)
    change = (expected - view.code[:, None, None]).norm()
    assert (dispatch.rollout_latents(model, view, actions) - expected).norm() < 0.05 * change
    assert dispatch.get_backend_name(model).startswith("fused" if get_cpu_targets() else "eager")
    with untuned():
        assert dispatch.rollout_latents(model, view, actions).equal(expected)
        assert dispatch.get_backend_name(model) == "eager float32"


@pytest.mark.parametrize("name", ["spatial", "vector"])
def test_rollout_reads_current_weights(name):
    model, view, actions = make_rollout_inputs(name)
    initial = view.code[:, None, None]
    assert (dispatch.rollout_latents(model, view, actions) != initial).any()
    for weight in (model.scatter if name == "spatial" else model.change[-1]).parameters():
        weight.data.zero_()
    assert (dispatch.rollout_latents(model, view, actions) == initial).all()


def test_subclass_runs_its_own_methods():
    class DoublingModel(SpatialModel):
        def encode(self, observations):
            return View(observations[..., :16, :16], observations[..., 16:, 16:])

        def predictor(self, scene):
            return lambda latents, actions: 2 * latents

        def get_smoothing_fn(self, context):
            return lambda latents: 3 * latents

    model = DoublingModel(Design(model="spatial", width=32))
    view = dispatch.encode_observations(model, torch.ones(1, 2, 32, 32))
    distances = dispatch.LatentDistance(model, view.scene).rollout_distances(view, torch.zeros(1, 1, 2, 2), view.code)
    assert distances.flatten().tolist() == pytest.approx([3 * 512**0.5, 9 * 512**0.5])
    assert dispatch.get_backend_name(model).startswith("eager")


def test_eager_rollout_pads_to_few_batch_sizes():
    batch_sizes = set()

    class RecordingModel(SpatialModel):
        def predictor(self, scene):
            batch_sizes.add(len(scene))
            return super().predictor(scene)

    model = RecordingModel(Design(model="spatial", width=6))
    torch.nn.init.normal_(model.scatter.weight, std=0.05)
    view = View(*torch.randn(2, 16, 2, 16, 16))
    actions = torch.randn(16, 1, 1, 2)
    expected = model.rollout(view, actions)
    for batch_size in range(9, 17):
        actual = dispatch.rollout_latents(model, view.select(slice(batch_size)), actions[:batch_size])
        torch.testing.assert_close(actual, expected[:batch_size], atol=0.05, rtol=0)
    assert batch_sizes == {12, 16}


def test_hook_sees_no_padding():
    model, view, actions = make_rollout_inputs("spatial", batch_size=9)
    batch_sizes = []
    model.mix.register_forward_hook(lambda module, inputs, output: batch_sizes.append(len(output)))
    dispatch.rollout_latents(model, view, actions[:, :1, :2])
    assert batch_sizes == [9, 9]


@pytest.mark.parametrize(
    ("model_class", "settings"),
    [
        (SpatialModel, {"width": 6}),
        (SpatialModel, {"width": 128}),
        (VectorModel, {"width": 1024}),
        (VectorModel, {"width": 64, "action_size": 3}),
        (VectorModel, {"width": 64, "action_size": 18}),
    ],
)
def test_backend_name_is_eager_for_unsupported_shapes(model_class, settings):
    assert dispatch.get_backend_name(model_class(Design(model="any", **settings))).startswith("eager")


def test_backend_name_gives_dtype():
    assert dispatch.get_backend_name(load_checkpoint("bundled:spatial").model.double()) == "eager float64"


@pytest.mark.parametrize(
    ("latent_shape", "context_shape", "action_shape"),
    [
        ((2, 2, 16, 16), (2, 2, 16, 16), (3, 1, 1, 2)),
        ((3, 2, 16, 16), (2, 2, 16, 16), (3, 1, 1, 2)),
        ((3, 1, 16, 16), (3, 2, 16, 16), (3, 1, 1, 2)),
        ((3, 2, 16, 16), (3, 2, 8, 8), (3, 1, 1, 2)),
        ((3, 2, 16, 16), (3, 2, 16, 16), (3, 1, 1, 1)),
        ((3, 2, 16, 16), (3, 2, 16, 16), (3, 1, 0, 2)),
    ],
)
def test_wrong_shapes_raise_in_module(latent_shape, context_shape, action_shape):
    model = load_checkpoint("bundled:spatial").model
    view = View(torch.zeros(latent_shape), torch.zeros(context_shape))
    with pytest.raises((RuntimeError, ValueError)):
        dispatch.rollout_latents(model, view, torch.zeros(action_shape))


@pytest.mark.parametrize("name", ["spatial", "vector"])
def test_nan_stays_in_its_trajectory(name):
    model, view, actions = make_rollout_inputs(name)
    expected = dispatch.rollout_latents(model, view, actions)
    view.code[1] = torch.nan
    actual = dispatch.rollout_latents(model, view, actions)
    assert actual[1].isnan().all()
    assert actual[::2].equal(expected[::2])


@pytest.mark.parametrize("channel_count", [2, 9])
def test_encoder_matches_module(channel_count):
    model = SpatialModel(Design(model="spatial", width=32, planes=channel_count))
    observations = torch.rand(2, channel_count, 32, 32)
    torch.testing.assert_close(dispatch.encode_observations(model, observations), model.encode(observations))


@torch.enable_grad()
def test_encoder_and_locator_give_input_gradients():
    model = load_checkpoint("bundled:spatial").model
    observations = render(standard_room(), torch.tensor([[0.2, 0.3]])).requires_grad_()
    (expected,) = torch.autograd.grad(model.locator(model.encode(observations).code).sum(), observations)
    positions = dispatch.predict_positions(model, dispatch.encode_observations(model, observations).code)
    (actual,) = torch.autograd.grad(positions.sum(), observations)
    assert (actual - expected).norm() < 0.1 * expected.norm()


def test_smoothing_and_locator_match_module():
    model, view, _ = make_rollout_inputs("spatial-ts10")
    latents = torch.randn(3, 5, 2, 16, 16)
    smoothed = dispatch.get_smoothing_fn(model, view.scene)(latents)
    torch.testing.assert_close(smoothed, model.get_smoothing_fn(view.scene)(latents), atol=1e-3, rtol=0)
    positions = dispatch.predict_positions(model, view.code)
    torch.testing.assert_close(positions, model.locator(view.code), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["spatial-ts10", "vector"])
def test_latent_cost_is_distance_between_smoothed_latents(name):
    class HalvedCost(LatentDistanceCost):
        def cost(self, latents, env_indices):
            return super().cost(latents, env_indices) / 2

    model, view, actions = make_rollout_inputs(name)
    env_indices = torch.tensor([2, 0, 1])
    differences = (model.rollout(view, actions) - view.code[env_indices, None, None]).flatten(0, 2)
    expected = model.get_smoothing_fn(view.scene[:1])(differences[None])[0].flatten(1).norm(dim=1).view(3, 4, 6)
    for cost_class, scale in (LatentDistanceCost, 1), (HalvedCost, 0.5):
        actual = cost_class(model, view).rollout_cost(view, actions, env_indices)
        torch.testing.assert_close(actual, scale * expected, rtol=0.05, atol=0)


@pytest.mark.parametrize("make_copy", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_latent_distance_copy_is_independent(make_copy):
    model, view, actions = make_rollout_inputs("spatial-ts10")
    distance = dispatch.LatentDistance(model, view.scene[:1])
    expected = distance.rollout_distances(view, actions, view.code)
    copied = make_copy(distance)
    model.diffusion.rim.mul_(2)
    assert copied.rollout_distances(view, actions, view.code).equal(expected)
    torch.testing.assert_close(distance.rollout_distances(view, actions, view.code), 2 * expected, rtol=0.02, atol=0)


@pytest.mark.parametrize("name", ["spatial", "vector"])
def test_nearest_neighbor_index_matches_brute_force(name):
    model, view, actions = make_rollout_inputs(name, batch_size=20)
    references = encode_random_positions(model, 800).code
    queries = model.rollout(view, actions).flatten(0, 2)
    distances = torch.cdist(queries.flatten(1).double(), references.flatten(1).double())
    index = NearestNeighborIndex(references)
    with untuned():
        dense_indices = index.find_nearest(queries)
    for indices in index.find_nearest(queries), dense_indices:
        torch.testing.assert_close(distances.gather(1, indices[:, None])[:, 0], distances.amin(1), rtol=0.01, atol=5e-3)
