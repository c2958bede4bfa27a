"""Opening an outside environment together with a model that fits it."""

from collections.abc import Iterator

from engine.card import format_bundled_name, list_bundled_models
from engine.errors import InputError
from engine.files import get_asset_path
from lab_console.tui.messages import OpenRequested
from lab_console.tui.model_list import read_model_domain
from lab_console.tui.pickers import choose_env, choose_model
from lab_console.tui.screen import LabScreen

STUDY_MODEL_PATTERN = "keypoint-*.safetensors"


def choose_env_and_model(screen: LabScreen, current_model: str) -> None:
    """Offer the environments, and open the chosen one on the current tab. Ask for a model if none is known to fit."""

    def open_env(env: str) -> None:
        def open_model(model: str) -> None:
            screen.post_message(OpenRequested(screen.lab.tab, model, env))

        if model := find_model_for_env(env, current_model):
            open_model(model)
        else:
            choose_model(screen, open_model, current_model, title=f"Model for {env}")

    choose_env(screen, open_env, screen.lab.env)


def find_model_for_env(env: str, current_model: str) -> str | None:
    """Return `current_model` if it may fit `env`, or else a shipped model of the same simulator, or else None."""
    from engine.envs.presets.catalog import PRESETS
    from engine.envs.spec import resolve_env

    def get_simulator(preset: str | None) -> str | None:
        return PRESETS[preset].entry_point.partition(":")[0] if preset else None

    preset = resolve_env(env).preset
    if preset and (missing_modules := PRESETS[preset].find_missing_modules()):
        raise InputError(f"environment {env} needs {', '.join(missing_modules)}: run {PRESETS[preset].install_command}")
    domain = read_model_domain(current_model)
    if domain.is_recorded and domain.preset in (None, preset):
        return current_model
    if preset is None:
        return None
    presets = {model: read_model_domain(model).preset for model in _iter_shipped_models()}
    if current_model not in presets:
        presets = {current_model: domain.preset} | presets
    candidates = [model for model in presets if get_simulator(presets[model]) == get_simulator(preset)]
    return min(candidates, key=lambda model: presets[model] != preset and model != current_model, default=None)


def _iter_shipped_models() -> Iterator[str]:
    yield from map(format_bundled_name, list_bundled_models())
    yield from map(str, sorted(get_asset_path("results").glob(STUDY_MODEL_PATTERN)))
