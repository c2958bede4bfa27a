"""The base class of the tabs' screens: the two bars, background jobs and prompts."""

import asyncio
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from textual import getters
from textual.app import ComposeResult
from textual.containers import Container
from textual.screen import Screen

from engine.errors import InputError
from lab_console.formatting.names import format_short_name
from lab_console.tui.base_app import BaseApp
from lab_console.tui.messages import OpenRequested
from lab_console.tui.widgets.bars import STATUS_SEPARATOR, KeyBar, TabBar
from lab_console.tui.widgets.tour_bar import TourBar
from lab_console.tui.workers import iter_on_device, stream_results

ENGINE_GROUP = "engine"
ENGINE_START_DELAY = 0.05  # seconds; importing torch blocks every thread briefly, so the first frame is sent before


class Menu(NamedTuple):
    """A choice between named values."""

    title: str
    options: Mapping[str, str]  # the description of each value
    on_answer: Callable[[str], object]


class LabScreen(Screen[None]):
    """A subclass defines `compose_body`, `get_command`, `HELP`, `BINDINGS` and `DEFAULT_CSS`."""

    HELP = ""  # what the screen shows, and something to try
    lab = getters.app(BaseApp)

    def __init__(self) -> None:
        super().__init__()
        self.is_loaded = asyncio.Event()  # keys are held while it is clear
        self.is_loaded.set()
        self._tab_bar = TabBar()
        self._tour_bar = TourBar()
        self._collected_menus: list[Menu] | None = None  # set during `list_menus`
        self._executors: dict[str, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1, "engine"))

    def compose(self) -> ComposeResult:
        self.update_tab_bar()
        yield self._tab_bar
        yield self._tour_bar
        with Container(id="body"):
            yield from self.compose_body()
        yield KeyBar()

    def compose_body(self) -> ComposeResult:
        """Yield the widgets between the two bars, from left to right."""
        yield from ()

    def on_screen_resume(self) -> None:
        self.update_tab_bar()

    def open(self, request: OpenRequested) -> None:
        """Show what another screen has requested. Only the tabs that take a model implement this."""
        raise NotImplementedError

    def get_status(self) -> str:
        """Return the text at the right of the tab bar."""
        return format_status(self.lab.model, self.lab.device)

    def update_tab_bar(self) -> None:
        """Show the active tab, the current status and the tour's step."""
        self._tour_bar.show(self.lab.tour_caption)
        self.set_class(self.lab.tour_caption is not None, "-tour")
        self._tab_bar.show(self.lab.get_tab_titles(), self.lab.tab, self.get_status())

    def get_command(self) -> Sequence[object]:
        """Return the arguments of the `lab` command that prints or saves what the screen shows."""
        return ()

    def get_command_line(self) -> str:
        """Return that command, quoted for a shell."""
        return shlex.join(["lab", *map(str, self.get_command())])

    @property
    def has_unsaved_work(self) -> bool:
        """Whether quitting would lose something. A screen for which it can be true overrides the next two methods."""
        return False

    def ask_about_unsaved_work(
        self, next_action: str, on_saved: Callable[[], object], on_discarded: Callable[[], object]
    ) -> None:
        """Ask whether to save or discard the unsaved work before `next_action`. Canceling calls neither callback."""
        raise NotImplementedError

    def write_recovery_file(self) -> Path | None:
        """Write any unsaved work to a new file, without waiting for a worker thread, and return its path."""
        return None

    def run_job[Result](
        self,
        job: Callable[[], Iterable[Result]],
        on_result: Callable[[Result], object],
        *,
        worker_group: str = ENGINE_GROUP,
        frame_interval: float = 0,
        on_done: Callable[[], object] | None = None,
        uses_device: bool = False,
    ) -> None:
        """Run the generator function `job` on the group's thread, and call `on_result` on the UI thread.

        This cancels the group's previous job, whose remaining results are dropped. Jobs of one group never overlap,
        so they can share objects. An exception goes to `handle_job_error`. `on_done` is called after the last result
        or an exception, but not after cancellation. Only `job` may import torch. If it runs a model on the app's
        device, it needs `uses_device`.
        """
        if uses_device:
            job = partial(iter_on_device, job, self.lab.device)

        async def run_worker() -> None:
            await self.wait_for_refresh()  # paint the response to the key before a thread competes for the GIL
            executor = self._executors[worker_group]
            try:
                await stream_results(executor, job, on_result, frame_interval, self.lab.has_pending_output)
            except Exception as error:
                self.handle_job_error(error)
            if on_done:
                on_done()

        self.run_worker(run_worker, group=worker_group, exclusive=True)  # type: ignore[arg-type]

    def handle_job_error(self, error: Exception) -> None:
        """Report an exception of a job."""
        self.lab.show_error(error)

    def submit_cleanup(self, cleanup: Callable[[], object]) -> None:
        """Call `cleanup` on the engine thread, after the step that it is running."""
        self._executors[ENGINE_GROUP].submit(cleanup)

    def cancel_job(self, worker_group: str = ENGINE_GROUP) -> None:
        """Stop the group's job at its next result."""
        self.workers.cancel_group(self, worker_group)

    def ask_choice(
        self, title: str, options: Mapping[str, str], on_answer: Callable[[str], object], current: str | None = None
    ) -> None:
        """Offer the keys of `options`, each with its description, and call `on_answer` with the chosen key."""
        from lab_console.tui.widgets.modals import SelectModal

        if self._collected_menus is None:
            self.show_modal(SelectModal(title, options, current), on_answer)
        else:
            self._collected_menus.append(Menu(title, options, on_answer))

    def list_menus(self) -> list[Menu]:
        """Return the menus whose values the palette finds: those of the actions named `choose_*`.

        Such an action must have no effect but its call of `ask_choice`, which is recorded here and not shown.
        """
        menus: list[Menu] = []
        self._collected_menus = menus
        try:
            for name in dir(type(self)):
                if name.startswith("action_choose_") and self.check_action(name.removeprefix("action_"), ()):
                    with suppress(InputError, OSError):
                        getattr(self, name)()
        finally:
            self._collected_menus = None
        return menus

    def ask_text(self, title: str, on_answer: Callable[[str], object], value: str = "") -> None:
        """Prompt for a line of text that starts as `value`, and call `on_answer` with it."""
        from lab_console.tui.widgets.modals import InputModal

        self.show_modal(InputModal(title, value), on_answer)

    def show_modal[Answer](self, modal: Screen[Answer], on_answer: Callable[[Answer], object]) -> None:
        """Show `modal`. Unless it is canceled, call `on_answer`, whose input errors become notifications."""

        def handle_answer(answer: Answer | None) -> None:
            if answer is not None:
                with self.lab.handle_input_errors():
                    on_answer(answer)

        self.app.push_screen(modal, handle_answer)


def format_status(model: str, *details: str) -> str:
    """Join the short name of `model` and `details` for the tab bar."""
    return STATUS_SEPARATOR.join([format_short_name(model), *details])
