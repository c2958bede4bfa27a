"""These tests import only what a PyTorch GPU image provides, with pydantic and tomli-w added.

`LAB_TEST_DEVICE=cpu pytest tests/gpu` checks their own logic where there is no GPU.
"""

import os
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from engine.devices import find_device

DEVICE_NAME = os.environ.get("LAB_TEST_DEVICE", "cuda")

# GPU images lack scikit-fmm. It computes only the true field that a drawing shows, on the CPU, and no test here reads
# that field, so the straight-line distance replaces it.
if not find_spec("skfmm"):
    sys.modules["skfmm"] = SimpleNamespace(travel_time=lambda level_set, *_, **__: abs(level_set))


@pytest.fixture
def device():
    if DEVICE_NAME != "cpu" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    torch.manual_seed(0)
    return find_device(DEVICE_NAME)


@pytest.fixture
def require_cuda(device):
    if device.type != "cuda":
        pytest.skip("has no CPU equivalent")
