from types import SimpleNamespace

import pynvml
import pytest

from engine.runs.gpus import list_gpus, list_visible_mig_instances


@pytest.fixture(autouse=True)
def mock_driver(monkeypatch):
    """GPU 0 is denied, GPU 1 is whole, and GPU 2 has MIG instances in slots 0 and 2."""

    def require(condition, status, value):
        if not condition:
            raise pynvml.NVMLError(status)
        return value

    functions = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 3,
        "nvmlDeviceGetHandleByIndex": lambda index: require(index, pynvml.NVML_ERROR_NO_PERMISSION, f"GPU-{index}"),
        "nvmlDeviceGetUUID": str,
        "nvmlDeviceGetName": lambda handle: "card",
        "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(free=1, total=2),
        "nvmlDeviceGetUtilizationRates": lambda handle: require(
            handle == "GPU-1", pynvml.NVML_ERROR_NOT_SUPPORTED, SimpleNamespace(gpu=7)
        ),
        "nvmlDeviceGetMaxMigDeviceCount": lambda handle: 3 if handle == "GPU-2" else 0,
        "nvmlDeviceGetMigDeviceHandleByIndex": lambda handle, slot: require(
            slot != 1, pynvml.NVML_ERROR_NOT_FOUND, f"MIG-{slot}"
        ),
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_denied_gpu_is_left_out():
    assert [(gpu.index, gpu.busy) for gpu in list_gpus()] == [(1, 7), (2, None)]


def test_mig_instances_follow_cuda_visible_devices(monkeypatch):
    assert list_visible_mig_instances() == ["MIG-0", "MIG-2"]
    for value, expected in {"MIG-2, MIG-0": ["MIG-2", "MIG-0"], "MIG-2,-1,MIG-0": ["MIG-2"], "1": [], "": []}.items():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
        assert list_visible_mig_instances() == expected
