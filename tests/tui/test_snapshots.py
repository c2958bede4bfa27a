import json
from datetime import UTC, datetime
from pathlib import Path

import pytest

from engine.card import RUN_FILE, ValidationMetrics
from engine.runs.directory import Run, RunConfig, RunStatus
from engine.settings import TrainSettings
from lab_console.tui.widgets.modals import SelectModal


def write_run(name, day, scale, **status):
    """A run of 200 steps whose losses are closed forms. Time-similarity starts after step 120."""
    settings = TrainSettings.parse({"steps": 200, "seed": day})
    run = Run(
        Path("runs", name), RunConfig(created=datetime(2027, 1, day, tzinfo=UTC), settings=settings, device="cpu")
    )
    run.directory.mkdir(parents=True)
    (run.directory / RUN_FILE).write_text(run.config.model_dump_json())
    rows = []
    for step in range(10, status["step"] + 1, 10):
        terms = {"prediction": scale / (step + 7), "spread": max(1 - step / 73, 0)}
        if step > 120:
            terms["time_similarity"] = 41 * scale / step
        losses = {"total": sum(terms.values()), **terms}
        rows.append({"step": step, "seconds": step * (step + 311) / 10_000 * scale, **losses})
    run.metrics_path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    run.write_status(RunStatus(seconds=rows[-1]["seconds"], losses=losses, host="node", saved=status["step"], **status))


async def test_runs_snapshots(open_lab, snapshots):
    health = ValidationMetrics(verdict="undertrained", failure="undertrained: raise --steps", spread=0.9)
    write_run("spatial-2", 2, 1.3, step=200, state="failed", cause=health.failure, health=health, device="cpu")
    write_run("spatial-with-a-long-name-1", 1, 2.9, step=150, state="stopped", device="cuda:0", gpu_memory_bytes=2**30)
    async with open_lab((80, 24), tab="runs") as tui:
        await tui.wait_until("new terms")
        await snapshots.check(tui, "runs")
        await tui.press("space", "down")
        await tui.wait_until("⠒⠒ spatial-2")
        await snapshots.check(tui, "runs-overlay")


async def test_modal_snapshots(open_lab, snapshots):
    async with open_lab((80, 24), tab="runs") as tui:
        await tui.wait_until("No runs here yet")
        for name, keys in {"train-form": "n", "help": "?", "glossary": "?g", "palette": ":loss"}.items():
            await tui.press(*keys)
            await snapshots.check(tui, name)
            await tui.press("escape")
        options = {"spatial": "a description " * 6, "runs/vector-door-0.8.safetensors": "a checkpoint", "other…": "λ"}
        await tui.app.push_screen(SelectModal("Model", options))
        await snapshots.check(tui, "picker")


async def test_planner_and_adapt_snapshots(open_lab, snapshots):
    async with open_lab((80, 24), tab="planner") as tui:
        await tui.press("r")  # after one round, the verdict cannot depend on rounding
        await snapshots.check(tui, "planner", volatile="Canvas, #search")
        await tui.press("3")
        await tui.wait_until("The map shows")
        await snapshots.check(tui, "adapt", volatile="Canvas, #progress")


@pytest.mark.slow
async def test_env_planner_and_adapt_snapshots(open_lab, snapshots):
    async with open_lab((80, 24), model="vector", env="TwoRooms-v0", tab="planner") as tui:
        await tui.wait_until("of 15")
        await tui.press("r")
        await snapshots.check(tui, "env-planner", volatile="Canvas, #search")
        await tui.press("3")
        await tui.wait_until("Space sets it off")
        await snapshots.check(tui, "env-adapt", volatile="Canvas, #progress")
