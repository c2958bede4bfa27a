"""The user's files that settings name: where they are, and what is wrong with them, before any work starts."""

from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any

from engine.data.prepare import check_dataset
from engine.envs.spec import resolve_env
from engine.files import expand_user
from engine.plugins import is_plugin, load_plugin
from engine.settings import TrainSettings
from engine.world.catalog import find_rooms, list_bundled_rooms, make_ambiguous_room_error


def check_files(settings: TrainSettings) -> str | None:
    """Load the plug-ins and open the source of data. Returns the fingerprint of `data`, `env` or `room`, if set."""
    for name in filter(is_plugin, (settings.model, *settings.losses)):
        load_plugin(name)
    if settings.data:
        return check_dataset(settings)[0].dataset.fingerprint
    if settings.env:
        return resolve_env(settings.env).identity
    if settings.room:
        return sha256(repr([room.walls for room in find_rooms(settings.room)]).encode()).hexdigest()[:16]
    return None


def list_code_names(settings: TrainSettings) -> list[str]:
    """The `file.py:Name` and `module:Id` names that training with `settings` would load."""
    names = [name for name in (settings.model, *settings.losses) if is_plugin(name)]
    if settings.env and ":" in (env_name := resolve_env(settings.env).env):
        names.append(env_name)
    return names


def resolve_paths(values: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    """Unvalidated settings with each path made absolute, relative to `directory`."""
    return {key: _resolve_path(key, value, directory) for key, value in values.items()}


def _resolve_path(key: str, value: Any, directory: Path) -> Any:
    if isinstance(value, list | tuple):
        return [_resolve_path(key, element, directory) for element in value]
    if not isinstance(value, str):
        return value
    path = (directory / expand_user(value)).absolute()
    is_toml = path.suffix.lower() == ".toml"
    is_room_file = key in ("room", "rooms") and (is_toml or path.is_file())
    if is_room_file and value in list_bundled_rooms():
        raise make_ambiguous_room_error(value, path)
    is_path = key == "data" or is_plugin(value) or is_room_file or (key == "env" and is_toml)
    return str(path) if is_path else value
