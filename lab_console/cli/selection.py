"""From a command's options to the models, the room or environment, and the episode. None of this loads torch."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from engine.errors import InputError
from lab_console.formatting.numbers import parse_numbers, parse_point

if TYPE_CHECKING:
    from engine.settings import EvalSettings
    from engine.world.episodes import EpisodeSpec
    from engine.world.room import Room


def resolve_model(name: str | None, env: str | None = None) -> str:
    """The MODEL `name`, or the default one for `env`. A model that does not exist is refused."""
    from engine.card import find_checkpoint, is_simulator, parse_model_name
    from engine.envs.defaults import find_default_model

    if name is None:
        return find_default_model(env)
    if not is_simulator(name):
        find_checkpoint(parse_model_name(name)[0])
    return name


def select_env(env: str | None, model: str, room_options: Mapping[str, object]) -> str | None:
    """The outside environment to use, or None for the built-in room.

    `room_options` holds, by their flags, the values of the options that only the built-in room has. With none of them
    and no `env`, a model that was trained on a preset uses that.
    """
    from engine.envs.defaults import find_default_env
    from engine.envs.spec import resolve_env

    given_flags = [flag for flag, value in room_options.items() if value not in (None, (), [])]
    if env is None:
        return None if given_flags else find_default_env(model)
    if given_flags:
        raise InputError(f"{given_flags[0]} belongs to the built-in room, so it cannot be given with --env")
    resolve_env(env)
    return env


def resolve_room(door: str | None, name: str | None) -> "Room":
    """The room of `--door` or `--room`."""
    from engine.world.catalog import find_room
    from engine.world.room import standard_room

    if door is not None and name is not None:
        raise InputError("give --door or --room, not both")
    return standard_room(*parse_numbers(door, "--door") or [0.5]) if name is None else find_room(name)


def resolve_seed(seed: int | None) -> int:
    """The checked value of `--seed`, which is that of `lab eval` if left out."""
    from engine.settings import EvalSettings

    return EvalSettings.parse({"seed": seed}).seed


def resolve_episode(room: "Room", seed: int, index: int, start: str | None, goal: str | None) -> "EpisodeSpec":
    """The episode of `--trip`, with any `--start` and `--goal` in place of its own."""
    from engine.world.episodes import sample_episode

    return sample_episode(room, seed, index, parse_point(start, "--start"), parse_point(goal, "--goal"))


def collect_eval_options(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a command's `parameters` that are given and that are fields of `EvalSettings`."""
    from engine.settings import EvalSettings

    values = {**parameters, "doors": parse_numbers(parameters["doors"], "--doors")}
    given = {key: values[key] for key in EvalSettings.model_fields if values.get(key) not in (None, (), [])}
    if {"doors", "rooms"} <= given.keys():
        raise InputError("give --doors or --room, not both")
    return given


def build_eval_settings(given: Mapping[str, Any], models: Sequence[str]) -> "EvalSettings":
    """Checked settings for evaluating `models`: in the first one's own environment, unless `given` names a layout."""
    from engine.results import resolve_rooms
    from engine.settings import EvalSettings

    env = select_env(given.get("env"), models[0], {"--doors": given.get("doors"), "--room": given.get("rooms")})
    settings = EvalSettings.parse({**given, "env": env})
    settings.resolve_defaults()
    resolve_rooms(settings)
    return settings
