"""Device selection, mixed precision, and the switch that disables all optimizations."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache

import torch

from engine.errors import InputError
from engine.schema import DEVICE_PATTERN

OPTIMIZATIONS_ENABLED = ContextVar("optimizations_enabled", default=True)


def find_device(name: str = "auto") -> torch.device:
    """Resolve `name` (auto, cpu, cuda or cuda:N) to a device. A CUDA device becomes the thread's current device."""
    if not re.fullmatch(DEVICE_PATTERN, name):
        raise InputError(f"unknown device '{name}': choose auto, cpu, cuda or cuda:N")
    device_count = 0 if name == "cpu" else torch.cuda.device_count()
    if name == "cpu" or (name == "auto" and not device_count):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= device_count:
        noun = "device" if device_count == 1 else "devices"
        raise InputError(f"device '{name}' is absent: PyTorch sees {device_count} CUDA {noun}")
    torch.cuda.set_device(index)  # CUDA graphs and Triton kernels run on the current device
    return torch.device("cuda", index)


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Whether `device` multiplies bfloat16 natively. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu.get_capabilities()["avx512_bf16"]


@contextmanager
def untuned() -> Iterator[None]:
    """Run the engine as eager PyTorch in float32: the reference that the tuned path is timed and tested against."""
    token = OPTIMIZATIONS_ENABLED.set(False)
    try:
        yield
    finally:
        OPTIMIZATIONS_ENABLED.reset(token)


def enable_autocast(device: torch.device) -> AbstractContextManager[None]:
    """Autocast to bfloat16, if `device` supports it natively and optimizations are enabled."""
    enabled = OPTIMIZATIONS_ENABLED.get() and has_bfloat16(device)
    # A CUDA graph must cast the current weights on each replay, so casts are not cached on a GPU.
    return torch.autocast(device.type, torch.bfloat16, enabled, cache_enabled=device.type == "cpu")
