import math
import random
import shlex
import shutil
import threading

import numpy as np
import pytest

from engine.card import find_checkpoint
from engine.errors import InputError
from engine.strategy import PlanSettings
from engine.world.catalog import find_room
from engine.world.episodes import sample_episode
from engine.world.room import standard_room
from lab_console.draw.scene import Scene
from lab_console.tui.keys import get_active_keys
from lab_console.tui.messages import OpenRequested


@pytest.fixture
async def tui(open_lab):
    async with open_lab(size=(100, 34)) as tui:
        await tui.wait_until("Move the door with")
        yield tui


def get_snapshot(tui):
    return tui.screen.snapshots[0]


def compute_crossing_height(path):
    return np.interp(0.5, np.maximum.accumulate(path[:, 0]), path[:, 1])


async def drag(tui, start, end, button=1):
    canvas = tui.screen.room_canvases[0]
    left, top, width, height = canvas.drawable.get_plot_area(*canvas.size)
    start_offset, end_offset = ((1 + left + int(x * width), 1 + top + int((1 - y) * height)) for x, y in (start, end))
    await tui.pilot.mouse_down(canvas, start_offset, button=button)
    await tui.pilot.hover(canvas, end_offset)
    await tui.pilot.mouse_up(canvas, end_offset)
    await tui.wait_for_workers()


async def test_plan_and_agent_use_moved_door(tui, lab):
    tui.repeat_key("up", 6)
    await tui.wait_for_workers()
    assert "door 0.8 (never trained)" in tui.text
    assert f"rank correlation {get_snapshot(tui).rank_correlation:.3f}" in tui.text
    assert compute_crossing_height(get_snapshot(tui).plan.best_trajectory) == pytest.approx(0.8, abs=0.13)

    await tui.press("full_stop", "full_stop")
    assert "2 of 100" in tui.text
    await tui.press("plus", "plus", "space")
    assert "Reached the goal" in tui.text
    assert compute_crossing_height(get_snapshot(tui).trajectory) == pytest.approx(0.8, abs=0.095)

    expected = lab.json(*shlex.split(tui.screen.get_command_line())[1:], "--device", "cpu")
    assert np.allclose(expected["trail"], get_snapshot(tui).trajectory, atol=1e-4)
    await tui.press("r")
    assert "0 of 100" in tui.text


async def test_moved_door_is_drawn_while_the_keypoint_engine_stalls(open_lab, monkeypatch):
    async with open_lab(model="bundled:keypoint") as tui:
        await tui.wait_until("Move the door with")
        release = threading.Event()
        apply_config = tui.screen.session.apply_config
        monkeypatch.setattr(
            tui.screen.session, "apply_config", lambda config: release.wait(60) and apply_config(config)
        )
        await tui.pilot.press("up")
        try:
            await tui.wait_until(lambda: tui.screen.room_canvases[0].drawable.walls == standard_room(0.55).walls)
            assert get_snapshot(tui).room.door == 0.5
        finally:
            release.set()
        await tui.wait_until("door 0.55 (")


async def test_episode_continues_after_door_moves(tui):
    await tui.press(*["full_stop"] * 3)
    before = get_snapshot(tui).trajectory
    tui.repeat_key("up", 7)
    await tui.press("plus", "plus", "space")
    assert get_snapshot(tui).success
    assert np.array_equal(get_snapshot(tui).trajectory[:4], before)
    assert compute_crossing_height(get_snapshot(tui).trajectory) == pytest.approx(0.85, abs=0.095)


async def test_space_and_tab_switch_pause(tui):
    tui.repeat_key("minus", 7)
    await tui.pilot.press("space")
    await tui.wait_until(lambda: get_snapshot(tui).steps >= 1)
    await tui.press("space")
    assert "Paused" in tui.text
    door_lab = tui.screen
    await tui.pilot.press("space", "2")
    await tui.wait_until(lambda: not door_lab.is_playing)
    assert not door_lab.snapshots[0].done


