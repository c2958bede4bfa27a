"""Inline gauges: sparklines and progress bars."""

import math
from collections.abc import Iterable


def format_sparkline(values: Iterable[float], high: float | None = None) -> str:
    """Return one bar for each value, scaled from 0 to `high` (default: the maximum)."""
    heights = [max(value, 0) if math.isfinite(value) else 0 for value in values]
    scale = high or max(heights, default=0) or 1
    return "".join("▁▂▃▄▅▆▇█"[min(int(8 * height / scale), 7)] for height in heights)


def format_bar(fraction: float, width: int) -> str:
    """Return a bar of `width` cells, filled to `fraction`."""
    filled_count = round(width * min(max(fraction, 0), 1)) if math.isfinite(fraction) else 0
    return "■" * filled_count + "·" * (width - filled_count)
