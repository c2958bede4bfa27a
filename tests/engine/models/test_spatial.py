"""The spatial model with time-similarity in its encoder."""

import pytest
import torch

from engine.card import Design
from engine.data.simulated import SimulatedDataset
from engine.devices import untuned
from engine.errors import InputError
from engine.models import dispatch, spatial_guards
from engine.models.checkpoint import build_model
from engine.models.losses import jepa_losses
from engine.settings import TrainSettings

WEIGHTS = {"covariance": 1, "time_similarity": 1}


def make_model(ts_target="encoder", **design):
    torch.manual_seed(0)
    model = build_model(Design(model="spatial", width=8, ts_target=ts_target, **design))
    for weight in (model.scatter.weight, model.diffusion.out.weight):  # these start at 0
        torch.nn.init.normal_(weight, std=0.1)
    torch.nn.init.constant_(model.diffusion.out.bias, 0.5)
    return model


@pytest.fixture(scope="module")
def batch():
    return SimulatedDataset(TrainSettings.parse({"clips": 4, "horizon": 2}), torch.device("cpu")).get_batch(0)


def compute_gradients(model, batch, term):
    model.zero_grad()
    jepa_losses(model, batch, torch.zeros(4, 2, 16, 16), WEIGHTS)[term].backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


@pytest.mark.parametrize(
    ("ts_target", "term", "expected_layers"),
    [
        ("smoothing", "time_similarity", {"diffusion"}),
        ("encoder", "time_similarity", {"look", "sort", "diffusion"}),
        ("encoder", "prediction", {"look", "sort", "context", "gather", "steer", "mix", "scatter"}),
    ],
)
def test_layers_that_each_loss_trains(batch, ts_target, term, expected_layers):
    gradients = compute_gradients(make_model(ts_target), batch, term)
    assert {name.split(".")[0] for name, gradient in gradients.items() if gradient.any()} == expected_layers


@torch.no_grad()
def test_encoded_channel_solves_the_heat_equation(batch):
    conductance = 6.0
    model = make_model(blur=conductance)
    observations = batch.observations[0, 0]
    sharp = model.encode_cells(observations).code
    latents = model.encode(observations).code
    diffused = latents[:, 1:] / (1 + 1.5 * conductance) ** 0.5
    padded = torch.nn.functional.pad(diffused, (1, 1, 1, 1), mode="replicate")  # no flux through the border
    neighbor_sum = padded[..., :-2, 1:-1] + padded[..., 2:, 1:-1] + padded[..., 1:-1, :-2] + padded[..., 1:-1, 2:]
    torch.testing.assert_close(diffused + conductance * (4 * diffused - neighbor_sum), sharp[:, 1:], atol=1e-4, rtol=0)
    assert latents[:, 0].equal(sharp[:, 0])


@torch.no_grad()
def test_distance_is_euclidean_in_the_predicted_latent(batch):
    model = make_model()
    view = dispatch.encode_observations(model, batch.observations[0, 0])
    distances = dispatch.LatentDistance(model, view.scene[:1]).compute_distances(view.code[None, None], view.code[:1])
    torch.testing.assert_close(
        distances[0, 0], (view.code - view.code[:1]).flatten(1).norm(dim=1), atol=1e-3, rtol=0.02
    )


@pytest.mark.parametrize("term", ["prediction", "time_similarity"])
def test_kernels_match_eager_gradients(batch, term):
    model = make_model()
    assert spatial_guards.DIFFUSING_ENCODER.get_weights(model)
    actual = compute_gradients(model, batch, term)
    with untuned():
        expected = compute_gradients(model, batch, term)
    for name, gradient in expected.items():
        assert (actual[name] - gradient).norm() <= 0.05 * gradient.norm() + 1e-4, name


@torch.no_grad()
def test_hook_on_the_diffusion_changes_the_latent(batch):
    model = make_model()
    observations = batch.observations[0, 0]
    before = dispatch.encode_observations(model, observations).code
    model.diffusion.out.register_forward_hook(lambda module, inputs, output: output - 1)
    after = dispatch.encode_observations(model, observations).code
    assert after.equal(model.encode(observations).code)
    assert not torch.allclose(after, before, atol=1e-2)


def test_border_weights_can_be_disabled():
    assert make_model("smoothing").diffusion.rim.max() > 1
    assert (make_model("smoothing", border_weights=False).diffusion.rim == 1).all()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model": "vector", "ts_target": "encoder"}, "ts_target is a setting of the spatial model"),
        ({"ts_target": "predictor"}, "ts_target"),
        ({"ts_target": "encoder", "border_weights": False}, "never uses them"),
        ({"turn": False, "tilt": False}, "no effect without turn"),
    ],
)
def test_settings_without_effect_are_refused(values, message):
    with pytest.raises(InputError, match=message):
        TrainSettings.parse(values)
