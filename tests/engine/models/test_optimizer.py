from copy import deepcopy

import pytest
import torch
from torch import nn

from engine.models.optimizer import BETAS, FusedAdam


@pytest.mark.parametrize("loss_scale", [1e-3, 100])
def test_matches_torch_adam_with_clipping(loss_scale):
    torch.manual_seed(0)
    actual = nn.ModuleList([nn.Linear(3, 5), nn.Linear(3, 5)])
    expected = deepcopy(actual)
    optimizer = FusedAdam(actual.parameters())
    reference = torch.optim.Adam(expected.parameters(), 0.1, BETAS, fused=True)
    for step, inputs in enumerate(torch.randn(6, 4, 3)):
        for layers in actual, expected:  # the second layer has a gradient only at odd steps
            (loss_scale * sum(layer(inputs).square().sum() for layer in layers[: 1 + step % 2])).backward()
        optimizer.step(0.1)
        nn.utils.clip_grad_norm_(expected.parameters(), 1.0, foreach=True)
        reference.step()
        reference.zero_grad()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
