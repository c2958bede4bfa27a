"""Files that the release wrote open with all their content."""

import json
from pathlib import Path

import numpy as np
import pytest

from engine import Agent
from engine.devices import untuned


def test_finished_run_opens(run_json, pinned):
    record = run_json("runs show finished-run")
    keys = ("state", "step", "saved", "steps", "settings", "losses", "health", "checkpoint", "created")
    pinned.assert_matches("finished run", {key: record[key] for key in keys})
    result = run_json("eval finished-run --doors 0.5 --trips 1 --planner greedy")
    pinned.assert_matches("finished run's model", {key: result[key] for key in ("digest", "trained_doors")})


def test_stopped_run_resumes(run_json, pinned):
    first_line = Path("stopped-run/metrics.jsonl").read_text().splitlines()[0]
    with untuned():
        record = run_json("runs resume stopped-run")
    assert record["step"] == 30
    assert json.loads(Path("stopped-run/metrics.jsonl").read_text().splitlines()[0]) == json.loads(first_line)
    pinned.assert_matches("resumed losses", record["losses"], tolerance=2e-3)


@pytest.mark.usefixtures("run_json")
def test_checkpoint_of_recordings_gives_same_actions(pinned):
    frames = np.load("recordings.npz")["frames"]
    with untuned():
        agent = Agent.load("recorded.safetensors", device="cpu", measure="code", planner="greedy")
        agent.reset(frames[0, -1])
        steps = [{"action": agent.act(frame).tolist(), "surprise": agent.surprise} for frame in frames[0, :5]]
    pinned.assert_matches("actions from recordings", steps, tolerance=1e-3)


def test_adapted_checkpoint_opens(run_json, pinned):
    result = run_json("eval adapted.safetensors --doors 0.5,0.8 --trips 1")
    familiarity = [row["familiarity"] for row in result["by_room"]]
    actual = {key: result[key] for key in ("digest", "trained_doors", "reached")} | {"familiarity": familiarity}
    pinned.assert_matches("adapted checkpoint", actual)


def test_result_of_room_file_pairs_with_new_evaluation(run_json, pinned):
    pinned.assert_matches("stored results", run_json("compare corner-result.json corner-result.json"))
    assert run_json("compare spatial corner-result.json").keys() >= pinned.values["stored results"].keys()


def test_sweep_results_open(run_json, pinned):
    for path in sorted(Path("sweep/cells").glob("*.json")):
        comparison = run_json(f"compare {path} {path}")
        pinned.assert_matches(f"sweep result {path.stem}", comparison)
    (checkpoint_path,) = Path("sweep/cells").glob("*.safetensors")
    result = run_json(f"eval {checkpoint_path} --doors 0.5 --trips 1 --planner greedy")
    pinned.assert_matches("sweep checkpoint", result["digest"])


@pytest.mark.slow
def test_sweep_reruns_in_place_and_keeps_stored_results(run_json):
    stored_rows = json.loads(Path("sweep/table.json").read_text())["rows"]
    stored_files = {path: path.read_bytes() for path in Path("sweep/cells").iterdir()}
    output = run_json("sweep sweep.toml --out sweep --workers 1")
    assert (output["cells"], output["failed"]) == (3, 0)
    assert {path: path.read_bytes() for path in stored_files} == stored_files
    for row, stored_row in zip(output["rows"], stored_rows, strict=True):
        del stored_row["checkpoints"]  # named by task key, which depends on the engine's version
        assert {key: row[key] for key in stored_row} == stored_row
