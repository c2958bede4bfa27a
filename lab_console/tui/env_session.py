"""The configuration of an episode in an outside environment, and the engine objects that follow it."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from engine.envs.maze_editing import Cell
from engine.errors import InputError
from lab_console.tui.episode_session import PlanningConfig

if TYPE_CHECKING:
    from engine.envs.gymnasium_env import GymnasiumEnv
    from engine.experiments.interactive.frame_episode import FrameEpisode
    from engine.models.checkpoint import Checkpoint


@dataclass(frozen=True, kw_only=True)
class EnvEpisodeConfig(PlanningConfig):
    """An episode of one model in an outside environment."""

    env: str  # as `--env` takes it
    episode_index: int = 0
    toggled_cells: frozenset[Cell] = frozenset()  # of a maze: those that differ from the episode's own layout

    def to_command(self) -> list[object]:
        """Return the arguments of the equivalent `lab plan`."""
        if self.toggled_cells:
            raise InputError("no command names a maze whose cells are edited: press u to restore them")
        return ["plan", self.models[0], "--env", self.env, *self.format_options(self.episode_index)]


class EnvSession:
    """Holds the environment's worker process and the episode. Only the engine thread may call its methods."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._config: EnvEpisodeConfig | None = None  # of `_episodes`
        self._episodes: list[FrameEpisode] = []
        self._checkpoints: dict[str, Checkpoint] = {}
        self._env: GymnasiumEnv | None = None

    def apply_config(self, config: EnvEpisodeConfig) -> list[FrameEpisode]:
        """Return the episode of `config`, which continues if nothing but a maze's cells has changed."""
        from engine.devices import find_device
        from engine.envs.gymnasium_env import open_env
        from engine.envs.oracle import open_model
        from engine.envs.spec import resolve_env
        from engine.experiments.interactive.frame_episode import FrameEpisode

        previous = self._config
        if config == previous:
            return self._episodes
        is_same_episode = previous is not None and replace(previous, toggled_cells=config.toggled_cells) == config
        if previous and is_same_episode and not self._episodes[0].runner.done:
            self._episodes[0].toggle_cells(config.toggled_cells ^ previous.toggled_cells)
            self._config = config
            return self._episodes
        device = find_device(self.device)
        (model,) = config.models
        checkpoint = self._checkpoints.get(model) or open_model(model, device)
        spec = resolve_env(config.env)  # differs once one of its files has been edited
        if self._env is None or self._env.spec != spec:
            self.close()
            self._env = open_env(spec, workers=1)
        self._config = None  # the reset ends the previous episode, even if the new one is then rejected
        self._episodes = [FrameEpisode(checkpoint, self._env, config.episode_index, config.settings, config.seed)]
        if config.toggled_cells:
            self._episodes[0].toggle_cells(config.toggled_cells)
        self._checkpoints = {model: checkpoint}
        self._config = config
        self.device = str(device)
        return self._episodes

    def close(self) -> None:
        """Stop the worker process. The next `apply_config` starts a new one."""
        if self._env:
            self._env.close()
        self._env = None
        self._config = None
