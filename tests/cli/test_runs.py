import csv
import json
import os
import shutil
import struct
from contextlib import closing
from pathlib import Path

import pytest
from tensorboardX.proto.event_pb2 import Event

from engine.data.readers import open_dataset
from engine.experiments.train.job import TrainingJob
from engine.runs.directory import RunStatus, create_run, open_run
from engine.runs.lock import lock_directory
from engine.settings import TrainSettings

SMALL_RUN = ("--steps", 20, "--clips", 4, "--width", 8)
FORMAT_1_RUN = Path(__file__).parents[1] / "fixtures" / "run-1"

pytestmark = pytest.mark.usefixtures("short_validation")


@pytest.fixture
def stopped_run(lab):
    return shutil.copytree(FORMAT_1_RUN, Path("runs/[red]old é"))


def test_no_run_is_overwritten(lab):
    directory = Path(lab.json("train", *SMALL_RUN)["run"])
    contents = {path: path.read_bytes() for path in directory.iterdir()}
    Path("grid.toml").write_text("models = 'spatial'")
    assert "already holds a run" in lab.refusal("train", *SMALL_RUN, "--out", directory)
    assert "not empty" in lab.refusal("train", *SMALL_RUN, "--out", "runs")
    assert "training run" in lab.refusal("sweep", "grid.toml", "--out", directory)
    assert lab.json("train", *SMALL_RUN, "--seed", 1)["run"] == "runs/spatial-2"
    assert {path: path.read_bytes() for path in directory.iterdir()} == contents


def test_equally_named_losses_are_logged_separately(lab):
    names = {"a.py:loss": 1, "b.py:loss": 2, "other/b.py:loss": 3, "c.py:step": 4, "d.py:spread": 5, "e.py:mine": 6}
    Path("other").mkdir()
    for name, value in names.items():
        file, _, function = name.partition(":")
        Path(file).write_text(f"def {function}(rollout):\n    return 0 * rollout.codes.mean() + {value}")
    record = lab.json("train", *SMALL_RUN, *(f"--loss={name}" for name in names))
    labels = [
        "a.py:loss",
        f"{Path.cwd()}/b.py:loss",
        f"{Path.cwd()}/other/b.py:loss",
        "c.py:step",
        "d.py:spread",
        "mine",
    ]
    row = open_run(record["run"]).read_metrics()[-1]
    assert [row[label] for label in labels] == [1, 2, 3, 4, 5, 6]
    assert row["step"] == 20
    assert row["spread"] <= 1


def test_out_of_memory_is_one_line(lab):
    Path("huge.py").write_text("import torch\ndef loss(rollout):\n    return torch.empty(2**60, dtype=torch.uint8)")
    assert "out of memory" in lab.refusal("train", *SMALL_RUN, "--loss", "huge.py:loss", "--out", "run")
    assert "--clips" in lab.json("runs", "show", "run")["cause"]


@pytest.mark.skipif(os.getuid() == 0, reason="root writes anywhere")
def test_read_only_run_is_shown_and_not_written(lab, stopped_run):
    stopped_run.chmod(0o555)
    assert lab.json("runs", "show", stopped_run)["state"] == "stopped"
    for command in (("runs", "resume"), ("runs", "export")):
        assert "Permission denied" in lab.refusal(*command, stopped_run)
    assert "Permission denied" in lab.refusal("train", "--out", stopped_run / "new")


def test_lock_determines_whether_job_is_alive(lab, stopped_run):
    open_run(stopped_run).write_status(RunStatus(state="running", step=10, pid=os.getpid()))
    assert "[red]old é  dead" in lab.text("runs", "list")
    assert "not running" in lab.refusal("runs", "stop", stopped_run)
    with lock_directory(stopped_run):
        assert lab.json("runs", "show", stopped_run)["state"] == "running"
        assert "another command is writing" in lab.refusal("runs", "resume", stopped_run)


