"""The pickers for a model, a room and an environment, and the prompt that confirms a run's code.

What only a picker needs is imported when it opens, so that the first screen appears sooner.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from engine.card import SIMULATOR, format_bundled_name, parse_bundled_name
from engine.errors import InputError
from engine.plugins import is_plugin
from lab_console.tui.messages import OpenRequested
from lab_console.tui.model_list import list_models, read_model_domain
from lab_console.tui.room_editor import RoomEditorState
from lab_console.tui.screen import LabScreen

if TYPE_CHECKING:
    from engine.runs.directory import Run
    from engine.trust import CodeIdentity

OTHER = "other…"
BUILT_IN_ROOM = "built-in room"
STANDARD_ROOM = "standard"


def confirm_run_code(screen: LabScreen, run: Run, on_confirmed: Callable[[], object]) -> None:
    """Call `on_confirmed` once the user has confirmed all code that `run` names: at once, if that was done before."""
    confirm_stored_code(screen, str(run.directory), run.find_unconfirmed_code(), on_confirmed)


def confirm_stored_code(
    screen: LabScreen, origin: str, unconfirmed_code: list[CodeIdentity], on_confirmed: Callable[[], object]
) -> None:
    """Call `on_confirmed` once the user has confirmed the `unconfirmed_code` that the stored file `origin` names."""
    from engine.trust import confirm_code
    from lab_console.tui.widgets.trust_modal import TrustModal

    if not unconfirmed_code:
        on_confirmed()
        return

    def confirm(_: object) -> None:
        confirm_code(unconfirmed_code)
        on_confirmed()

    screen.show_modal(TrustModal(origin, unconfirmed_code), confirm)


def choose_run_model(screen: LabScreen, run: Run, on_chosen: Callable[[str], object]) -> None:
    """Call `on_chosen` with the run's MODEL name. If its architecture is a plug-in, that is confirmed first."""
    if is_plugin(str(run.directory)):
        raise InputError(f"the directory name {run.directory} would be read as file.py:Name: rename the directory")
    if is_plugin(run.config.settings.model):
        confirm_run_code(screen, run, lambda: on_chosen(run.model_name))
    else:
        on_chosen(run.model_name)


def choose_model(
    screen: LabScreen,
    on_chosen: Callable[[str], object],
    current: str,
    *,
    title: str = "Model",
    simulator: bool = False,
) -> None:
    """Offer the models of `list_models`, the oracle model if `simulator`, and a typed path."""
    entries = list_models()
    options = {name: entry.description for name, entry in entries.items()}
    if simulator:
        options[format_bundled_name(SIMULATOR)] = "the true dot, in a model's place"

    def handle_choice(name: str) -> None:
        if name in entries and (run := entries[name].run):
            choose_run_model(screen, run, on_chosen)
        elif name == OTHER:
            screen.ask_text("Run folder or checkpoint file", on_chosen)
        else:
            on_chosen(name)

    screen.ask_choice(title, options | {OTHER: "type a path"}, handle_choice, shorten_model_name(current))


def shorten_model_name(model: str) -> str:
    """Drop the prefix of a bundled model's name, unless a local file would make the name ambiguous."""
    bundled_name = parse_bundled_name(model) if model.startswith("bundled:") else None
    return format_bundled_name(bundled_name) if bundled_name else model


def open_in_own_domain(screen: LabScreen, tab: str, model: str) -> None:
    """Open `model` on `tab`, in the room or the preset that it was trained on. If that is unknown, ask for it."""
    domain = read_model_domain(model)
    if domain.is_recorded and domain.preset is None:
        title = f"Environment for {model}"
        choose_env(screen, lambda env: screen.post_message(OpenRequested(tab, model, env)), screen.lab.env, title)
    else:
        screen.post_message(OpenRequested(tab, model, domain.preset))


def fits_current_domain(screen: LabScreen, model: str, current_model: str) -> bool:
    """Return whether `model` can replace `current_model` without a change of environment."""
    domain = read_model_domain(model)
    if screen.lab.env is None:
        return not domain.is_recorded
    return (domain.is_recorded and domain.preset in (None, screen.lab.env)) or domain == read_model_domain(
        current_model
    )


def choose_env(
    screen: LabScreen, on_chosen: Callable[[str], object], current: str | None, title: str = "Environment"
) -> None:
    """Offer the presets, the way back to the built-in room, and a typed name of any kind that `--env` takes."""

    from engine.envs.presets.catalog import PRESETS
    from engine.envs.spec import resolve_env

    def handle_name(name: str) -> None:
        if name == BUILT_IN_ROOM:
            screen.post_message(OpenRequested("door", format_bundled_name("spatial")))
        else:
            resolve_env(name)  # rejects an unknown name, and runs no code
            on_chosen(name)

    prompt = "Gymnasium id, file.py:make_env or TOML file"
    options = {name: preset.description for name, preset in PRESETS.items()}
    options |= {BUILT_IN_ROOM: "the Door lab, with the bundled model", OTHER: f"type a {prompt}"}
    _ask_choice_or_text(screen, title, options, prompt, handle_name, current)


def choose_room(
    screen: LabScreen, on_chosen: Callable[[RoomEditorState], object], current: RoomEditorState, standard_door: float
) -> None:
    """Offer the standard room with its door at `standard_door`, the bundled rooms, the next maze and a typed name."""

    from engine.world.catalog import find_room, list_bundled_rooms

    def load_room(name: str) -> None:
        is_standard = name == STANDARD_ROOM
        on_chosen(
            RoomEditorState((standard_door,)) if is_standard else RoomEditorState.from_room(find_room(name), name)
        )

    kind, _, seed = (current.source_name or "").partition(":")
    next_maze_seed = int(seed) + 1 if kind == "maze" and seed.isdecimal() else 1
    options = {
        STANDARD_ROOM: "one wall, with a door that slides",
        **dict.fromkeys(list_bundled_rooms(), "bundled"),
        f"maze:{next_maze_seed}": "generated",
        OTHER: "type a file's path, or maze:SEED",
    }
    _ask_choice_or_text(screen, "Room", options, "Room file, or maze:SEED", load_room, current.source_name)


def _ask_choice_or_text(
    screen: LabScreen,
    title: str,
    options: Mapping[str, str],
    prompt: str,
    on_answer: Callable[[str], object],
    current: str | None,
) -> None:
    screen.ask_choice(
        title, options, lambda name: screen.ask_text(prompt, on_answer) if name == OTHER else on_answer(name), current
    )
