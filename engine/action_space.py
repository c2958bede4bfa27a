"""The bounds of an environment's actions. Importing this loads no torch."""

from typing import Self

from pydantic import model_validator

from engine.schema import Schema


class ActionSpace(Schema):
    """A box of continuous actions, in the environment's own units."""

    low: tuple[float, ...]
    high: tuple[float, ...]

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if len(self.low) != len(self.high) or any(low > high for low, high in zip(self.low, self.high, strict=True)):
            raise ValueError(f"low {list(self.low)} and high {list(self.high)} must have one length, with low <= high")
        return self

    @property
    def size(self) -> int:
        return len(self.low)
