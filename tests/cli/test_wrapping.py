"""At 80 columns, no help, table or error breaks in the middle of a word."""

import re
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.main import get_command

from lab_console.cli.main import app
from lab_console.cli.wrapping import wrap_line


@pytest.fixture
def attach_terminal(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda stream: True)


@settings(max_examples=50, derandomize=True)
@given(st.lists(st.text("ab-/", min_size=1, max_size=20)), st.sampled_from([" ", "  "]), st.integers(50, 100))
def test_wrapping_keeps_every_word_whole(words, separator, width):
    lines = wrap_line(separator.join(words), width)
    assert " ".join(lines).split() == words
    assert max(map(len, lines)) <= width


def test_last_column_wraps_within_itself():
    assert wrap_line("name  yes  one two three four five six seven eight", 45) == [
        "name  yes  one two three four five six seven",
        "           eight",
    ]


def test_trailing_command_stays_on_one_line():
    assert wrap_line("lab: it stopped. To go on: lab runs resume runs/a", 40) == [
        "lab: it stopped. To go on:",
        "  lab runs resume runs/a",
    ]


@pytest.mark.parametrize("arguments", [["envs"], ["report", "no-such-study"], ["eval", "--planner", "x"]], ids=" ".join)
def test_terminal_output_fits_and_keeps_its_words(lab, request, arguments):
    piped = lab(*arguments)
    request.getfixturevalue("attach_terminal")
    wrapped = lab(*arguments)
    assert max(map(len, (piped.stdout + piped.stderr).splitlines())) > 80
    assert max(map(len, (wrapped.stdout + wrapped.stderr).splitlines())) <= 80
    assert (wrapped.stdout + wrapped.stderr).split() == (piped.stdout + piped.stderr).split()


@pytest.mark.parametrize("command", ["", *get_command(app).commands])
def test_help_is_neither_hyphenated_nor_cut(lab, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "80")
    assert not re.findall(r".*(?:\S-|[a-z,]\.\.\.)$", lab.text(*command.split(), "--help"), re.M)
