"""Selection of the arrays that hold the frames and the actions."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from engine.errors import InputError

MAX_LISTED_KEYS = 12


@dataclass(frozen=True)
class DatasetKeys:
    """The user's `--frames-key` and `--actions-key`. None requests automatic selection."""

    frames: str | None = None
    actions: str | None = None

    def select_frames(self, path: Path, keys: Collection[str], image_keys: Collection[str], standard_key: str) -> str:
        """The key of the frames among `keys`. `image_keys` are those whose shape and dtype fit images."""
        current_keys = [key for key in image_keys if not key.startswith("next_")]
        return _select_key(path, "frames", self.frames, keys, current_keys, standard_key)

    def select_actions(self, path: Path, keys: Collection[str], standard_key: str) -> str:
        """The key of the actions among `keys`. Only a key that is named like actions is selected automatically."""
        candidates = [key for key in keys if "action" in key.lower() or key.lower() in ("act", "acts")]
        return _select_key(path, "actions", self.actions, keys, candidates, standard_key)


def _select_key(
    path: Path, role: str, requested_key: str | None, keys: Collection[str], candidates: list[str], standard_key: str
) -> str:
    if requested_key is not None:
        if requested_key not in keys:
            raise InputError(f"{path} has no array '{requested_key}' for --{role}-key: it holds {_format_keys(keys)}")
        return requested_key
    if standard_key in keys:
        return standard_key
    if len(candidates) > 1:
        raise InputError(f"{path}: the {role} could be any of {_format_keys(candidates)}: choose with --{role}-key")
    if not candidates:
        kind = "images" if role == "frames" else role
        raise InputError(f"{path} has no array of {kind}: it holds {_format_keys(keys)}; choose with --{role}-key")
    return candidates[0]


def _format_keys(keys: Collection[str]) -> str:
    suffix = ", ..." if len(keys) > MAX_LISTED_KEYS else ""
    return ", ".join(sorted(keys)[:MAX_LISTED_KEYS]) + suffix if keys else "nothing"
