"""Numbers as users type them in options and forms, and as they read them."""

from engine.errors import InputError
from engine.statistics import Rate


def format_rate(rate: Rate, noun: str) -> str:
    """For example, "21 of 37 crossings (41–71%)". `noun` is the plural of what was counted."""
    return f"{rate.count_text} {noun} ({rate.interval_text})"


def parse_numbers(text: str | None, option: str) -> list[float] | None:
    """The numbers of an option such as `--doors 0.1,0.5`."""
    if text is None:
        return None
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"{option} takes numbers separated by commas, not '{text}'") from None


def parse_point(text: str | None, option: str) -> tuple[float, float] | None:
    """The two numbers of an option such as `--start 0.2,0.5`."""
    values = parse_numbers(text, option)
    if values is None:
        return None
    if len(values) != 2:
        raise InputError(f"{option} takes X,Y, not '{text}'")
    return values[0], values[1]
