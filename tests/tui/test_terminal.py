"""The lab in a real pseudo-terminal: signals, cancelling, and terminals of all kinds."""

import random
import re
import signal
import termios
import time
from contextlib import suppress

import psutil
import pytest
from textual import events

from engine.card import read_metadata
from lab_console.bench.session import DOWN, READY, UP, PtySession
from lab_console.tui.driver import TOKEN_PATTERN, parse_token

EXIT_TIMEOUT = 10  # seconds. It takes well under 2; a loaded machine gets more, and a hang still fails
RESTORE_SEQUENCES = (
    b"\x1b[?1049l",
    b"\x1b[?25h",
    b"\x1b[?1003l",
    b"\x1b[?2004l",
)  # main screen, cursor, no mouse, no paste


def assert_restored(lab):
    flags = termios.tcgetattr(lab.terminal_fd)[3]
    assert flags & termios.ECHO and flags & termios.ICANON
    assert all(code in lab.output[-300:] for code in RESTORE_SEQUENCES)
    assert b"Traceback" not in lab.output


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_signal_restores_terminal(tmp_path, signal_number):
    with PtySession("tui", cwd=tmp_path) as lab:
        lab.wait_for_text("Loading")  # torch is being imported now, which nothing can interrupt
        lab.process.send_signal(signal_number)
        assert lab.wait_for_exit(EXIT_TIMEOUT) == 128 + signal_number
        assert_restored(lab)


def test_closed_terminal_exits(tmp_path):
    with PtySession("tui", cwd=tmp_path) as lab:
        lab.wait_for_text("Loading")
        lab.hang_up()
        assert lab.wait_for_exit(EXIT_TIMEOUT) == 128 + signal.SIGHUP


@pytest.mark.parametrize("key", ["q", "\x03"])
def test_quit_does_not_wait_for_planner(tmp_path, key):
    (tmp_path / "slow.py").write_text(
        "import pathlib, time\ndef Stuck(settings):\n    pathlib.Path('planning').touch()\n    time.sleep(600)\n"
    )
    with PtySession("tui", "simulator", cwd=tmp_path) as lab:
        lab.wait_for_text(READY)
        lab.send(f"p{UP}\rslow.py:Stuck\r")  # in one burst, through two dialogs
        assert lab.read_output(60, (tmp_path / "planning").exists)
        lab.send_and_wait(UP, "door 0.55")
        lab.send(key)
        assert lab.wait_for_exit(EXIT_TIMEOUT) == 0
        assert_restored(lab)


@pytest.mark.parametrize("key", ["q", None], ids=["quit", "killed"])
def test_hung_env_worker_exits_with_app(tmp_path, key):
    (tmp_path / "hung.py").write_text(
        "import pathlib, time\ndef make_env():\n    pathlib.Path('started').touch()\n    time.sleep(600)\n"
    )
    with PtySession("tui", "--env", "hung.py:make_env", cwd=tmp_path) as lab:
        assert lab.read_output(120, (tmp_path / "started").exists)
        (worker,) = psutil.Process(lab.process.pid).children(recursive=True)
        if key:
            lab.send(key)
        else:
            lab.process.kill()
        lab.wait_for_exit(EXIT_TIMEOUT)
        deadline = time.monotonic() + EXIT_TIMEOUT
        with suppress(psutil.NoSuchProcess):
            while worker.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.05)


@pytest.mark.slow
def test_sigterm_keeps_fine_tuning(tmp_path):
    with PtySession("tui", "--tab", "adapt", cwd=tmp_path) as lab:
        lab.wait_for_text("The map shows", timeout=120)
        lab.send(" ")
        assert lab.read_output(120, lambda: re.search(r"step +[1-9]", lab.text))
        lab.process.terminate()
        assert lab.wait_for_exit(EXIT_TIMEOUT) == 128 + signal.SIGTERM
        path = "runs/vector-door-0.8-recovered-1.safetensors"
        assert path.encode() in lab.output[-300:]
    assert read_metadata(tmp_path / path).adapted[0]["steps"] >= 10


def wait_until_idle(lab):
    def is_idle():
        sent = len(lab.output)
        lab.read_output(1.5)
        return len(lab.output) == sent

    return any(is_idle() for _ in range(5))


@pytest.mark.slow
def test_incremental_updates_match_full_repaint(tmp_path):
    def capture_cells():
        assert wait_until_idle(lab)
        cells = (lab.screen.buffer[row][column] for row in range(40) for column in range(120))
        return [(cell.data, cell.bg, cell.data != " " and cell.fg) for cell in cells]

    with PtySession("tui", cwd=tmp_path) as lab:
        lab.wait_for_text(READY)
        for step in range(1, 5):
            lab.send(".")
            lab.wait_for_text(f"{step} of 100")
        patched = capture_cells()
        lab.resize(80, 24)
        assert wait_until_idle(lab)
        lab.resize(120, 40)
        assert capture_cells() == patched


