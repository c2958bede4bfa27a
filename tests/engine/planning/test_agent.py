"""The agent, driven by a simulator and a camera that share no code with the lab's."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from engine import Agent
from engine.errors import InputError

PIXELS = (np.arange(32) + 0.5) / 32


def make_walls(door):
    return [(0.46875, 0, 0.53125, door - 0.09375), (0.46875, door + 0.09375, 0.53125, 1)]


def render(walls, position):
    blob = np.exp(-((PIXELS - position[0]) ** 2 + (PIXELS[:, None] - position[1]) ** 2) * 32**2 / 2)
    fine = (np.arange(256) + 0.5) / 256
    covered = np.zeros((256, 256))
    for x0, y0, x1, y1 in walls:
        covered[np.ix_((y0 < fine) & (fine < y1), (x0 < fine) & (fine < x1))] = 1
    return np.stack([blob, covered.reshape(32, 8, 32, 8).mean((1, 3))])


def step(walls, position, action):
    position = np.array(position, float)
    for axis in (0, 1):
        for _ in range(25):
            candidate = (position + np.eye(2)[axis] * action[axis] * 0.002).clip(1 / 32, 31 / 32)
            if not any(x0 <= candidate[0] <= x1 and y0 <= candidate[1] <= y1 for x0, y0, x1, y1 in walls):
                position = candidate
    return position


def run_episode(agent, walls, position, goal, steps, hidden=(), within=0.05):
    """The agent's trajectory, until it is at the goal. `hidden` walls stop it, but are in no observation."""
    trajectory = [np.array(position)]
    while len(trajectory) <= steps and np.linalg.norm(trajectory[-1] - goal) > within:
        action = agent.act(render(walls, trajectory[-1]))
        assert (action.dtype, action.shape) == (np.float32, (2,)) and np.linalg.norm(action) <= 1 + 1e-6
        trajectory.append(step([*walls, *hidden], trajectory[-1], action))
    return np.array(trajectory)


def start_agent(walls, goal, **options):
    agent = Agent.load("spatial", **options)
    agent.reset(render(walls, goal))
    return agent


@pytest.mark.parametrize("door", [0.1, 0.35, 0.9])
def test_finds_a_near_shortest_path_through_an_unseen_door(door):
    walls, start, goal = make_walls(door), (0.2, 0.6), (0.8, 0.6)
    edge = door + np.sign(0.6 - door) * 0.09375
    shortest = 2 * np.hypot(0.46875 - 0.2, 0.6 - edge) + 0.0625
    trajectory = run_episode(start_agent(walls, goal), walls, start, goal, 100)
    assert (len(trajectory) - 1) * 0.05 < 1.2 * shortest


@pytest.mark.parametrize("planner", ["cem-reduced", "mppi"])
def test_wavefront_cost_works_with_sampling_planners(planner):
    walls, goal = make_walls(0.8), (0.7, 0.3)
    assert (
        len(run_episode(start_agent(walls, goal, planner=planner, samples=64, horizon=10), walls, (0.3, 0.3), goal, 80))
        <= 80
    )


@pytest.mark.parametrize("goal", [(0.7, 0.7), (0.54, 0.6), (0.96, 0.04)])
def test_stays_at_the_goal(goal):
    walls = make_walls(0.2)
    trajectory = run_episode(start_agent(walls, goal), walls, (0.3, 0.3), goal, 50, within=0)
    assert np.linalg.norm(trajectory[-15:] - goal, axis=1).max() < 0.04


def test_collision_repairs_the_graph_at_an_invisible_wall():
    walls = [(0.46875, 0, 0.53125, 0.1), (0.46875, 0.29, 0.53125, 0.7), (0.46875, 0.89, 0.53125, 1)]
    agent = start_agent(walls, (0.8, 0.2))
    trajectory = run_episode(agent, walls, (0.2, 0.2), (0.8, 0.2), 100, hidden=[(0.46875, 0.1, 0.53125, 0.29)])
    assert len(trajectory) <= 100
    assert trajectory[(trajectory[:, 0] > 0.46).argmax(), 1] < 0.3  # it tried the glass first


def test_detects_a_moved_door_before_any_collision():
    goal = (0.8, 0.5)
    agent = start_agent(make_walls(0.1), goal)
    first = run_episode(agent, make_walls(0.1), (0.1, 0.5), goal, 3)
    rest = run_episode(agent, make_walls(0.9), first[-1], goal, 40)
    assert first[-1, 1] < 0.45 and rest[2, 1] > rest[0, 1] and len(rest) <= 40


def test_goal_is_unreachable_until_a_door_opens():
    sealed, goal = [(0.46875, 0, 0.53125, 1)], (0.8, 0.5)
    agent = start_agent(sealed, goal)
    trajectory = run_episode(agent, sealed, (0.2, 0.2), goal, 30)
    assert agent.unreachable
    assert len(run_episode(agent, make_walls(0.8), trajectory[-1], goal, 40)) <= 40 and not agent.unreachable


def test_experience_explores_again_in_another_room():
    walls, goal = make_walls(0.5), (0.3, 0.7)
    agent = start_agent(walls, goal, measure="experience", walk=400, samples=32, elites=4, horizon=10)
    walk = run_episode(agent, walls, (0.2, 0.2), goal, 401, within=0)
    agent.reset(render(walls, walk[100]))
    assert len(run_episode(agent, walls, walk[-1], walk[100], 150, within=0.07)) <= 150
    agent.reset(render(make_walls(0.8), goal))
    assert agent.batch_agent._explorers[0].graph is None


def test_array_types_and_strides_give_the_same_action():
    walls = make_walls(0.3)
    observation = render(walls, (0.2, 0.7))
    forms = (
        observation,
        torch.tensor(observation, requires_grad=True),
        observation[:, ::-1].copy()[:, ::-1],
        observation.tolist(),
    )
    assert len({start_agent(walls, (0.8, 0.8)).act(form).tobytes() for form in forms}) == 1


@pytest.mark.parametrize(
    ("observation", "cause"),
    [(np.zeros((32, 32, 2)), "shape"), (np.full((2, 32, 32), np.nan), "NaN"), (np.full((2, 32, 32), 255), "0..1")],
)
def test_invalid_observation_is_refused(observation, cause):
    with pytest.raises(InputError, match=cause):
        Agent.load().reset(observation)


def test_misuse_is_refused():
    with pytest.raises(InputError, match="true room"):
        Agent.load(measure="walking")
    with pytest.raises(InputError, match="reset"):
        Agent.load().act(render([], (0.5, 0.5)))


def test_agent_never_imports_the_world():
    program = """
import sys, numpy
from engine import Agent
agent = Agent.load()
agent.reset(numpy.zeros((2, 32, 32)))
agent.act(numpy.zeros((2, 32, 32)))
print([name for name in sys.modules if name.startswith(("engine.world", "skfmm"))])
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[]\n"
