"""Planning with the keypoint model's wavefront: a field, a batch of agents, one episode and a whole evaluation."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch

from engine.card import BUNDLED_PREFIX
from engine.devices import untuned
from engine.envs.two_rooms import TwoRoomsEnv
from engine.experiments.evaluate.evaluation import run_evaluation
from engine.models.checkpoint import load_checkpoint
from engine.planning.agent import Agent
from engine.planning.batch_agent import BatchAgent
from engine.settings import EvalSettings
from engine.world.room import NINE_DOORS, standard_room
from lab_console.bench.maze_problem import MazeProblem
from lab_console.bench.measurement import Measurement, compare_to_baseline, compare_to_maximum, format_duration
from lab_console.bench.planning_problem import SEED, PlanningProblem
from lab_console.bench.replay import record_episodes
from lab_console.bench.timing import TimedCall, measure_median_time, measure_median_times

FIELD_IMAGE_SIZE = 64
# The targets, by device type. A device type that is absent has none.
MIN_FIELD_SPEEDUP = {"cpu": 4}
MAX_FIELD_MILLISECONDS = {"cuda": 1}
MIN_BATCH_SPEEDUP = {"cpu": 8, "cuda": 30}
MIN_EPISODE_SPEEDUP = {"cpu": 100}
MIN_EVALUATION_SPEEDUP = {"cpu": 5}
MAX_EVALUATION_SECONDS = {"cuda": 0.3}


def run_benchmarks(
    device: torch.device, env_count: int = 64, single_episode_count: int = 4, episodes_per_door: int = 24
) -> Iterator[Measurement]:
    """The comparison with the reduced CEM needs scikit-fmm, for the walking distance."""
    yield from _measure_field(device)
    yield _compare_agents(device, env_count)
    if find_spec("skfmm"):
        yield _compare_single_episodes(device, single_episode_count)
    yield from _compare_evaluations(device, episodes_per_door)


def _measure_field(device: torch.device) -> Iterator[Measurement]:
    name = f"a {FIELD_IMAGE_SIZE} px field"
    compute_field = MazeProblem(FIELD_IMAGE_SIZE, device).compute_field
    compute_eager_field = untuned()(MazeProblem(FIELD_IMAGE_SIZE, device).compute_field)
    seconds, eager_seconds = measure_median_times([TimedCall(compute_field), TimedCall(compute_eager_field)], device)
    yield compare_to_maximum(name, 1000 * seconds, "ms", MAX_FIELD_MILLISECONDS.get(device.type), "keypoint, in a maze")
    yield compare_to_baseline(
        f"{name} against eager float32", eager_seconds, seconds, MIN_FIELD_SPEEDUP.get(device.type)
    )


def _compare_agents(device: torch.device, env_count: int) -> Measurement:
    batch_agent = BatchAgent.load(f"{BUNDLED_PREFIX}keypoint", device=str(device))
    episodes = record_episodes(batch_agent, TwoRoomsEnv([standard_room(door) for door in NINE_DOORS]), env_count)
    replay = partial(episodes.replay_separately, Agent(batch_agent))
    calls = TimedCall(partial(episodes.replay_as_batch, batch_agent)), TimedCall(replay, partial(replay, 1))
    seconds, separate_seconds = measure_median_times(calls, device)
    name = f"BatchAgent with {env_count} environments against {env_count} Agents"
    note = f"keypoint, {episodes.action_count:,} actions at nine doors"
    return compare_to_baseline(name, separate_seconds, seconds, MIN_BATCH_SPEEDUP[device.type], note)


def _compare_single_episodes(device: torch.device, episode_count: int) -> Measurement:
    """Each side runs every episode in a batch of one, and the two take turns from episode to episode."""
    problems = (
        PlanningProblem("keypoint", device),
        PlanningProblem("spatial", device, measure="walking", planner="cem-reduced"),
    )
    results = np.array([[_measure_episode(problem, index) for problem in problems] for index in range(episode_count)])
    (seconds, success_count), (baseline_seconds, baseline_success_count) = results.sum(0).tolist()
    name = "one episode: keypoint against reduced CEM with walking distance"
    note = f"mean of {episode_count}, of which {success_count:.0f} and {baseline_success_count:.0f} reached"
    target = MIN_EPISODE_SPEEDUP.get(device.type)
    return compare_to_baseline(name, baseline_seconds / episode_count, seconds / episode_count, target, note)


def _measure_episode(problem: PlanningProblem, episode_index: int) -> tuple[float, bool]:
    """The seconds of one episode, and its success."""
    successes = []

    def run_episode() -> None:
        runner = problem.make_runner(episode_index)
        runner.run()
        successes.append(bool(runner.success[0]))

    return measure_median_time(run_episode, problem.device, lambda: problem.make_runner().step()), successes[0]


def _compare_evaluations(device: torch.device, episodes_per_door: int) -> Iterator[Measurement]:
    episode_count = len(NINE_DOORS) * episodes_per_door
    evaluations = [TimedEvaluation(name, device, episodes_per_door) for name in ("keypoint", "spatial")]
    seconds, spatial_seconds = measure_median_times([evaluation.call for evaluation in evaluations], device)
    name = f"{episode_count} episodes after start-up"
    note = f"keypoint, {format_duration(seconds / episode_count)} each"
    yield compare_to_maximum(name, seconds, "s", MAX_EVALUATION_SECONDS.get(device.type), note)
    name = f"{episode_count} episodes: keypoint against spatial"
    note = " and ".join(str(evaluation.success_count) for evaluation in evaluations) + " reached"
    yield compare_to_baseline(name, spatial_seconds, seconds, MIN_EVALUATION_SPEEDUP.get(device.type), note)


class TimedEvaluation:
    """An evaluation of a bundled model at the nine doors. Running `call` sets `success_count`."""

    def __init__(self, model_name: str, device: torch.device, episodes_per_door: int) -> None:
        self._checkpoint = load_checkpoint(BUNDLED_PREFIX + model_name, device)
        settings = EvalSettings.parse({"trips": episodes_per_door, "seed": SEED})
        warm_up = partial(self._evaluate, settings.copy_with(doors=NINE_DOORS[:1], trips=1))
        self.call = TimedCall(partial(self._evaluate, settings), warm_up)
        self.success_count = 0

    def _evaluate(self, settings: EvalSettings) -> None:
        self.success_count = sum(outcome.reached for outcome in run_evaluation(self._checkpoint, settings).outcomes)
