"""Shared helpers of the environment tests."""

from pathlib import Path

import pytest
import tomli_w

from engine.envs.presets.catalog import PRESETS, RENDERER_INSTALL_COMMAND, has_renderer_library

TOY_ENVS = Path(__file__).with_name("toy_envs.py")


def write_config(directory, env, file_name="env.toml", **values):
    """Write an environment TOML file. A capitalized `env` without a version is a class of toy_envs.py."""
    if env.startswith("make_") or (env[0].isupper() and "-v" not in env):
        env = f"{TOY_ENVS}:{env}"
    path = directory / file_name
    path.write_text(tomli_w.dumps({"env": env, **values}))
    return path


def require_preset(name):
    """Skip the test unless the preset's packages and renderer are installed."""
    preset = PRESETS[name]
    if preset.find_missing_modules():
        pytest.skip(f"needs {preset.install_command}")
    if preset.needs_renderer and not has_renderer_library():
        pytest.skip(f"needs a GL library, EGL or OSMesa: {RENDERER_INSTALL_COMMAND}")
