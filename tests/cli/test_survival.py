"""Kills, interrupts and full disks do not change the results of trainings and sweeps."""

import errno
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from engine.experiments.train import job
from engine.runs.directory import claim_run, create_run, open_run
from engine.settings import TrainSettings

SMALL_SETTINGS = {"clips": 4, "width": 8, "horizon": 4, "ts_weight": 1, "inverse": 1}
FILE_SIZE_LIMIT = 20_000  # less than the state, and more than any other file of a run
# It saves at every report, so that a random kill often lands in a save. SIGUSR1 makes it limit its file sizes.
FREQUENT_SAVES_SCRIPT = """
import resource, signal
from engine.experiments.train import job, validation
from lab_console.cli.main import main
job.SAVE_SECONDS = job.REPORT_SECONDS = 0
validation.FRAME_COUNT = 100
signal.signal(signal.SIGUSR1, lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, (FILE_SIZE_LIMIT, FILE_SIZE_LIMIT)))
main()
""".replace("FILE_SIZE_LIMIT", str(FILE_SIZE_LIMIT))


@pytest.fixture(autouse=True)
def frequent_saves(lab, monkeypatch, short_validation):
    monkeypatch.setattr(job, "SAVE_SECONDS", 0)
    monkeypatch.setattr(job, "REPORT_SECONDS", 0)


def create_small_run(name, steps):
    run, lock = create_run(TrainSettings.parse(SMALL_SETTINGS | {"steps": steps}), "cpu", Path(name))
    lock.close()
    return run


def read_outputs(run):
    """The model's bytes, and the curves without their times."""
    return run.model_path.read_bytes(), [row | {"seconds": 0} for row in run.read_metrics()]


def train_reference(lab, steps):
    lab.text("runs", "resume", create_small_run("reference", steps).directory)
    return read_outputs(open_run("reference"))


def wait_until(condition, process=None):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        assert process is None or process.poll() is None, process.communicate()
        time.sleep(0.005)


@contextmanager
def start_command(*arguments, program=("-c", FREQUENT_SAVES_SCRIPT)):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *program, *arguments], **pipes, start_new_session=True) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def resume_until_saved(run):
    initial_step = run.get_status().saved
    with start_command("runs", "resume", str(run.directory)) as process:
        wait_until(lambda: run.get_status().saved > initial_step, process)
        yield process


def test_stop_and_resume_is_bit_exact(lab):
    run = create_small_run("run", 50)
    with claim_run(run), closing(job.TrainingJob(run).train(None, "cpu")) as statuses:
        next(status for status in statuses if status.step == 20)
    assert (run.get_status().state, run.get_status().saved) == ("stopped", 20)
    with claim_run(run):
        for status in job.TrainingJob(run).train(None, "cpu"):
            if status.step == 40:
                run.stop_request_path.touch()
    assert (run.get_status().state, run.get_status().saved) == ("stopped", 40)
    lab.text("runs", "resume", "run")
    assert read_outputs(run) == train_reference(lab, 50)


def test_full_disk_at_any_write_loses_no_saved_step(lab, monkeypatch):
    expected = train_reference(lab, 20)
    for write_limit in itertools.count():
        run = create_small_run(f"run-{write_limit}", 20)
        writes = itertools.count()

        def fsync(descriptor, writes=writes, write_limit=write_limit):
            if next(writes) >= write_limit:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            process = lab("runs", "resume", run.directory)
        if process.returncode == 0:
            break
        assert (process.returncode, run.get_status().state) == (2, "dead")
        assert "No space left on device. Mend that, then: lab runs resume" in process.stderr
        lab.text("runs", "resume", run.directory)
        assert read_outputs(run) == expected
    assert write_limit > 6


