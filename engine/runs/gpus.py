"""The machine's NVIDIA GPUs. Nothing here creates a CUDA context, so asking costs no GPU memory."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

import pynvml


@dataclass(frozen=True)
class Gpu:
    """A physical GPU, as NVML reports it. The field names are keys of `lab doctor --json`."""

    index: int  # in the order of nvidia-smi
    uuid: str
    name: str
    busy: int | None  # utilization, in percent
    free_bytes: int | None
    total_bytes: int | None


def list_gpus() -> list[Gpu]:
    """The GPUs that this user may query. There are none without a driver."""
    return _query_each_gpu(_describe_gpu)


def list_visible_mig_instances() -> list[str]:
    """The UUIDs of the MIG instances that this process may use. CUDA shows a process only one of them."""
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed is not None:
        return list(takewhile(lambda name: name.startswith("MIG-"), map(str.strip, allowed.split(","))))
    return [uuid for uuids in _query_each_gpu(_list_mig_uuids) for uuid in uuids]


def _query_each_gpu[Result](query: Callable[[int], Result]) -> list[Result]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    results = []
    try:
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):  # a cgroup denies this GPU, or it does not support the query
                results.append(query(index))
    finally:
        pynvml.nvmlShutdown()
    return results


def _list_mig_uuids(index: int) -> list[str]:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    uuids = []
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with suppress(pynvml.NVMLError):  # the slot is empty
            uuids.append(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)))
    return uuids


def _describe_gpu(index: int) -> Gpu:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    name = pynvml.nvmlDeviceGetName(handle)
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        return Gpu(index, uuid, name, pynvml.nvmlDeviceGetUtilizationRates(handle).gpu, memory.free, memory.total)
    except pynvml.NVMLError:
        return Gpu(index, uuid, name, None, None, None)  # a GPU in MIG mode reports no totals
