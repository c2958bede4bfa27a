"""One row of a benchmark's results, and the formatting of its numbers."""

import math
from dataclasses import dataclass

MAX_SCALING_RATIO = 11  # of the time, for ten times the work


@dataclass(frozen=True)
class Measurement:
    """The field names are the keys of `lab bench --json`."""

    name: str
    value: float
    unit: str
    target: float | None = None
    met: bool | None = None
    note: str = ""


def compare_to_maximum(name: str, value: float, unit: str, maximum: float | None, note: str = "") -> Measurement:
    """A measurement whose target, if it has one, is at most `maximum`."""
    return Measurement(name, float(value), unit, maximum, None if maximum is None else float(value) <= maximum, note)


def compare_to_minimum(name: str, value: float, unit: str, minimum: float | None, note: str = "") -> Measurement:
    """A measurement whose target, if it has one, is at least `minimum`."""
    return Measurement(name, float(value), unit, minimum, None if minimum is None else float(value) >= minimum, note)


def compare_to_baseline(
    name: str, baseline_seconds: float, seconds: float, min_speedup: float | None = None, note: str = ""
) -> Measurement:
    """The speedup over a baseline. The note begins with both times."""
    times = f"{format_duration(seconds)} against {format_duration(baseline_seconds)}"
    return compare_to_minimum(name, baseline_seconds / seconds, "×", min_speedup, f"{times}; {note}" if note else times)


def compare_scaling(name: str, small_seconds: float, large_seconds: float, note: str) -> Measurement:
    """The time of ten times the work, relative to that of the work. The note begins with both times."""
    times = f"{format_duration(large_seconds)} against {format_duration(small_seconds)}"
    return compare_to_maximum(name, large_seconds / small_seconds, "× as long", MAX_SCALING_RATIO, f"{times}; {note}")


def format_value(value: float) -> str:
    """At least three significant digits, without an exponent."""
    if not value or not math.isfinite(value):
        return f"{value:g}"
    decimal_count = max(0, 2 - math.floor(math.log10(abs(value))))
    return f"{value:,.{decimal_count}f}"


def format_duration(seconds: float) -> str:
    """In seconds, or in milliseconds below one second."""
    return f"{format_value(seconds)} s" if seconds >= 1 else f"{format_value(1000 * seconds)} ms"
