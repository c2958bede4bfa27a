"""Cost functions and planners, built from their names."""

from engine.actions import PLANAR_ACTION_SIZE
from engine.errors import InputError
from engine.models.base import View, WorldModel
from engine.models.keypoint.model import KeypointModel
from engine.planning.closest_approach import ClosestApproachCost
from engine.planning.dense_wavefront import DenseWavefront
from engine.planning.greedy import GreedyPlanner, RandomPlanner
from engine.planning.measures import LatentDistanceCost, Measure
from engine.planning.sampling import Planner, SamplingPlanner
from engine.planning.wavefront import WavefrontCost
from engine.plugins import is_plugin, load_plugin
from engine.strategy import PlanSettings


def make_planner(settings: PlanSettings, model: WorldModel) -> Planner:
    """The planner that `settings.planner` names."""
    planner_settings = settings.get_planner_settings()
    if is_plugin(planner_settings.name):
        return load_plugin(planner_settings.name)(planner_settings)
    if planner_settings.name == "random":
        return RandomPlanner()
    if planner_settings.name != "greedy":
        return SamplingPlanner(planner_settings)
    if settings.horizon is None:  # the default horizon counts graph edges, however many actions one takes
        planner_settings = planner_settings.copy_with(horizon=planner_settings.horizon * model.locator.steps_per_edge)
    return GreedyPlanner(planner_settings)


def make_cost_function(name: str, model: WorldModel, goal: View) -> Measure:
    """A cost function that needs only the model: `code`, `closest`, `wavefront` or `file.py:Name`."""
    if name == "code":
        return LatentDistanceCost(model, goal)
    if name == "closest":
        return ClosestApproachCost(model, goal)
    if name == "wavefront":
        if isinstance(model, KeypointModel):
            return DenseWavefront(model, goal)
        if model.action_size != PLANAR_ACTION_SIZE:
            raise InputError(f"measure 'wavefront' needs actions of size 2, not {model.action_size}: use 'code'")
        return WavefrontCost(model, goal)
    cost_fn = load_plugin(name)(model, goal)
    if not isinstance(cost_fn, Measure):
        raise InputError(f"{name} must be a subclass of engine.planning.measures.Measure, not {type(cost_fn).__name__}")
    return cost_fn
