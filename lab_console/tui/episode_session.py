"""The configuration of an episode in the built-in room, and the engine objects that follow it."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from engine.settings import DEFAULT_EVAL_SEED
from engine.strategy import PlanSettings
from engine.world.episodes import EpisodeSpec
from lab_console.tui.room_editor import RoomEditorState

if TYPE_CHECKING:
    from engine.experiments.interactive.room_episode import InteractiveEpisode
    from engine.models.checkpoint import Checkpoint


@dataclass(frozen=True, kw_only=True)
class PlanningConfig:
    """What the user has selected, apart from the environment."""

    models: tuple[str, ...]  # one, or two side by side
    settings: PlanSettings
    seed: int = DEFAULT_EVAL_SEED
    restart_count: int = 0  # incremented to restart the same episode

    def format_options(self, episode_index: int) -> list[object]:
        """Return the options of `lab plan` that differ from their defaults, apart from the environment's."""
        values = self.settings.model_dump(include={"measure", "planner", "samples", "horizon", "rounds", "elites"})
        values["lambda"] = self.settings.temperature
        values["versus"] = self.models[1] if len(self.models) > 1 else None
        values["trip"] = episode_index or None
        values["seed"] = None if self.seed == DEFAULT_EVAL_SEED else self.seed
        return [word for name, value in values.items() if value is not None for word in (f"--{name}", value)]


@dataclass(frozen=True, kw_only=True)
class EpisodeConfig(PlanningConfig):
    """An episode in the built-in room."""

    layout: RoomEditorState
    episode: EpisodeSpec

    def to_command(self) -> list[object]:
        """Return the arguments of the equivalent `lab plan`."""
        start, goal = (f"{x!r},{y!r}" for x, y in (self.episode.start, self.episode.goal))
        location = [*self.layout.to_options(), "--start", start, "--goal", goal]
        return ["plan", self.models[0], *location, *self.format_options(self.episode.index)]


class EpisodeSession:
    """Holds one episode for each model. Only the engine thread may call its methods."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._config: EpisodeConfig | None = None
        self._checkpoints: dict[str, Checkpoint] = {}
        self._episodes: list[InteractiveEpisode] = []

    def apply_config(self, config: EpisodeConfig) -> list[InteractiveEpisode]:
        """Return the episodes of `config`. Episodes in progress continue if only the room has changed."""
        from engine.devices import find_device
        from engine.envs.oracle import open_model
        from engine.experiments.interactive.room_episode import InteractiveEpisode

        room = config.layout.room
        is_same_episode = self._config is not None and replace(self._config, layout=config.layout) == config
        if is_same_episode and all(episode.runner.room == room for episode in self._episodes):
            return self._episodes
        if is_same_episode and all(episode.prediction_errors and not episode.runner.done for episode in self._episodes):
            for episode in self._episodes:
                episode.set_room(room)
        else:
            device = find_device(self.device)
            checkpoints = {name: self._checkpoints.get(name) or open_model(name, device) for name in config.models}
            self._episodes = [
                InteractiveEpisode(checkpoints[name], room, config.episode, config.settings, config.seed)
                for name in config.models
            ]
            self._checkpoints = checkpoints
            self.device = str(device)
        if is_same_episode:  # the room is being edited, and the new heatmap must follow at once
            for episode in self._episodes:
                episode.request_preview()
        self._config = config
        return self._episodes