async def test_heatmaps_cycle_and_wavefront_animates(tui, monkeypatch):
    for label in "true time", "measure − true", "model error", "code  0", "no heatmap", "wavefront  0":
        await tui.press("h")
        assert label in tui.text

    canvas = tui.screen.room_canvases[0]
    visible_counts = []
    monkeypatch.setattr(canvas, "show", lambda scene: visible_counts.append(np.isfinite(scene.heatmap.values).sum()))
    await tui.press("w")
    assert visible_counts[0] < 30 and visible_counts == sorted(visible_counts) and len(set(visible_counts)) > 20


async def test_edit_save_undo_and_load_walls(tui, tmp_path):
    await tui.press("e", "space", *["left"] * 4, "space")
    wall = (3 / 32, 23 / 32, 9 / 32, 25 / 32)
    assert get_snapshot(tui).room.walls == (*standard_room(0.5).walls, wall)
    await tui.press("g")
    assert "is in a wall" in tui.errors[-1]
    await tui.press("down", "down", "s", "escape", "exclamation_mark")
    assert get_snapshot(tui).episode.start == (0.125, 0.6875)
    assert "save it with S first" in tui.errors[-1]

    await tui.press("S", *"[b]é.toml", "enter")
    assert find_room("[b]é.toml").walls[-1] == wall
    assert "Saved [b]é.toml" in tui.text
    assert "--room '[b]é.toml'" in tui.screen.get_command_line()
    await tui.press("S", *"[b]é.toml", "enter")
    assert "exists already" in tui.errors[-1]

    await tui.press("e", "up", "up", "x")
    assert get_snapshot(tui).room == standard_room(0.5)
    await tui.press("u", "escape")
    assert wall in get_snapshot(tui).room.walls
    await tui.press("l", "end", "enter", *"maze:7", "enter")
    assert get_snapshot(tui).room == find_room("maze:7")
    await tui.press("up")
    assert "no door that slides" in tui.errors[-1]


async def test_mouse_drags_door_goal_and_walls(tui):
    await drag(tui, (0.5, 0.5), (0.5, 0.8))
    assert get_snapshot(tui).room.door == pytest.approx(0.8, abs=0.03)
    await drag(tui, (0.85, 0.2), (0.7, 0.6))
    assert math.dist(get_snapshot(tui).episode.goal, (0.7, 0.6)) < 0.04
    await tui.press("e")
    await drag(tui, (0.5, 0.97), (0.5, 0.6))
    assert "no way" in tui.text
    await drag(tui, (0.5, 0.8), (0.5, 0.8), button=3)
    assert len(get_snapshot(tui).room.walls) == 2


async def test_block_edit_resumes_running_episode(tui):
    tui.screen.frames_per_step = 10
    await tui.pilot.press("space")
    await tui.wait_until(lambda: get_snapshot(tui).steps >= 1)
    await tui.press("e")
    before = get_snapshot(tui).trajectory[:2]
    tui.screen.frames_per_step = 1
    for point in (0.5, 0.5), (0.5, 0.8):  # closes the door, and opens another
        tui.screen.edit_mode.set_cursor(point)
        await tui.press("b")
    await tui.press("escape")
    assert get_snapshot(tui).success and np.array_equal(get_snapshot(tui).trajectory[:2], before)
    assert compute_crossing_height(get_snapshot(tui).trajectory) == pytest.approx(0.8, abs=0.11)


async def test_plan_takes_nearer_door(tui):
    tui.repeat_key("up", 6)
    await tui.press("o")
    assert get_snapshot(tui).room == standard_room(0.8, 0.2)
    assert compute_crossing_height(get_snapshot(tui).plan.best_trajectory) == pytest.approx(0.2, abs=0.13)
    await tui.press("O", "up")
    assert get_snapshot(tui).room == standard_room(0.2, 0.85)


async def test_driven_agent_and_prediction_stop_at_wall(tui):
    await tui.press("d", *["right"] * 9)
    assert get_snapshot(tui).trajectory[-1] == pytest.approx((0.46875, 0.2), abs=1e-4)
    assert (
        len(get_snapshot(tui).open_loop_prediction) == 10 and 0.4 < get_snapshot(tui).open_loop_prediction[-1][0] < 0.53
    )
    assert "from the dot" in tui.text


