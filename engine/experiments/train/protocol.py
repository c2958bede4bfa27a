"""The interface between a trainer and the jobs that drive it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from engine.models.checkpoint import Checkpoint
from engine.settings import TrainSettings

LOG_INTERVAL = 10  # steps; reading a loss synchronizes with the device
NAN_LOSS_ALARM = "the loss is not a number: lower the rate or the weights"


@dataclass(frozen=True)
class TrainStep:
    """The progress that a trainer yields every `LOG_INTERVAL` steps, and at its last."""

    step: int  # the number of completed steps
    losses: dict[str, float]  # "total", and each term unweighted
    alarm: str | None


class TrainerProtocol(Protocol):
    """Resumable training. To stop, stop iterating `run`."""

    settings: TrainSettings
    device: torch.device
    step: int

    @property
    def warnings(self) -> Sequence[str]:
        """Problems with the training data, to be shown before the first step."""

    def run(self) -> Iterator[TrainStep]:
        """Train from `step` to `settings.steps`, or until a record carries `NAN_LOSS_ALARM`."""

    def get_state(self) -> dict[str, Tensor]:
        """A CPU copy of all that `restore` needs to resume exactly. It has the key "step"."""

    def restore(self, state: dict[str, Tensor]) -> None:
        """Resume from a `state` that `get_state` returned."""

    def finish(self, name: str = "trained") -> Checkpoint:
        """Validate the model, and return it with the verdict in `metadata.health`."""
