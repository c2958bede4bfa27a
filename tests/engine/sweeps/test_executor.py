import errno
import os

import psutil
import pytest

from engine.errors import InputError
from engine.runs.lock import lock_directory
from engine.sweeps.cluster_settings import ClusterSettings
from engine.sweeps.executor import run_tasks
from engine.sweeps.task import FileInput, SweepTask, sort_topologically

ONE_WORKER = ClusterSettings(workers=1, threads=1, device="cpu")


def make_echo_task(text, inputs=None, **arguments):
    return SweepTask("sample_tasks:echo_text", {"text": text, **arguments}, inputs or {})


def collect_outputs(tasks, directory):
    results = run_tasks(tasks, directory, ONE_WORKER)
    outputs = {result.task.key: result.error or result.path.read_text() for result in results}
    return [outputs[task.key] for task in tasks]


def test_dependencies_come_first_and_once():
    tasks = sort_topologically([make_echo_task(text, {"in.txt": make_echo_task("base")}) for text in "aba"])
    assert [task.arguments["text"] for task in tasks] == ["base", "a", "b"]


def test_failure_reaches_dependents_only_and_finished_tasks_are_skipped(tmp_path):
    log_path = tmp_path / "log"
    directory = tmp_path / "sweep é"
    (tmp_path / "note").write_text("!")
    base = make_echo_task("base", log_path=str(log_path))
    failing = SweepTask("sample_tasks:raise_error")
    tasks = [
        make_echo_task("c", {"in.txt": failing}),
        make_echo_task("a", {"in.txt": base}),
        make_echo_task("b", {"in.txt": base, "z/z.txt": FileInput.from_path(tmp_path / "note")}),
    ]
    assert collect_outputs(tasks, directory) == ["ZeroDivisionError: no luck", "abase", "bbase!"]
    rerun_keys = [result.task.key for result in run_tasks(tasks, directory, ONE_WORKER) if not result.skipped]
    assert rerun_keys == [failing.key, tasks[0].key]
    assert len(log_path.read_text().splitlines()) == 1


def test_killed_worker_is_replaced_and_no_dependency_is_repeated(tmp_path):
    base = make_echo_task("a", log_path=str(tmp_path / "log"))
    killer = SweepTask("sample_tasks:kill_worker", {"marker_path": str(tmp_path / "marker")}, {"in.txt": base})
    assert collect_outputs([killer, make_echo_task("b", {"in.txt": base})], tmp_path / "sweep") == ["survived", "ba"]
    assert len((tmp_path / "log").read_text().splitlines()) == 1


@pytest.mark.slow
def test_task_that_always_kills_its_worker_fails_alone(tmp_path):
    tasks = [make_echo_task("a"), SweepTask("sample_tasks:kill_worker"), make_echo_task("b"), make_echo_task("c")]
    outputs = collect_outputs(tasks, tmp_path)
    assert "killed its worker" in outputs.pop(1)
    assert outputs == ["a", "b", "c"]


def test_closing_ends_workers_and_keeps_results(tmp_path):
    log_path = tmp_path / "log"
    tasks = [make_echo_task("quick", log_path=str(log_path)), make_echo_task("endless", seconds=600)]
    results = run_tasks(tasks, tmp_path, ONE_WORKER)
    first_result = next(results)
    results.close()
    assert first_result.path.read_text() == "quick"
    assert not psutil.pid_exists(int(log_path.read_text().split()[1]))
    assert {path.name for path in tmp_path.iterdir()} == {"log", "cells", "lock", "workers.log"}
    lock_directory(tmp_path).close()


def test_full_disk_loses_no_finished_task(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    tasks = [make_echo_task("a"), make_echo_task("b")]
    results = run_tasks(tasks, tmp_path, ONE_WORKER)
    next(results)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr(os, "fsync", raise_disk_full)
        next(results)
    rerun = [(result.skipped, result.path.read_text()) for result in run_tasks(tasks, tmp_path, ONE_WORKER)]
    assert rerun == [(True, "a"), (False, "b")]


def test_user_files_are_left_alone(tmp_path):
    paths = [tmp_path / name for name in ("scratch/notes", "cells/a.json", "cells/.a.part", "lock")]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    assert collect_outputs([make_echo_task("a")], tmp_path) == ["a"]
    assert {path.read_text() for path in paths} == {"mine"}


def test_second_command_is_refused(tmp_path):
    with lock_directory(tmp_path), pytest.raises(InputError, match="another command is writing"):
        next(run_tasks([make_echo_task("a")], tmp_path, ONE_WORKER))


def test_workers_that_cannot_start_are_reported(tmp_path, monkeypatch):
    (tmp_path / "distributed.py").write_text("raise ImportError('a broken install')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with pytest.raises(InputError, match="workers cannot start"):
        collect_outputs([make_echo_task("a")], tmp_path / "sweep")
    assert "a broken install" in (tmp_path / "sweep" / "workers.log").read_text()
