"""Evaluation: many episodes by a fixed protocol, in built-in rooms or in an outside environment."""

from collections.abc import Generator, Iterator, Sequence
from functools import partial
from itertools import batched
from time import perf_counter
from typing import NamedTuple

from engine.devices import OPTIMIZATIONS_ENABLED
from engine.envs.decoder import get_camera
from engine.envs.parallel_episodes import run_episodes, split_range
from engine.envs.protocol import BatchEnv
from engine.envs.spec import resolve_env
from engine.envs.two_rooms import TwoRoomsEnv
from engine.experiments.evaluate.env_runner import start_env_episodes
from engine.experiments.evaluate.episode_runner import EpisodeRunner, is_privileged
from engine.experiments.evaluate.provenance import build_provenance
from engine.experiments.evaluate.room_runner import RoomRunner
from engine.models.checkpoint import ARCHITECTURES, Checkpoint
from engine.models.keypoint.model import KeypointModel
from engine.planning.batch_agent import BatchAgent
from engine.results import EpisodeResult, EvaluationResult, resolve_rooms
from engine.settings import EvalSettings
from engine.strategy import MAX_ROLLOUT_STEPS
from engine.world.episodes import sample_episode
from engine.world.room import Room

BATCH_SIZES = {"cpu": 48, "cuda": 1024}  # episodes at once
MULTI_ROOM_BATCH_SIZES = {"cpu": 256, "cuda": 1024}


class _EpisodeLabel(NamedTuple):
    room: str  # or the name of an outside environment
    door: float | None
    number: int


class Evaluation:
    """Iterate over `run`, and call `build_result` at any time for the episodes that have finished.

    `rooms` replaces those that `settings` names, as when a stored result's episodes are run again. `workers` is the
    number of processes that an outside environment runs in.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: EvalSettings,
        rooms: Sequence[Room] | None = None,
        workers: int | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.settings = settings.resolve_defaults(checkpoint.metadata)
        self.rooms = resolve_rooms(settings) if rooms is None else list(rooms)
        self.env_spec = resolve_env(settings.env) if settings.env else None
        self.workers = workers
        self.episode_count = settings.trips * max(1, len(self.rooms))
        self.episodes: list[EpisodeResult] = []
        self._start_time = perf_counter()

    def run(self) -> Generator[EpisodeResult]:
        """Yield each episode's result, room by room and in order of index."""
        for episode in self._run_in_env() if self.env_spec else self._run_in_rooms():
            self.episodes.append(episode)
            yield episode

    def build_result(self) -> EvaluationResult:
        """The finished episodes, with all that is needed to repeat them."""
        metadata = self.checkpoint.metadata
        return EvaluationResult(
            **build_provenance(self.checkpoint),
            trained_doors=metadata.doors,
            trained_rooms=tuple(
                room.name for room in self.rooms if metadata.get_distribution_shift(None, room.walls) == "trained"
            ),
            adapted_rooms=tuple(room.name for room in self.rooms if metadata.is_adapted_to(room.walls)),
            privileged=is_privileged(metadata.design.model, self.settings.measure),
            settings=self.settings,
            planner=self.settings.get_planner_settings().model_dump(),
            seconds=perf_counter() - self._start_time,
            rooms=tuple(self.rooms),
            env_identity=self.env_spec.identity if self.env_spec else None,
            outcomes=tuple(self.episodes),
        )

    def _get_batch_size(self, sizes_by_device: dict[str, int]) -> int:
        planner = self.settings.get_planner_settings()
        max_size = MAX_ROLLOUT_STEPS // (planner.samples * planner.horizon)
        return max(1, min(sizes_by_device[self.checkpoint.model.device.type], max_size))

    def _run_in_rooms(self) -> Iterator[EpisodeResult]:
        """A batch spans rooms where a decision costs mostly calls, and the cost function is not built from one room."""
        model = self.checkpoint.model
        if self.settings.measure == "wavefront" and (isinstance(model, KeypointModel) or model.device.type == "cuda"):
            episodes = ((room, index) for room in self.rooms for index in range(self.settings.trips))
            for batch in batched(episodes, self._get_batch_size(MULTI_ROOM_BATCH_SIZES)):
                yield from self._run_across_rooms(batch)
            return
        seed = self.settings.seed
        for room in self.rooms:
            for indices in split_range(range(self.settings.trips), self._get_batch_size(BATCH_SIZES)):
                specs = [sample_episode(room, seed, index) for index in indices]
                runner = RoomRunner(self.checkpoint, room, specs, self.settings, seed)
                yield from _run_batch(runner, [_EpisodeLabel(room.name, room.door, index) for index in indices])

    def _run_across_rooms(self, episodes: Sequence[tuple[Room, int]]) -> Iterator[EpisodeResult]:
        seed = self.settings.seed
        room_indices: dict[Room, int] = {}
        assignments = [room_indices.setdefault(room, len(room_indices)) for room, _ in episodes]
        env = TwoRoomsEnv(list(room_indices), self.checkpoint.model.device, get_camera(self.checkpoint))
        start = env.start(seed, [sample_episode(room, seed, index) for room, index in episodes], assignments)
        runner = EpisodeRunner(env, BatchAgent(self.checkpoint, self.settings), start)
        return _run_batch(runner, [_EpisodeLabel(room.name, room.door, index) for room, index in episodes])

    def _run_in_env(self) -> Iterator[EpisodeResult]:
        assert self.env_spec
        # Another process cannot unpickle a plug-in model, and does not inherit `untuned`.
        use_processes = (
            self.checkpoint.model.device.type == "cpu"
            and type(self.checkpoint.model) in ARCHITECTURES.values()
            and OPTIMIZATIONS_ENABLED.get()
        )
        run_batch = partial(_run_env_batch, self.checkpoint, self.settings)
        batch_size = self._get_batch_size(BATCH_SIZES)
        return run_episodes(
            self.env_spec, run_batch, self.settings.trips, batch_size, self.workers, use_processes=use_processes
        )


