"""The failed episodes of a study or of a result of `lab eval`, with all that is needed to run each again."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from engine.card import parse_model_name
from engine.errors import InputError
from engine.plugins import is_plugin
from engine.settings import EvalSettings
from engine.strategy import PlanSettings
from engine.world.episodes import sample_episode
from engine.world.room import Room
from lab_console.tui.episode_session import PlanningConfig
from lab_console.tui.messages import OpenRequested

if TYPE_CHECKING:
    from engine.results import EvaluationResult
    from engine.studies.quantities import FailedEpisode
    from engine.studies.report import StudyReport


@dataclass(frozen=True)
class SavedEpisode:
    """One episode of an evaluation."""

    model: str
    model_title: str
    evaluation: EvalSettings
    episode_index: int
    location_name: str
    room: Room | None  # None in the outside environment `evaluation.env`

    @property
    def settings(self) -> PlanSettings:
        """How the episode was planned."""
        return PlanSettings.parse(self.evaluation.model_dump(include=set(PlanSettings.model_fields)))

    def to_request(self) -> OpenRequested:
        """Return the request that opens the episode on the first tab."""
        seed = self.evaluation.seed
        return OpenRequested(
            "door",
            self.model,
            self.evaluation.env,
            room=self.room,
            episode=sample_episode(self.room, seed, self.episode_index) if self.room else None,
            settings=self.settings,
            seed=seed,
            episode_index=self.episode_index,
        )

    def to_command(self) -> list[object]:
        """Return the arguments of the `lab diagnose` that analyzes an episode in a room."""
        assert self.room
        if self.room.door is None:  # a room from a file is named after the file's stem
            paths = (name for name in self.evaluation.rooms if Path(name).stem == self.location_name)
            location: list[object] = ["--room", next(paths, self.location_name)]
        else:
            location = ["--door", self.room.door]
        config = PlanningConfig(models=(self.model,), settings=self.settings, seed=self.evaluation.seed)
        options = [*config.format_options(episode_index=0), "--grid", self.evaluation.grid]
        return ["diagnose", self.model, *location, "--trip", self.episode_index, *options]


def list_study_failures(
    report: StudyReport, failures: Sequence[FailedEpisode], config_directory: Path
) -> list[SavedEpisode]:
    """Return the `failures` of one row. An environment with arguments gets its TOML file in `config_directory`."""
    from engine.studies.tasks import Baseline, EnvEvaluationTask

    episodes = []
    for failure in failures:
        task = failure.evaluation
        if not isinstance(task.model, Baseline) and not report.store.get_model_path(task.model).exists():
            raise InputError(f"the model {task.model.name} is not stored: train it with lab reproduce {report.name}")
        settings = task.settings
        is_in_env = isinstance(task, EnvEvaluationTask)
        if isinstance(task, EnvEvaluationTask) and task.env.arguments:
            path = config_directory / f"{task.env.label}.toml"
            path.write_bytes(task.env.format_config(task.env.name))
            settings = settings.copy_with(env=str(path))
        model = report.store.get_model_name(task.model)
        room = None if is_in_env else failure.room
        episodes.append(SavedEpisode(model, task.model.title, settings, failure.episode_index, failure.room_name, room))
    return episodes


def list_result_failures(result: EvaluationResult) -> list[SavedEpisode]:
    """Return the failed episodes of `result`, in its stored rooms."""
    return [
        SavedEpisode(result.model, result.model, result.settings, outcome.number, layout.name, room)
        for layout, outcomes in result.group_by_room()
        for room in [layout if isinstance(layout, Room) else None]
        for outcome in outcomes
        if not outcome.reached
    ]


def list_code_names(result: EvaluationResult) -> list[str]:
    """Return the plug-ins and the Gymnasium `module:Id` that repeating an episode of `result` would run."""
    from engine.envs.spec import resolve_env

    settings = result.settings
    names = [parse_model_name(result.model)[1], settings.measure, settings.planner]
    code_names = [name for name in names if name and is_plugin(name)]
    if settings.env and ":" in (env_name := resolve_env(settings.env).env):
        code_names.append(env_name)
    return code_names


def check_result_is_repeatable(result: EvaluationResult) -> None:
    """Raise InputError if the model or the environment has changed since `result` was made. This loads the model."""
    from engine.envs.oracle import open_model
    from engine.envs.spec import resolve_env

    if result.settings.env and resolve_env(result.settings.env).identity != result.env_identity:
        raise InputError(f"the environment {result.settings.env} has changed since this result was made")
    if (digest := open_model(result.model).digest) != result.digest:
        raise InputError(f"{result.model} has the digest {digest}, but this result was made with {result.digest}")
