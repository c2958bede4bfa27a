"""Preconditioned Adam on least squares with correlated inputs."""

import torch
from torch import nn

from engine.experiments.adapt.preconditioning import PreconditionedAdam


def fit_least_squares(is_enabled, learning_rate):
    """The largest error of a weight, after 200 updates."""
    generator = torch.Generator().manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(8, 8, generator=generator)).Q
    inputs = (torch.randn(256, 8, generator=generator) * torch.logspace(0, -2, 8)) @ rotation
    expected_weight = torch.rand(8, 8, generator=generator) - 0.5
    layer = nn.Linear(8, 8, bias=False)
    nn.init.zeros_(layer.weight)
    optimizer = PreconditionedAdam(layer, is_enabled)
    for update in range(200):
        with torch.enable_grad():
            (layer(inputs) - inputs @ expected_weight.T).square().mean().backward()
        optimizer.step(learning_rate * (1 - update / 200))
    return float((layer.weight.detach() - expected_weight).abs().max())


def test_directions_of_small_variance_are_learned():
    assert fit_least_squares(True, 0.01) < 0.05 < fit_least_squares(False, 0.04)
