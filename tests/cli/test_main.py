import os
import subprocess
import sys
from pathlib import Path

import pytest

from engine import __version__

LAB = [sys.executable, "-m", "lab_console"]


def test_help_loads_nothing_heavy():
    import_log = subprocess.run(
        [sys.executable, "-X", "importtime", *LAB[1:], "--help"], capture_output=True, text=True
    ).stderr
    names = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
    assert "typer" in names and not names & {"torch", "numpy", "pydantic", "rich", "textual"}


def test_version(lab):
    assert lab.text("--version") == f"two-rooms-lab {__version__}\n"


def test_shell_completion():
    environment = os.environ | {"_LAB_COMPLETE": "complete_bash", "COMP_WORDS": "lab rep", "COMP_CWORD": "1"}
    assert set(subprocess.run(LAB, env=environment, capture_output=True, text=True).stdout.split()) == {
        "report",
        "reproduce",
    }


@pytest.mark.parametrize("arguments", [["--help"], ["explain"], ["explain", "mirror", "--json"]])
def test_closed_pipe_gives_no_traceback(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    process = subprocess.run([*LAB, *arguments], stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert process.stderr == ""


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["evl"], "evl"), (["eval", "--trip", 2], "--trips"), (["eval", "--trips", "x"], "--trips")],
)
def test_usage_error_is_one_line(lab, arguments, cause):
    assert cause in lab.refusal(*arguments)


def test_plugin_error_names_its_line(lab):
    Path("mine.py").write_text("def Broken(model, goal):\n    return 1 / 0\n")
    assert "mine.py, line 2: ZeroDivisionError" in lab.refusal("plan", "--measure", "mine.py:Broken")
