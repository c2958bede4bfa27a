"""Records the README's animation: `python -m lab_console.bench.recording docs/door-lab.gif`.

The animation is the real output of `lab tui`, at its real speed, while the keys of SCRIPT are pressed.
"""

import sys
import time
from collections.abc import Iterator
from itertools import groupby, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import pyte
from rich.segment import Segment
from rich.style import Style

from lab_console.bench.session import DOWN, READY, UP, PtySession
from lab_console.draw.image_export import save_image

TERMINAL_SIZE = (112, 34)
MIN_FRAME_SECONDS = 0.06  # GIF viewers slow down frames that are much shorter
# For each step: the keys, the text to wait for, and the seconds to pause afterward.
SCRIPT = [
    ("", "", 1.2),
    *((UP, f"door {step / 20:g} (", 0.12) for step in range(11, 18)),
    ("", "", 0.6),
    ("w", "", 2.3),
    (" ", "On its way", 1.0),
    *((DOWN * 3, f"door {step / 20:g} (", 0) for step in (14, 11, 8, 5)),
    ("", " the goal ", 1.2),
    ("l", "zigzag", 0.4),
    *[(DOWN, "", 0.1)] * 5,
    ("\r", "zigzag (", 0.3),
    ("w", "", 2.0),
    (" ", " the goal ", 0.3),
]


def record_animation(path: Path) -> None:
    """Play SCRIPT in the TUI, and save the screens to `path` as a GIF."""
    with TemporaryDirectory() as directory, PtySession("tui", size=TERMINAL_SIZE, cwd=Path(directory)) as session:
        session.send_and_wait("", READY)
        session.send_and_wait("t", " of 72 ")
        session.read_output(0.5)
        start_time = time.perf_counter()
        first_frame = len(session.frames) - 1
        for keys, expected, pause_seconds in SCRIPT:
            if expected:
                session.send_and_wait(keys, expected)
            else:
                session.send(keys)
            session.read_output(pause_seconds)
    # Of the frames within one tick, the last is kept.
    offsets_by_tick = {
        int(max(end_time - start_time, 0) / MIN_FRAME_SECONDS): offset
        for end_time, offset in session.frames[first_frame:]
    }
    durations = [MIN_FRAME_SECONDS * (next_tick - tick) for tick, next_tick in pairwise(offsets_by_tick)]
    screens = list(_replay_screens(bytes(session.output), list(offsets_by_tick.values())))
    path.unlink(missing_ok=True)  # this tool exists to regenerate the animation in place
    save_image(path, screens, [*durations, 0])


def _replay_screens(output: bytes, offsets: list[int]) -> Iterator[list[list[Segment]]]:
    screen = pyte.Screen(*TERMINAL_SIZE)
    stream = pyte.ByteStream(screen)
    for start, stop in pairwise([0, *offsets]):
        stream.feed(output[start:stop])
        rows = ([screen.buffer[row][column] for column in range(screen.columns)] for row in range(screen.lines))
        yield [
            [Segment("".join(cell.data for cell in cells), style) for style, cells in groupby(row, _get_style)]
            for row in rows
        ]


def _get_style(cell: pyte.screens.Char) -> Style:
    foreground, background = (color if color == "default" else f"#{color}" for color in (cell.fg, cell.bg))
    return Style(color=foreground, bgcolor=background, bold=cell.bold or None)


if __name__ == "__main__":
    record_animation(Path(sys.argv[1]))
