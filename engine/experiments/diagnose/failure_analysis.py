"""Why an episode failed: run it again, and compare each late plan with the true shortest path.

If the model mispredicts where either leads, the cause is its prediction. If it predicts both well and still gives the
shortest path or its first actions no lower cost, it is the cost function. Otherwise the planner failed to find it.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from engine.actions import clip_actions, get_unit_directions
from engine.experiments.evaluate.room_runner import RoomRunner
from engine.models.dispatch import rollout_latents
from engine.tensors import to_array
from engine.world.geometry import Array, walking_distance
from engine.world.room import STEP_SIZE, Point, Room
from engine.world.simulator import roll

LATE_FRACTION = 0.75  # of the step limit, after which plans are judged


@dataclass(frozen=True, eq=False)
class PlanAnalysis:
    """One plan of the episode. Its trajectories [points, 2] start at the agent."""

    step: int
    predicted: Array
    actual: Array  # where the same actions would really lead
    shortest_path: tuple[Array, Array] | None  # predicted and actual; late in the episode only
    distance_to_goal: float  # the true walking distance
    fault: str | None  # prediction, measure or search; late in the episode only

    @property
    def max_deviation(self) -> float:
        """The largest distance between the predicted and the actual trajectory."""
        return float(np.linalg.norm(self.predicted - self.actual, axis=1).max())


@dataclass(frozen=True, eq=False)
class FailureAnalysis:
    room: Room
    goal: Point
    trajectory: Array  # [steps + 1, 2]
    plans: tuple[PlanAnalysis, ...]
    done: bool
    cause: str | None  # of a failure: the most common fault, or "time", or "room" if no path exists

    @property
    def representative_index(self) -> int:
        """The plan that shows the cause best."""
        faulty = [index for index, plan in enumerate(self.plans) if self.cause and plan.fault == self.cause]
        return max(faulty, key=lambda index: self.plans[index].max_deviation, default=len(self.plans) - 1)


def analyze_episode(runner: RoomRunner) -> Iterator[FailureAnalysis]:
    """Run a single episode, yielding the analysis as it stands after each step."""
    plans: tuple[PlanAnalysis, ...] = ()
    trajectory = runner.env.positions
    while not runner.done:
        if sum(1 for _ in runner.run_planner()):
            plans += (_analyze_plan(runner),)
        runner.step()
        trajectory = torch.cat([trajectory, runner.env.positions])
        cause = _find_cause(runner, trajectory, plans) if runner.done and not runner.success[0] else None
        yield FailureAnalysis(runner.room, runner.episodes[0].goal, to_array(trajectory), plans, runner.done, cause)


def _find_cause(runner: RoomRunner, trajectory: Tensor, plans: tuple[PlanAnalysis, ...]) -> str:
    distances = _compute_distances_to_goal(runner, trajectory)
    if math.isinf(distances[0]):
        return "room"
    if distances[-1] < distances[: round(LATE_FRACTION * len(distances))].min() - 2 * STEP_SIZE:
        return "time"
    return Counter(plan.fault for plan in plans if plan.fault).most_common(1)[0][0]


@torch.no_grad()
def _analyze_plan(runner: RoomRunner) -> PlanAnalysis:
    controller = runner.agent.controller
    start = runner.env.positions
    step_count = int(runner.step_counts[0])
    is_late = (
        step_count + controller.planner.carry_out * runner.agent.action_repeat >= LATE_FRACTION * runner.room.max_steps
    )
    plan = controller.plan[0]
    actions = torch.stack([plan, _follow_shortest_path(runner, len(plan))] if is_late else [plan])
    predicted = runner.decoder.decode(rollout_latents(controller.model, controller.view, actions[None])[0])
    repeat = runner.agent.action_repeat
    actual = roll(runner.room, start, actions.repeat_interleave(repeat, 1))[:, repeat - 1 :: repeat]
    distance = runner.env.compute_distance_to_goal(0)
    fault = _classify_fault(runner, actions, predicted, actual) if is_late and math.isfinite(distance) else None
    trajectories = [
        (to_array(torch.cat([start, predicted[index]])), to_array(torch.cat([start, actual[index]])))
        for index in range(len(actions))
    ]
    return PlanAnalysis(step_count, *trajectories[0], trajectories[1] if is_late else None, distance, fault)


def _classify_fault(runner: RoomRunner, actions: Tensor, predicted: Tensor, actual: Tensor) -> str:
    """Each tensor is [2, steps, 2]: the plan, then the shortest path."""
    controller = runner.agent.controller
    plan_predicted, path_predicted = (_compute_mean_distance(runner, positions) for positions in predicted)
    plan_actual, path_actual = (_compute_mean_distance(runner, positions) for positions in actual)
    # An error counts if it hides half of the shortest path's advantage, and exceeds the decoding grid's own error.
    tolerance = max((plan_actual - path_actual) / 2, STEP_SIZE / 2)
    if max(plan_actual - plan_predicted, path_predicted - path_actual) > tolerance:
        return "prediction"
    plan_costs, path_costs = controller.compute_costs(runner.active, actions[None])[0].cumsum(1)
    is_path_preferred = (path_costs < plan_costs)[[controller.planner.carry_out - 1, -1]].all()
    return "search" if is_path_preferred else "measure"


def _follow_shortest_path(runner: RoomRunner, step_count: int) -> Tensor:
    """The actions [step_count, 2] that take the shortest path to the goal, and then rest."""
    position = runner.env.positions
    actions = []
    for _ in range(step_count):
        direct = clip_actions((runner.env.goals - position) / STEP_SIZE)
        candidates = torch.cat([direct, get_unit_directions(32, position.device)])
        ends = roll(runner.room, position, candidates[:, None].expand(-1, runner.agent.action_repeat, -1))[:, -1]
        best = int(_compute_distances_to_goal(runner, ends).argmin())
        position = ends[best, None]
        actions.append(candidates[best])
    return torch.stack(actions)


def _compute_distances_to_goal(runner: RoomRunner, positions: Tensor) -> Array:
    return walking_distance(runner.room, to_array(positions), runner.episodes[0].goal)


def _compute_mean_distance(runner: RoomRunner, trajectory: Tensor) -> float:
    """Points from which no path exists are left out, since a wrong model can predict them."""
    distances = _compute_distances_to_goal(runner, torch.cat([runner.env.positions, trajectory]))
    return float(distances[np.isfinite(distances)].mean())
