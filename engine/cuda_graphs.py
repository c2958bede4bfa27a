"""Capturing a function as a CUDA graph and replaying it, and the lock that keeps other threads out of a capture."""

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from engine.devices import OPTIMIZATIONS_ENABLED
from engine.module_snapshot import ModuleSnapshot, TensorSnapshot

type InputSignature = tuple[tuple[torch.Size, torch.dtype], ...]

_CUDA_LOCK = threading.RLock()


def device_lock(device: torch.device | str = "auto") -> AbstractContextManager[object]:
    """Return the reentrant lock that a thread holds around each step of engine work on `device`.

    Graph capture takes the same lock, so no other thread issues CUDA work during a capture. On a CPU this is a no-op.
    """
    return _CUDA_LOCK if str(device) != "cpu" and torch.cuda.is_available() else nullcontext()


class CapturedGraph(NamedTuple):
    """A CUDA graph, with the static tensors that each replay reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: tuple[Tensor, ...]


class CudaGraphFunction:
    """`function`, replayed as one CUDA graph per input signature. On a CPU it is called directly.

    `function` takes and returns tensors, and reads all other tensors in place. `modules` are the modules that it runs:
    the graphs are discarded when anything but `function` changes one of them, and are not used while one has hooks or
    patched methods, which a replay would skip.

    The first `WARMUP_CALLS` calls per signature run eagerly, which initializes the libraries and repeats no side
    effect. If the last of them synchronizes the device, as a user's loss or cost function may, `function` cannot be
    captured and runs eagerly from then on.
    """

    WARMUP_CALLS = 3

    def __init__(self, function: Callable[..., tuple[Tensor, ...]], *modules: nn.Module) -> None:
        self.function = function
        self.modules = modules
        self.graphs: dict[InputSignature, CapturedGraph] = {}
        self.call_counts: Counter[InputSignature] = Counter()
        self._synchronizes = False
        self._memory_pool: Any = None
        self._module_snapshots: list[ModuleSnapshot] = []
        self._weight_snapshot = TensorSnapshot([])

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        if not inputs[0].is_cuda:
            return self.function(*inputs)
        with device_lock():
            return self._run_on_cuda(inputs) if OPTIMIZATIONS_ENABLED.get() else self.function(*inputs)

    def _run_on_cuda(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if not self._are_modules_unchanged():
            self._reset()
        if self._synchronizes or any(snapshot.has_custom_code for snapshot in self._module_snapshots):
            outputs = self.function(*inputs)
            self._take_snapshots()
            return outputs

        signature = tuple((tensor.shape, tensor.dtype) for tensor in inputs)
        self.call_counts[signature] += 1
        if self.call_counts[signature] <= self.WARMUP_CALLS:
            outputs = self._warm_up(inputs, is_last=self.call_counts[signature] == self.WARMUP_CALLS)
            self._take_snapshots()  # what `function` itself changes, such as an optimizer's weights, a replay does too
            return outputs
        if signature not in self.graphs:
            self.graphs[signature] = self._capture(inputs)
            self._take_snapshots()

        captured = self.graphs[signature]
        for static_input, tensor in zip(captured.inputs, inputs, strict=True):
            static_input.copy_(tensor)
        captured.graph.replay()
        return tuple(output.clone() for output in captured.outputs)

    def _are_modules_unchanged(self) -> bool:
        return (
            len(self._module_snapshots) == len(self.modules)
            and all(snapshot.is_current() for snapshot in self._module_snapshots)
            and self._weight_snapshot.is_current()
        )

    def _take_snapshots(self) -> None:
        if not self._module_snapshots or not all(snapshot.is_current() for snapshot in self._module_snapshots):
            self._module_snapshots = [ModuleSnapshot(module) for module in self.modules]
        tensors = [tensor for snapshot in self._module_snapshots for tensor in snapshot.tensors]
        self._weight_snapshot = TensorSnapshot(tensors)

    def _reset(self) -> None:
        self.graphs.clear()
        self.call_counts.clear()
        self._synchronizes = False
        self._memory_pool = None
        self._take_snapshots()

    def _warm_up(self, inputs: tuple[Tensor, ...], is_last: bool) -> tuple[Tensor, ...]:
        with _use_capture_stream(inputs[0].device), self._detect_synchronization() if is_last else nullcontext():
            return self.function(*inputs)

    def _capture(self, inputs: tuple[Tensor, ...]) -> CapturedGraph:
        graph = torch.cuda.CUDAGraph()
        static_inputs = [tensor.clone() for tensor in inputs]
        stream = _get_capture_stream(inputs[0].device)
        with torch.cuda.graph(graph, self._memory_pool, stream, capture_error_mode="thread_local"):
            static_outputs = self.function(*static_inputs)
        self._memory_pool = graph.pool()  # graphs can share memory, since their outputs are copied out at once
        return CapturedGraph(graph, static_inputs, static_outputs)

    @contextmanager
    def _detect_synchronization(self) -> Iterator[None]:
        with warnings.catch_warnings(record=True, action="always") as caught_warnings:
            previous_mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)
        messages = [str(warning.message) for warning in caught_warnings]
        self._synchronizes = any("called a synchronizing CUDA operation" in message for message in messages)


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """A graph cannot be captured on the default stream, and its warm-up calls must use the stream of the capture."""
    return torch.cuda.Stream(device)


@contextmanager
def _use_capture_stream(device: torch.device) -> Iterator[None]:
    capture_stream = _get_capture_stream(device)
    current_stream = torch.cuda.current_stream(device)
    capture_stream.wait_stream(current_stream)
    try:
        with torch.cuda.stream(capture_stream):
            yield
    finally:
        current_stream.wait_stream(capture_stream)
