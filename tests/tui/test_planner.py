import shlex
from dataclasses import asdict

import pytest


@pytest.fixture
async def tui(open_lab, monkeypatch):
    monkeypatch.setattr("lab_console.tui.screens.search_base.FRAME_INTERVAL", 0)
    async with open_lab(size=(80, 24), tab="planner") as tui:
        await tui.wait_until("15 of 15")
        await tui.wait_for_workers()
        yield tui


def get_last_metrics(tui):
    return tui.screen.frame.metrics[-1]


async def test_mppi_crosses_only_with_walking_cost(tui, lab):
    assert get_last_metrics(tui).plan_crosses
    expected = lab.json(*shlex.split(tui.screen.get_command_line())[1:], "--device", "cpu")
    assert expected["rounds"] == [asdict(metrics) for metrics in tui.screen.frame.metrics]

    await tui.press("c", "down", "enter")
    assert "straight" in tui.text and "stays on this side" in tui.text


async def test_temperature_sets_effective_sample_size(tui):
    tui.repeat_key("left", 6)
    await tui.press("r")
    assert " 0.001" in tui.text and get_last_metrics(tui).carrying < 3
    tui.repeat_key("right", 11)
    await tui.press("r")
    assert " 100" in tui.text and get_last_metrics(tui).carrying > 511


async def test_stepping_matches_uninterrupted_search(tui):
    uninterrupted_metrics = tui.screen.frame.metrics
    await tui.press("r", "full_stop", "full_stop")
    assert "3 of 15" in tui.text
    await tui.press("space")
    assert tui.screen.frame.metrics == uninterrupted_metrics


async def test_cem_weights_elites_equally(tui):
    await tui.press(*":cem-reduced", "enter", "right")
    assert "CEM has no" in tui.errors[-1]
    tui.app.clear_notifications()
    await tui.press("m")
    await tui.select_option("spatial")
    assert tui.screen.frame.snapshot.model == "spatial"
    assert "6 of 6" in tui.text and "on 12.0 of 128 routes" in tui.text


async def test_samples_and_horizon_reach_the_planner(tui):
    await tui.press("s", "up", "up", "enter", "h", "home", "enter", *":cem", "enter")
    assert "32 routes of 5 pushes" in tui.text and "on 3.0 of 32 routes" in tui.text
    assert "Plan stays on this side." in tui.text  # five pushes cover a quarter of the room
    assert "--planner cem --samples 32 --horizon 5 --elites 3" in tui.screen.get_command_line()
