"""Each step of the tour is run as it is set up, and must do what its two lines say."""

import math
from dataclasses import replace

import numpy as np
import pytest

from engine.envs.gymnasium_env import open_env
from engine.envs.oracle import open_model
from engine.envs.presets.catalog import Preset
from engine.experiments.interactive.frame_episode import FrameEpisode
from engine.experiments.interactive.room_episode import InteractiveEpisode
from engine.settings import DEFAULT_EVAL_SEED
from engine.strategy import PlanSettings
from engine.world.geometry import get_cell_centers
from engine.world.room import DOOR_GAP, WALL_LEFT, standard_room
from lab_console.tui.room_editor import RoomEditorState
from lab_console.tui.tour import build_tour
from tests.engine.envs.helpers import require_preset


@pytest.fixture
def without_mujoco(monkeypatch):
    monkeypatch.setattr(Preset, "find_missing_modules", lambda _: ["mujoco"])


def start_episodes(step_number, **changes):
    request = replace(build_tour()[step_number - 1].request, **changes)
    models = filter(None, [request.model, request.second_model])
    arguments = request.room, request.episode, request.settings, request.seed
    return [InteractiveEpisode(open_model(model), *arguments) for model in models]


def finish_episode(episode):
    while not episode.runner.done:
        episode.step()
    return episode.get_snapshot("none")


def list_successes(episodes):
    for episode in episodes:
        episode.runner.run()
    return [bool(episode.runner.success[0]) for episode in episodes]


@pytest.mark.parametrize("missing_modules", [[], ["mujoco"]])
def test_steps_fit_80_columns(monkeypatch, missing_modules):
    monkeypatch.setattr(Preset, "find_missing_modules", lambda _: missing_modules)
    for step in build_tour():
        assert len(step.title) <= 34 and max(map(len, step.lines)) <= 78, step.title


def test_baseline_predicts_well_and_goes_to_old_door():
    snapshot = finish_episode(*start_episodes(1))
    assert snapshot.success and max(snapshot.prediction_errors) < 0.15
    snapshot = finish_episode(*start_episodes(1, room=standard_room(0.8)))
    assert not snapshot.success and math.dist(snapshot.trajectory[-1], (WALL_LEFT, 0.5)) < DOOR_GAP / 2


def test_more_doors_interpolate_but_do_not_extrapolate():
    episodes = start_episodes(2) + start_episodes(2, room=standard_room(0.9))
    assert episodes[0].runner.checkpoint.metadata.doors == (0.3, 0.5, 0.7)
    assert list_successes(episodes) == [True, False]


@pytest.mark.slow
async def test_adaptation_learns_and_forgets_without_replay(open_lab):
    async with open_lab(tour=True) as tui:
        await tui.press("right_square_bracket", "right_square_bracket")
        initial = tui.screen.snapshot.progress.score
        for key in "space", "b":
            await tui.pilot.press(key)
            await tui.wait_until(lambda: all(worker.is_finished for worker in tui.app.workers), timeout=600)
        with_replay, without_replay = tui.screen.snapshot.scores[-1], tui.screen.snapshot.counterpart_scores[-1]
        assert with_replay.new.fraction > max(0.85, initial.new.fraction + 0.2)
        assert without_replay.old.fraction < with_replay.old.fraction - 0.2


def test_only_map_latent_follows_through_new_door():
    drifts = []
    for episode in start_episodes(4):
        for _ in range(9):
            episode.step((1.0, 0.0))
        snapshot = episode.get_snapshot("none")
        assert snapshot.trajectory[-1, 0] > 0.7
        drifts.append(snapshot.trajectory[-1, 0] - snapshot.open_loop_prediction[-1, 0])
    assert drifts[0] > 0.2 and abs(drifts[1]) < 0.06


@pytest.mark.slow
def test_time_similarity_gives_distance_a_slope():
    episodes = start_episodes(5)
    distances = np.linalg.norm(get_cell_centers(32) - episodes[0].spec.goal, axis=-1)
    rises = []
    for episode in episodes:
        cost = episode.get_snapshot().heatmap
        near, far = (np.nanmedian(cost[np.abs(distances - radius) < 0.03]) for radius in (0.15, 0.5))
        rises.append((far - near) / np.nanmax(cost))
    assert rises[0] < 0.1 < rises[1]
    assert list_successes(episodes) == [False, True]


@pytest.mark.slow
def test_walking_distance_helps_only_accurate_model():
    assert list_successes(start_episodes(6)) == [True, False]


@pytest.mark.slow
def test_experience_helps_other_runs():
    assert list_successes(start_episodes(7)) == [True, True]
    assert list_successes(start_episodes(7, settings=PlanSettings(measure="code"))) == [False, False]


def test_wavefront_solves_new_room():
    (episode,) = start_episodes(8)
    assert episode.runner.checkpoint.name == build_tour()[4].request.model
    snapshot = finish_episode(episode)
    assert snapshot.success and snapshot.distribution_shift == "unseen"


@pytest.mark.usefixtures("without_mujoco")
def test_opening_in_own_maze_shortens_path():
    original, edited = start_episodes(9) + start_episodes(9)
    edited.step()
    room = edited.runner.room
    x0, _, x1, _ = room.walls[0]
    edited.set_room(RoomEditorState.from_room(room).toggle_block(((x0 + x1) / 2, edited.spec.start[1])).room)
    before, after = finish_episode(original), finish_episode(edited)
    assert before.success and after.success and after.steps < before.steps


@pytest.mark.slow
def test_ball_takes_other_way_around_closed_cell():
    require_preset("diverse-maze")
    request = build_tour()[-1].request
    with open_env(request.env, workers=1) as env:

        def list_visited_cells(closed_cells):
            arguments = request.episode_index, PlanSettings(), DEFAULT_EVAL_SEED
            episode = FrameEpisode(open_model(request.model), env, *arguments)
            cells = []
            while not episode.runner.done:
                episode.step()
                cells.append(env.get_maze(0).occupied_cells["agent"])
                if len(cells) == 4:
                    episode.toggle_cells(closed_cells)
            assert episode.runner.success[0]
            return list(dict.fromkeys(cells))

        first_way = list_visited_cells(frozenset())
        assert first_way[3] not in list_visited_cells(frozenset({first_way[3]}))


@pytest.mark.usefixtures("without_mujoco")
async def test_tour_keys_and_snapshot(open_lab, snapshots):
    async with open_lab((80, 24), tour=True) as tui:
        await tui.press("left_square_bracket")
        await snapshots.check(tui, "tour", volatile="Canvas, ModelViewPanel KeyValuePanel")
        await tui.press("T", "right_square_bracket")
        assert "Tour, step" not in tui.text and "Predicted latent" in tui.text
        tui.app.simulate_key("T")
        tui.repeat_key("right_square_bracket", 8)
        await tui.wait_for_workers()
        assert "step 9 of 9: An unseen maze" in tui.text and "maze:" in tui.text
        await tui.press("right_square_bracket")
        assert "Tour, step" not in tui.text and not tui.errors
