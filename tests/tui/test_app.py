import re
import subprocess
import sys
import threading
from dataclasses import replace
from itertools import chain

import pytest
from textual.binding import Binding
from textual.geometry import Size

from engine import card
from lab_console.draw.capabilities import TRUE_COLOR, TerminalCapabilities
from lab_console.tui.base_app import DEFAULT_MODEL, TABS
from lab_console.tui.screen import LabScreen
from lab_console.tui.widgets.bars import TabBar
from lab_console.tui.workers import iter_on_device


@pytest.fixture
async def tui(open_lab):
    async with open_lab(size=(80, 24), model="simulator") as tui:
        await tui.wait_until("Move the door with")
        yield tui


def test_tui_modules_do_not_import_torch():
    script = (
        "import importlib, pkgutil, sys, lab_console.tui as tui;"
        "[importlib.import_module(module.name) for module in pkgutil.walk_packages(tui.__path__, 'lab_console.tui.')];"
        "assert 'lab_console.tui.screens.planner' in sys.modules and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_default_model_matches_engine():
    assert DEFAULT_MODEL == card.DEFAULT_MODEL


async def test_new_job_cancels_previous_job(tui):
    screen = LabScreen()
    await tui.app.push_screen(screen)
    started = threading.Event()
    released = threading.Event()
    produced = []
    received = []

    def iter_stale_results():
        try:
            started.set()
            released.wait(60)
            for index in range(100):
                produced.append(index)
                yield index
        finally:
            produced.append("closed")

    screen.run_job(iter_stale_results, received.append, on_done=lambda: received.append("stale done"))
    await tui.wait_until(started.is_set)
    screen.run_job(lambda: ["fresh"], received.append, on_done=lambda: received.append("done"))
    await tui.pilot.pause()
    released.set()
    await tui.wait_for_workers()
    await tui.wait_until(lambda: "closed" in produced)  # on the engine thread, after the worker has ended
    assert produced == [0, "closed"]
    assert received == ["fresh", "done"]


async def test_engine_work_holds_device_lock_only_during_steps(tui, monkeypatch):
    lock = threading.Lock()
    monkeypatch.setattr("engine.cuda_graphs.device_lock", lambda device: lock)
    lock_states = []

    def iter_results():
        try:
            while True:
                yield lock.locked()
        finally:
            lock_states.append(("cleanup", lock.locked()))

    results = iter_on_device(iter_results, "cpu")
    assert [next(results), lock.locked(), next(results)] == [True, False, True]
    results.close()
    assert lock_states == [("cleanup", True)]

    with lock:  # the episode and the evaluation both wait for it
        await tui.pilot.press("full_stop", "t")
        await tui.pilot.pause(1)
        assert "0 of 100" in tui.text and "Running trips" in tui.text
    await tui.wait_until("1 of 100")


async def test_job_error_becomes_notification(tui):
    tui.screen.run_job(lambda: {}["[/bold]"], print, worker_group="other")
    await tui.wait_until("KeyError: '[/bold]'")
    await tui.press("up")
    assert "door 0.55" in tui.text


@pytest.mark.slow
async def test_bindings_appear_in_help_and_palette(open_lab):
    async with open_lab(size=(110, 70), model="simulator") as tui:
        for number, tab in enumerate(TABS, 1):
            await tui.pilot.press(str(number))
            await tui.wait_until(lambda tab=tab: tui.app.current_mode == tab)
            await tui.wait_until("enter open" if tab == "results" else "q quit")
            screen = tui.screen
            bindings = list(Binding.make_bindings(screen.BINDINGS))
            assert all(binding.description and binding.tooltip for binding in bindings), tab
            actions = {binding.tooltip: binding.action.partition("(")[0] for binding in bindings}
            assert [action for action in actions.values() if not hasattr(screen, f"action_{action}")] == []
            expected = {tooltip for tooltip, action in actions.items() if screen.check_action(action, ())}
            assert expected, tab
            assert expected <= {command.title for command in tui.app.get_system_commands(screen)}, tab
            await tui.pilot.press("question_mark")
            assert [tooltip for tooltip in expected if tooltip[:60] not in tui.text] == [], tab
            await tui.pilot.press("escape")
            assert not tui.errors


async def test_palette_and_clicks_run_actions(tui):
    await tui.pilot.press("colon", *"second door")
    await tui.wait_until("key: o")
    await tui.press("enter")
    await tui.wait_until("door 0.5 and 0.15")

    await tui.pilot.click(offset=(tui.text.splitlines()[-1].index("step"), 23))
    await tui.wait_until("1 of 150")
    await tui.press("h")
    await tui.wait_until("true time")
    await tui.press("exclamation_mark")
    assert tui.app.clipboard == "lab plan simulator --door 0.5,0.15 --start 0.15,0.2 --goal 0.85,0.2 --heat true"
    await tui.press("escape")
    await tui.pilot.click(offset=(tui.text.index("Planner"), 0))
    await tui.wait_until("lambda")


async def test_light_theme_has_high_contrast_and_toggles_back(tui):
    await tui.wait_for_workers()
    dark_lines = tui.render_lines()
    await tui.press("L")
    for color_count in 256, TRUE_COLOR:
        with tui.app._context():
            tui.app.set_capabilities(replace(tui.app.capabilities, color_count=color_count))
        for text, style, _ in chain.from_iterable(tui.render_lines()):
            if re.search("[a-zA-Z0-9]", text):
                foreground, background = (compute_luminance(color) for color in (style.color, style.bgcolor))
                assert max(foreground, background) + 0.05 >= 4.5 * (min(foreground, background) + 0.05), text
                assert background > 0.5 or "Door lab" in text
    await tui.press("L")
    assert list(map(list_colors, tui.render_lines())) == list(map(list_colors, dark_lines))


def compute_luminance(color):
    """As WCAG 2 defines it."""
    channels = (c / 12.92 if c < 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in color.get_truecolor().normalized)
    return sum(weight * channel for weight, channel in zip((0.2126, 0.7152, 0.0722), channels, strict=True))


def list_colors(line):
    return [
        (character, style and style.color, style and style.bgcolor) for text, style, _ in line for character in text
    ]


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        ("vector · cpu", "vector · cpu"),
        ("keypoint-diverse-maze · cpu", "keypoint-diverse-maze"),
        ("a" * 30 + "-12 · cpu", "aaaaaaaaaa…aaaaaaaa-12"),
    ],
)
def test_tab_bar_keeps_model_name_in_80_columns(status, expected, monkeypatch):
    monkeypatch.setattr(TabBar, "size", Size(80, 1))
    bar = TabBar()
    bar.show(TABS, "adapt", status)
    text = bar.render().plain
    assert len(text) == 80 and text.split("6 Explain")[1].strip() == expected


async def test_all_tabs_are_ascii_and_survive_resize(open_lab):
    async with open_lab(size=(80, 24), model="simulator", capabilities=TerminalCapabilities(0, ascii=True)) as tui:
        for number, tab in enumerate(TABS, 1):
            await tui.pilot.press(str(number))
            await tui.wait_until(lambda tab=tab: tui.app.current_mode == tab)
            for size in (20, 5), (80, 24):
                await tui.pilot.resize_terminal(*size)
                await tui.pilot.pause()
            await tui.wait_until("q quit")
            assert tui.text.isascii() and len(re.findall(r"\B\?", tui.text)) <= 2, tui.text


async def test_keys_in_flight_do_not_crash_the_exit(open_lab):
    async with open_lab(model="simulator") as tui:
        for key in "hn" * 50:
            tui.repeat_key(key, 1)
        await tui.pilot.pause(0.05)
    assert tui.app._exception is None
