"""Construct the Gymnasium environment of a spec. This runs only in worker processes."""

from importlib import import_module
from typing import Any

from engine.envs.presets.catalog import PRESETS, Split
from engine.envs.spec import EnvSpec
from engine.errors import InputError
from engine.plugins import is_plugin, load_plugin

# Packages that register their ids on import, by id prefix. Any other is named in the id: `package:Name-v0`.
REGISTERING_MODULES = {
    "swm/": "stable_worldmodel",
    "PointMaze": "gymnasium_robotics",
    "TwoRooms-": "engine.world.gym",
}


def make_gymnasium_env(spec: EnvSpec, split: Split) -> Any:
    """Construct one instance, able to render RGB arrays if the environment supports that."""
    if spec.preset is not None:
        preset = PRESETS[spec.preset]
        module_name, class_name = preset.entry_point.split(":")
        task_class = getattr(import_module(f"engine.envs.presets.{module_name}"), class_name)
        return task_class(split, preset.arguments_schema.parse(spec.arguments), **preset.parameters)
    if is_plugin(spec.env):
        return _call_user_function(spec)
    return _make_registered_env(spec)


def _call_user_function(spec: EnvSpec) -> Any:
    import gymnasium

    env = load_plugin(spec.env)(**spec.arguments)
    if not isinstance(env, gymnasium.Env):
        raise InputError(f"the function must return a gymnasium.Env, got {type(env).__name__}")
    if _lacks_render_mode(env):
        env.unwrapped.render_mode = "rgb_array"
    return env


def _make_registered_env(spec: EnvSpec) -> Any:
    import gymnasium

    for prefix, module_name in REGISTERING_MODULES.items():
        if spec.env.startswith(prefix):
            import_module(module_name)
    arguments: dict[str, Any] = {"disable_env_checker": True, **spec.arguments}
    if spec.max_steps is not None:
        arguments["max_episode_steps"] = spec.max_steps * (spec.action_repeat or 1)
    try:
        env = gymnasium.make(spec.env, **arguments)
    except gymnasium.error.UnregisteredEnv as error:
        raise InputError(f"{error} If a package registers this id, write package:{spec.env}") from None
    if _lacks_render_mode(env):
        env.close()
        arguments["render_mode"] = "rgb_array"
        env = gymnasium.make(spec.env, **arguments)
    return env


def _lacks_render_mode(env: Any) -> bool:
    return env.render_mode is None and "rgb_array" in env.metadata.get("render_modes", ())
