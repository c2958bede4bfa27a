"""`lab adapt` in the built-in rooms: its files, its errors, and resuming after interruptions."""

import errno
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from engine.card import find_checkpoint, read_metadata
from engine.experiments.adapt import Adaptation, finetuning, job, replay
from engine.experiments.train import validation
from engine.models.checkpoint import load_checkpoint
from engine.settings import AdaptSettings
from engine.world.room import standard_room

SHORT_SETTINGS = [
    (finetuning, "ANNEALING_UPDATES", 5),
    (finetuning, "UPDATES_PER_PHASE", 3),
    (replay, "MAX_REPLAY_BYTES", 8 << 20),
    (job, "SAVE_SECONDS", 0),
    (validation, "FRAME_COUNT", 2000),
]
SHORT_MAIN = "\n".join(
    [
        *(f"import {module.__name__}; {module.__name__}.{name} = {value}" for module, name, value in SHORT_SETTINGS),
        "from lab_console.cli.main import main; main()",
    ]
)
COMMAND = ("adapt", "vector", "--door", "0.8", "--device", "cpu", "--steps")


def list_file_names(directory="."):
    return sorted(path.name for path in Path(directory).iterdir())


@pytest.fixture(autouse=True)
def short_settings(monkeypatch):
    for module, name, value in SHORT_SETTINGS:
        monkeypatch.setattr(module, name, value)


def test_each_adaptation_writes_a_new_checkpoint(lab):
    original_bytes = find_checkpoint("vector").read_bytes()
    text = lab.text(*COMMAND, 20, "--replay-size", 400)
    result = lab.json(*COMMAND, 20, "--replay-size", 400)
    assert "replay of 384 stored steps" in text  # two batches of 32 sequences of 6 steps
    assert result["replay_transitions"] == read_metadata(Path(result["checkpoint"])).adapted[0]["replay_transitions"]
    assert result["replay_transitions"] == 384
    assert "Saved runs/vector-door-0.8.safetensors" in text
    assert f"{result['before']['new']['right']} of 37" in text
    assert list_file_names("runs") == ["vector-door-0.8-2.safetensors", "vector-door-0.8.safetensors"]
    assert find_checkpoint("vector").read_bytes() == original_bytes
    (crossings,) = lab.json("diagnose", result["checkpoint"], "--doors", "0.8")["crossings"]
    assert crossings["all"]["right"] == result["after"]["new"]["right"]
    assert crossings["familiarity"] == "trained"

    lab.text("adapt", result["checkpoint"], "--door", "0.2", "--steps", 10, "--out", "my [é]/twice.safetensors")
    metadata = read_metadata(Path("my [é]/twice.safetensors"))
    assert metadata.doors == (0.2, 0.5, 0.8)
    assert len(metadata.adapted) == 2


def test_spatial_model_adapted_to_room_file_still_plans(lab):
    result = lab.json("adapt", "--room", "zigzag", "--steps", 30)
    assert result["failure"] is None
    rooms = lab.json("eval", result["checkpoint"], "--room", "zigzag", "--room", "trap", "--trips", 2)["by_room"]
    assert [(room["reached"], room["familiarity"]) for room in rooms] == [(2, "adapted"), (2, "unseen")]
    assert lab.json("plan", result["checkpoint"], "--room", "zigzag")["familiarity"] == "adapted"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "--door or --room"),
        (["--door", "nan"], "door"),
        (["--door", 0.8, "--env", "pendulum"], "cannot be given with --env"),
        (["--door", 0.8, "--data", "episodes.npz"], "without --data"),
        (["--door", 0.8, "--steps", 0], "steps"),
        (["--door", 0.8, "--steps", 10**9], "20000"),
        (["--door", 0.8, "--wander", "wild"], "curious"),
        (["--door", 0.8, "--ablate", "luck"], "stitching"),
        (["--door", 0.8, "--wander", "plain", "--ablate", "stitching"], "needs wander=curious"),
        (["--door", 0.8, "--no-replay", "--replay-size", 600], "no effect"),
        (["simulator", "--door", 0.8], "nothing to learn"),
        (["--door", 0.8, "--out", find_checkpoint("spatial")], "exists already"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(lab, arguments, cause):
    assert cause in lab.refusal("adapt", *arguments)
    assert list_file_names() == []


@pytest.mark.slow
def test_second_command_avoids_output_in_progress(lab):
    adaptation = Adaptation(load_checkpoint("vector"), standard_room(0.8), AdaptSettings(steps=20))
    output_path = job.get_default_output_path(adaptation)
    with closing(job.run_adaptation_job(adaptation, output_path)) as phases:
        next(phases)
        assert "another command is writing" in lab.refusal(*COMMAND, 20, "--out", output_path)
        assert lab.json(*COMMAND, 20)["checkpoint"] == "runs/vector-door-0.8-2.safetensors"
    assert lab.json(*COMMAND, 10)["checkpoint"] == "runs/vector-door-0.8-3.safetensors"
    assert lab.json(*COMMAND, 20)["checkpoint"] == str(output_path)


@pytest.mark.parametrize(("kill_count", "step_count"), [(1, 200), pytest.param(50, 6000, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_resumes_exactly_after_kills_interrupt_and_full_disk(lab, monkeypatch, kill_count, step_count):
    def get_save_times():
        return [path.stat().st_mtime_ns for path in Path().glob(".*/*.state")]

    def raise_disk_full(file_descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    command = [*COMMAND, str(step_count), "--out"]
    rng = random.Random(0)
    for signal_number in [signal.SIGKILL] * kill_count + [signal.SIGINT]:
        previous_save_times = get_save_times()
        deadline = time.monotonic() + 300
        arguments = [sys.executable, "-c", SHORT_MAIN, *command, "resumed"]
        with subprocess.Popen(arguments, stderr=subprocess.PIPE) as process:
            while get_save_times() == previous_save_times:
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 0.1))
            process.send_signal(signal_number)
            assert b"Traceback" not in process.stderr.read()
    assert process.returncode == 130
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        assert "No space left" in lab.refusal(*command, "resumed")

    update_steps = []
    run_updates = finetuning.FineTuner.run_updates

    def record_updates(fine_tuner, *arguments):
        update_steps.append(fine_tuner.trajectory.step_count)
        run_updates(fine_tuner, *arguments)

    monkeypatch.setattr(finetuning.FineTuner, "run_updates", record_updates)
    result = lab.json(*command, "resumed")
    assert update_steps[0] > 10 * (kill_count + 1)
    assert result["scores"] == lab.json(*command, "uninterrupted")["scores"]
    assert Path("resumed").read_bytes() == Path("uninterrupted").read_bytes()
    assert list_file_names() == ["resumed", "uninterrupted"]
