import errno
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from engine.errors import InputError
from engine.files import MAX_TOML_BYTES, read_toml, write_atomic, write_new


def test_toml_accepts_byte_order_mark_and_crlf(tmp_path):
    (tmp_path / "a.toml").write_bytes('\ufeffname = "é"\r\nsteps = 2\r\n'.encode())
    assert read_toml(tmp_path / "a.toml") == {"name": "é", "steps": 2}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"a = 1\nb = ", "not valid TOML"),
        ("a = 1".encode("utf-16"), "save it as UTF-8"),
        ("# é".encode("latin-1"), "save it as UTF-8"),
        (b"#" * (MAX_TOML_BYTES + 1), "limit of 1,000,000 bytes"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        (b"a = " + b"9" * 5000, "not valid TOML"),
    ],
    ids=["cut off", "UTF-16", "Latin-1", "huge", "deep", "long number"],
)
def test_invalid_toml_names_file_and_cause(tmp_path, data, cause):
    (tmp_path / "a.toml").write_bytes(data)
    with pytest.raises(InputError, match=rf"a\.toml.*{cause}"):
        read_toml(tmp_path / "a.toml")


@pytest.mark.parametrize(("name", "cause"), [("absent.toml", "No such file"), ("", "Is a directory")])
def test_missing_file_is_refused(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        read_toml(tmp_path / name)


def test_write_atomic_replaces_and_honors_umask(tmp_path):
    (tmp_path / "plain").write_bytes(b"")
    for data in (b"old", b"new"):
        write_atomic(tmp_path / "file", data)
    assert (tmp_path / "file").read_bytes() == b"new"
    assert (tmp_path / "file").stat().st_mode == (tmp_path / "plain").stat().st_mode
    assert {path.name for path in tmp_path.iterdir()} == {"file", "plain"}


def test_full_disk_keeps_old_content(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "file"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space") as failure:
        write_atomic(path, b"new")
    assert (failure.value.filename, path.read_bytes(), list(tmp_path.iterdir())) == (str(path), b"old", [path])


def test_kill_during_write_keeps_old_content(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    script = (
        "import os, pathlib, sys; from engine.files import write_atomic;"
        "os.fsync = lambda _: os.kill(os.getpid(), 9); write_atomic(pathlib.Path(sys.argv[1]), b'new')"
    )
    assert subprocess.run([sys.executable, "-c", script, path], timeout=60).returncode == -signal.SIGKILL
    assert path.read_bytes() == b"old"


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_write_new_has_one_winner_in_a_race(tmp_path, monkeypatch, has_hard_links):
    def refuse_link(source, destination):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    barrier = Barrier(8)
    monkeypatch.setattr(os, "fsync", lambda _: barrier.wait(60))
    if not has_hard_links:
        monkeypatch.setattr(os, "link", refuse_link)
    path = tmp_path / "file"
    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(write_new, path, bytes([index])) for index in range(8)]
    errors = [future.exception() for future in futures]
    assert sum(isinstance(error, InputError) for error in errors) == 7
    assert path.read_bytes() == bytes([errors.index(None)])
    assert list(tmp_path.iterdir()) == [path]


def test_write_new_refuses_a_dangling_symbolic_link(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "absent")
    with pytest.raises(InputError, match="exists already"):
        write_new(tmp_path / "link", b"")
