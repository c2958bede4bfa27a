"""One episode that a user watches, in any environment: the planner's iterations and the steps, as plain arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.experiments.evaluate.episode_runner import EpisodeRunner
from engine.experiments.evaluate.provenance import build_provenance
from engine.experiments.interactive.model_view import ModelView, capture_latent
from engine.planning.sampling import Round
from engine.strategy import PlanSettings
from engine.tensors import to_array
from engine.world.geometry import Array

SHOWN_SAMPLE_COUNT = 30  # more trajectories would only clutter the drawing


@dataclass(frozen=True, eq=False)
class PlanSnapshot:
    """An iteration of the planner. Its positions are predicted, and start at the agent."""

    iteration: int
    trajectories: Array  # [samples, points, 2], a subset that includes the samples of most weight
    weights: Array  # [samples]
    best_trajectory: Array  # [points, 2]
    is_flat: bool  # all samples had the same cost


@dataclass(frozen=True)
class IterationMetrics:
    """How well an iteration of the planner did. The field names are keys of `lab plan --search --json`.

    The figures on crossing are None unless the standard wall lies between the agent and its goal.
    """

    round: int
    routes: int  # the number of samples
    crossing: float | None  # the fraction of samples that the model predicts to end beyond the wall
    carrying: float  # the effective sample size: 1 / Σ weight²
    plan_crosses: bool | None  # these two are what would really happen, where the true dynamics are known
    plan_reaches: bool | None


@dataclass(frozen=True, eq=False, kw_only=True)
class BaseSnapshot:
    """The state of an episode in any environment."""

    model: str
    failure: str | None  # why the model failed validation
    settings: PlanSettings  # with measure and planner named
    max_steps: int
    prediction_errors: tuple[float, ...]  # for each step
    plan: PlanSnapshot | None
    heatmap: Array | None  # [rows, columns], in the orientation of the subclass's positions
    model_view: ModelView
    success: bool
    done: bool
    unreachable: bool

    @property
    def steps(self) -> int:
        return len(self.prediction_errors)


class WatchedEpisode[Snapshot: BaseSnapshot]:
    """It takes the same steps as the same episode of an evaluation, however often it is paused."""

    IS_Y_UP: ClassVar[bool]  # whether row 0 of an observation is the bottom row on screen
    _goal_image: NDArray[np.uint8]

    def __init__(self, runner: EpisodeRunner, episode_index: int, seed: int) -> None:
        self.runner = runner
        self.episode_index = episode_index
        self.seed = seed
        self.prediction_errors: list[float] = []
        self.plan: PlanSnapshot | None = None
        self._iterations: Iterator[Round] = iter(())

    def run_planner(self) -> Iterator[Round]:
        """Finish an interrupted search, or replan if that is due."""
        yield from self._capture_iterations()
        self._iterations = self.runner.run_planner()
        yield from self._capture_iterations()

    def step(self) -> None:
        """Apply the plan's next action."""
        if self.runner.done:
            return
        for _ in self.run_planner():
            pass
        self.runner.step()
        self._record_step()

    def get_snapshot(self, heatmap_name: str = "measure") -> Snapshot:
        """The present state, for drawing."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """The episode and its provenance, under the keys of `--json`. What only a built-in room has is None."""
        return build_provenance(self.runner.checkpoint) | {
            "seed": self.seed,
            "trip": self.episode_index,
            "room": self.runner.env.name,
            "familiarity": None,
            "start": None,
            "goal": None,
            "measure": self.runner.settings.measure,
            "privileged": self.runner.is_privileged,
        }

    def _capture_base_fields(self) -> dict[str, Any]:
        """The fields of `BaseSnapshot`, apart from the heatmap."""
        runner = self.runner
        controller = runner.agent.controller
        actual, goal, predicted = (
            capture_latent(controller, latents, self.IS_Y_UP)
            for latents in (controller.view.code, controller.goal.code, controller.predicted_latents)
        )
        model_view = ModelView(
            architecture=runner.checkpoint.metadata.design.model,
            observation=self._render_observation(),
            goal_image=self._goal_image,
            predicted=predicted if self.prediction_errors else None,
            actual=actual,
            goal=goal,
        )
        return {
            "model": runner.checkpoint.name,
            "failure": runner.checkpoint.metadata.health.failure,
            "settings": runner.settings,
            "max_steps": runner.env.max_steps,
            "prediction_errors": tuple(self.prediction_errors),
            "plan": None if runner.done else self.plan,
            "model_view": model_view,
            "success": bool(runner.success[0]),
            "done": runner.done,
            "unreachable": bool(runner.unreachable[0]),
        }

    def _render_observation(self) -> NDArray[np.uint8]:
        """The present observation as RGB [height, width, 3]."""
        raise NotImplementedError

    def _predict_trajectories(self, actions: Tensor) -> Tensor | None:
        """The positions [samples, steps + 1, 2] along `actions`, from the agent on. None if the model offers none."""
        raise NotImplementedError

    def _get_path(self) -> Tensor | None:
        """The cost function's whole path [points, 2] to the goal, if it holds one."""
        raise NotImplementedError

    def _record_step(self) -> None:
        self.prediction_errors.append(float(self.runner.agent.surprise[0]))

    def _abandon_search(self) -> None:
        self._iterations = iter(())

    def _capture_iterations(self) -> Iterator[Round]:
        for iteration in self._iterations:
            self.plan = self._capture_plan(iteration)
            yield iteration

    def _capture_plan(self, iteration: Round) -> PlanSnapshot | None:
        weights = iteration.weights[0]
        heaviest = weights.topk(min(SHOWN_SAMPLE_COUNT // 3, len(weights))).indices
        others = torch.arange(len(weights))[: SHOWN_SAMPLE_COUNT - len(heaviest)].to(heaviest)
        shown = torch.cat([heaviest, others]).unique()
        trajectories = self._predict_trajectories(torch.cat([iteration.plan, iteration.pushes[0, shown]]))
        if trajectories is None:
            return None
        # The greedy planner looks two actions ahead, so its real plan is the cost function's path to the goal.
        path = self._get_path() if self.runner.settings.planner == "greedy" else None
        best = trajectories[0] if path is None else torch.cat([trajectories[0, :1], path[1:]])
        is_flat = len(weights) > 1 and bool(iteration.is_flat[0])
        return PlanSnapshot(
            iteration.iteration, to_array(trajectories[1:]), to_array(weights[shown]), to_array(best), is_flat
        )


def compute_effective_sample_size(iteration: Round) -> float:
    """How many of the samples of a single episode's `iteration` carry its weight."""
    return float(1 / iteration.weights.square().sum())


def iter_plan_snapshots[Snapshot: BaseSnapshot](
    episodes: Sequence[WatchedEpisode[Snapshot]], heatmap_name: str
) -> Iterator[list[Snapshot]]:
    """Snapshots of `episodes` after each iteration of any planning that is due; or once, if none is."""
    has_planned = False
    for planning_episode in episodes:
        for _ in planning_episode.run_planner():
            has_planned = True
            yield [episode.get_snapshot(heatmap_name) for episode in episodes]
    if not has_planned:
        yield [episode.get_snapshot(heatmap_name) for episode in episodes]


def iter_episode_snapshots[Snapshot: BaseSnapshot](
    episodes: Sequence[WatchedEpisode[Snapshot]], heatmap_name: str
) -> Iterator[list[Snapshot]]:
    """Snapshots of `episodes` as they step together, until all have ended."""
    yield from iter_plan_snapshots(episodes, heatmap_name)
    while not all(episode.runner.done for episode in episodes):
        for episode in episodes:
            episode.step()
        yield from iter_plan_snapshots(episodes, heatmap_name)
