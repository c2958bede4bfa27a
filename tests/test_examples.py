"""The worked examples, wherever the lab's own parts can be named. The sweep's tests use them too."""

import shutil
from pathlib import Path

import pytest

from engine.experiments.train import validation
from engine.runs.directory import open_run
from tests.tui.conftest import open_lab  # noqa: F401

EXAMPLES = Path(__file__).parents[1] / "examples"
MEASURE = "examples/measure.py:BeeLine"
PLANNER = "examples/planner.py:Doglegs"
MODEL = "examples/model.py:Bilinear"
LOSS = "examples/loss.py:straightness"


@pytest.fixture(autouse=True)
def copy_examples(tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "FRAME_COUNT", 100)
    shutil.copytree(EXAMPLES, tmp_path / "examples")


def test_cost_function_solves_an_open_room_but_not_a_zigzag(lab):
    Path("open.toml").write_text("walls = []")

    def run_eval(room, measure):
        return lab.json("eval", "simulator", "--room", room, "--trips", 4, "--measure", measure, "--planner", "greedy")

    assert run_eval("open.toml", MEASURE)["reached"] == run_eval("zigzag", "wavefront")["reached"] == 4
    assert run_eval("zigzag", MEASURE)["reached"] == 0


def test_planner_reaches_goals(lab):
    options = ("--doors", 0.8, "--trips", 4, "--planner", PLANNER, "--samples", 32, "--horizon", 6)
    assert lab.json("eval", "simulator", *options)["reached"] == 4


def test_model_trains_with_the_loss_and_loads_only_when_named(lab):
    record = lab.json("train", MODEL, "--loss", LOSS, "--steps", 150, "--width", 32, "--clips", 8, "--out", "mine")
    first, *_, last = open_run("mine").read_metrics()
    assert last["total"] < first["total"]
    assert record["losses"]["straightness"] > 0
    assert "runs no code" in lab.refusal("eval", "mine")
    options = ("--doors", 0.5, "--trips", 2, "--measure", MEASURE, "--planner", PLANNER, "--samples", 8, "--horizon", 3)
    assert lab.json("eval", f"mine@{MODEL}", *options)["trips"] == 2
    assert "Bilinear" in lab.text("compare", f"mine@{MODEL}", "simulator", *options)


async def test_plugins_work_in_the_tui(lab, open_lab):  # noqa: F811
    lab.text("train", MODEL, "--loss", LOSS, "--steps", 10, "--width", 8, "--out", "mine")
    async with open_lab(model=f"mine@{MODEL}") as tui:
        await tui.wait_for_workers()
        for key, name in (("c", MEASURE), ("p", PLANNER)):
            await tui.press(key, "end", "enter")
            await tui.submit_text(name)
        await tui.press("full_stop")
        assert not tui.errors
        assert tui.screen.snapshots[0].steps == 1
        assert all(name in tui.screen.get_command_line() for name in (MODEL, MEASURE, PLANNER))
