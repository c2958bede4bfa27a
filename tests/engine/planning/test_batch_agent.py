"""`BatchAgent` against the same number of independent `Agent`s, and the inputs that both accept."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

from engine import Agent, BatchAgent
from engine.card import Design
from engine.envs.oracle import open_model
from engine.envs.two_rooms import TwoRoomsEnv
from engine.errors import InputError
from engine.experiments.evaluate.episode_runner import EpisodeRunner
from engine.models.base import View, WorldModel
from engine.models.checkpoint import Checkpoint, load_checkpoint, serialize_checkpoint
from engine.models.locator import VectorLocator
from engine.strategy import PlanSettings
from engine.world.camera import render
from engine.world.catalog import find_room
from engine.world.room import standard_room
from engine.world.simulator import step

ROOMS = [standard_room(0.2), find_room("zigzag"), standard_room(0.9)]
START = torch.tensor([0.15, 0.3])
GOAL = torch.tensor([0.85, 0.6])
OBSERVATION = render(ROOMS[0], START)
GOAL_OBSERVATION = render(ROOMS[0], GOAL)
SMALL_CEM = {"planner": "cem-reduced", "samples": 16, "elites": 4, "horizon": 6, "rounds": 2}


def start_agent(**settings):
    agent = Agent.load(**settings)
    agent.reset(GOAL_OBSERVATION)
    return agent


@pytest.mark.parametrize(
    "settings",
    [{}, SMALL_CEM, SMALL_CEM | {"measure": "code"}, SMALL_CEM | {"measure": "experience", "walk": 10}],
    ids=["wavefront", "wavefront with CEM", "latent distance", "experience"],
)
def test_each_environment_acts_as_an_agent_of_its_own(settings):
    """Each has its own room. One is reset in mid-episode, another's door moves, and a third skips a step."""
    rooms = list(ROOMS)
    positions = START.repeat(3, 1)
    batch_agent = BatchAgent.load(**settings)
    batch_agent.reset(torch.stack([render(room, GOAL) for room in rooms]))
    agents = [Agent.load(seed=index, **settings) for index in range(3)]
    for agent, room in zip(agents, rooms, strict=True):
        agent.reset(render(room, GOAL))

    for step_index in range(18):
        if step_index == 13:
            new_goal = render(rooms[1], torch.tensor([0.1, 0.9]))
            batch_agent.reset(new_goal[None], env_indices=[1])
            agents[1].reset(new_goal)
        if step_index == 14:
            rooms[0] = standard_room(0.8)
        indices = [1, 0] if step_index in (0, 12) else [0, 1, 2]
        observations = torch.stack([render(rooms[index], positions[index]) for index in indices])
        actions = batch_agent.act(observations, env_indices=indices)
        expected = [agents[index].act(row) for index, row in zip(indices, observations, strict=True)]
        assert actions.dtype == np.float32
        np.testing.assert_allclose(actions, expected, atol=1e-4)
        for index, action in zip(indices, expected, strict=True):
            positions[index] = step(rooms[index], positions[index], torch.from_numpy(action))
    np.testing.assert_allclose(batch_agent.surprise, [agent.surprise for agent in agents], atol=1e-3)


@pytest.mark.parametrize("model", ["spatial", "simulator"])
def test_one_batch_solves_episodes_in_different_rooms(model):
    checkpoint = open_model(model)
    env = TwoRoomsEnv(ROOMS, camera=getattr(checkpoint.model, "observe_state", render))
    runner = EpisodeRunner(env, BatchAgent(checkpoint, PlanSettings()), env.reset(1, range(6)))
    runner.run()
    assert runner.success.all()
    assert max(map(runner.compute_path_ratio, range(6))) < 1.3


class RecordingModel(WorldModel):
    def __init__(self):
        super().__init__()
        self.locator = VectorLocator(2)
        self.histories = []

    def encode(self, observations):
        self.histories.append(observations[0, :, 0, 0].tolist())
        return View(observations[:, :2, 0, 0], observations[:, :0, 0, 0])

    def predictor(self, scene):
        return lambda latents, actions: latents + actions


