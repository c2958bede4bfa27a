"""The verdicts of run-time kernel validation."""

import pytest
import torch

from engine.models import kernel_validation
from engine.models.kernel_validation import has_used_gpu_kernel, is_gpu_kernel_validated

DEVICE = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("outcome", "warning"),
    [
        (0.001, None),
        (0.5, "differs from the module by 50.0%"),
        (float("nan"), "differs from the module by nan%"),
        (RuntimeError("no compiler\nand a long traceback"), "RuntimeError: no compiler"),
    ],
)
def test_gpu_kernel_is_validated_once(outcome, warning, monkeypatch, caplog):
    calls = []

    def compute_error(*arguments):
        calls.append(arguments)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    monkeypatch.setattr(kernel_validation, "_gpu_verdicts", {})
    monkeypatch.setattr(kernel_validation, "find_spec", lambda name: object())
    monkeypatch.setattr(kernel_validation, "compute_gpu_kernel_error", compute_error)
    is_valid = warning is None
    assert not has_used_gpu_kernel(DEVICE, 32)
    assert is_gpu_kernel_validated(DEVICE, 32, "latents") == is_valid
    assert is_gpu_kernel_validated(DEVICE, 32, "latents") == is_valid
    assert has_used_gpu_kernel(DEVICE, 32) == is_valid
    assert not is_gpu_kernel_validated(DEVICE, 24, "latents")
    assert calls == [(DEVICE, 32, "latents")]
    assert [message.endswith(warning) for message in caplog.messages] == ([] if is_valid else [True])
