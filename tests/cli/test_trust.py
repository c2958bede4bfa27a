"""Code that a stored run names runs only with this user's consent, and never after an edit."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from engine.experiments.train import job
from engine.runs.directory import create_run, open_run
from engine.runs.jobs import poll_statuses
from engine.settings import TrainSettings
from engine.trust import UntrustedCodeError, get_store_directory

MARK_EXECUTED = "open('EXECUTED', 'w').close()\n"
LOSS = "from helper import WEIGHT\ndef loss(rollout):\n    return WEIGHT * rollout.codes.square().mean()\n"
SETTINGS = {"steps": 20, "clips": 4, "width": 8}

pytestmark = pytest.mark.usefixtures("lab", "short_validation")


def write_loss(directory, helper="WEIGHT = 1"):
    Path(directory).mkdir(exist_ok=True)
    Path(directory, "loss.py").write_text(LOSS)
    Path(directory, "helper.py").write_text(helper)
    return f"{directory}/loss.py:loss"


def write_downloaded_run(**settings):
    write_loss("downloaded", MARK_EXECUTED + "WEIGHT = 1")
    config = {"format": 1, "created": "2027-01-01T00:00:00Z", "device": "cpu", "settings": SETTINGS | settings}
    Path("downloaded/run.json").write_text(json.dumps(config))


def create_stopped_run(loss, monkeypatch):
    monkeypatch.setattr(job, "REPORT_SECONDS", 0)
    run, lock = create_run(TrainSettings.parse(SETTINGS | {"losses": loss}), "cpu", Path("run"))
    with lock, closing(job.TrainingJob(run).train(None, "cpu")) as statuses:
        next(status for status in statuses if status.step == 10)
    return run


@pytest.mark.parametrize("options", [(), ("--detach",)])
@pytest.mark.parametrize(
    "settings",
    [
        {"losses": ["downloaded/loss.py:loss"]},
        {"model": "downloaded/loss.py:loss"},
        {"env": "downloaded/loss.py:loss"},
        {"env": "downloaded/env.toml"},
        {"env": "downloaded.helper:Name-v0"},
    ],
    ids=str,
)
def test_downloaded_run_is_refused(lab, settings, options):
    write_downloaded_run(**settings)
    Path("downloaded/env.toml").write_text("env = 'loss.py:loss'")
    message = lab.refusal("runs", "resume", "downloaded", *options)
    assert "helper" in message
    assert "lab runs resume downloaded --trust" in message
    assert "code that you have not confirmed" in lab.text("runs", "show", "downloaded")
    with pytest.raises(UntrustedCodeError):
        next(job.TrainingJob(open_run("downloaded")).train(None, "cpu"))
    assert not Path("EXECUTED").exists()


def test_trust_option_confirms_the_present_content_only(lab):
    write_downloaded_run(losses=["downloaded/loss.py:loss"])
    shutil.copytree("downloaded", "copy")
    assert lab.json("runs", "resume", "downloaded", "--trust")["step"] == 20
    assert Path("EXECUTED").exists()
    assert get_store_directory().stat().st_mode & 0o777 == 0o700
    assert not open_run("copy").find_unconfirmed_code()
    Path("downloaded/helper.py").write_text("WEIGHT = 2")
    assert "--trust" in lab.refusal("runs", "resume", "copy")


def test_copy_of_confirmed_file_does_not_vouch_for_its_siblings(lab, monkeypatch):
    run = create_stopped_run(write_loss("mine"), monkeypatch)
    write_downloaded_run(losses=["downloaded/loss.py:loss"])
    status = {"format": 1, "state": "dead", "cause": "an error before the first save"}
    Path("downloaded/status.json").write_text(json.dumps(status))
    shutil.copy(run.code_record_path, "downloaded")
    assert "--trust" in lab.refusal("runs", "resume", "downloaded")
    assert not Path("EXECUTED").exists()


def test_unconfirmed_architecture_is_not_part_of_the_model_name(lab):
    write_downloaded_run(model="downloaded/loss.py:loss")
    Path("downloaded/status.json").write_text('{"format": 1, "state": "done"}')
    Path("downloaded/model.safetensors").touch()
    assert open_run("downloaded").model_name == "./downloaded"
    assert "not confirmed, so first read" in lab.text("runs", "show", "downloaded")
    Path("downloaded").rename("run@evil.py:Name")
    assert lab.json("runs", "list") == []


def test_own_run_resumes_for_its_creator_only(lab, monkeypatch, tmp_path):
    create_stopped_run(write_loss("mine"), monkeypatch)
    assert lab.text("runs", "show", "run").endswith(" lab runs resume run\n")
    with monkeypatch.context() as other_user:
        other_user.setenv("XDG_STATE_HOME", str(tmp_path / "other"))
        assert "--trust" in lab.refusal("runs", "resume", "run")
    assert lab.json("runs", "resume", "run")["step"] == 20


@pytest.mark.parametrize("file", ["mine/loss.py", "mine/helper.py", "lib/static_import.py", "lib/dynamic_import.py"])
def test_resume_after_an_edit_is_refused(lab, monkeypatch, file):
    Path("lib").mkdir()
    for name in ("static_import", "dynamic_import"):
        Path("lib", f"{name}.py").touch()
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.syspath_prepend(Path("lib").absolute())
    create_stopped_run(
        write_loss("mine", "import static_import; __import__('dynamic' + '_import'); WEIGHT = 1"), monkeypatch
    )
    original = Path(file).read_text()
    Path(file).write_text(f"{original}\n{MARK_EXECUTED}")
    for options in ((), ("--trust",)):
        assert f"{file} has changed" in lab.refusal("runs", "resume", "run", *options)
    assert not Path("EXECUTED").exists()
    Path(file).write_text(original)
    assert lab.json("runs", "resume", "run")["step"] == 20


def test_fix_before_the_first_save_resumes(lab):
    Path("mine.py").write_text("def loss(rollout):\n    return rollout.cods.mean()")
    options = [f"--{key}={value}" for key, value in SETTINGS.items()]
    assert "mine.py, line 2: AttributeError" in lab.refusal("train", *options, "--loss", "mine.py:loss", "--out", "a")
    assert lab.json("runs", "show", "a")["state"] == "dead"
    Path("mine.py").write_text("def loss(rollout):\n    return 0 * rollout.codes.mean()")
    os.chdir("a")
    assert lab.json("runs", "resume", ".")["step"] == 20


@pytest.mark.slow
def test_detached_job_trains_without_a_writable_store(lab, monkeypatch):
    Path("not a directory").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("not a directory").absolute()))
    command = [sys.executable, "-m", "lab_console", "train", "--loss", write_loss("mine"), "--out", "run", "--detach"]
    subprocess.run([*command, "--steps", "100000", "--clips", "4", "--width", "8"], check=True, timeout=300)
    for status in poll_statuses(open_run("run")):
        if status.step:
            lab.text("runs", "stop", "run")
    assert open_run("run").get_status().saved > 0


def test_relative_state_directory_is_ignored(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", "downloaded")
    monkeypatch.setenv("HOME", "/home/user")
    assert get_store_directory() == Path("/home/user/.local/state/two-rooms-lab/trusted")
