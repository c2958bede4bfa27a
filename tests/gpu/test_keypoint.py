"""The keypoint model's tuned path on a CUDA device, against eager float32 on the CPU."""

import pytest
import torch

from engine.cuda_graphs import CudaGraphFunction
from engine.devices import untuned
from engine.experiments.evaluate.evaluation import run_evaluation
from engine.experiments.evaluate.room_runner import RoomRunner
from engine.experiments.train.factory import make_trainer
from engine.models.checkpoint import load_checkpoint
from engine.settings import EvalSettings, TrainSettings
from engine.strategy import PlanSettings
from engine.world.episodes import sample_episode
from engine.world.room import standard_room
from lab_console.bench.maze_problem import MazeProblem
from tests.engine.planning.test_dense_wavefront import get_crossing_height, has_reached, run_episode

pytestmark = pytest.mark.gpu
CPU = torch.device("cpu")
ROOM = standard_room(0.5)
CALL_COUNT = CudaGraphFunction.WARMUP_CALLS + 2  # the last two calls are replays


@pytest.mark.parametrize("image_size", [32, 64, 101])
def test_field_matches_reference(device, image_size):
    with untuned():
        expected = MazeProblem(image_size, CPU).controller.cost_fn.get_image_field(0)
    problem = MazeProblem(image_size, device)
    for _ in range(CALL_COUNT):
        problem.compute_field()
        actual = problem.controller.cost_fn.get_image_field(0).cpu()
        assert actual.isclose(expected, rtol=1e-3, atol=0.01, equal_nan=True).float().mean() > 0.99


@torch.no_grad()
def compute_costs_after_changes(device, call_count):
    """The costs at the start, and after a change of the door, of the goal and of the weights, in one controller."""
    checkpoint = load_checkpoint("bundled:keypoint", device)
    runner = RoomRunner(checkpoint, ROOM, [sample_episode(ROOM, 0, 0)], PlanSettings(), 0)
    actions = torch.rand(1, 16, 4, 2, generator=torch.Generator().manual_seed(0)).to(device) - 0.5

    def compute_costs():
        return [runner.agent.controller.compute_costs(runner.active, actions).cpu() for _ in range(call_count)][-1]

    costs = {"start": compute_costs()}
    runner.set_room(standard_room(0.1))
    costs["door"] = compute_costs()
    start = runner.env.start(0, [sample_episode(ROOM, 0, 1)])
    runner.agent.reset(start.goal_observations, env_indices=[0])
    runner.agent.act(start.observations)
    costs["goal"] = compute_costs()
    for parameter in checkpoint.model.dynamics.parameters():
        parameter.add_(0.2)
    costs["weights"] = compute_costs()
    return costs


def test_costs_follow_door_goal_and_weights(device):
    with untuned():
        expected = compute_costs_after_changes(CPU, 1)
    actual = compute_costs_after_changes(device, CALL_COUNT)
    for previous_stage, stage in zip(expected, list(expected)[1:], strict=False):
        change = (expected[stage] - expected[previous_stage]).abs().median()
        assert (actual[stage] - expected[stage]).abs().median() < 0.1 * change, stage


@pytest.mark.parametrize(
    ("layouts", "min_success_count"), [({"trips": 24}, 213), ({"rooms": "maze:0-9", "trips": 2}, 18)]
)
def test_evaluation_reaches_goals(device, layouts, min_success_count):
    result = run_evaluation(load_checkpoint("bundled:keypoint", device), EvalSettings.parse(layouts | {"seed": 0}))
    assert result.device == str(device)
    assert sum(outcome.reached for outcome in result.outcomes) >= min_success_count


def test_episode_is_independent_of_its_batch(device):
    checkpoint = load_checkpoint("bundled:keypoint", device)
    settings = EvalSettings(doors=(0.2,), rooms=("maze:1", "trap"), trips=2, seed=1)
    result = run_evaluation(checkpoint, settings)
    for room, outcomes in result.group_by_room():
        for outcome in outcomes:
            runner = RoomRunner(checkpoint, room, [sample_episode(room, 1, outcome.number)], settings, 1)
            runner.run()
            assert outcome.steps == pytest.approx(int(runner.step_counts), abs=1)  # cuBLAS rounds by batch size


def test_collision_with_glass_repairs_the_map(device):
    _, trajectory = run_episode(lambda _: (standard_room(0.2, 0.8), standard_room(0.8)), device=device)
    assert has_reached(trajectory)
    assert get_crossing_height(trajectory) > 0.7


def test_sealed_goal_is_unreachable(device):
    agent, _ = run_episode(lambda _: [standard_room()] * 2, max_steps=20, device=device)
    assert agent.unreachable


def test_marker_on_the_goal_is_no_obstacle(device):
    def draw_marker(frame):
        frame[1, 3:10, 22:29] = 1
        return frame

    _, trajectory = run_episode(lambda _: [ROOM] * 2, transform_frame=draw_marker, device=device)
    assert has_reached(trajectory)


def test_training_resumes_in_the_prediction_stage(device):
    settings = TrainSettings.parse({"model": "keypoint", "steps": 200})
    trainer = make_trainer(settings, device)
    records = trainer.run()
    next(record for record in records if record.step == 150)
    resumed = make_trainer(settings, device)
    resumed.restore(trainer.get_state())
    *_, expected = records
    *_, actual = resumed.run()
    assert actual.step == 200
    assert actual.losses == pytest.approx(expected.losses, rel=0.05)
