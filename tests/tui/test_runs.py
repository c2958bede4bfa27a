import os
import shutil
import signal
from pathlib import Path

import pytest

from engine.card import MODEL_FILE, find_checkpoint
from engine.runs.directory import RunStatus, find_runs, open_run
from engine.runs.gpus import Gpu
from engine.runs.lock import lock_directory
from engine.settings import MODELS
from lab_console.bench.session import PtySession

FIXTURE = Path(__file__).parents[1] / "fixtures" / "run-1"


@pytest.fixture(autouse=True)
def stop_remaining_jobs(tmp_path):
    yield
    for run, status in find_runs(tmp_path)[0]:
        if status.state == "running":
            run.stop_request_path.touch()


async def test_invalid_form_starts_no_run(open_lab):
    async with open_lab((80, 24), tab="runs") as tui:
        await tui.wait_until("No runs here yet")
        await tui.press("n", *"vector")
        assert tui.screen.query_one("#steps").placeholder == str(MODELS["vector"]["steps"])
        assert "runs/vector-1" in tui.text
        await tui.press("up", "up", "up", *"cuda:99", "enter")
        assert "'cuda:99' is absent" in tui.text
        await tui.press("down", *"rat=1", "enter")
        assert "did you mean 'rate'" in tui.text
        await tui.press("escape", "s", "r", "o", "x", "c", "d", "space", "enter")
        assert not tui.errors
        assert not any(Path().iterdir())


async def test_status_follows_external_job(open_lab, monkeypatch):
    monkeypatch.setattr("lab_console.tui.screens.runs.list_gpus", lambda: [Gpu(0, "GPU-0", "Card", 93, 2**30, 2**33)])
    run = open_run(shutil.copytree(FIXTURE, Path("runs/[b]x")))
    async with open_lab((80, 24), tab="runs") as tui:
        await tui.wait_until("stopped")
        assert "[b]x" in tui.text
        assert "prediction" in tui.text
        with lock_directory(run.directory):
            run.write_status(RunStatus(step=30, alarm="the code is collapsing"))
            await tui.wait_until("the code is collapsing")
            await tui.wait_until("GPU 0: 93% busy")
            await tui.press("s")
            assert run.stop_request_path.exists()
        await tui.wait_until("dead")
        await tui.press("left")
        assert "steps per second" in tui.text
        await tui.press("x")
        assert (run.directory / "metrics.csv").read_text().startswith("step,")


async def test_finished_run_opens_in_door_lab(open_lab):
    for name in ("a", "b"):
        run = open_run(shutil.copytree(FIXTURE, Path("runs", name)))
        run.write_status(RunStatus(state="done" if name == "b" else "failed", cause="no wall" if name == "a" else None))
        shutil.copy(find_checkpoint("spatial"), run.directory / MODEL_FILE)
    async with open_lab(tab="runs") as tui:
        await tui.wait_until("no wall")
        await tui.press("down")
        assert tui.screen.get_command_line() == "lab runs show runs/b"
        await tui.press("o")
        await tui.wait_until(lambda: (tui.app.tab, tui.app.model) == ("door", "runs/b"))


@pytest.mark.slow
def test_job_outlives_terminal_and_resumes(tmp_path):
    with PtySession("tui", "--tab", "runs", cwd=tmp_path) as first:
        first.wait_for_text("No runs here yet")
        first.send("n")
        first.wait_for_text("Train a model")
        first.send("\t987654\r")
        first.wait_for_text("running")
        first.hang_up()
        first.wait_for_exit(60)

    run = open_run(tmp_path / "runs" / "spatial-1")
    with PtySession("tui", "--tab", "runs", cwd=tmp_path) as second:
        second.wait_for_text("prediction", timeout=120)
        assert "running" in second.text
        os.kill(killed := run.get_status().pid, signal.SIGKILL)
        second.wait_for_text("r resume")
        assert "dead" in second.text
        second.send("r")
        assert second.read_output(120, lambda: run.get_status().pid != killed)
        second.wait_for_text("s stop")
        second.send("s")
        second.wait_for_text("stopped", timeout=120)
    assert run.get_status().saved > 0
