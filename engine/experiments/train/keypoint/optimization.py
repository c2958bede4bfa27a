"""The update rule and the learning-rate schedule that all stages share."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from engine.cuda_graphs import CudaGraphFunction
from engine.models.optimizer import FusedAdam

WARMUP_STEPS = 10
CPU = torch.device("cpu")


class ScheduledUpdate:
    """One of `step_count` updates of `module` on `compute_loss(*batch)`, under a warm-up and a cosine decay.

    Batches are sampled on the CPU and copied to the module's device. `compute_loss` must not synchronize that device,
    so that on a GPU the update is one CUDA graph.
    """

    def __init__(
        self,
        module: nn.Module,
        compute_loss: Callable[..., Tensor],
        learning_rates: Mapping[FusedAdam, float],
        step_count: int,
    ) -> None:
        self.compute_loss = compute_loss
        self.learning_rates = learning_rates
        self.step_count = step_count
        self.device = next(module.parameters()).device
        self._graph = CudaGraphFunction(self._update, module)

    def __call__(self, step: int, *batch: Tensor) -> Tensor:
        """Take update `step`, and return the loss as a scalar on the module's device."""
        schedule = min(1, (step + 1) / WARMUP_STEPS) * math.cos(step / self.step_count * math.pi / 2) ** 2
        rates = torch.tensor([schedule * rate for rate in self.learning_rates.values()])
        return self._graph(*(tensor.to(self.device, non_blocking=True) for tensor in (rates, *batch)))[0]

    def _update(self, rates: Tensor, *batch: Tensor) -> tuple[Tensor]:
        with torch.enable_grad():
            loss = self.compute_loss(*batch)
            loss.backward()
        for optimizer, rate in zip(self.learning_rates, rates.unbind(), strict=True):
            optimizer.step(rate)
        return (loss.detach(),)


@contextmanager
def train_on_device(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Within the block, `module` is on `device` and has gradients. Afterward it is frozen, on the CPU."""
    module.to(device).requires_grad_(True)
    yield
    module.cpu().requires_grad_(False)


def reset_layers(module: nn.Module, seed: int) -> None:
    """Draw new weights for the linear and convolutional layers of `module`, without touching the global generator."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        for layer in module.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                layer.reset_parameters()
