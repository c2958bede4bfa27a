import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from engine import Agent
from engine.errors import InputError
from engine.world.episodes import sample_episode
from engine.world.room import standard_room

NAME = "engine.world.gym:TwoRooms-v0"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{}, {"door": 0.9}, {"room": "zigzag"}])
def test_passes_the_gymnasium_checker(options):
    check_env(gymnasium.make(NAME, render_mode="rgb_array", **options).unwrapped)


def test_episodes_follow_the_protocol():
    env = gymnasium.make(NAME, door=0.2)
    starts = [env.reset(seed=7)[1]["position"], env.reset()[1]["position"]]
    np.testing.assert_allclose(
        starts, [sample_episode(standard_room(0.2), 7, index).start for index in (0, 1)], atol=1e-6
    )


@pytest.mark.parametrize(("door", "steps", "expected_end"), [(0.5, 8, (1, True, False)), (0.9, 100, (0, False, True))])
def test_moving_right_succeeds_only_through_the_door(door, steps, expected_end):
    env = gymnasium.make(NAME, door=door)
    env.reset(options={"start": (0.3, 0.5), "goal": (0.72, 0.5)})
    results = [env.step(np.array([1, 0], np.float32))[1:4] for _ in range(steps)]
    assert results == [(0, False, False)] * (steps - 1) + [expected_end]


def test_nan_action_is_refused():
    env = gymnasium.make(NAME).unwrapped
    env.reset()
    with pytest.raises(InputError, match="two finite numbers"):
        env.step([np.nan, 0])


def test_reset_accepts_a_position_from_info():
    env = gymnasium.make(NAME)
    position = env.reset(seed=3)[1]["position"]
    np.testing.assert_array_equal(env.reset(options={"start": position})[1]["position"], position)


@pytest.mark.parametrize(
    ("options", "cause"), [({"strat": (0.2, 0.2)}, "did you mean 'start'"), ({"goal": 0.5}, "two numbers")]
)
def test_invalid_reset_option_is_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        gymnasium.make(NAME).reset(options=options)


@pytest.mark.parametrize("planning", [{}, {"planner": "cem-reduced", "samples": 16, "elites": 4, "horizon": 4}])
def test_agent_runs_the_episodes_of_lab_eval(lab, planning):
    options = [word for key, value in planning.items() for word in (f"--{key}", value)]
    expected = lab.json("eval", "--door", 0.8, "--trips", 2, "--seed", 7, *options)["outcomes"]
    env = gymnasium.make(NAME, door=0.8)
    agent = Agent.load(**planning)
    for index, outcome in enumerate(expected):
        observation, info = env.reset(seed=None if index else 7)
        agent.reset(info["goal"], seed=info["planner_seed"] if planning else None)
        trajectory = [info["position"]]
        terminated = truncated = False
        while not (terminated or truncated):
            observation, _, terminated, truncated, info = env.step(agent.act(observation))
            trajectory.append(info["position"])
        assert (terminated, len(trajectory) - 1) == (outcome["reached"], outcome["steps"])
        drawn = lab.json("plan", "--door", 0.8, "--trip", index, "--seed", 7, *options)["trail"]
        np.testing.assert_allclose(trajectory, drawn, atol=1e-4)