def test_symbolic_link_in_a_run_is_not_written_through(lab, stopped_run):
    Path("notes.txt").write_text("mine")
    (stopped_run / "log.txt").symlink_to(Path("notes.txt").absolute())
    assert "log.txt" in lab.refusal("runs", "resume", stopped_run, "--detach")
    assert Path("notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("text", "cause"), [('{"format": 99}', "upgrade"), ('{"form', "cut off"), ("[]", "is not a run")]
)
def test_unreadable_run_hides_no_other(lab, stopped_run, text, cause):
    Path("runs/damaged").mkdir()
    Path("runs/damaged/run.json").write_text(text)
    assert cause in lab.refusal("runs", "show", "damaged")
    listing = lab("runs", "list", "--json")
    assert cause in listing.stderr
    assert [record["run"] for record in json.loads(listing.stdout)] == [str(stopped_run)]


def read_events(path):
    data = Path(path).read_bytes()
    while data:  # a TFRecord is a length, its checksum, the message, and its checksum
        (length,) = struct.unpack_from("<Q", data)
        yield Event.FromString(data[12 : 12 + length])
        data = data[16 + length :]


def test_export_holds_the_curves_and_no_formula(lab, stopped_run):
    rows = [{"step": 10, "seconds": 1.5, "=HYPERLINK(1)": -0.25}, {"step": 20, "seconds": 3, "=HYPERLINK(1)": 0.5}]
    (stopped_run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 3')
    paths = lab.json("runs", "export", stopped_run, "--out", "curves")
    table = list(csv.reader(Path(paths["csv"]).read_text().splitlines()))
    assert table == [["step", "seconds", "'=HYPERLINK(1)"], ["10", "1.5", "-0.25"], ["20", "3", "0.5"]]
    _, *events = read_events(paths["tensorboard"])
    assert "tfevents" in paths["tensorboard"]
    assert [(event.step, event.summary.value[0].simple_value) for event in events] == [(10, -0.25), (20, 0.5)]
    assert "exists already" in lab.refusal("runs", "export", stopped_run, "--out", paths["csv"])


def test_export_replaces_only_its_own_file(lab, stopped_run):
    assert lab.json("runs", "export", stopped_run) == lab.json("runs", "export", stopped_run)
    (stopped_run / "metrics.csv").write_text("mine")
    assert "exists already" in lab.refusal("runs", "export", stopped_run)


def test_run_of_format_1_resumes(lab, stopped_run):
    (stopped_run / ".download.part").touch()
    assert lab.json("runs", "resume", stopped_run)["step"] == 40
    assert open_run(stopped_run).read_metrics()[:2] == open_run(FORMAT_1_RUN).read_metrics()
    assert (stopped_run / ".download.part").exists()


def test_run_stopped_during_collection_resumes(lab):
    pytest.importorskip("pygame")
    values = {"model": "vector", "env": "pendulum", "episodes": 20, "episode_steps": 20, "steps": 10, "width": 8}
    run, lock = create_run(TrainSettings.parse(values), "cpu", Path("run"))
    run.stop_request_path.touch()
    with lock, closing(TrainingJob(run).train(None, "cpu")) as statuses:
        *_, status = statuses
    assert (status.state, status.collected) == ("stopped", (0, 20))
    record = lab.json("runs", "resume", "run")
    assert (record["step"], record["collected"]) == (10, None)
    assert len(open_dataset(run.data_directory).episode_lengths) == 20


def test_resume_after_a_room_edit_is_refused(lab):
    Path("room.toml").write_text("walls = [[0.45, 0, 0.5, 0.1]]")
    _, lock = create_run(TrainSettings.parse({"room": "room.toml"}), "cpu", Path("run"))
    lock.close()
    Path("room.toml").write_text("walls = [[0.45, 0, 0.5, 0.2]]")
    assert "room.toml has changed" in lab.refusal("runs", "resume", "run")
