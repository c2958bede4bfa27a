"""The keypoint model's training kernels against autograd on its modules."""

import pytest
import torch

from engine.card import Design
from engine.experiments.train.keypoint.predictor import PredictorData
from engine.experiments.train.keypoint.tracks import Tracks
from engine.models.kernel_validation import randomize_weights
from engine.models.kernels.jit import get_cpu_targets
from engine.models.keypoint.dispatch import compute_heatmaps, compute_prediction_loss
from engine.models.keypoint.model import KeypointModel
from engine.models.optimizer import FusedAdam

requires_kernels = pytest.mark.skipif(not get_cpu_targets(), reason="no kernel covers this CPU")


def make_problem(side=24):
    torch.manual_seed(0)
    model = KeypointModel(Design(model="keypoint", width=16, action_size=3))
    randomize_weights(model.dynamics, torch.Generator().manual_seed(0))
    motion = model.dynamics.motion
    for buffer in motion.action_to_move, motion.action_to_velocity, motion.drift:
        buffer.normal_(0, 0.3)
    motion.momentum.fill_(0.7)
    motion.speed.fill_(1.6)
    frames = torch.rand(4, 2, side, side)
    positions = side * torch.rand(4, 1, 2) + torch.randn(4, 9, 2).cumsum(1) / 2
    step_mask = torch.ones(4, 8, dtype=torch.bool)
    tracks = Tracks(positions, torch.randn(4, 8, 3), step_mask, frames, step_mask[:, 0], torch.arange(4), frames)
    return model, tracks


def assert_same_with_gradients(actual, expected, module):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    direction = torch.randn_like(expected)
    gradients = [torch.autograd.grad(output, module.parameters(), direction) for output in (actual, expected)]
    for actual_gradient, expected_gradient in zip(*gradients, strict=True):
        assert (actual_gradient - expected_gradient).norm() < 1e-3 * expected_gradient.norm()


@requires_kernels
@pytest.mark.parametrize(("side", "horizon"), [(16, 4), (40, 7), (9, 1)])
@pytest.mark.parametrize("target_noise", [0.1, 3])  # the loss is then mostly quadratic, or mostly linear
def test_predictor_kernel_matches_autograd(side, horizon, target_noise):
    model, tracks = make_problem(side)
    data = PredictorData(model, tracks, horizon)
    maps, states, actions, _, transforms = data.sample_batch(67, torch.Generator().manual_seed(0))
    maps = torch.rand_like(maps)
    targets = model.dynamics.predict_positions(maps, states, actions, transforms).detach()
    batch = maps, states, actions, targets + target_noise * torch.randn_like(targets), transforms
    actual = compute_prediction_loss(model, *batch)
    assert actual.grad_fn.name() == "PredictionLossBackward"
    assert_same_with_gradients(actual, model.dynamics.compute_loss(*batch), model.dynamics)


@requires_kernels
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (5, 2, 32, 32), (3, 3, 13, 47), (2, 4, 30, 15)])
def test_detector_kernel_matches_autograd(shape):
    torch.manual_seed(0)
    model = KeypointModel(Design(model="keypoint", width=16, planes=shape[1]))
    model.detector.standardize.fit(torch.rand(4, shape[1], 3, 3))
    frames = torch.rand(shape)
    actual = compute_heatmaps(model, frames)
    assert actual.grad_fn.name() == "HeatmapLogitsBackward"
    assert_same_with_gradients(actual, model.detector(frames), model.detector)


def test_training_runs_a_hook_of_the_predictor():
    model, tracks = make_problem()
    data = PredictorData(model, tracks, horizon=4)
    calls = []
    model.dynamics.patch_layer.register_forward_hook(lambda *arguments: calls.append(1))
    data.make_update(FusedAdam(model.dynamics.parameters()), 0.01, 1)(0, *data.sample_batch(4, torch.Generator()))
    assert len(calls) == 4
