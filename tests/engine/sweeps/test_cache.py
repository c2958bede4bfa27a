"""A stored result is reused only if its code, its inputs and its device type are the same."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from engine.sources import ENGINE_DIRECTORY
from engine.sweeps import fingerprints
from engine.sweeps.cluster_settings import ClusterSettings
from engine.sweeps.executor import run_tasks
from engine.sweeps.model_tasks import TaskInputs
from engine.sweeps.store import TaskStore
from engine.sweeps.task import FileInput, SweepTask

ONE_WORKER = ClusterSettings(workers=1, threads=1, device="cpu")
PLUGINS = {
    "sibling": "def get_value():\n    from package.sibling import VALUE\n    return VALUE",
    "static": "from static_module import VALUE\ndef get_value(): return VALUE",
    "dynamic": "def get_value(): return __import__('dynamic' + '_module').VALUE",
    "data": "def get_value(): return open({directory!r} + '/lib/data').read()[-1]",
    "constant": "def get_value(): return 1",
}
DEPENDENCIES = ("package/sibling.py", "lib/static_module.py", "lib/dynamic_module.py", "lib/data")


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in DEPENDENCIES:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("VALUE = 1")
    for name, source in PLUGINS.items():
        Path(f"{name}.py").write_text(source.format(directory=str(tmp_path)))
    monkeypatch.syspath_prepend(tmp_path / "lib")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "lib"), prepend=":")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")


def make_plugin_task(name):
    inputs = TaskInputs()
    return inputs.make_task("sample_tasks:call_plugin", {"name": inputs.add_plugin(f"{name}.py:get_value")}, ".json")


def run_all(tasks):
    results = {result.task.key: result for result in run_tasks(tasks, Path("sweep"), ONE_WORKER)}
    return [
        (results[task.key].skipped, results[task.key].error or results[task.key].path.read_text()) for task in tasks
    ]


@pytest.mark.usefixtures("project")
def test_edit_of_any_dependency_reruns_its_tasks():
    def run_project():
        tasks = {name: make_plugin_task(name) for name in reversed(PLUGINS)}
        dependent = SweepTask("sample_tasks:echo_text", {"text": ""}, {"in.txt": tasks["dynamic"]})
        return run_all([*tasks.values(), dependent])

    assert run_project() == [(False, "1")] * 6
    assert run_project() == [(True, "1")] * 6
    for name in DEPENDENCIES:
        Path(name).write_text("VALUE = 2")
    assert run_project() == [(True, "1"), *[(False, "2")] * 5]


@pytest.mark.usefixtures("project")
def test_worker_refuses_other_code_or_inputs(monkeypatch):
    edited_module = make_plugin_task("static")
    edited_sibling = make_plugin_task("sibling")
    edited_file = SweepTask("sample_tasks:echo_text", {"text": ""}, {"in.txt": FileInput.from_path(Path("lib/data"))})
    other_library = SweepTask("sample_tasks:echo_text", {"text": ""})
    vars(other_library)["library_versions"] = {"numpy": "0.1"}
    for name in DEPENDENCIES:
        Path(name).write_text("VALUE = 2")
    outputs = [output for _, output in run_all([edited_module, edited_sibling, edited_file, other_library])]
    assert "the module static_module, which static.py:get_value imports" in outputs[0]
    assert outputs[1] == "1"  # it travels as it was when it was hashed
    assert "lib/data has changed" in outputs[2]
    assert "but the sweep has numpy 0.1" in outputs[3]
    monkeypatch.setattr("engine.sweeps.executor.get_engine_hash", lambda: "other")
    assert "source differs" in run_all([make_plugin_task("constant")])[0][1]


@pytest.mark.usefixtures("project")
def test_equal_plugins_keep_their_own_siblings():
    Path("other/package").mkdir(parents=True)
    shutil.copy("sibling.py", "other")
    Path("other/package/sibling.py").write_text("VALUE = 2")
    inputs = TaskInputs()
    names = [inputs.add_plugin(f"{path}.py:get_value") for path in ("sibling", "other/sibling")]
    assert [inputs.inputs[str(Path(name).parent / "package/sibling.py")] for name in names] == [
        b"VALUE = 1",
        b"VALUE = 2",
    ]


def test_key_follows_the_engine_source(tmp_path):
    def compute_key():
        script = "from engine.sweeps.task import SweepTask; print(SweepTask('module:function').key)"
        return subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).strip()

    shutil.copytree(ENGINE_DIRECTORY, tmp_path / "engine")
    assert compute_key() == SweepTask("module:function").key
    with (tmp_path / "engine" / "planning" / "sampling.py").open("a") as file:
        file.write("\n")
    assert compute_key() != SweepTask("module:function").key


def test_path_follows_library_versions_and_device_type(tmp_path, monkeypatch):
    task = SweepTask("module:function")
    paths = {TaskStore(tmp_path, device_type).get_path(task) for device_type in ("cpu", "cuda")}
    monkeypatch.setattr(fingerprints, "_find_version", lambda name: "0.1")
    paths.add(TaskStore(tmp_path, "cpu").get_path(replace(task)))
    assert len(paths) == 3


def test_fingerprint_follows_content_and_not_location(tmp_path):
    for name in ("first", "second"):
        (tmp_path / name / "inner").mkdir(parents=True)
        (tmp_path / name / "inner" / "file").write_text("same")
    expected = fingerprints.fingerprint_path(tmp_path / "first")
    assert fingerprints.has_fingerprint(tmp_path / "second", expected)
    (tmp_path / "second" / "inner" / "file").write_text("edit")
    (tmp_path / "first" / "inner" / "file").rename(tmp_path / "first" / "file")
    assert not any(fingerprints.has_fingerprint(tmp_path / name, expected) for name in ("first", "second"))


def test_huge_file_is_not_read_and_an_edit_with_restored_mtime_shows(tmp_path, monkeypatch):
    path = tmp_path / "sparse"
    with path.open("wb") as file:
        file.truncate(50 * 10**9)
    monkeypatch.setattr(fingerprints, "hash_file", pytest.fail)
    status = path.stat()
    expected = fingerprints.fingerprint_path(path)
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # until the file system's clock has ticked
        with path.open("r+b") as file:
            file.write(b"x")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not fingerprints.has_fingerprint(path, expected)
