"""The environment of a model, and the model for an environment, when only one of them is named."""

from engine.card import (
    BUNDLED_PREFIX,
    DEFAULT_MODEL,
    find_checkpoint,
    is_simulator,
    list_bundled_models,
    parse_model_name,
    read_metadata,
)
from engine.envs.presets.catalog import PRESETS


def find_default_env(model: str) -> str | None:
    """The preset that the MODEL `model` was trained on, or None.

    A checkpoint may be a stranger's, so any other name that it stores is ignored: that could name code.
    """
    if is_simulator(model):
        return None
    env = read_metadata(find_checkpoint(parse_model_name(model)[0])).env
    return env if env in PRESETS else None


def find_default_model(env: str | None) -> str:
    """The bundled model that was trained on the preset `env` or on its smaller form, else `DEFAULT_MODEL`."""
    for name in list_bundled_models() if env else ():
        preset = find_default_env(BUNDLED_PREFIX + name)
        if env and preset and env.startswith(preset):
            return BUNDLED_PREFIX + name
    return DEFAULT_MODEL