@pytest.mark.parametrize(("kills", "steps"), [(1, 200), pytest.param(50, 3000, marks=pytest.mark.slow)])
def test_training_survives_kills_and_interrupts(lab, kills, steps):
    run = create_small_run("run", steps)
    rng = random.Random(0)
    for _ in range(kills):
        with resume_until_saved(run) as process:
            time.sleep(rng.uniform(0, 0.1))
            saved = run.get_status().saved
        assert run.get_status().state == "dead"
        assert run.get_status().saved >= saved

    with resume_until_saved(run) as process:
        process.send_signal(signal.SIGUSR1)
        assert process.wait(300) == 2
        assert "state.safetensors: File too large" in process.stderr.read()

    with resume_until_saved(run) as process:
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(300) == 130
        assert "Traceback" not in process.stderr.read()
    assert (run.get_status().state, run.get_status().saved) == ("stopped", run.get_status().step)

    lab.text("runs", "resume", "run")
    assert read_outputs(run) == train_reference(lab, steps)
    assert not list(run.directory.glob(".*"))


@pytest.mark.slow
def test_one_of_racing_commands_wins(lab):
    command = [sys.executable, "-m", "lab_console", "train", "--steps", "100000", "--out", "run", "--detach", "--json"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) for _ in range(3)]
    records = [json.loads(text) for process in processes if (text := process.communicate()[0])]
    try:
        assert sorted(process.returncode for process in processes) == [0, 2, 2]
        assert records[0]["state"] == "running"
        wait_until(lambda: open_run("run").get_status().step)
        stopped = lab.json("runs", "stop", "run")
        assert (stopped["state"], stopped["pid"]) == ("stopped", records[0]["pid"])
        assert stopped["saved"] == stopped["step"] > 0
    finally:
        if open_run("run").get_status().state == "running":
            os.kill(records[0]["pid"], signal.SIGKILL)


def stat_finished_tasks():
    return {path: path.stat().st_mtime_ns for path in Path("interrupted/cells").glob("[!.]*")}


@pytest.mark.parametrize(
    ("signals", "models"),
    [
        ([signal.SIGKILL], 'models = "spatial"'),
        pytest.param(
            [signal.SIGKILL] * 25 + [signal.SIGINT, signal.SIGTERM],
            "[train]\nsteps = 20\nclips = 4\nwidth = 8\nseed = [0, 1, 2, 3]",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["twice", "fifty times"],
)
@pytest.mark.slow
def test_sweep_survives_kills(lab, signals, models):
    seeds = list(range(10 + len(signals) * 2))
    Path("grid.toml").write_text(f"{models}\n[eval]\ndoors = 0.5\nplanner = 'greedy'\ntrips = 1\nseed = {seeds}")
    command = ("sweep", "grid.toml", "--workers", "1", "--threads", "1", "--out")
    rng = random.Random(0)
    finished = {}
    for signal_number in signals:
        with start_command(*command, "interrupted", program=("-m", "lab_console")) as process:
            for target in ("worker", "sweep"):
                wait_until(lambda finished=finished: len(stat_finished_tasks()) > len(finished), process)
                time.sleep(rng.uniform(0, 0.05))
                finished = stat_finished_tasks()
                (worker,) = psutil.Process(process.pid).children()
                if target == "worker":
                    worker.kill()
                else:
                    os.killpg(process.pid, signal_number)
            assert process.wait(300) in (130, -signal.SIGKILL)
            assert "Traceback" not in process.stderr.read()
        with suppress(psutil.NoSuchProcess):  # no worker outlives its sweep
            wait_until(lambda worker=worker: worker.status() == psutil.STATUS_ZOMBIE)
        assert finished.items() <= stat_finished_tasks().items()

    resumed, reference = (lab.json(*command, directory) for directory in ("interrupted", "reference"))
    assert finished.items() <= stat_finished_tasks().items()
    assert resumed["skipped"] >= len(finished)
    assert resumed["rows"] == reference["rows"]
    assert Path("interrupted/table.csv").read_bytes() == Path("reference/table.csv").read_bytes()
