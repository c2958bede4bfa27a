"""Where tasks run."""

from functools import cached_property
from typing import NamedTuple, Self

from pydantic import Field, model_validator

from engine.runs.gpus import list_gpus, list_visible_mig_instances
from engine.schema import DEVICE_PATTERN, IntField, Schema


class WorkerGpu(NamedTuple):
    """How a local worker selects its GPU."""

    device: str  # in CUDA's numbering, as `--device` takes it
    mig_instance: str | None = None  # for CUDA_VISIBLE_DEVICES, which is otherwise inherited


class ClusterSettings(Schema):
    """By default a local cluster, with a worker for each GPU, or else for each core."""

    scheduler: str | None = Field(None, min_length=1)  # the address of a running cluster, or its scheduler file
    workers: IntField | None = Field(None, ge=1, le=256)
    threads: IntField | None = Field(None, ge=1, le=256)  # per worker; by default its share of the cores
    device: str = Field("auto", pattern=DEVICE_PATTERN)

    @model_validator(mode="after")
    def _check_local_options(self) -> Self:
        if self.scheduler and (self.workers or self.threads):
            raise ValueError("workers and threads configure a local cluster, and cannot be given with a scheduler")
        return self

    @cached_property
    def local_gpus(self) -> list[WorkerGpu]:
        """The GPUs for local workers. PyTorch counts them, so a sweep and `lab train` mean the same by `cuda:N`."""
        if ":" in self.device:
            return [WorkerGpu(self.device)]
        if self.device == "cpu" or (self.device == "auto" and not list_gpus()):
            return []  # without loading torch
        import torch

        gpu_count = torch.cuda.device_count()
        if gpu_count and (mig_instances := list_visible_mig_instances()):
            return [WorkerGpu("cuda:0", uuid) for uuid in mig_instances]
        return [WorkerGpu(f"cuda:{index}") for index in range(gpu_count)]

    @property
    def device_type(self) -> str:
        """`cpu` or `cuda`; or `auto`, if the choice is left to the workers of a running cluster."""
        if self.device == "auto" and not self.scheduler:
            return "cuda" if self.local_gpus else "cpu"
        return self.device.partition(":")[0]
