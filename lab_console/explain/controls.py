"""The parameters of explainers. Each control parses its value from text, formats it, and steps it up or down."""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from keyword import iskeyword
from typing import Any

from engine.errors import InputError


@dataclass(frozen=True)
class Control(ABC):
    """One parameter: an option in the CLI, and an adjustable row in the TUI."""

    name: str  # the option is --name
    help: str
    default: Any

    @property
    def key(self) -> str:
        """The name as a Python keyword argument."""
        identifier = self.name.replace("-", "_")
        return f"{identifier}_" if iskeyword(identifier) else identifier

    @property
    def usage(self) -> str:
        """The help text, followed by the allowed values."""
        return f"{self.help} It takes {self.allowed_values}."

    @property
    @abstractmethod
    def allowed_values(self) -> str:
        """A description of the valid values."""

    @abstractmethod
    def convert_text(self, text: str) -> Any:
        """Convert `text` to a value. Raises `ValueError` if it is not allowed."""

    @abstractmethod
    def step_value(self, value: Any, direction: int) -> Any:
        """The value after `value` if `direction` is 1, or the one before it if `direction` is -1."""

    def format_value(self, value: Any) -> str:
        """The text that `parse` converts back to `value`."""
        return str(value)

    def parse(self, text: str) -> Any:
        """Convert the user's `text` to a value, or raise an `InputError` that lists the allowed values."""
        try:
            return self.convert_text(text.strip())
        except ValueError:
            raise InputError(f"{self.name} must be {self.allowed_values}, not {text!r:.40}") from None


@dataclass(frozen=True)
class ChoiceControl(Control):
    """One of `choices`. Stepping wraps around."""

    choices: Sequence[Any]

    @property
    def allowed_values(self) -> str:
        return f"{', '.join(map(str, self.choices[:-1]))} or {self.choices[-1]}"

    def convert_text(self, text: str) -> Any:
        return self.choices[[str(choice) for choice in self.choices].index(text)]

    def step_value(self, value: Any, direction: int) -> Any:
        return self.choices[(self.choices.index(value) + direction) % len(self.choices)]


@dataclass(frozen=True)
class NumberControl(Control):
    """A number from the first of `ticks` to the last, and an integer if `ticks` is a `range`. Steps land on ticks."""

    ticks: Sequence[float]

    @property
    def allowed_values(self) -> str:
        kind = "whole number" if isinstance(self.ticks, range) else "number"
        return f"a {kind} from {self.ticks[0]:g} to {self.ticks[-1]:g}"

    def convert_text(self, text: str) -> float:
        value = float(text)
        is_integer_control = isinstance(self.ticks, range)
        if not self.ticks[0] <= value <= self.ticks[-1] or (is_integer_control and not value.is_integer()):
            raise ValueError
        return int(value) if is_integer_control else value

    def step_value(self, value: float, direction: int) -> float:
        index = bisect_right(self.ticks, value) if direction > 0 else bisect_left(self.ticks, value) - 1
        return self.ticks[index] if 0 <= index < len(self.ticks) else value

    def format_value(self, value: float) -> str:
        return str(value).removesuffix(".0")


def make_range(low: float, high: float, step: float) -> list[float]:
    """The values from `low` to `high` inclusive, `step` apart."""
    return [round(low + index * step, 9) for index in range(round((high - low) / step) + 1)]


SEED_CONTROL = NumberControl("seed", "The seed of the random draws.", 100, range(1_000_000))
