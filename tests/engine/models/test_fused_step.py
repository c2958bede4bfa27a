"""The closed-form training step against `jepa_losses` and autograd on the plain model."""

import pytest
import torch

from engine.card import Design
from engine.devices import untuned
from engine.models import losses
from engine.models.base import SequenceBatch
from engine.models.fused_step import FusedStep
from engine.models.kernels.jit import get_cpu_targets
from engine.models.vector import VectorModel

pytestmark = pytest.mark.skipif(not get_cpu_targets(), reason="this CPU runs no kernel")

WEIGHTS = {"spread": 2.0, "clip_spread": 0.3, "covariance": 0.05}


def make_problem(history=1):
    torch.manual_seed(0)
    model = VectorModel(Design(model="vector", width=48, history=history, planes=2 * history))
    model.encoder[-1].weight.data[::2] *= 30  # the variance loss is then active in only some channels
    batch = SequenceBatch(torch.randn(3, 3, 12, 2 * history, 32, 32) / 4, torch.randn(3, 3, 11, 2))
    return model, batch, 0.1 * torch.randn(9, 32)


@pytest.mark.parametrize(
    ("weights", "history"),
    [(WEIGHTS, 1), (WEIGHTS | {"clip_spread": 0}, 2), (dict.fromkeys(WEIGHTS, 0), 1)],
)
def test_terms_and_gradients_match_autograd(weights, history):
    model, batch, jitter = make_problem(history)
    parameters = [*model.encoder.parameters(), *model.change.parameters()]
    with untuned():
        expected_terms = losses.jepa_losses(model, batch, jitter, weights)
    total = sum(weights.get(name, name == "prediction") * term for name, term in expected_terms.items())
    terms = FusedStep(model, weights | {"time_similarity": 0}).backpropagate(batch, jitter)
    torch.testing.assert_close(terms, expected_terms)
    for parameter, expected in zip(parameters, torch.autograd.grad(total, parameters), strict=True):
        assert (parameter.grad - expected).norm() <= 1e-4 * expected.norm() + 1e-7


@pytest.mark.parametrize("name", ["time_similarity", "inverse", "sigreg"])
def test_other_losses_are_left_to_autograd(name):
    model, batch, jitter = make_problem()
    assert FusedStep(model, WEIGHTS | {name: 1}).backpropagate(batch, jitter) is None


@pytest.mark.parametrize(
    "mutate",
    [
        lambda model: model.encoder[1].register_forward_hook(lambda *arguments: None),
        lambda model: model.encoder.__setitem__(2, torch.nn.Tanh()),
        lambda model: model.change[2].requires_grad_(False),
    ],
)
def test_changed_model_is_left_to_autograd(mutate):
    model, batch, jitter = make_problem()
    step = FusedStep(model, WEIGHTS | {"time_similarity": 0})
    assert step.backpropagate(batch, jitter)
    mutate(model)
    assert step.backpropagate(batch, jitter) is None


def test_stop_gradient_in_jepa_losses_is_detected(monkeypatch, caplog):
    compute_loss = losses.compute_prediction_loss
    monkeypatch.setattr(losses, "compute_prediction_loss", lambda actual, target: compute_loss(actual, target.detach()))
    model, batch, jitter = make_problem()
    assert FusedStep(model, WEIGHTS | {"time_similarity": 0}).backpropagate(batch, jitter) is None
    assert "differs" in caplog.text
