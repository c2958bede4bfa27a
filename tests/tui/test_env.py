import shlex
from dataclasses import asdict
from pathlib import Path

import numpy as np
import psutil
import pytest

from engine.envs.presets.catalog import Preset
from lab_console.tui.env_picker import find_model_for_env
from tests.engine.envs.helpers import require_preset

ENV = "TwoRooms-v0"


@pytest.fixture
async def tui(open_lab):
    async with open_lab(size=(80, 24), env=ENV) as tui:
        await tui.wait_until("Press space to set off")
        yield tui


def get_snapshot(tui):
    return tui.screen.snapshots[0]


def get_observation(tui):
    return get_snapshot(tui).model_view.observation


def run_command(tui, lab):
    return lab.json(*shlex.split(tui.screen.get_command_line())[1:], "--device", "cpu")


async def test_playback_matches_command(tui, lab):
    assert "Env lab" in tui.text
    first_frame = get_observation(tui)
    await tui.press("full_stop", "full_stop")
    assert "2 of " in tui.text
    assert not np.array_equal(get_observation(tui), first_frame)
    assert tui.screen.frame_canvas.drawable.image.pixels is get_observation(tui)
    await tui.press("r")
    assert np.array_equal(get_observation(tui), first_frame)

    await tui.press("n", "plus", "plus", "space")
    assert tui.screen.goal_canvas.drawable.image.pixels is get_snapshot(tui).model_view.goal_image
    assert tui.screen.get_command()[2:] == ["--env", ENV, "--trip", 1]
    assert f"Reached the goal in {run_command(tui, lab)['steps']} steps" in tui.text


async def test_success_count_matches_eval(tui, lab, monkeypatch):
    monkeypatch.setattr("lab_console.tui.screens.env_episode.ENV_EPISODE_COUNT", 3)
    await tui.press("t")
    expected = lab.json("eval", "--env", ENV, "--trips", 3, "--workers", 1)["reached"]
    assert f"{expected} of 3 trips (" in tui.text
    await tui.press("c", "down", "down", "enter")
    assert "of 3 trips" not in tui.text and "code, cem-reduced" in tui.text


async def test_crashed_worker_is_reported_and_replaced(open_lab):
    other_processes = set(psutil.Process().children())
    async with open_lab(env=ENV) as tui:
        await tui.wait_until("Press space to set off")
        (worker,) = set(psutil.Process().children()) - other_processes
        worker.kill()
        await tui.press("full_stop")
        assert f"environment {ENV}" in tui.errors[-1]
        await tui.press("r", "full_stop")
        assert get_snapshot(tui).steps == 1
        (worker,) = set(psutil.Process().children()) - other_processes
    assert psutil.wait_procs([worker], 30)[1] == []


@pytest.mark.slow
async def test_planner_matches_command(tui, lab):
    await tui.pilot.press("2", "minus", "minus")
    await tui.wait_until("5 of 5")
    assert "goal room" not in tui.text and "cross" not in tui.text
    assert run_command(tui, lab)["rounds"] == [asdict(metrics) for metrics in tui.screen.frame.metrics]
    await tui.press("l", "end", "up", "enter")
    await tui.wait_until("Move the door with")


@pytest.mark.usefixtures("few_updates")
@pytest.mark.slow
async def test_adaptation_is_saved_and_opened(open_lab):
    async with open_lab(size=(80, 24), model="vector", env=ENV, tab="adapt") as tui:
        await tui.pilot.press("minus", "minus")
        await tui.wait_until("0 of 100")
        first_frame = tui.screen.snapshot.frame
        await tui.press("space")
        assert "100 of 100" in tui.text and tui.screen.has_unsaved_work
        assert not np.array_equal(tui.screen.target_canvas.drawable.image.pixels, first_frame)
        assert tui.screen.get_command()[:4] == ["adapt", "vector", "--env", ENV]
        await tui.press("s", "enter")
        saved_path = tui.screen.snapshot.saved_path
        await tui.press("d")
        await tui.wait_until("Press space to set off")
        assert get_snapshot(tui).model == str(saved_path)


@pytest.mark.slow
async def test_run_opens_in_its_preset_and_unfit_env_is_reverted(open_lab, lab):
    lab("train", "vector", "--env", "pendulum", "--episodes", 8, "--episode-steps", 20, "--steps", 5, "--out", "arm")
    async with open_lab(tab="runs") as tui:
        await tui.wait_until("o open")
        await tui.press("o")
        await tui.wait_until("trip 0")
        assert get_snapshot(tui).env_name == "pendulum"

        await tui.press("l", "end", "enter")
        await tui.submit_text(ENV)
        await tui.select_option("./arm")
        assert "does not fit" in tui.errors[-1]
        assert tui.app.env == tui.screen.config.env == "pendulum"

        await tui.press("m")
        await tui.select_option("spatial")
        await tui.wait_until("Move the door with")
        await tui.press("m")
        await tui.select_option("./arm")
        await tui.wait_until("Env lab")


async def test_env_lab_snapshots(tui, snapshots):
    await tui.press("e")
    assert "has no cells to edit" in tui.errors[-1]
    tui.app.clear_notifications()
    await snapshots.check(tui, "env_lab", volatile="Canvas, #episode")


@pytest.mark.parametrize(
    ("env", "current_model", "expected"),
    [
        ("diverse-maze-large:5-8", "spatial", "keypoint-diverse-maze"),
        ("pointmaze-medium", "keypoint-diverse-maze", "keypoint-diverse-maze"),
        ("point-jpeg", "keypoint-diverse-maze", "keypoint-point-jpeg"),
        ("point-distractor", "vector", "keypoint-point-distractor"),
        (ENV, "keypoint-diverse-maze", None),
    ],
)
def test_env_gets_model_that_fits(env, current_model, expected, monkeypatch):
    monkeypatch.setattr(Preset, "find_missing_modules", lambda _: [])
    model = find_model_for_env(env, current_model)
    assert model is None if expected is None else Path(model).name.startswith(expected)


@pytest.mark.slow
async def test_maze_is_chosen_and_edited_in_mid_episode(open_lab):
    require_preset("diverse-maze")
    async with open_lab(size=(120, 40), model="simulator") as tui:
        await tui.press("E")
        await tui.select_option("diverse-maze")
        await tui.wait_until("Press space to set off")
        await tui.press("n", "N", "full_stop", "full_stop")
        before = get_snapshot(tui)

        async def click_cell(cell):
            canvas = tui.screen.frame_canvas
            left, top, width, height = canvas.drawable.get_plot_area(*canvas.size)
            x, y = before.maze.get_cell_center(cell)
            await tui.pilot.click(canvas, (1 + left + int(x * width), 1 + top + int((1 - y) * height)))
            await tui.wait_for_workers()

        await click_cell(before.maze.occupied_cells["goal"])
        assert "the goal is in this cell" in tui.errors[-1]
        assert get_snapshot(tui).steps == 2

        row, column = before.maze.occupied_cells["goal"]
        neighbors = {(row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)}
        for cell in neighbors - before.maze.walls:
            await click_cell(cell)
        assert get_snapshot(tui).steps == 2 and "sees no way to the goal" in tui.text
        velocities = [snapshot.model_view.actual.keypoint.velocity for snapshot in (before, get_snapshot(tui))]
        assert np.allclose(*velocities, atol=0.05)
        await tui.press("u", "plus", "plus", "space")
        assert get_snapshot(tui).success and get_snapshot(tui).episode_index == 0
