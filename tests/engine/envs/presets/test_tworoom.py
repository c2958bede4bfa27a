import numpy as np
import pytest

pytest.importorskip("stable_worldmodel")

from stable_worldmodel.envs.two_room import ExpertPolicy

from engine.envs.presets.catalog import TwoRoomArguments
from engine.envs.presets.tworoom import TwoRoomTask, choose_colors


def locate_agent(frame):
    redness = frame[..., 0].astype(int) - frame[..., 1]
    return np.argwhere(redness == redness.max()).mean(0)[::-1]


@pytest.mark.parametrize(("hard", "radius", "max_steps"), [(False, 16, 50), (True, 8, 150)])
def test_expert_succeeds_at_radius(hard, radius, max_steps):
    task = TwoRoomTask("test", TwoRoomArguments(), hard)
    expert = ExpertPolicy(door_reach_tol=8)
    expert.set_env(task.env)
    for seed in range(8):
        _, info = task.reset(seed=seed)
        goal = info["goal_position"]
        assert np.allclose(locate_agent(task.render()), info["position"], atol=1)
        assert np.allclose(locate_agent(info["goal"]), goal, atol=1)
        assert np.linalg.norm(info["position"] - goal) >= radius
        if hard:
            assert (info["position"][0] < 112) != (goal[0] < 112)
        for _ in range(max_steps):
            _, _, success, _, info = task.step(expert.get_action({"state": info["position"], "goal_state": goal}))
            assert success == (np.linalg.norm(info["position"] - goal) < radius)
            if success:
                break
        assert success


def test_goal_is_25_expert_steps_after_start(monkeypatch):
    task = TwoRoomTask("test", TwoRoomArguments(), hard=False)
    positions = []
    step = task.env.step

    def record_step(action):
        result = step(action)
        positions.append(result[-1]["state"])
        return result

    monkeypatch.setattr(task.env, "step", record_step)
    for seed in range(3):
        _, info = task.reset(seed=seed)
        assert np.array_equal([positions[-26], positions[-1]], [info["position"], info["goal_position"]])


def test_hard_preset_tests_on_unseen_doors():
    doors = {}
    for split in ("train", "test"):
        task = TwoRoomTask(split, TwoRoomArguments(), hard=True)
        doors[split] = {float(task.reset(seed=seed)[0][5]) for seed in range(25)}
        assert len(doors[split]) > 8
    assert not doors["train"] & doors["test"]


def test_random_colors_depend_only_on_color_seed():
    arguments = TwoRoomArguments(agent_color="random", floor_color="random", wall_color="random", color_seed=3)
    agent_color, floor_color, wall_color = choose_colors(arguments)
    assert not np.array_equal(choose_colors(arguments.copy_with(color_seed=4))[1], floor_color)
    for seed, split in enumerate(["train", "test"]):
        task = TwoRoomTask(split, arguments, hard=False)
        column, row = np.rint(task.reset(seed=seed)[1]["position"]).astype(int)
        frame = task.render().astype(int)
        assert np.allclose(frame[[row, 0, 0], [column, 0, 112]], [agent_color, floor_color, wall_color], atol=3)
