"""The interface through which training and validation read batches of sequences."""

from collections.abc import Sequence
from typing import Protocol

from engine.data.preprocessing import Preprocessor
from engine.models.base import SequenceBatch


class SequenceDataset(Protocol):
    """A source of batches. Each batch depends only on the settings and its index, so that a run resumes exactly."""

    @property
    def preprocessor(self) -> Preprocessor | None:
        """What maps raw frames and actions to the batches' values; None for the built-in simulator."""

    @property
    def env_name(self) -> str | None:
        """The preset that the sequences come from, if known."""

    @property
    def warnings(self) -> Sequence[str]:
        """Problems with the data that do not stop training."""

    def get_batch(self, index: int) -> SequenceBatch:
        """The training batch at `index`. Its shapes give the model's channel count and action size."""

    def get_validation_batch(self, index: int) -> SequenceBatch:
        """A batch of the same shapes, from episodes that no training batch contains."""

    def compute_collision_rates(self) -> tuple[float | None, float | None]:
        """The fractions of sequences that have a collision and that cross the wall, where they are known."""
