"""The planning problem that is timed: a bundled model at the start of an episode, with the door moved."""

from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from engine.card import BUNDLED_PREFIX
from engine.devices import untuned
from engine.experiments.evaluate.room_runner import RoomRunner
from engine.models.checkpoint import load_checkpoint
from engine.planning.sampling import RouteCost
from engine.strategy import PlanSettings
from engine.world.episodes import sample_episode
from engine.world.room import standard_room
from lab_console.bench.timing import measure_median_time

DOOR = 0.8
SEED = 0


class PlanningProblem:
    """`model_name` is the short name of a bundled model, and `plan_settings` are the fields of `PlanSettings`."""

    def __init__(self, model_name: str, device: torch.device, **plan_settings: Any) -> None:
        self.device = device
        self.checkpoint = load_checkpoint(BUNDLED_PREFIX + model_name, device)
        self.model = self.checkpoint.model
        self.room = standard_room(DOOR)
        self.plan_settings = PlanSettings.parse(plan_settings)
        runner = self.make_runner()
        self.planner_settings = runner.settings.get_planner_settings()
        self.controller = runner.agent.controller
        self.view = self.controller.view
        self.goal = self.controller.goal.code
        self._compute_costs = partial(self.controller.compute_costs, runner.active)

    def make_runner(self, episode_index: int = 0) -> RoomRunner:
        """A runner at the start of one episode."""
        episodes = [sample_episode(self.room, SEED, episode_index)]
        return RoomRunner(self.checkpoint, self.room, episodes, self.plan_settings, SEED)

    @torch.no_grad()
    def plan(self, compute_costs: RouteCost | None = None, iteration_count: int | None = None) -> Tensor:
        """Run the planner with a fixed seed. Returns the first iteration's costs, whose samples are always the same."""
        generator = torch.Generator(self.device).manual_seed(SEED)
        initial_plan = torch.zeros_like(self.controller.plan)
        iterations = self.controller.planner.search(compute_costs or self._compute_costs, initial_plan, [generator])
        costs = [iteration.costs for iteration in islice(iterations, iteration_count)]
        return costs[0]

    def measure_time(self, compute_costs: RouteCost | None = None) -> float:
        """The seconds of a plan, with `compute_costs` in place of the controller's own if it is given."""
        plan = partial(self.plan, compute_costs)
        return measure_median_time(plan, self.device, warm_up=partial(plan, iteration_count=1))

    def measure_eager_time(self) -> float:
        """The seconds of a plan in eager float32."""
        with untuned():
            return self.measure_time()
