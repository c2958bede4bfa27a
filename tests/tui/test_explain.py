import re

import pytest

from lab_console.explain import NAMES

FRAME_INTERVAL = "lab_console.tui.screens.explain.FRAME_INTERVAL"


@pytest.fixture(autouse=True)
def no_frame_delay(monkeypatch):
    monkeypatch.setattr(FRAME_INTERVAL, 0)


def read_field(tui, label):
    match = re.search(rf"\b{label} +(\S+)", "\n".join(line[-60:] for line in tui.text.splitlines()[2:12]))
    return match and match[1]


async def show_explainer(tui, name):
    tui.screen.show_explainer(name)
    await tui.wait_until(lambda: tui.screen.frame_index >= 0)


async def test_explainer_snapshots(open_lab, snapshots):
    async with open_lab((80, 24), tab="explain") as tui:
        for name in NAMES:
            await tui.wait_until(lambda: tui.screen.frame_index >= 0)
            await tui.press("r")
            await snapshots.check(tui, f"explain-{name}", volatile="Canvas, #fields")
            await tui.pilot.press("tab")
        assert tui.errors == []


async def test_mirror_controls_match_command(open_lab, lab):
    async with open_lab(tab="explain") as tui:
        await show_explainer(tui, "mirror")
        await tui.press("right")
        assert read_field(tui, "total") == "11.9"
        await tui.press("right")
        assert read_field(tui, "total") == "62.9"
        await tui.press("down", "right", "right", "right", "left")
        assert tui.screen.get_command_line() == "lab explain mirror --strips etched --toggle 0-1"
        command, total = tui.screen.get_command(), read_field(tui, "total")
        await tui.press("d")
        assert read_field(tui, "total") == "100.0"
    assert total == f"{lab.json(*command)['total']:.1f}"


async def test_typed_value_is_validated(open_lab):
    async with open_lab(tab="explain") as tui:
        await show_explainer(tui, "slit")
        await tui.press("enter", "9", "enter")
        assert tui.errors == ["time-left must be a number from 0.1 to 3, not '9'"]
        await tui.press("enter", *"0.45", "enter")
        assert read_field(tui, "valleys") == "2,"


@pytest.mark.slow
async def test_frames_step_in_both_directions(open_lab, monkeypatch):
    async with open_lab((80, 24), tab="explain") as tui:
        await show_explainer(tui, "mppi")
        for key, iteration in [("r", "1"), ("full_stop", "2"), ("full_stop", "3"), ("comma", "2")]:
            await tui.press(key)
            assert read_field(tui, "round") == iteration
        await tui.press("space")
        plan_counts = {frame.fields.get("reach", "").partition(" of ")[2] for frame in tui.screen.frame_cache.frames}
        assert plan_counts >= {"6 plans", "18 plans", "30 plans"}
        assert "30 of 30 plans" in tui.text
        assert "published" in tui.text
        monkeypatch.setattr(FRAME_INTERVAL, 1000)
        await tui.pilot.press("space")
        await tui.wait_until(lambda: read_field(tui, "round") == "1")


async def test_clicks_select_explainer_and_edit_scene(open_lab):
    async with open_lab(tab="explain") as tui:
        await tui.press("r")
        await tui.pilot.click("#names", offset=(9, 0))
        await tui.wait_for_workers()
        await tui.pilot.click("#scene", offset=(30, 20))
        await tui.wait_for_workers()
        assert read_field(tui, "strips kept") == "195"


async def test_invalid_goal_shows_error(open_lab):
    async with open_lab(tab="explain") as tui:
        await show_explainer(tui, "eikonal")
        await tui.press("up", "up", "enter", *"0.5,0.2", "enter")
        assert tui.errors == ["the goal (0.5, 0.2) is in a wall"]
        await tui.press("enter", *"0.35,0.5", "enter")
        assert read_field(tui, "walking, exact") == "0.200"


async def test_playback_stops_while_paused_or_hidden(open_lab, monkeypatch):
    monkeypatch.setattr(FRAME_INTERVAL, 1000)  # each start shows one frame, and then waits
    async with open_lab(tab="explain") as tui:
        screen = tui.screen
        await tui.pilot.resize_terminal(20, 5)
        await tui.wait_until(lambda: screen.frame_index == 0)
        await tui.pilot.resize_terminal(80, 24)
        await tui.press("space")
        await tui.pilot.press("space")
        await tui.wait_until(lambda: screen.frame_index == 1)
        await tui.app.action_switch_tab("planner")
        await tui.wait_until(lambda: all(worker.is_finished for worker in screen.workers if worker.node is screen))
        await tui.app.action_switch_tab("explain")
        await tui.wait_until(lambda: screen.frame_index == 2)
        assert tui.errors == []
