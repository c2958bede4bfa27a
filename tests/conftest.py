import json
import os
import signal
import subprocess
import sys

import pytest

# Tests run two at a time, and two sets of threads on the same cores crawl.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell's background job ignores Ctrl-C, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


class Lab:
    """Runs `lab` in the test's own directory, through the same entry point as a shell does."""

    def __init__(self, monkeypatch, capsys):
        self.monkeypatch, self.capsys = monkeypatch, capsys

    def __call__(self, *arguments):
        from lab_console.cli.main import main

        self.monkeypatch.setattr(sys, "argv", ["lab", *map(str, arguments)])
        self.capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main()
        return subprocess.CompletedProcess(arguments, ending.value.code, *self.capsys.readouterr())

    def text(self, *arguments):
        done = self(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def json(self, *arguments):
        return json.loads(self.text(*arguments, "--json"), parse_constant=pytest.fail)

    def refusal(self, *arguments):
        """The one line that bad input gets."""
        done = self(*arguments)
        assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1), done
        return done.stderr


@pytest.fixture
def lab(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return Lab(monkeypatch, capsys)


@pytest.fixture(autouse=True)
def isolate_trust_store(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
