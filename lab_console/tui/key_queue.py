"""Delivers keys one at a time, so that none goes to a screen that is loading or about to be replaced."""

import asyncio
from collections import deque
from typing import Any

from textual import events
from textual.app import App
from textual.dom import DOMNode

INTERRUPT_KEY = "ctrl+c"  # never waits
FLUSH_PASS_COUNT = 2  # one for a key to bubble up to its binding, and one for the messages that the action posts


class KeyQueue:
    """Textual forwards a key to the widget that has the focus when it arrives, even if an earlier key moves that focus.

    This holds each key until the previous one has been handled. A screen whose keys need data that it is still loading
    has an `is_loaded` event, which is clear until then.
    """

    def __init__(self, app: App[Any]) -> None:
        self._app = app
        self._held_keys: deque[events.Key] = deque()
        self._released_keys: deque[events.Key] = deque()  # posted to the app again, and not yet received by it
        self._is_delivering = False

    def hold(self, event: events.Key) -> bool:
        """Queue `event` and return True, or return False if the app must handle it now."""
        if self._released_keys and event is self._released_keys[0]:
            self._released_keys.popleft()
            return False
        if event.key == INTERRUPT_KEY:
            return False
        self._held_keys.append(event)
        if not self._is_delivering:
            self._is_delivering = True
            self._app.run_worker(self._deliver_keys, group="keys")  # type: ignore[arg-type]
        return True

    async def _deliver_keys(self) -> None:
        repeatable_key = None  # the previous key, if it left the focus where it was
        try:
            while self._held_keys:
                key = self._held_keys[0].key
                await self._wait_until_loaded(key)
                focus_chain = self._get_focus_chain()
                self._release_key()
                # Key repeat is released in bulk, so that it costs one repaint and one job.
                while key == repeatable_key and self._held_keys and self._held_keys[0].key == key:
                    self._release_key()
                await self._wait_until_handled()
                repeatable_key = key if self._get_focus_chain() == focus_chain else None
        finally:
            self._is_delivering = False

    def _release_key(self) -> None:
        self._released_keys.append(self._held_keys.popleft())
        self._app.post_message(self._released_keys[-1])

    async def _wait_until_loaded(self, key: str) -> None:
        """The app's own keys, such as those of the tabs, wait only for the first tab to open."""
        app = self._app
        while app.screen_stack and (is_loaded := getattr(app.screen, "is_loaded", None)) and not is_loaded.is_set():
            binding = app.screen.active_bindings.get(key)
            if binding and binding.node is app and app.current_mode != app.DEFAULT_MODE:
                return
            await is_loaded.wait()
            await self._wait_until_handled()

    async def _wait_until_handled(self) -> None:
        stable_pass_count = 0
        while stable_pass_count < FLUSH_PASS_COUNT:
            focus_chain = self._get_focus_chain()
            for node in (self._app, *focus_chain):
                await _flush_messages(node)
            stable_pass_count = stable_pass_count + 1 if self._get_focus_chain() == focus_chain else 0

    def _get_focus_chain(self) -> list[DOMNode]:
        """Return the nodes through which a key bubbles, from the focused widget to the app."""
        return (self._app.focused or self._app.screen).ancestors_with_self if self._app.screen_stack else []


async def _flush_messages(node: DOMNode) -> None:
    """Wait until `node` has handled the messages in its queue, or has been removed."""
    flushed = asyncio.get_running_loop().create_future()
    if node.call_later(lambda: flushed.set_result(None)):  # Textual inspects the signature, slowly for a builtin
        awaited: list[asyncio.Future[Any]] = [flushed] if isinstance(node, App) else [flushed, node.task]
        await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
