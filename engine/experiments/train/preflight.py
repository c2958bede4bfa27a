"""Checks of an environment against training settings, before a run directory is created."""

from engine.envs.gymnasium_env import open_env
from engine.errors import InputError
from engine.settings import TrainSettings


def check_environment(settings: TrainSettings) -> None:
    """Raise InputError if `settings.env` cannot be opened, or has actions that `settings.model` cannot take."""
    assert settings.env
    with open_env(settings.env, workers=1, split="train") as env:
        action_size = env.action_space.size
    if settings.model == "spatial" and action_size != 2:
        raise InputError(
            f"the spatial model takes actions of size 2, and {settings.env} has size {action_size}: "
            "train vector or a model of your own"
        )
