import random
import shlex
from pathlib import Path
from threading import Event

import pytest
import torch

from engine.card import read_metadata
from engine.experiments import adapt
from engine.models.checkpoint import load_checkpoint

pytestmark = pytest.mark.usefixtures("few_updates")


@pytest.fixture
async def tui(open_lab):
    async with open_lab(size=(80, 24), tab="adapt") as tui:
        await tui.pilot.press("minus", "minus")
        await tui.wait_until("0 of 100")
        await tui.wait_for_workers()
        yield tui


@pytest.mark.slow
async def test_paused_adaptation_matches_command(tui, lab, monkeypatch):
    paused = Event()
    run = adapt.Adaptation.run

    def run_and_block_at_step_30(adaptation):
        for progress in run(adaptation):
            assert progress.step < 30 or paused.wait(90)
            yield progress

    monkeypatch.setattr(adapt.Adaptation, "run", run_and_block_at_step_30)
    await tui.pilot.press("space")
    await tui.wait_until("20 of 100")
    await tui.pilot.press("space")
    paused.set()
    await tui.wait_for_workers()
    assert "30 of 100" in tui.text
    await tui.press("space")
    assert "100 of 100" in tui.text

    await tui.press("s", "enter")
    assert "Saved as" in tui.text
    lab.text(*shlex.split(tui.screen.get_command_line())[1:], "--device", "cpu", "--out", "twin")
    assert Path("twin").read_bytes() == Path("runs/vector-door-0.8.safetensors").read_bytes()

    await tui.press("s", *"twin", "enter")
    assert "exists already" in tui.errors[-1]
    await tui.press("d")
    await tui.wait_until(lambda: tui.app.current_mode == "door")
    await tui.wait_until("door 0.8 (trained)")


async def test_fine_tuning_carries_over_until_undone(tui):
    first = tui.screen.snapshot
    await tui.press("u")
    assert "nothing to undo" in tui.errors[-1]
    await tui.press("space")
    await tui.press("r", "down")
    assert "replay off" in tui.text and "door 0.75" in tui.text and "walk 2" in tui.text
    assert tui.screen.snapshot.source_name == "door 0.5"
    await tui.press("s", "enter")
    assert len(read_metadata(tui.screen.snapshot.saved_path).adapted) == 1

    await tui.press("u", "up")
    assert tui.screen.snapshot.scores == first.scores
    assert (tui.screen.snapshot.source_name, tui.screen.snapshot.saved_path) == ("door 0.5", None)


async def test_invalid_model_keeps_previous_one(tui):
    await tui.press("m", "end", "enter", *"nowhere", "enter")
    await tui.wait_for_workers()
    assert "nowhere" in tui.errors[-1]
    assert tui.screen.request.model == "vector"
    await tui.pilot.resize_terminal(20, 5)
    await tui.pilot.resize_terminal(120, 40)
    await tui.press("l", "down", "enter")
    assert "four-rooms" in tui.text


@pytest.mark.slow
async def test_random_keys_raise_no_job_errors(tui, monkeypatch):
    failures = []
    rng = random.Random(0)
    monkeypatch.setattr(tui.screen, "handle_job_error", failures.append)
    for key in rng.choices(["space", "space", "up", "down", "r", "u", "w", "minus", "d"], k=25):
        await tui.pilot.press(key)
        await tui.pilot.pause(rng.choice([0, 0.2]))
    await tui.wait_for_workers()
    assert failures == []
    assert tui.screen.snapshot.request == tui.screen.request


async def test_old_room_stays_without_replay(tui):
    await tui.press("r", "space")
    first_score = tui.screen.snapshot.scores[-1].old
    await tui.press("down")
    assert tui.screen.snapshot.source_name == "door 0.5"
    assert tui.screen.snapshot.scores[0].old.rate.n == first_score.rate.n
    assert "old: door 0.5" in tui.text


async def test_replay_is_compared_and_model_is_tried_unsaved(tui):
    await tui.press("b")
    session = tui.screen.session
    current = session.unsaved_model.adaptation
    reference = adapt.Adaptation(current.original, current.room, current.settings.copy_with(replay=False))
    list(reference.run())
    chart = tui.screen.chart_canvas.drawable
    assert chart.curves["old, no replay"][1] == [score.old.fraction for score in reference.scores]
    assert chart.curves["old, replay"][1] == [score.old.fraction for score in current.scores]
    assert chart.baselines["always blocked"] == pytest.approx(1 - 0.1875, abs=0.06)  # the wall's share of the height

    await tui.press("d")
    await tui.wait_until("door 0.8 (trained)")
    tried_path = Path(tui.screen.config.models[0])
    torch.testing.assert_close(load_checkpoint(tried_path).model.state_dict(), current.checkpoint().model.state_dict())
    assert session.unsaved_model and not Path("runs").exists()
    session.remove_temporary_models()
    assert not tried_path.exists()


async def start_learning(tui):
    await tui.pilot.press("space")
    await tui.wait_until(lambda: tui.screen.snapshot.progress.step)


def list_saved_models():
    return sorted(path.name for path in Path("runs").glob("*.safetensors"))


async def test_quit_asks_on_any_tab_and_saves(tui):
    await start_learning(tui)
    await tui.pilot.press("4", "q")
    await tui.wait_until("is not saved")
    await tui.press("escape", "colon", *"Quit")
    await tui.wait_until("key: q")
    await tui.pilot.press("enter")
    await tui.wait_until("is not saved")
    assert list_saved_models() == []
    tui.app.simulate_key("enter")
    await tui.wait_until(lambda: not tui.app.is_running or tui.app.return_code is not None)
    assert list_saved_models() == ["vector-door-0.8.safetensors"]


async def test_failed_save_does_not_quit(tui):
    await start_learning(tui)
    Path("runs").write_text("a file, so no directory can be made")
    for keys in ("q", "enter"), ("ctrl+c",):
        tui.app.clear_notifications()
        await tui.press(*keys)
        assert tui.errors and tui.app.return_code is None
    Path("runs").unlink()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (["ctrl+c"], ["vector-door-0.8-recovered-1.safetensors"]),
        (["q", "ctrl+c"], ["vector-door-0.8-recovered-1.safetensors"]),
        (["q", "down", "enter"], []),
    ],
)
async def test_exit_keeps_fine_tuning_unless_discarded(open_lab, keys, expected):
    async with open_lab(size=(80, 24), tab="adapt") as tui:
        await tui.wait_until("The map shows")
        await start_learning(tui)
        await tui.press("space")
        weights = tui.screen.session.unsaved_model.adaptation.adapted.model.state_dict()
        await tui.pilot.press(*keys)
        await tui.wait_until(lambda: tui.app.return_code is not None)
    assert list_saved_models() == expected
    for name in expected:
        torch.testing.assert_close(load_checkpoint(Path("runs", name)).model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("keys", "model", "expected"),
    [
        (["enter"], "spatial", ["vector-door-0.8.safetensors"]),
        (["down", "enter"], "spatial", []),
        (["escape"], "vector", []),
    ],
)
async def test_model_change_asks_about_fine_tuning(tui, keys, model, expected):
    await start_learning(tui)
    await tui.pilot.press("m")
    await tui.select_option("spatial")
    await tui.wait_until("is not saved")
    await tui.press(*keys)
    await tui.wait_until(lambda: tui.screen.snapshot.request.model == model)
    assert list_saved_models() == expected
    assert tui.screen.has_unsaved_work == (model == "vector")
