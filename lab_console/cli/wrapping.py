"""Word wrapping of the CLI's lines, which a terminal would otherwise fold in the middle of a word."""

import re
import shutil
import sys
import textwrap
from typing import IO

MIN_COLUMN_WIDTH = 30  # a table's last column wraps within itself if it has this many characters
CONTINUATION_INDENT = 2
# A shell command at the end of a line. It is never split, so that it can be pasted.
TRAILING_COMMAND_PATTERN = re.compile(r"(?:^|(?<=: )|(?<=  ))(?:lab|pip|apt-get) (?:(?![,.:;] ).)*$")


def wrap_line(line: str, width: int) -> list[str]:
    """`line` split at spaces to fit `width`. A word or a trailing command that is longer than that stays whole."""
    if len(line) <= width:
        return [line]
    column_starts = [gap.end() for gap in re.finditer(r"^ +| {2,}", line) if gap.end() <= width - MIN_COLUMN_WIDTH]
    indent = column_starts[-1] if column_starts else CONTINUATION_INDENT
    protected_line = TRAILING_COMMAND_PATTERN.sub(lambda command: command[0].replace(" ", "\0"), line)
    lines = textwrap.wrap(
        protected_line, width, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False
    )
    return [wrapped_line.replace("\0", " ") for wrapped_line in lines]


def wrap_for_stream(text: str, stream: IO[str]) -> str:
    """`text` wrapped to the terminal's width, or unchanged if `stream` is a pipe or a file."""
    if not stream.isatty():
        return text
    width = shutil.get_terminal_size().columns
    return "\n".join(wrapped_line for line in text.split("\n") for wrapped_line in wrap_line(line, width))


def print_text(text: str, stderr: bool = False) -> None:
    """Print `text`, wrapped if it goes to a terminal."""
    stream = sys.stderr if stderr else sys.stdout
    print(wrap_for_stream(text, stream), file=stream, flush=True)