async def test_two_models_step_together(tui):
    await tui.press("v", "enter", "full_stop")
    assert [(snapshot.model, snapshot.steps) for snapshot in tui.screen.snapshots] == [("spatial", 1), ("vector", 1)]
    assert tui.text.count("●") == 3 and "─ vector ─" in tui.text
    heatmaps = [canvas.drawable.heatmap for canvas in tui.screen.room_canvases]
    largest_cost = max(snapshot.heatmap[np.isfinite(snapshot.heatmap)].max() for snapshot in tui.screen.snapshots)
    assert heatmaps[0].limits == heatmaps[1].limits == (0, largest_cost)
    assert "◎ goal" in tui.text
    await tui.press("i", "i")
    assert "32 numbers" in tui.text
    await tui.press("i", "v")
    assert "─ vector ─" not in tui.text


async def test_invalid_model_keeps_previous_one(tui, tmp_path):
    (tmp_path / "bad").write_text("no checkpoint")
    await tui.press("m", "end", "enter", *"bad", "enter")
    assert "is not a checkpoint" in tui.errors[-1]
    assert tui.screen.config.models == ("spatial",)

    shutil.copy(find_checkpoint("spatial"), tmp_path / "[red]")
    await tui.press("m", "end", "enter", *"[red]", "enter", "c", "down", "down", "down", "down", "enter")
    assert "[red] · cpu" in tui.text and "walking (privileged)" in tui.text


async def test_open_request_selects_episode(tui):
    room = find_room("trap")
    episode = sample_episode(room, 101, 5)
    tui.app.post_message(OpenRequested("door", "simulator", None, room, episode, PlanSettings(measure="straight"), 101))
    await tui.wait_until("straight (privileged)")
    assert (get_snapshot(tui).room, get_snapshot(tui).episode) == (room, episode)
    assert "--room trap" in tui.screen.get_command_line() and "--trip 5 --seed 101" in tui.screen.get_command_line()


async def test_success_counts_match_eval(open_lab, lab):
    reached = lab.json("eval", "simulator", "--trips", 8)["reached"]
    async with open_lab(model="simulator") as tui:
        await tui.wait_until("Move the door with")
        await tui.press("t")
        assert f"{reached} of 72 trips (" in tui.text
        await tui.press("c", "down", "down", "enter")
        assert "of 72" not in tui.text


async def test_room_scales_with_terminal(tui):
    plot_sizes = []
    for size in (80, 24), (20, 5), (160, 48):
        await tui.pilot.resize_terminal(*size)
        await tui.wait_for_workers()
        await tui.pilot.pause()
        plot_sizes.append(
            Scene.get_plot_area(tui.screen.room_canvases[0].drawable, *tui.screen.room_canvases[0].size)[2:]
        )
        assert "…" not in tui.text or size == (20, 5)
    assert [plot_sizes[0], plot_sizes[2]] == [(38, 19), (86, 43)]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
async def test_random_keys_raise_only_input_errors(open_lab, monkeypatch, seed):
    rng = random.Random(seed)
    errors = []
    async with open_lab(size=(80, 24), model="spatial" if seed else "simulator") as tui:
        monkeypatch.setattr(tui.app, "show_error", errors.append)
        for _ in range(400 if seed else 80):
            keys = [key.key for key in get_active_keys(tui.screen)] if hasattr(tui.screen, "config") else []
            tui.repeat_key(
                rng.choice([*keys, "1", "1", "2", "tab"] if keys else ["down", "down", "up", "enter", "escape"]), 1
            )
            await tui.pilot.pause(rng.choice([0, 0, 0.03]))
        assert tui.app.is_running
    assert [error for error in errors if not isinstance(error, InputError)] == []


async def test_door_lab_snapshots(open_lab, snapshots):
    volatile = "Canvas, EpisodePanel, ModelViewPanel KeyValuePanel"
    async with open_lab(size=(80, 24), model="keypoint") as tui:
        await tui.wait_until("Move the door with")
        await snapshots.check(tui, "door_lab", volatile)
        tui.screen.update_config(models=("spatial", "vector"))
        await tui.press("full_stop")
        await snapshots.check(tui, "door_lab_versus", volatile)
        await tui.press("i")
        await snapshots.check(tui, "model_view", volatile)
