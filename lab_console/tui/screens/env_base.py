"""What the screens of an outside environment share: its menu, and the lifetime of its worker process."""

from typing import ClassVar

from textual.binding import Binding

from engine.envs.maze_editing import MazeEditError
from engine.settings import DEFAULT_EVAL_SEED
from engine.strategy import PlanSettings
from lab_console.draw.episode import COST_FUNCTION_DESCRIPTIONS
from lab_console.tui.env_picker import choose_env_and_model
from lab_console.tui.env_session import EnvEpisodeConfig, EnvSession
from lab_console.tui.messages import OpenRequested
from lab_console.tui.pickers import shorten_model_name
from lab_console.tui.screens.episode_base import EpisodeScreen

ENV_BINDINGS = [
    Binding("n", "change_episode(1)", "next trip", tooltip="Go to the next trip of lab eval"),
    Binding("N", "change_episode(-1)", "previous trip", show=False, tooltip="Go to the previous trip"),
    Binding("m", "choose_model", "model", tooltip="Choose the model"),
    Binding("c", "choose_cost_function", "measure", tooltip="Choose the measure of progress"),
    Binding("l,E", "choose_env", "env", tooltip="Choose another environment"),
]


class EnvScreen(EpisodeScreen[EnvEpisodeConfig]):
    """An `EpisodeScreen` in an outside environment. It follows the model and the environment of the other tabs."""

    COST_FUNCTIONS: ClassVar = {name: COST_FUNCTION_DESCRIPTIONS[name] for name in ("wavefront", "code", "closest")}
    OFFERS_SIMULATOR = False
    DEFAULT_SETTINGS: ClassVar = PlanSettings()
    session: EnvSession

    def __init__(self) -> None:
        assert self.lab.env
        model = shorten_model_name(self.lab.model)
        config = EnvEpisodeConfig(models=(model,), env=self.lab.env, settings=self.DEFAULT_SETTINGS)
        super().__init__(config, EnvSession(self.lab.device))
        self._shared_selection = self.lab.model, self.lab.env  # as of this screen's last use

    def on_screen_resume(self) -> None:
        if self.lab.env and (self.lab.model, self.lab.env) != self._shared_selection:
            self.open(OpenRequested(self.lab.tab, self.lab.model, self.lab.env))

    def on_unmount(self) -> None:
        self.submit_cleanup(self.session.close)

    def open(self, request: OpenRequested) -> None:
        assert request.env
        self._shared_selection = self.lab.model, request.env
        self.update_config(
            models=(shorten_model_name(request.model),),
            env=request.env,
            episode_index=request.episode_index,
            toggled_cells=frozenset(),
            settings=request.settings or self.DEFAULT_SETTINGS,
            seed=DEFAULT_EVAL_SEED if request.seed is None else request.seed,
            restart_count=self.config.restart_count + 1,
        )

    def accept_config(self, config: EnvEpisodeConfig) -> None:
        if self.is_current:
            self.lab.model = config.models[0]
            self.lab.env = config.env
            self._shared_selection = self.lab.model, self.lab.env
        super().accept_config(config)

    def handle_job_error(self, error: Exception) -> None:
        """The worker process may have crashed or timed out, so the next job starts a new one."""
        if not isinstance(error, MazeEditError):
            self.submit_cleanup(self.session.close)
        super().handle_job_error(error)

    def action_change_episode(self, offset: int) -> None:
        self.update_config(episode_index=max(self.config.episode_index + offset, 0), toggled_cells=frozenset())

    def action_choose_env(self) -> None:
        choose_env_and_model(self, self.config.models[0])
