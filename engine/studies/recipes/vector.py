"""The training settings of the studies' vector models."""

from typing import Any

_SEVERAL_DOORS = {"model": "vector", "doors": (0.3, 0.5, 0.7)}
_ALL_FIXES = _SEVERAL_DOORS | {"horizon": 24, "clip_spread": 0.3, "inverse": 1}
VECTOR_RECIPES: dict[str, dict[str, Any]] = {
    "vector": {"model": "vector"},
    "vector-untrained": {"model": "vector", "steps": 1},
    "vector-doors": _SEVERAL_DOORS,
    "vector-doors-long": _ALL_FIXES | {"clip_spread": 0, "inverse": 0},
    "vector-doors-long-spread": _ALL_FIXES | {"inverse": 0},
    "vector-all-fixes": _ALL_FIXES,
    "vector-told-door": _ALL_FIXES | {"door_input": True},
}
