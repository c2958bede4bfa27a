import math
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from engine import Agent
from engine.devices import untuned
from engine.errors import InputError
from engine.models.checkpoint import load_checkpoint
from engine.planning.dense_wavefront import DenseWavefront
from engine.planning.measures import Transition
from engine.planning.registry import make_cost_function
from engine.world.camera import render
from engine.world.maze import generate_maze
from engine.world.room import SUCCESS_RADIUS, standard_room
from engine.world.simulator import step

START = torch.tensor([0.2, 0.2])
GOAL = torch.tensor([0.8, 0.2])


def run_episode(get_rooms, max_steps=100, transform_frame=lambda frame: frame, action_gain=1, device="cpu", **settings):
    """`get_rooms(step_index)` returns the room that is drawn and the room that is solid."""
    agent = Agent.load("bundled:keypoint", device=device, **settings)
    agent.reset(transform_frame(render(get_rooms(0)[0], GOAL)))
    trajectory = [START]
    for step_index in range(max_steps):
        drawn_room, solid_room = get_rooms(step_index)
        action = torch.from_numpy(agent.act(transform_frame(render(drawn_room, trajectory[-1]))))
        trajectory.append(step(solid_room, trajectory[-1], action_gain * action))
        if math.dist(trajectory[-1], GOAL) <= SUCCESS_RADIUS:
            break
    return agent, torch.stack(trajectory)


def has_reached(trajectory):
    return math.dist(trajectory[-1], GOAL) <= SUCCESS_RADIUS


def get_crossing_height(trajectory):
    return float(trajectory[(trajectory[:, 0] > 0.5).int().argmax(), 1])


@pytest.mark.parametrize("planner", ["greedy", "cem-reduced", "mppi"])
def test_every_planner_reaches_the_goal(planner):
    settings = {} if planner == "greedy" else {"samples": 64, "horizon": 8, "rounds": 3}
    agent, trajectory = run_episode(lambda _: [standard_room(0.8)] * 2, planner=planner, **settings)
    assert isinstance(agent.batch_agent.controller.cost_fn, DenseWavefront)
    assert has_reached(trajectory)
    assert not agent.surprised


@pytest.mark.parametrize("path", [nullcontext, untuned], ids=["tuned", "plain"])
def test_collision_with_glass_repairs_the_map(path):
    with path():  # a GPU runs the plain path
        _, trajectory = run_episode(lambda _: (standard_room(0.2, 0.8), standard_room(0.8)))
    assert has_reached(trajectory)
    assert trajectory[(trajectory[:, 0] > 0.46).int().argmax(), 1] < 0.3  # it tried the glass first
    assert get_crossing_height(trajectory) > 0.7


def test_map_follows_a_door_that_moves():
    _, trajectory = run_episode(lambda step_index: [standard_room(0.9 if step_index < 6 else 0.15)] * 2)
    assert has_reached(trajectory)
    assert len(trajectory) < 28
    assert get_crossing_height(trajectory) < 0.25


def test_sealed_goal_is_unreachable_and_approached():
    agent, trajectory = run_episode(lambda _: [standard_room()] * 2, max_steps=20)
    assert agent.unreachable
    assert not agent.surprised
    assert math.dist(trajectory[-1], (0.46, 0.2)) < 0.06


def test_new_look_is_surprising_and_not_unreachable():
    def brighten_floor(frame):
        return torch.stack([frame[0], 0.6 + 0.4 * frame[1]])

    agent, _ = run_episode(lambda _: [standard_room(0.5)] * 2, max_steps=3, transform_frame=brighten_floor)
    assert agent.surprised
    assert not agent.unreachable


@pytest.mark.parametrize(("action_gain", "step_count"), [(-1, 12), (0.5, 6)])
def test_new_physics_is_surprising_and_not_unreachable(action_gain, step_count):
    agent, _ = run_episode(lambda _: [standard_room()] * 2, max_steps=step_count, action_gain=action_gain)
    assert agent.surprised
    assert not agent.unreachable


@pytest.mark.parametrize("radius", [1, 3])
def test_marker_on_the_goal_is_no_obstacle(radius):
    def draw_marker(frame):
        frame[1, 6 - radius : 7 + radius, 25 - radius : 26 + radius] = 1
        return frame

    agent, trajectory = run_episode(lambda _: [standard_room(0.5)] * 2, transform_frame=draw_marker)
    assert not agent.unreachable
    assert has_reached(trajectory)


def observe_frames(frames, goal_frames):
    model = load_checkpoint("bundled:keypoint").model
    cost_fn = make_cost_function("wavefront", model, model.encode(goal_frames))
    view = model.encode(frames)
    cost_fn.observe(Transition(torch.arange(len(frames)), view, None))
    return cost_fn, view


def test_field_and_path_go_through_the_door():
    room = standard_room(0.8)
    cost_fn, _ = observe_frames(render(room, START[None]), render(room, GOAL[None]))
    field = cost_fn.get_image_field(0)
    assert field[:20, 15:17].isnan().all()
    door_y = 0.8 - 0.09375
    expected_step_count = (2 * math.hypot(0.26875, door_y - 0.2) + 0.0625) / 0.05
    assert field[6, 6] == pytest.approx(expected_step_count, rel=0.15)
    path = cost_fn.get_image_path(0)
    np.testing.assert_allclose(path[[0, -1]], torch.stack([START, GOAL]), atol=0.005)
    assert door_y - 0.5 / 32 < get_crossing_height(path) < 0.9


def test_plans_in_a_larger_frame_that_is_not_square():
    def tile(position, other_room):
        return torch.cat([render(standard_room(0.8), position), render(other_room, torch.tensor([9.0, 9.0]))], 2)[None]

    cost_fn, _ = observe_frames(tile(START, standard_room()), tile(GOAL, standard_room()))
    field = cost_fn.get_image_field(0)
    assert field.shape == (32, 64)
    assert field[5, 40].isfinite()
    assert field[5, 55] == torch.inf


def test_resetting_one_goal_leaves_the_other_episodes():
    rooms = [standard_room(0.8), generate_maze(1)]
    cost_fn, view = observe_frames(*(torch.stack([render(room, end) for room in rooms]) for end in (START, GOAL)))
    first_field = cost_fn.get_image_field(0)
    env_indices = torch.tensor([1])
    assert cost_fn.reset_goals(env_indices, view.select(env_indices)) is cost_fn
    cost_fn.observe(Transition(env_indices, view.select(env_indices), None))
    torch.testing.assert_close(cost_fn.get_image_field(0), first_field, equal_nan=True)
    assert cost_fn.compute_field(view.code[1:], 1) < 0.01


def test_oversized_map_is_refused():
    model = load_checkpoint("bundled:keypoint").model
    with pytest.raises(InputError, match="513×512"):
        make_cost_function("wavefront", model, model.encode(torch.zeros(1, 2, 513, 512)))
