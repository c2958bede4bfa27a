"""Resolve `--env` to a specification. This constructs no environment, runs no user code and loads no torch."""

import json
import re
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, JsonValue

from engine.envs.presets.catalog import FILE_ARGUMENTS, PRESETS
from engine.errors import InputError, make_unknown_name_error
from engine.files import expand_user, hash_file, read_toml
from engine.plugins import is_plugin, split_plugin
from engine.schema import FloatField, IntField, Schema
from engine.trust import identify_code

MAX_EPISODE_STEPS = 100_000
GYMNASIUM_ID = re.compile(r"([\w.]+:)?([\w.-]+/)?[\w.-]+-v\d+")
PRESET_WITH_BAND = re.compile(r"(diverse-maze(?:-large)?):(\d{1,4})-(\d{1,4})")


class KeyMapping(Schema):
    """Where each value is read: `key`, `info.key` or `observation.key`, with dots for nesting."""

    observation: str | None = None  # may also be "render"
    goal: str | None = None
    success: str | None = None  # may also be "terminated"
    position: str | None = None


class EnvConfig(Schema):
    """The keys of an environment TOML file."""

    env: str  # a preset, a Gymnasium id or `file.py:make_env`
    arguments: dict[str, JsonValue] = Field(default_factory=dict)
    reset_options: dict[str, JsonValue] = Field(default_factory=dict)
    keys: KeyMapping = Field(default_factory=KeyMapping)
    data_files: tuple[str, ...] = ()  # other files that the environment reads
    max_steps: Annotated[IntField, Field(ge=1, le=MAX_EPISODE_STEPS)] | None = None
    action_repeat: Annotated[IntField, Field(ge=1, le=1000)] | None = None
    continue_after_success: bool = True  # in the training split
    timeout_seconds: Annotated[FloatField, Field(gt=0)] = 60.0  # for one `reset` or `step`
    envs_per_worker: Annotated[IntField, Field(ge=1, le=1024)] = 16


class EnvSpec(EnvConfig):
    """A resolved environment. All paths are absolute."""

    name: str  # as the user gave it
    preset: str | None
    files: tuple[Path, ...]  # every user file that it needs, the TOML file included
    identity: str  # equal for two specs only if they define the same episodes; independent of paths


def is_preset_name(name: str) -> bool:
    """Whether `name` is a preset, with or without a band. Only such a name may be taken from a stored file."""
    return name in PRESETS or PRESET_WITH_BAND.fullmatch(name) is not None


def resolve_env(name: str | Path | EnvSpec) -> EnvSpec:
    """Resolve a preset, a Gymnasium id, `file.py:make_env` or a TOML file. A spec is returned unchanged."""
    if isinstance(name, EnvSpec):
        return name
    name = str(name)
    if not name.lower().endswith(".toml"):
        return _resolve_config(name, EnvConfig(env=name), Path.cwd(), ())
    path = expand_user(name).absolute()
    config = EnvConfig.parse(read_toml(path), name)
    try:
        return _resolve_config(name, config, path.parent, (path,))
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def _resolve_config(name: str, config: EnvConfig, directory: Path, config_files: tuple[Path, ...]) -> EnvSpec:
    values = config.model_dump(mode="json")
    if match := PRESET_WITH_BAND.fullmatch(config.env):
        values["env"] = match[1]
        values["arguments"]["band"] = [int(match[2]), int(match[3])]
    preset = values["env"] if values["env"] in PRESETS else None
    label = values["env"]
    files: dict[str, Path] = {}  # by role, so that the identity does not depend on paths

    if preset is not None:
        values |= _apply_preset_defaults(preset, values)
        for key in FILE_ARGUMENTS:
            if key in values["arguments"]:
                files[key] = directory / expand_user(values["arguments"][key])
    elif is_plugin(config.env):
        plugin_path, label = split_plugin(config.env)
        files["env"] = directory / plugin_path
        values["env"] = f"{files['env']}:{label}"
    elif config.env.endswith(".py"):
        raise InputError(f"env '{config.env}' names no function: write {config.env}:make_env")
    elif not GYMNASIUM_ID.fullmatch(config.env):
        error = make_unknown_name_error("environment", config.env, PRESETS)
        raise InputError(f"{error} (--env also takes a Gymnasium id such as Name-v0, file.py:make_env or a TOML file)")

    data_files = [directory / expand_user(file) for file in config.data_files]
    files |= {f"data_files[{index}]": path for index, path in enumerate(data_files)}
    identity = _compute_identity(label, values, files)

    values["data_files"] = [str(path) for path in data_files]
    values["arguments"] |= {key: str(files[key]) for key in FILE_ARGUMENTS if key in files}
    all_files = tuple(dict.fromkeys([*config_files, *files.values()]))
    return EnvSpec(**values, name=name, preset=preset, files=all_files, identity=identity)


def _apply_preset_defaults(name: str, values: dict[str, Any]) -> dict[str, Any]:
    """Validate a preset's settings and drop those that equal its defaults, so that they do not change the identity."""
    preset = PRESETS[name]
    if values["reset_options"] or any(values["keys"].values()):
        raise InputError(f"the preset {name} takes neither `keys` nor `reset_options`")
    if values["arguments"] and not preset.arguments_schema.model_fields:
        raise InputError(f"the preset {name} takes no arguments, got {', '.join(values['arguments'])}")
    arguments = preset.arguments_schema.parse(values["arguments"], "arguments")
    return {
        "arguments": arguments.model_dump(mode="json", exclude_defaults=True),
        "max_steps": None if values["max_steps"] == preset.max_steps else values["max_steps"],
        "action_repeat": None if values["action_repeat"] == preset.action_repeat else values["action_repeat"],
    }


def _compute_identity(label: str, values: dict[str, Any], files: dict[str, Path]) -> str:
    """`label`, followed by a hash of the settings and file contents if there are any."""
    content = {key: values[key] for key in ("reset_options", "max_steps", "action_repeat")}
    content["arguments"] = {key: value for key, value in values["arguments"].items() if key not in files}
    content["keys"] = {key: value for key, value in values["keys"].items() if value is not None}
    content["files"] = {role: _hash_user_file(path) for role, path in files.items()}
    content["code"] = hash_code(values["env"]) if ":" in values["env"] else None
    content["stop_at_success"] = not values["continue_after_success"]
    content = {key: value for key, value in content.items() if value}
    if not content:
        return label
    return f"{label}@{sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]}"


def hash_code(name: str) -> str:
    """A hash of the user's files that `file.py:Name` or `module:Id` would run, imported ones included."""
    return sha256("".join(sorted(identify_code(name).files.values())).encode()).hexdigest()[:16]


def _hash_user_file(path: Path) -> str:
    try:
        return hash_file(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
