"""The app: tab switching, global key bindings, and quitting without losing work."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any, ClassVar

from textual._callback import invoke
from textual.app import SystemCommand
from textual.binding import Binding, BindingType
from textual.screen import Screen

from engine.errors import InputError
from lab_console.draw.colors import DARK_THEME, LIGHT_THEME
from lab_console.tui.base_app import TABS, BaseApp, TourCaption
from lab_console.tui.keys import get_active_keys
from lab_console.tui.messages import OpenRequested
from lab_console.tui.screen import LabScreen
from lab_console.tui.widgets.bars import KeyBar, TabBar

ENV_MODES = {"door": "env_episode", "planner": "env_planner", "adapt": "env_adapt"}  # by tab, while `env` is set


class LabApp(BaseApp):
    """The terminal lab. Each tab is a Textual mode, whose module is imported when the tab is first opened."""

    TITLE = "Two Rooms Lab"
    CSS_PATH = "lab.tcss"
    ENABLE_COMMAND_PALETTE = False  # `PaletteModal` replaces it
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (110, "-wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "-short"), (34, "-tall")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        *(Binding(str(number), f"switch_tab('{tab}')") for number, tab in enumerate(TABS, 1)),
        Binding("question_mark", "show_help"),
        Binding("exclamation_mark", "show_command"),
        Binding("colon,ctrl+p", "show_palette"),
        Binding("L", "toggle_theme"),
        Binding("T", "toggle_tour"),
        Binding("left_square_bracket", "step_tour(-1)"),
        Binding("right_square_bracket", "step_tour(1)"),
        Binding("q", "quit"),
        Binding("ctrl+c", "interrupt", priority=True),
    ]

    def __init__(self, *arguments: Any, tour: bool = False, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._starts_with_tour = tour
        self._tour_index = 0  # the tour resumes at the step at which it was left
        self._blank_screen: LabScreen | None = None
        self.animation_level = "none"
        self._tab_screens: dict[str, LabScreen] = {}  # by mode
        self._discarding_screens: set[LabScreen] = set()  # whose unsaved work the user has chosen to discard

    def get_default_screen(self) -> Screen:
        """Return an empty screen, which is painted while the first tab's modules load."""
        self._blank_screen = LabScreen()
        self._blank_screen.is_loaded.clear()
        return self._blank_screen

    def on_ready(self) -> None:
        self.call_later(self._open_first_screen)

    async def _open_first_screen(self) -> None:
        await (self.action_toggle_tour() if self._starts_with_tour else self.action_switch_tab(self.tab))
        if self._blank_screen:
            self._blank_screen.is_loaded.set()

    async def action_switch_tab(self, tab: str) -> None:
        """Show `tab`. Its mode `env_episode`, for example, is `EnvEpisodeScreen` in screens/env_episode.py."""
        mode = ENV_MODES.get(tab, tab) if self.env else tab
        self.tab = tab
        if mode not in self._tab_screens:
            module = import_module(f"lab_console.tui.screens.{mode}")
            screen = self._tab_screens[mode] = getattr(module, f"{mode.title().replace('_', '')}Screen")()
            self.add_mode(mode, lambda: screen)
        await self.switch_mode(mode)

    def on_open_requested(self, request: OpenRequested) -> None:
        self.call_later(self._open, request)

    async def _open(self, request: OpenRequested) -> None:
        if request.env != self.env:
            self.model = request.model  # the previous one does not fit this environment
        self.env = request.env
        await self.action_switch_tab(request.tab)
        with self.handle_input_errors():
            self._tab_screens[self.current_mode].open(request)

    async def action_toggle_tour(self) -> None:
        """Start or resume the guided tour, or leave it with the lab as it is."""
        if self.tour_caption:
            self._set_tour_caption(None)
        else:
            await self._open_tour_step(self._tour_index)

    async def action_step_tour(self, offset: int) -> None:
        if self.tour_caption:
            await self._open_tour_step(max(self._tour_index + offset, 0))

    async def _open_tour_step(self, index: int) -> None:
        from lab_console.tui.tour import build_tour

        steps = build_tour()
        self._tour_index = index % len(steps)
        if index == len(steps):
            self._set_tour_caption(None)
            self.notify("That was the tour's last step. ? lists the keys, and T starts it again.")
            return
        step = steps[index]
        self._set_tour_caption(TourCaption(f"Tour, step {index + 1} of {len(steps)}: {step.title}", step.lines))
        await self._open(step.request)

    def _set_tour_caption(self, caption: TourCaption | None) -> None:
        self.tour_caption = caption
        if isinstance(self.screen, LabScreen):
            self.screen.update_tab_bar()

    async def on_tab_bar_tab_clicked(self, event: TabBar.TabClicked) -> None:
        await self.run_action(f"switch_tab('{event.tab}')")

    def on_key_bar_key_clicked(self, event: KeyBar.KeyClicked) -> None:
        self.simulate_key(event.key)

    def action_show_help(self) -> None:
        from lab_console.tui.help import HelpModal

        self.push_screen(HelpModal(self.get_tab_titles()[self.tab], self.screen))

    def action_show_palette(self) -> None:
        from lab_console.tui.widgets.palette import PaletteModal

        async def run_command(command: SystemCommand) -> None:
            with self.handle_input_errors():
                await invoke(command.callback)

        def schedule_command(command: SystemCommand | None) -> None:
            if command:
                self.call_later(run_command, command)

        self.push_screen(PaletteModal(self.get_system_commands(self.screen)), schedule_command)

    def action_show_command(self) -> None:
        from lab_console.tui.widgets.modals import TextModal

        if isinstance(self.screen, LabScreen) and self.screen.get_command():
            command_line = self.screen.get_command_line()
            self.copy_to_clipboard(command_line)
            self.push_screen(TextModal("The same from a shell", command_line, "sent to the clipboard · esc close"))

    def action_toggle_theme(self) -> None:
        if not self.capabilities.color_count:
            raise InputError("the light theme needs colors, and this terminal has none")
        theme = LIGHT_THEME if self.capabilities.theme is DARK_THEME else DARK_THEME
        self.set_capabilities(replace(self.capabilities, theme=theme))

    def get_system_commands(self, screen: Screen) -> Iterable[SystemCommand]:
        """Return the entries of the command palette. Values and terms appear only in the results of a search."""
        from lab_console.formatting.glossary import TERMS
        from lab_console.tui.widgets.modals import TextModal

        for key in get_active_keys(screen):
            yield SystemCommand(key.tooltip, f"key: {key.label}", partial(self.simulate_key, key.key))
        for number, (tab, title) in enumerate(self.get_tab_titles().items(), 1):
            yield SystemCommand(f"Go to {title}", f"key: {number}", partial(self.action_switch_tab, tab))
        yield SystemCommand("Show the command for this screen", "key: !", partial(self.run_action, "show_command"))
        yield SystemCommand("Switch between the light and the dark theme", "key: L", partial(self.simulate_key, "L"))
        yield SystemCommand("Start or leave the guided tour", "key: T", self.action_toggle_tour)
        yield SystemCommand("Help", "key: ?", self.action_show_help)
        yield SystemCommand("Quit", "key: q", self.action_quit)
        for menu in screen.list_menus() if isinstance(screen, LabScreen) else ():
            for value, description in menu.options.items():
                yield SystemCommand(f"{menu.title}: {value}", description, partial(menu.on_answer, value), False)

        def show_definition(name: str, definition: str) -> None:
            self.push_screen(TextModal(name, self.capabilities.spell_symbols(definition)))

        for name, standard_name, meaning in TERMS:
            definition = f"{standard_name}. {meaning}"
            yield SystemCommand(f"Glossary: {name}", definition, partial(show_definition, name, definition), False)

    async def action_quit(self) -> None:
        """Quit, after asking whether to save or discard each screen's unsaved work."""
        self._confirm_quit(frozenset())

    def _confirm_quit(self, discarding_screens: frozenset[LabScreen]) -> None:
        for screen in self._tab_screens.values():
            if screen.has_unsaved_work and screen not in discarding_screens:
                screen.ask_about_unsaved_work(
                    "quit",
                    on_saved=partial(self._confirm_quit, discarding_screens),
                    on_discarded=partial(self._confirm_quit, discarding_screens | {screen}),
                )
                return
        self._discarding_screens |= discarding_screens
        self.exit()

    def action_interrupt(self) -> None:
        """Quit at once. If a recovery file cannot be written, the error is shown and the app stays open."""
        for screen in self._tab_screens.values():
            self._write_recovery_file(screen)
        self.exit()

    def on_unmount(self) -> None:
        """This runs on every exit, including a signal, a closed terminal and a crash."""
        for screen in self._tab_screens.values():
            try:
                self._write_recovery_file(screen)
            except Exception as error:  # the terminal must still be restored
                from engine.runs.failures import format_error

                self.exit_messages.append(f"the fine-tuned model could not be saved: {format_error(error)}")

    def _write_recovery_file(self, screen: LabScreen) -> None:
        if screen not in self._discarding_screens and (path := screen.write_recovery_file()):
            self.exit_messages.append(f"the fine-tuned model is saved in {path}")