def test_history_and_action_repeat():
    design = Design(model="recording", width=2, planes=3, history=3, action_repeat=2)
    model = RecordingModel()
    checkpoint = Checkpoint("recording", model, load_checkpoint("vector").metadata.copy_with(design=design))
    agent = Agent(BatchAgent(checkpoint, PlanSettings(measure="code", planner="random")))
    agent.reset(np.ones((1, 32, 32)))
    actions = [agent.act(np.full((1, 32, 32), step_index / 8)).tolist() for step_index in range(7)]
    assert actions[0] == actions[1] != actions[2] == actions[3] != actions[4] == actions[5]
    frames = [history for history in model.histories if history != [1, 1, 1]]
    assert frames == [[0, 0, 0], [0, 0, 2 / 8], [0, 2 / 8, 4 / 8], [2 / 8, 4 / 8, 6 / 8]]


@pytest.mark.parametrize("settings", [{}, SMALL_CEM | {"measure": "code"}, {"measure": "experience", "walk": 10}])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda agent: pickle.loads(pickle.dumps(agent))])
def test_copy_in_mid_episode_acts_like_the_original(settings, clone):
    agent = start_agent(**settings)
    for _ in range(12):
        agent.act(OBSERVATION)
    copied = clone(agent)
    assert [copied.act(OBSERVATION).tolist() for _ in range(6)] == [agent.act(OBSERVATION).tolist() for _ in range(6)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_any_floating_point_type_is_accepted(dtype):
    observation = OBSERVATION.to(dtype)
    assert start_agent().act(observation).tolist() == start_agent().act(observation.float()).tolist()


def test_callers_torch_modes_change_nothing():
    expected = start_agent(**SMALL_CEM).act(OBSERVATION).tolist()
    torch.set_default_dtype(torch.float64)
    try:
        assert start_agent(**SMALL_CEM).act(OBSERVATION).tolist() == expected
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        agent = start_agent(**SMALL_CEM)
        assert agent.act(OBSERVATION).tolist() == expected
    assert np.isfinite(agent.act(OBSERVATION)).all()


@pytest.mark.parametrize(
    ("observation", "cause"),
    [((OBSERVATION, {}), "info dictionary"), ({"pixels": OBSERVATION}, "pixels"), (None, "array of numbers")],
)
def test_observation_that_is_no_array_is_refused(observation, cause):
    with pytest.raises(InputError, match=cause):
        start_agent().act(observation)


@pytest.mark.parametrize("env_indices", [[2], [-1], [0, 0], [0.5], [], 0])
def test_invalid_env_indices_are_refused(env_indices):
    agent = BatchAgent.load()
    agent.reset([GOAL_OBSERVATION] * 2)
    with pytest.raises(InputError, match=r"env_indices must be distinct integers in 0\.\.1"):
        agent.act(OBSERVATION[None], env_indices=env_indices)


def test_wrong_batch_size_is_refused():
    agent = BatchAgent.load()
    agent.reset([GOAL_OBSERVATION] * 2)
    with pytest.raises(InputError, match=r"\[2, 2, 32, 32\].*not \[1, 2, 32, 32\]"):
        agent.act(OBSERVATION[None])


def test_failed_model_warns_and_names_its_planning(tmp_path):
    checkpoint = load_checkpoint("vector")
    metadata = checkpoint.metadata.copy_with(health={"failure": "it cannot plan", "locator_error": 0.97})
    path = tmp_path / "failed.safetensors"
    path.write_bytes(serialize_checkpoint(replace(checkpoint, metadata=metadata)))
    with pytest.warns(UserWarning, match=r"it cannot plan.*code with planner cem-reduced.*0\.97"):
        agent = Agent.load(path)
    assert "0.97" in repr(agent)
    assert "wavefront with planner greedy" in repr(Agent.load())


def test_simulator_is_refused_without_being_suggested():
    with pytest.raises(InputError, match="has no checkpoint"):
        Agent.load("simulator")


def test_revised_observation_changes_the_map_and_keeps_the_velocity():
    agent = BatchAgent.load("bundled:keypoint", device="cpu")
    position = torch.tensor([[0.2, 0.2]])
    agent.reset(render(standard_room(0.8), torch.tensor([[0.8, 0.2]])))
    assert agent.act(render(standard_room(0.8), position))[0, 1] > 0.5
    agent.controller.view.code[0, 2:4] = 0.25
    rows = np.array([0])
    agent.revise_observations(render(standard_room(0.2), position), rows)
    assert agent.controller.view.code[0, 2:4].tolist() == [0.25, 0.25]
    agent.controller.view.code[0, 2:4] = 0
    assert agent.select_actions(rows)[0, 0] > 0.9
