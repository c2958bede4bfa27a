"""`lab` in a real pseudo-terminal, with a timestamped record of its output."""

import fcntl
import os
import re
import struct
import subprocess
import sys
import termios
import time
from collections.abc import Callable
from pathlib import Path
from select import select
from typing import Self

import pyte

UP = "\x1b[A"
DOWN = "\x1b[B"
RIGHT = "\x1b[C"
LEFT = "\x1b[D"
ESCAPE = "\x1b"
# Synchronized output (DEC mode 2026): if the terminal reports support, the application marks the end of each frame.
SYNC_QUERY = b"\x1b[?2026$p"
SYNC_REPLY = "\x1b[?2026;2$y"
FRAME_END = b"\x1b[?2026l"
KITTY_KEYBOARD_POP = b"\x1b[<u"
READY = "Move the door with"  # the Door lab shows this once its model has loaded
LAB_COMMAND = (sys.executable, "-P", "-m", "lab_console")
TERMINAL_ENVIRONMENT = {
    "TERM": "xterm-256color",
    "COLORTERM": "truecolor",
    "LC_ALL": "C.UTF-8",
    "NO_COLOR": "",
    "COLUMNS": "",
    "LINES": "",
}
POLL_SECONDS = 0.05


class PtySession:
    """Runs `lab` with `arguments`. An empty value in `environment` unsets that variable.

    Output is read only while a method waits, so a pause between calls acts as a stalled connection.
    """

    def __init__(
        self, *arguments: object, size: tuple[int, int] = (120, 40), cwd: Path | None = None, **environment: str
    ) -> None:
        self.controller_fd, self.terminal_fd = os.openpty()
        self.output = bytearray()
        self.frames: list[tuple[float, int]] = []  # the time at which each frame ended, and its end offset in `output`
        self._screen = pyte.Screen(*size)
        self._stream = pyte.ByteStream(self._screen)
        self._emulated_length = 0
        self.resize(*size)
        variables = os.environ | TERMINAL_ENVIRONMENT | environment
        self.start_time = time.perf_counter()
        self.process = subprocess.Popen(
            [*LAB_COMMAND, *map(str, arguments)],
            stdin=self.terminal_fd,
            stdout=self.terminal_fd,
            stderr=self.terminal_fd,
            cwd=cwd,
            env={name: value for name, value in variables.items() if value},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        os.close(self.terminal_fd)
        self.hang_up()

    def hang_up(self) -> None:
        """Close the terminal, as a dropped connection does."""
        if self.controller_fd >= 0:
            os.close(self.controller_fd)
            self.controller_fd = -1

    def resize(self, columns: int, rows: int) -> None:
        """Resize the terminal, which sends SIGWINCH."""
        self.screen.resize(rows, columns)
        fcntl.ioctl(self.controller_fd, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def send(self, keys: str | bytes) -> None:
        """Write `keys` to the terminal's input."""
        os.write(self.controller_fd, keys.encode() if isinstance(keys, str) else keys)

    def read_output(self, timeout: float, condition: Callable[[], object] = lambda: False) -> bool:
        """Read output for `timeout` seconds, or until `condition` holds. Returns whether it holds."""
        deadline = time.perf_counter() + timeout
        while not condition():
            remaining_seconds = deadline - time.perf_counter()
            if remaining_seconds <= 0:
                return False
            if select([self.controller_fd], [], [], min(remaining_seconds, POLL_SECONDS))[0]:
                self._record(os.read(self.controller_fd, 1 << 16))
        return True

    def send_and_wait(self, keys: str, expected: str | re.Pattern[bytes], timeout: float = 60) -> float:
        """Send `keys`, and return the seconds until the end of a frame whose raw bytes contain `expected`."""
        pattern = re.compile(re.escape(expected.encode())) if isinstance(expected, str) else expected
        offset = len(self.output)
        start = time.perf_counter()
        self.send(keys)
        self._wait_until(
            lambda: pattern.search(self.output, offset, self.output.rfind(FRAME_END)), repr(expected), timeout
        )
        return time.perf_counter() - start

    def wait_for_text(self, expected: str, timeout: float = 60) -> None:
        """Wait until `expected` is on screen. Emulating the screen is slow, so timings use `send_and_wait`."""
        self._wait_until(lambda: expected in self.text, repr(expected), timeout)

    def wait_for_exit(self, timeout: float) -> int:
        """Wait until the process exits, and return its exit status."""
        if self.controller_fd >= 0:
            self._wait_until(lambda: self.process.poll() is not None, "the process to exit", timeout)
            self.read_output(POLL_SECONDS)
        return self.process.wait(timeout)

    @property
    def screen(self) -> pyte.Screen:
        """The emulated screen, after all output so far."""
        # pyte does not parse the kitty keyboard protocol, and would print the end of this sequence.
        self._stream.feed(bytes(self.output[self._emulated_length :]).replace(KITTY_KEYBOARD_POP, b""))
        self._emulated_length = len(self.output)
        return self._screen

    @property
    def text(self) -> str:
        """The characters on the emulated screen."""
        return "\n".join(self.screen.display)

    def _wait_until(self, condition: Callable[[], object], description: str, timeout: float) -> None:
        self.read_output(timeout, lambda: condition() or self.process.poll() is not None)
        if not condition():
            status = f"timeout: {timeout:g} s, exit status: {self.process.poll()}"
            raise TimeoutError(f"stopped waiting for {description} ({status}). The screen shows:\n{self.text}")

    def _record(self, data: bytes) -> None:
        now = time.perf_counter()
        search_start = max(len(self.output) - len(FRAME_END) + 1, 0)
        self.output += data
        if SYNC_QUERY in data:
            self.send(SYNC_REPLY)
        while (offset := self.output.find(FRAME_END, search_start)) >= 0:
            search_start = offset + len(FRAME_END)
            self.frames.append((now, search_start))