def _run_env_batch(
    checkpoint: Checkpoint, settings: EvalSettings, env: BatchEnv, indices: range
) -> Iterator[EpisodeResult]:
    runner = start_env_episodes(checkpoint, env, indices, settings, settings.seed)
    return _run_batch(runner, [_EpisodeLabel(env.name, None, index) for index in indices])


def _run_batch(runner: EpisodeRunner, labels: Sequence[_EpisodeLabel]) -> Iterator[EpisodeResult]:
    """Yield each result once all earlier episodes have ended, so that an interruption keeps an unbiased prefix."""
    finished_count = 0
    while not runner.done:
        runner.step()
        first_active = len(labels) if runner.done else int(runner.active[0])
        if first_active == finished_count:
            continue
        success, step_counts, unreachable, had_flat_cost = (
            tensor.tolist()
            for tensor in (
                runner.success,
                runner.step_counts,
                runner.unreachable,
                runner.agent.controller.had_flat_cost,
            )
        )
        for env_index in range(finished_count, first_active):
            path_ratio = runner.compute_path_ratio(env_index)
            yield EpisodeResult(
                **labels[env_index]._asdict(),
                reached=success[env_index],
                steps=step_counts[env_index],
                path_ratio=None if path_ratio is None else round(path_ratio, 4),
                unreachable=unreachable[env_index],
                flat=had_flat_cost[env_index],
            )
        finished_count = first_active


def run_evaluation(checkpoint: Checkpoint, settings: EvalSettings) -> EvaluationResult:
    """Run a whole evaluation."""
    evaluation = Evaluation(checkpoint, settings)
    for _ in evaluation.run():
        pass
    return evaluation.build_result()


def evaluate_episodes(checkpoint: Checkpoint, settings: EvalSettings) -> Generator[EpisodeResult]:
    """Yield each episode's result as it finishes."""
    return Evaluation(checkpoint, settings).run()
