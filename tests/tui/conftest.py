import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from safetensors.numpy import load_file, save_file
from textual._compositor import Compositor

from engine.card import METADATA_KEY, find_checkpoint, read_metadata
from lab_console.tui.app import LabApp
from tests.tui.snapshot import SnapshotChecker

RENDER_UPDATE = Compositor.render_update  # the original, which a snapshot check replaces


def copy_checkpoint(path, **changes):
    """Write the bundled spatial model to `path`, with `changes` to its metadata."""
    source = find_checkpoint("spatial")
    metadata = read_metadata(source).model_dump(mode="json") | changes
    save_file(load_file(source), path, {METADATA_KEY: json.dumps(metadata)})


class TuiPilot:
    """Sends keys to the app, and reads its screen."""

    def __init__(self, pilot):
        self.pilot = pilot
        self.app = pilot.app

    @property
    def screen(self):
        return self.app.screen

    @property
    def text(self):
        """The screen's text, including modals and notifications."""
        return "\n".join("".join(segment.text for segment in line) for line in self.render_lines())

    def render_lines(self):
        """Return the segments of each row of the screen."""
        with self.app._context():
            update = RENDER_UPDATE(self.screen._compositor, full=True, screen_stack=self.app._background_screens)
        return [[segment for strip in line for segment in strip] for line in update.strips]

    @property
    def errors(self):
        return [notification.message for notification in self.app._notifications if notification.severity == "error"]

    async def wait_until(self, expected, timeout=90):
        """Wait until the text `expected` is on screen, or until the function `expected` returns a true value."""
        try:
            async with asyncio.timeout(timeout):
                while not (expected() if callable(expected) else expected in self.text):
                    await asyncio.sleep(0.03)
        except TimeoutError:
            pytest.fail(f"timed out waiting for {expected!r}; errors: {self.errors}\n{self.text}")

    async def wait_for_workers(self):
        """Wait until all background jobs have ended."""
        await self.pilot.pause()
        await self.wait_until(lambda: all(worker.is_finished for worker in self.app.workers))
        await self.pilot.pause()

    def repeat_key(self, key, count):
        """Send `key` `count` times without waiting, as key repeat does."""
        for _ in range(count):
            self.app.simulate_key(key)

    async def press(self, *keys):
        """Press `keys`, then wait for the jobs that they start, which `pilot.press` does not do."""
        await self.pilot.press(*keys)
        await self.wait_for_workers()

    async def select_option(self, name):
        """Choose `name` in the open select modal."""
        self.screen.body.highlighted = self.screen.names.index(name)
        await self.press("enter")

    async def submit_text(self, text):
        """Enter `text` in the open input modal."""
        self.screen.query_one("Input").value = text
        await self.press("enter")


@pytest.fixture
def few_updates(monkeypatch):
    """Shorten fine-tuning."""
    for name, value in {"ANNEALING_UPDATES": 5, "UPDATES_PER_PHASE": 5}.items():
        monkeypatch.setattr(f"engine.experiments.adapt.finetuning.{name}", value)
        monkeypatch.setattr(f"engine.experiments.adapt.plain_learner.{name}", value)
    monkeypatch.setattr("engine.experiments.adapt.replay.MAX_REPLAY_BYTES", 8 << 20)


def pytest_itemcollected(item):
    """Make `-k snapshot` select every test that compares one."""
    if "snapshots" in item.fixturenames:
        item.extra_keyword_matches.add("snapshot")


@pytest.fixture
def snapshots():
    """`await snapshots.check(tui, "name")` compares the screen with snapshots/name.txt."""
    return SnapshotChecker()


@pytest.fixture
def open_lab(tmp_path, monkeypatch):
    """`async with open_lab(tab="runs") as tui:` runs the app in the test's temporary directory."""
    monkeypatch.chdir(tmp_path)

    @asynccontextmanager
    async def run_app(size=(120, 40), **options):
        app = LabApp(**{"device": "cpu"} | options)
        async with app.run_test(size=size, notifications=True) as pilot:
            tui = TuiPilot(pilot)
            await tui.wait_until(lambda: app.current_mode != app.DEFAULT_MODE)
            await pilot.pause()
            yield tui

    return run_app
