"""The base class of the screens that run a planner: a configuration, its menus, and jobs that follow it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Protocol

from engine.plugins import is_plugin
from engine.strategy import PlanSettings
from lab_console.tui.episode_session import PlanningConfig
from lab_console.tui.pickers import choose_model, fits_current_domain, open_in_own_domain
from lab_console.tui.screen import ENGINE_START_DELAY, LabScreen, format_status

DEFAULT_CHOICE = "best"


class Session[Config](Protocol):
    """The engine objects that follow a screen's configuration."""

    device: str

    def apply_config(self, config: Config) -> list[Any]:
        """Return one episode for each model of `config`. This is called on the engine thread."""


class EpisodeScreen[Config: PlanningConfig](LabScreen):
    """A subclass defines `sync_engine`, which redraws what it can at once and calls `run_episode_job` for the rest."""

    COST_FUNCTIONS: ClassVar[Mapping[str, str]]  # the descriptions of those in the menu, by name
    OFFERS_SIMULATOR: ClassVar[bool]

    def __init__(self, config: Config, session: Session[Config]) -> None:
        super().__init__()
        self.config = config
        self.session = session
        self.accepted_config: Config | None = None  # the latest one for which the engine returned a result
        self._has_started = False

    def sync_engine(self) -> None:
        """Start the job for the current state."""
        raise NotImplementedError

    def redraw(self) -> None:
        """Update the widgets from the configuration and the engine's latest result."""
        raise NotImplementedError

    def on_screen_resume(self) -> None:
        if not self._has_started:
            self._has_started = True
            self.call_after_refresh(self.set_timer, ENGINE_START_DELAY, self.sync_engine)

    def get_status(self) -> str:
        return format_status(self.config.models[0], self.session.device)

    @property
    def is_preparing(self) -> bool:
        """Whether the engine has yet to return a result for these models and settings, which can take seconds."""
        accepted = self.accepted_config
        return accepted is None or (accepted.models, accepted.settings) != (self.config.models, self.config.settings)

    def update_config(self, **changes: Any) -> None:
        """Replace fields of the configuration, and start the job for the result."""
        config = replace(self.config, **changes)
        self.check_config(config)
        self.config = config
        self.sync_engine()

    def check_config(self, config: Config) -> None:
        """Raise InputError for a configuration that can be rejected without the engine."""

    def update_settings(self, **values: Any) -> None:
        """Replace fields of the plan settings. None restores a field's default."""
        self.update_config(settings=PlanSettings.parse(self.config.settings.model_dump() | values))

    def run_episode_job[Result](
        self,
        job: Callable[[list[Any]], Iterable[Result]],
        on_result: Callable[[Result], object],
        frame_interval: float,
        on_done: Callable[[], object],
    ) -> None:
        """Run `job` on the episodes of the current configuration. If the engine rejects that, revert it."""
        config = self.config
        has_result = False

        def handle_result(result: Result) -> None:
            nonlocal has_result
            if not has_result:
                has_result = True
                self.accept_config(config)
            on_result(result)

        def handle_done() -> None:
            if not has_result and self.accepted_config and self.accepted_config != config:
                self.config = self.accepted_config
                self.sync_engine()
            else:
                on_done()

        self.run_job(
            lambda: job(self.session.apply_config(config)),
            handle_result,
            frame_interval=frame_interval,
            on_done=handle_done,
            uses_device=True,
        )

    def accept_config(self, config: Config) -> None:
        """Record that the engine has returned a result for `config`."""
        self.accepted_config = config
        self.lab.device = self.session.device
        self.update_tab_bar()

    def action_choose_model(self) -> None:
        current_model, *other_models = self.config.models

        def use_model(model: str) -> None:
            if fits_current_domain(self, model, current_model):
                self.update_config(models=(model, *other_models))
            else:
                open_in_own_domain(self, self.lab.tab, model)

        choose_model(self, use_model, current_model, simulator=self.OFFERS_SIMULATOR)

    def action_choose_cost_function(self) -> None:
        self.choose_component("measure", self.COST_FUNCTIONS, lambda name: self.update_settings(measure=name))

    def choose_component(
        self, setting: str, options: Mapping[str, str], on_chosen: Callable[[str | None], object]
    ) -> None:
        """Offer `options` and a plug-in for `setting`, "measure" or "planner". The model's default is None."""

        def handle_choice(name: str) -> None:
            if is_plugin(name):
                self.ask_text(f"Your {setting}, as file.py:Name", on_chosen)
            else:
                on_chosen(None if name == DEFAULT_CHOICE else name)

        options = {
            DEFAULT_CHOICE: "the best label-free one for this model",
            **options,
            "file.py:Name": "one of your own",
        }
        self.ask_choice(setting.title(), options, handle_choice, getattr(self.config.settings, setting))