@pytest.mark.slow
def test_input_recovers_from_noise_repeat_and_resize(tmp_path):
    with PtySession("tui", cwd=tmp_path, size=(80, 24), COLORTERM="") as lab:
        lab.wait_for_text(READY)
        assert b"48;5;" in lab.output and b"48;2;" not in lab.output  # SSH drops COLORTERM

        truncated_inputs = (
            b"\x1b[<35;12;4",
            b"\x1b[200~a paste that never ends",
            b"\x1b[9999999999u",
            b"\x1b[",
            b"\xff\xfe\xc3",
        )
        for noise in truncated_inputs:
            lab.send(noise)
            lab.read_output(0.5)
        lab.send(UP)
        lab.wait_for_text("door 0.55 (")

        lab.send(DOWN * 1300)
        lab.wait_for_text("door 0.1 (")
        for size in (20, 5), (1, 1), (80, 24):
            lab.resize(*size)
            lab.read_output(0.4)
        lab.send(UP)
        lab.wait_for_text("door 0.15 (")
        lab.wait_for_text("q quit")

        assert wait_until_idle(lab)
        lab.send((UP + DOWN) * 600 + "q")
        assert lab.wait_for_exit(EXIT_TIMEOUT) == 0
        assert_restored(lab)


def test_stalled_link_does_not_block_quit(tmp_path):
    with PtySession("tui", "simulator", cwd=tmp_path, size=(200, 60)) as lab:
        lab.wait_for_text(READY)
        for key in UP + "w", UP + "w", UP + " ":  # far more output than the terminal's buffer takes
            lab.send(key)
            time.sleep(0.4)
        lab.send("q")
        assert lab.process.wait(EXIT_TIMEOUT) == 0


@pytest.mark.parametrize(
    ("arguments", "environment"),
    [(["--ascii"], {}), ([], {"LC_ALL": "C"}), ([], {"LC_ALL": "", "LC_CTYPE": "", "LANG": "C"})],
)
def test_output_is_ascii(tmp_path, arguments, environment):
    with PtySession("tui", *arguments, cwd=tmp_path, **environment) as lab:
        lab.wait_for_text("Loading")
        lab.send_and_wait("?", "esc close")
        assert lab.output.isascii()


@pytest.mark.parametrize(
    ("environment", "forbidden"),
    [
        ({"NO_COLOR": "1"}, rb"\x1b\[([\d;]*;)?(3|4|9|10)[0-8](;[\d;]*)?m"),
        ({"TERM": "xterm", "COLORTERM": ""}, rb"[34]8;[25];"),
    ],
)
def test_output_respects_color_depth(tmp_path, environment, forbidden):
    with PtySession("tui", cwd=tmp_path, **environment) as lab:
        lab.wait_for_text("█")
        lab.wait_for_text("●")
        assert not re.search(forbidden, lab.output)


def test_first_paint_precedes_heavy_imports(tmp_path):
    with PtySession("tui", cwd=tmp_path, PYTHONPROFILEIMPORTTIME="1") as lab:
        assert lab.read_output(60, lambda: b" torch._C" in lab.output)
        assert lab.output.index(b"Door lab") < lab.output.index(b" numpy")
        assert lab.output.index(b"Loading") < lab.output.index(b" torch._C")


def test_broken_checkpoint_exits_with_cause(tmp_path):
    (tmp_path / "cut.safetensors").write_bytes(b"not a checkpoint")
    with PtySession("tui", "cut.safetensors", cwd=tmp_path) as lab:
        assert lab.wait_for_exit(60) == 2
        assert b"lab: cut.safetensors is cut off" in lab.output[-400:]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "needs a terminal"),
        (["nobody"], "unknown model"),
        (["--tab", "run"], "did you mean 'runs'"),
        (["--env", "pendulun"], "did you mean 'pendulum'"),
        (["--env", "pendulum", "--door", "0.3"], "--door belongs to the built-in room"),
        (["--door", "0.01"], "does not fit"),
        (["--tour", "--door", "0.3"], "--tour chooses its own"),
    ],
)
def test_invalid_arguments_are_rejected(lab, arguments, cause):
    assert cause in lab.refusal("tui", *arguments)


def parse_keys(text):
    return [
        event.key
        for token in TOKEN_PATTERN.findall(text)
        for event in parse_token(token)
        if isinstance(event, events.Key)
    ]


def test_truncated_sequence_is_not_replayed():
    assert parse_keys("\x1b[<35;12;4\x1b[Ax\x1b[1;2B\x1bOA\x1b[113;;113u") == ["up", "x", "shift+down", "up", "q"]
    assert parse_keys("\x1b[200~q\x1b[201~h\x1b[200~q\x03") == ["h", "ctrl+c"]


@pytest.mark.parametrize(
    ("sequence", "key"),
    [("\x1b\x1b[A", "alt+up"), ("\x1b\x1bOD", "alt+left"), ("\x1bb", "ctrl+left"), ("\x1bf", "ctrl+right")],
)
def test_option_arrow_is_not_escape(sequence, key):
    assert parse_keys(f"{sequence}\x1bx") == [key, "escape", "x"]


def test_option_arrow_keeps_modal_open_and_double_escape_closes_it(tmp_path):
    with PtySession("tui", "--tab", "runs", cwd=tmp_path) as lab:
        lab.wait_for_text("No runs here yet")
        lab.send_and_wait("n", "Train a model")
        lab.send("\x1b\x1b[A\x1bbvec")
        lab.wait_for_text("model      vec")
        lab.send("\x1b\x1b")
        assert lab.read_output(60, lambda: "Train a model" not in lab.text)


def test_key_after_noise_is_parsed():
    rng = random.Random(0)
    for _ in range(2000):
        noise = "".join(rng.choices(["\x1b", "\x1b[", *"0123456789;:<?$u~MmtRyO", "é", "\x00"], k=12))
        assert parse_keys(noise + UP)[-1] == ("alt+up" if noise.endswith("\x1b") else "up")
