"""Short forms of the names of models and runs, for places with little width."""

import re
from pathlib import PurePath


def format_short_name(model: str) -> str:
    """The part of a MODEL that identifies it: no directory, file suffix, plug-in or `bundled:`."""
    # This avoids `engine.card`, whose imports would delay the TUI's first paint.
    path = PurePath(re.sub(r"^bundled:|@.*:\w+$", "", model))
    name = path.parent.name if path.name == "model.safetensors" else path.name
    return name.removesuffix(".safetensors") or model


def elide_middle(text: str, width: int) -> str:
    """Shorten `text` to `width` characters. Both ends stay, since names differ by their model and by their number."""
    if len(text) <= width:
        return text
    head_length = max(width - 1, 0) // 2
    return text[:head_length] + "…" + text[len(text) - max(width - 1 - head_length, 0) :]
