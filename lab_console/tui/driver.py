"""Textual's terminal driver, made robust against garbled input, key repeat, a slow link and a closed terminal.

It uses private names of Textual, whose version is therefore pinned exactly.
"""

import asyncio
import codecs
import os
import re
import signal
from collections import deque
from contextlib import suppress
from itertools import islice
from typing import Any

from textual import events
from textual._xterm_parser import XTermParser
from textual.app import App
from textual.drivers.linux_driver import LinuxDriver
from textual.message import Message
from textual.message_pump import MessagePump

ESCAPE = "\x1b"
PASTE_START = "\x1b[200~"
PASTE_END = "\x1b[201~"
TOKEN_PATTERN = re.compile(
    r"""
      \x1b\[200~ [^\x03]*? (?: \x1b\[201~ | (?=\x03) | \Z )  # a bracketed paste, which Ctrl+C interrupts
    | \x1b\x1b (?: [\[O][A-D] | [\[O]?\Z )                   # Option+arrow on macOS, or a prefix of it
    | \x1b [bf]                                              # Option+left and Option+right on macOS
    | \x1b\[ [0-?]* [ -/]* [@-~]?                            # a CSI sequence, which may be truncated
    | \x1bO [@-~]?                                           # an SS3 sequence
    | .
    """,
    re.DOTALL | re.VERBOSE,
)
INCOMPLETE_PATTERN = re.compile(r"\x1b(?:\[[0-?]*[ -/]*|O|\x1b[\[O]?)?")
OPTION_ARROW_PATTERN = re.compile(r"\x1b\x1b[\[O]([A-D])")
MAX_SEQUENCE_LENGTH = 32
ESCAPE_TIMEOUT = 0.1  # seconds to wait for the rest of a sequence
DISPATCH_TIMEOUT = 0.5  # seconds to wait for a node to handle its messages
CLOSE_TIMEOUT = 1  # seconds to wait for pending output
MAX_QUEUED_TOKENS = 100
MAX_QUEUED_REPEATS = 24  # further repeats of a held key are dropped
QUIT_TOKENS = ("q", "\x1b[113;;113u")  # plain, and in the kitty keyboard protocol
INTERRUPT_TOKENS = ("\x03", "\x1b[99;5u")


class TerminalDriver(LinuxDriver):
    """Reads input on the event loop, so that nothing polls while the app is idle."""

    def __init__(self, app: App, **options: Any) -> None:
        super().__init__(app, **options)
        self._decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        self._incomplete_token = ""
        self._token_queue: deque[str] = deque()
        self._escape_timer: asyncio.TimerHandle | None = None
        self._dispatch_task: asyncio.Task[None] | None = None

    @property
    def has_pending_output(self) -> bool:
        """Whether output is queued that the terminal has not yet accepted."""
        return self._writer_thread is not None and self._writer_thread._queue.qsize() > 0

    def start_application_mode(self) -> None:
        for signal_number in signal.SIGTERM, signal.SIGHUP, signal.SIGINT:
            self._loop.add_signal_handler(signal_number, self._app.exit, None, 128 + signal_number)
        super().start_application_mode()
        self._loop.add_reader(self.fileno, self._read_input)
        if self._writer_thread:
            # A full queue would block input handling. Jobs keep it short through `has_pending_output`.
            self._writer_thread._queue.maxsize = 0

    def run_input_thread(self) -> None:
        """Do nothing: `_read_input` replaces the input thread."""

    def _query_in_band_window_resize(self) -> None:
        """Do nothing: SIGWINCH suffices, and the parser then needs no state between tokens."""

    def disable_input(self) -> None:
        self._loop.remove_reader(self.fileno)
        super().disable_input()

    def close(self) -> None:
        if self._writer_thread:  # a stalled link must not block the exit
            self._writer_thread._queue.put(None)
            self._writer_thread.join(CLOSE_TIMEOUT)

    def send_message(self, message: Message) -> None:
        self._app.post_message(message)

    def _read_input(self) -> None:
        data = b""
        with suppress(OSError):
            data = os.read(self.fileno, 4096)
        if not data:  # the terminal has closed
            self._loop.remove_reader(self.fileno)
            self._app.exit(return_code=128 + signal.SIGHUP)
        if self._escape_timer:
            self._escape_timer.cancel()
        tokens = TOKEN_PATTERN.findall(self._incomplete_token + self._decoder.decode(data))
        self._incomplete_token = ""
        if tokens and _is_incomplete(tokens[-1]):
            self._incomplete_token = tokens.pop()
            self._escape_timer = self._loop.call_later(ESCAPE_TIMEOUT, self._flush_incomplete_token)
        for token in tokens:
            self._enqueue_token(token)

    def _flush_incomplete_token(self) -> None:
        token = self._incomplete_token
        self._incomplete_token = ""
        if token.startswith(2 * ESCAPE):  # no arrow followed, so the first byte was the Escape key
            self._enqueue_token(ESCAPE)
            token = token[1:]
        self._enqueue_token(token)

    def _enqueue_token(self, token: str) -> None:
        """Text is dropped only if it repeats. Other input is also dropped when the queue is full."""
        queue = self._token_queue
        focused = self._app.focused if self._app.screen_stack else None
        is_typing = focused is not None and focused.check_consume_key("q", "q")
        if token in INTERRUPT_TOKENS or (token in QUIT_TOKENS and len(queue) >= MAX_QUEUED_TOKENS and not is_typing):
            queue.clear()
        repeat_count = sum(queued == token for queued in islice(reversed(queue), MAX_QUEUED_REPEATS))
        is_text = token.isprintable() or token == "\r"
        if repeat_count < MAX_QUEUED_REPEATS and (is_text or len(queue) < MAX_QUEUED_TOKENS):
            queue.append(token)
        if self._dispatch_task is None or self._dispatch_task.done():
            self._dispatch_task = self._loop.create_task(self._dispatch_tokens())

    async def _dispatch_tokens(self) -> None:
        """Dispatch each key after the previous one has taken effect, so that a burst acts as if typed slowly."""
        while self._token_queue:
            for message in parse_token(self._token_queue.popleft()):
                self.process_message(message)
            for _ in range(2):  # once for the key, and once for its effect, such as a new modal
                await _wait_until_idle(self._app)
                if self._app.screen_stack:
                    for node in (self._app.focused or self._app.screen).ancestors_with_self:
                        await _wait_until_idle(node)


async def _wait_until_idle(pump: MessagePump) -> None:
    """Wait until `pump` has handled all messages posted so far."""
    handled = asyncio.Event()
    if pump.call_later(handled.set):
        with suppress(TimeoutError):  # it may close first
            await asyncio.wait_for(handled.wait(), DISPATCH_TIMEOUT)


def _is_incomplete(token: str) -> bool:
    if token.startswith(PASTE_START):
        return not token.endswith(PASTE_END)
    return bool(INCOMPLETE_PATTERN.fullmatch(token))


def parse_token(token: str) -> list[Message]:
    """Return the events of one token. A garbled sequence has none, whereas Textual would replay it as keys."""
    if token == ESCAPE:
        return [events.Key("escape", token)]
    if token.startswith(PASTE_START):
        return [events.Paste(token.removeprefix(PASTE_START).removesuffix(PASTE_END).replace("\x00", ""))]
    if match := OPTION_ARROW_PATTERN.fullmatch(token):
        token = f"\x1b[1;3{match[1]}"  # xterm's encoding of Alt+arrow
    with suppress(ValueError, OverflowError):
        return list(XTermParser().feed(token)) if len(token) < MAX_SEQUENCE_LENGTH else []
    return []
