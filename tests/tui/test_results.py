import json
import shlex
import shutil
from pathlib import Path

import pytest

from engine.statistics import Rate
from engine.studies import loading
from engine.studies.report import StudyReport, StudyRow
from engine.studies.store import ResultStore
from engine.studies.tasks import FULL, SHIPPED
from engine.world.catalog import find_room
from engine.world.episodes import sample_episode
from lab_console.tui.screens.results import _format_rows, _format_studies


async def open_study(tui, name):
    await tui.wait_until(lambda: tui.screen.reports)
    tui.repeat_key("down", [report.name for report in tui.screen.reports].index(name))
    await tui.press("enter")


def get_lines(options):
    return [line for option in options for line in option.prompt.plain.split("\n")]


@pytest.mark.parametrize("width", [75, 155])
def test_no_question_or_row_is_cut_off(width):
    reports = loading.load_reports((), FULL)
    for report, option in zip(reports, _format_studies(reports, width), strict=True):
        assert option.prompt.plain.split() == f"{report.name} {report.verdict} {report.question}".split()
        options = _format_rows(report.rows, width)
        assert max(map(len, get_lines([option, *options]))) <= width, report.name
        for row, row_option in zip(report.rows, (item for item in options if not item.disabled), strict=True):
            assert set(f"{row.label} {row.unit} {' '.join(row.texts)}".split()) <= set(row_option.prompt.plain.split())


async def test_results_snapshots(open_lab, snapshots, monkeypatch):
    rows = [
        StudyRow("vector, run 100", "door 0.8 (beyond): code", Rate(7, 24), Rate(9, 24), [], unit="trips"),
        StudyRow("floor", "nine doors (8 beyond): always blocked", None, Rate(272, 333), [], unit="heights"),
    ]
    question = "Does a model of one door predict the crossings at every other door, in each of three training runs?"
    report = StudyReport("example", question, "incomplete", "full", ResultStore(SHIPPED, {}), rows=rows)
    monkeypatch.setattr(loading, "load_reports", lambda *_: [report])
    async with open_lab((80, 24), tab="results") as tui:
        await tui.wait_until("example")
        await snapshots.check(tui, "results_studies")
        await tui.press("enter")
        assert tui.screen.get_command_line() == "lab report example"
        await snapshots.check(tui, "results_rows")


async def test_result_file_repeats_its_failed_episode(open_lab, lab, snapshots):
    Path("trap.toml").write_text("walls = [[0.45, 0.0, 0.55, 0.8]]")
    options = "--room", "./trap.toml", "--measure", "straight", "--planner", "greedy", "--trips", 3, "--seed", 7
    outcomes = lab.json("eval", "simulator", *options, "--out", "[b].json")["outcomes"]
    failed_indices = [outcome["number"] for outcome in outcomes if not outcome["reached"]]
    async with open_lab((80, 24), tab="results") as tui:
        await tui.press("o")
        await tui.select_option("[b].json")
        await tui.select_option("2")
        assert (
            f"Missed trip 2 of {len(failed_indices)}" in tui.text
            and tui.screen.failure_view.analysis.cause == "measure"
        )
        assert f"--room ./trap.toml --trip {failed_indices[1]} " in tui.screen.get_command_line()
        start = sample_episode(find_room("./trap.toml"), 7, failed_indices[1]).start
        assert tui.screen.failure_view.analysis.trajectory[0] == pytest.approx(start)
        await snapshots.check(tui, "results_failure", volatile="FailureView Canvas, FailureView KeyValuePanel")


async def test_result_file_needs_consent_and_same_weights(open_lab, lab):
    result = lab.json("eval", "simulator", "--doors", 0.5, "--planner", "random", "--measure", "straight", "--trips", 2)
    Path("other.json").write_text(json.dumps(result | {"digest": "0" * 16}))
    Path("code.py").write_text("import pathlib\npathlib.Path('code-has-run').touch()\nclass Cost: ...\n")
    result["settings"]["measure"] = "code.py:Cost"
    Path("plugin.json").write_text(json.dumps(result))
    async with open_lab((80, 24), tab="results") as tui:
        await tui.press("o", "enter")
        assert "this result was made with 0000000000000000" in tui.errors[-1]
        await tui.press("o", "down", "enter", "enter")
        assert "Run this code?" in tui.text and not Path("code-has-run").exists()


@pytest.mark.slow
async def test_failed_episode_opens_in_its_env(open_lab, lab):
    options = "--env", "TwoRooms-v0", "--planner", "random", "--measure", "code", "--trips", 2, "--seed", 7
    lab("eval", "spatial", *options, "--workers", 1, "--out", "env.json")
    async with open_lab((80, 24), tab="results") as tui:
        await tui.press("o", "enter", "down", "enter")
        await tui.wait_until("trip 1")
        expected = "lab plan spatial --env TwoRooms-v0 --measure code --planner random --trip 1 --seed 7"
        assert tui.screen.get_command_line() == expected


async def test_failure_analysis_matches_command(open_lab, lab):
    async with open_lab((80, 24), tab="results") as tui:
        await open_study(tui, "baseline")
        await tui.press("enter")
        assert tui.errors == ["this row holds no missed trip"]
        await tui.press("down", "down", "down", "enter")
        await tui.wait_until("Likely cause")
        assert "door 0.8" in tui.text
        await tui.press(*["left"] * 20, "right")
        assert "2 of 20, at step 5" in tui.text
        first = tui.screen.failed_episode
        cause = tui.screen.failure_view.analysis.cause
        command = tui.screen.get_command_line()
        await tui.press("down")
        assert "Missed trip 2 of" in tui.text
        assert tui.screen.failed_episode.episode_index > first.episode_index
        await tui.press("d")
        await tui.wait_until(lambda: tui.app.current_mode == "door")
        await tui.wait_until("0.8")
    assert lab.json(*shlex.split(command)[1:])["cause"] == cause


@pytest.mark.slow
async def test_cancel_and_resize_during_analysis(open_lab):
    async with open_lab(tab="results") as tui:
        await open_study(tui, "oracle")
        await tui.pilot.press("enter", "down", "up", "right", "escape", "r")
        await tui.pilot.resize_terminal(20, 5)
        await tui.pilot.resize_terminal(120, 40)
        await tui.wait_for_workers()
        assert "published beside measured" in tui.text
        assert not tui.errors


async def test_missing_quick_results_show_error(open_lab):
    async with open_lab(tab="results") as tui:
        await tui.wait_until("baseline")
        await tui.press("s")
        assert "holds no quick studies" in tui.errors[0]
        directory = Path("runs/studies/quick")
        directory.mkdir(parents=True)
        lines = Path(shutil.copy(SHIPPED / "measured.jsonl", directory)).read_text().splitlines()
        (directory / "measured.jsonl").write_text("\n".join(line for line in lines if "vector" not in line))
        await tui.press("s", "enter")
        assert "quick: " in tui.text
        assert "baseline has not been run" in tui.errors[0]
        assert tui.screen.get_command_line() == "lab report --quick"
