"""The sampling planner with the simulator as its model, on one fixed task."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.planning.sampling import Round, SamplingPlanner
from engine.seeding import derive_seed
from engine.strategy import PlannerSettings
from engine.world.arrival import arrival_time, sample_field
from engine.world.room import Point, Room
from engine.world.rules import has_crossed_wall, has_reached_goal
from engine.world.simulator import roll

START = (0.15, 0.5)
GOAL = (0.85, 0.5)
# These heights, and MPPI's noise, cost scale and 15 iterations, were fitted to the published counts.
UPPER_DOOR, LOWER_DOOR = 0.8125, 0.1875

type DistanceFunction = Callable[[Tensor], Tensor]  # positions [..., 2] to their distances [...] from the goal


@dataclass(frozen=True)
class TrajectoryOutcomes:
    """Boolean outcomes [...] of trajectories from `START`."""

    crosses_wall: Tensor  # ends on the goal's side of the wall
    reaches_goal: Tensor  # at any step
    uses_upper_door: Tensor  # crosses the wall, and first does so at y > 0.5


def classify_trajectories(trajectories: Tensor) -> TrajectoryOutcomes:
    """Classify `trajectories` [..., steps, 2]."""
    has_crossed = has_crossed_wall(START[0], trajectories)
    first_crossing_steps = has_crossed.byte().argmax(-1, keepdim=True)
    crossing_y = trajectories[..., 1].gather(-1, first_crossing_steps)[..., 0]
    return TrajectoryOutcomes(
        crosses_wall=has_crossed[..., -1],
        reaches_goal=has_reached_goal(trajectories, torch.tensor(GOAL)).any(-1),
        uses_upper_door=has_crossed[..., -1] & (crossing_y > 0.5),
    )


def make_distance_function(goal: Point, room: Room, measure: str) -> DistanceFunction:
    """The Euclidean distance to `goal` if `measure` is "straight", and otherwise the arrival time."""
    if measure == "straight":
        return lambda positions: torch.hypot(positions[..., 0] - goal[0], positions[..., 1] - goal[1])
    field = arrival_time(room, goal)
    return lambda positions: torch.from_numpy(sample_field(room, field, positions.numpy())).float()


def rollout_from_start(room: Room, actions: Tensor) -> Tensor:
    """The trajectories [..., steps, 2] that `actions` [..., steps, 2] produce from `START`."""
    return roll(room, torch.tensor(START), actions)


def run_planner(
    room: Room, measure: str, settings: PlannerSettings, seed: int, trial_indices: Sequence[int]
) -> Iterator[Round]:
    """Plan once for each of `trial_indices`, as one batch. A trial depends only on `seed` and its index."""
    compute_distance = make_distance_function(GOAL, room, measure)
    generators = [torch.Generator().manual_seed(derive_seed("true dot", seed, index)) for index in trial_indices]
    initial_plans = torch.zeros(len(trial_indices), settings.horizon, 2)

    def compute_cost(actions: Tensor) -> Tensor:
        return compute_distance(rollout_from_start(room, actions))

    return SamplingPlanner(settings).search(compute_cost, initial_plans, generators)
