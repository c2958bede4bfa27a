"""`lab tui`."""

import gc
import os
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Annotated

import typer

from engine.errors import InputError, make_unknown_name_error
from lab_console.cli import options, selection
from lab_console.cli.wrapping import print_text

app = typer.Typer()

GC_THRESHOLD = 30_000  # allocations; with Python's default, collections slow the start and stall frames
THREAD_SWITCH_INTERVAL = 0.001  # seconds; bounds how long a key press waits for the GIL


@app.command(epilog="Example: lab tui spatial --room zigzag")
def tui(
    model: options.Model = None,
    door: options.Door = None,
    room: options.RoomName = None,
    env: options.Env = None,
    tab: Annotated[str, typer.Option("--tab", help="door, planner, adapt, runs, results or explain.")] = "door",
    tour: Annotated[bool, typer.Option("--tour", help="Start with the guided tour, which takes ten minutes.")] = False,
    device: options.Device = "auto",
    ascii: options.Ascii = False,
    theme: Annotated[str, typer.Option("--theme", help="dark, or light for a projector.")] = "dark",
) -> None:
    """Open the terminal lab."""
    gc.set_threshold(GC_THRESHOLD)

    from rich.console import Console

    from lab_console.draw.capabilities import TerminalCapabilities
    from lab_console.draw.colors import THEMES
    from lab_console.tui.app import LabApp
    from lab_console.tui.base_app import DEFAULT_MODEL, TABS

    if tab not in TABS:
        raise make_unknown_name_error("tab", tab, TABS)
    if theme not in THEMES:
        raise make_unknown_name_error("theme", theme, THEMES)
    if tour and (tab != "door" or any(value is not None for value in (model, door, room, env))):
        raise InputError("--tour chooses its own models and rooms: leave out MODEL, --door, --room, --env and --tab")
    if model is not None or env is not None:  # otherwise the first paint need not wait for these checks' imports
        model = selection.resolve_model(model, env)
        env = selection.select_env(env, model, {"--door": door, "--room": room})
    initial_room = None
    if door is not None or room is not None:
        initial_room = selection.resolve_room(door, room)
        # This rejects a room that has no free start or goal.
        selection.resolve_episode(initial_room, selection.resolve_seed(None), 0, None, None)
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        raise InputError("lab tui needs a terminal: over SSH, connect with ssh -t")

    sys.setswitchinterval(THREAD_SWITCH_INTERVAL)
    capabilities = TerminalCapabilities.from_console(Console(stderr=True), ascii)
    if capabilities.color_count:
        capabilities = replace(capabilities, theme=THEMES[theme])
    lab = LabApp(model or DEFAULT_MODEL, device, capabilities, tab, initial_room, room, env, tour=tour)
    if input_error := lab.run():
        raise input_error
    with suppress(OSError):  # the terminal may have closed
        for message in lab.exit_messages:
            print_text(f"lab: {capabilities.convert_text(message)}", stderr=True)
    # A normal exit would wait for the engine threads. Environment workers exit when their parent's pipe closes.
    os._exit(lab.return_code or 0)
