"""Code that a downloaded run names must not run until the user confirms it."""

import json
import shutil
from pathlib import Path

import pytest

from engine.card import MODEL_FILE, find_checkpoint
from engine.runs.directory import RunStatus, open_run
from tests.tui.conftest import copy_checkpoint

RUN_FIXTURE = Path(__file__).parents[1] / "fixtures" / "run-1"
MARKER = Path("code-has-run")
PLUGIN_SOURCE = f"# \x1b[8m[b]\nimport pathlib\npathlib.Path('{MARKER}').touch()\nclass Model: ...\n"


def make_downloaded_run(state):
    """Create runs/downloaded, whose run.json and checkpoint name the architecture model.py:Model."""
    directory = shutil.copytree(RUN_FIXTURE, Path("runs/downloaded"))
    Path("model.py").write_text(PLUGIN_SOURCE)
    plugin = f"{Path('model.py').absolute()}:Model"
    config = json.loads((directory / "run.json").read_text())
    config["settings"]["model"] = plugin
    (directory / "run.json").write_text(json.dumps(config))
    open_run(directory).write_status(RunStatus(state=state))
    copy_checkpoint(directory / MODEL_FILE, design={"model": plugin, "width": 2})


async def open_downloaded_run(tui, key):
    """Open the run with `key`, which in the Door lab shows the model picker first."""
    await tui.press(key)
    if key == "m":
        await tui.wait_until("enter choose")
        await tui.select_option("runs/downloaded")
    await tui.wait_until("Run this code?")


@pytest.mark.parametrize(("tab", "key"), [("runs", "o"), ("runs", "enter"), ("door", "m")])
async def test_opening_run_asks_before_running_code(open_lab, tab, key):
    make_downloaded_run("done")
    async with open_lab(size=(200, 30), model="simulator", tab=tab) as tui:
        await tui.wait_until("downloaded" if tab == "runs" else "Move the door with")
        await open_downloaded_run(tui, key)
        await tui.press("enter", "enter")
        assert "Run this code?" in tui.text
        assert str(Path("model.py").resolve()) in str(tui.screen.query_one("Static").content)  # on screen it may wrap
        await tui.press("v")
        assert r"# \x1b[8m[b]" in tui.text and "import pathlib" in tui.text
        await tui.press("escape", "escape")
        assert "Run this code?" not in tui.text
        assert not MARKER.exists()
        await open_downloaded_run(tui, key)
        await tui.press("y")
        await tui.wait_until(MARKER.exists)


async def test_resuming_asks_again_after_code_changes(open_lab, monkeypatch):
    started_runs = []
    monkeypatch.setattr(
        "lab_console.tui.screens.runs.start_detached_job", lambda run, lock, _: (started_runs.append(run), lock.close())
    )
    make_downloaded_run("stopped")
    async with open_lab(tab="runs") as tui:
        await tui.wait_until("r resume")
        await tui.press("r")
        Path("model.py").write_text(PLUGIN_SOURCE + "# edited while the prompt was open\n")
        await tui.press("y")
        assert tui.errors and not started_runs and not MARKER.exists()
        await tui.wait_until("r resume")  # a poll during the refused claim shows the run as running
        tui.app.clear_notifications()
        await tui.press("r", "y")
        assert not tui.errors
        await tui.wait_until(lambda: started_runs)


async def test_file_names_and_stored_env_never_run_code(open_lab):
    Path("model.py").write_text(PLUGIN_SOURCE)
    shutil.copy(find_checkpoint("spatial"), "a")
    shutil.copy("a", "a@model.py:Model.safetensors")
    copy_checkpoint(Path("b.safetensors"), env="model.py:Model")
    async with open_lab(model="simulator") as tui:
        await tui.wait_until("Move the door with")
        await tui.press("m")
        assert "b.safetensors" in tui.text and "model.py" not in tui.text
        await tui.select_option("b.safetensors")
        assert tui.screen.snapshots[0].model == "b.safetensors"
    assert not MARKER.exists()
