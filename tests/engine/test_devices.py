"""Device selection."""

import pytest
import torch

from engine.devices import find_device
from engine.errors import InputError


@pytest.mark.parametrize(
    ("name", "cause"),
    [("gpu", "unknown device"), ("cuda:-1", "unknown device"), ("cpu\n", "unknown device"), ("cuda:99", "absent")],
)
def test_invalid_device_is_refused(name, cause):
    with pytest.raises(InputError, match=cause):
        find_device(name)


def test_auto_selects_cpu_without_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert find_device("auto") == torch.device("cpu")
