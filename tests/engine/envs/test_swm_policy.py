import gymnasium
import numpy as np
import pytest

from engine.envs.swm_policy import SwmPolicy
from engine.errors import InputError

swm = pytest.importorskip("stable_worldmodel")
two_room = pytest.importorskip("stable_worldmodel.envs.two_room")
pytestmark = pytest.mark.filterwarnings("ignore:::gymnasium", "ignore:::stable_worldmodel", "ignore:::torchvision")

CALLABLES = [
    {"method": "_set_state", "args": {"state": {"value": "state"}}},
    {"method": "_set_goal_state", "args": {"goal_state": {"value": "goal_state"}}},
]


def locate_agents(frames):
    redness = frames[..., 0].astype(int) - frames[..., 1]
    rows, columns = np.unravel_index(redness.reshape(len(frames), -1).argmax(1), redness.shape[1:])
    return np.stack([columns, rows], 1)


class StraightLineAgent:
    """Has `BatchAgent`'s interface, heads straight for the goal, and records its calls."""

    def __init__(self):
        self.reset_counts = []
        self.act_counts = []

    def reset(self, goal_observations, env_indices=None):
        self.reset_counts.append(len(goal_observations))
        if env_indices is None:
            self.goals = locate_agents(goal_observations)
        else:
            self.goals[env_indices] = locate_agents(goal_observations)

    def act(self, observations, env_indices):
        self.act_counts.append(len(observations))
        return (self.goals[env_indices] - locate_agents(observations)) / 5


class FixedGoalWrapper(gymnasium.Wrapper):
    """Every episode has the same goal image, and starts a seeded distance below it."""

    def reset(self, *, seed=None, options=None):
        goal = np.array([50, 40], np.float32)
        self.env.reset(seed=seed, options={"state": goal})
        goal_frame = self.env.render()
        start = goal + np.array([0, 20 + 10 * (seed % 3)], np.float32)
        observation, info = self.env.reset(seed=seed, options={"state": start, "target_state": goal})
        return observation, info | {"goal": goal_frame}


def make_world(env_count, **options):
    return swm.World("swm/TwoRoom-v1", num_envs=env_count, image_shape=(224, 224), **options)


def collect_expert_dataset(path, episode_count, seed, **options):
    world = make_world(4, **options)
    world.set_policy(two_room.ExpertPolicy(action_noise=2.0, seed=seed))
    world.collect(path, episodes=episode_count, seed=seed, progress=False)
    return swm.data.load_dataset(str(path))


def test_dataset_evaluation_resets_once_and_skips_finished_episodes(tmp_path):
    dataset = collect_expert_dataset(tmp_path / "expert.lance", 4, seed=0, max_episode_steps=30)
    episode_indices = np.flatnonzero(dataset.lengths == 30).tolist()
    agent = StraightLineAgent()
    world = make_world(len(episode_indices))
    world.set_policy(SwmPolicy(agent))
    for _ in range(2):
        results = world.evaluate(
            dataset=dataset,
            episodes_idx=episode_indices,
            start_steps=[1] * len(episode_indices),
            goal_offset=28,
            eval_budget=20,
            callables=CALLABLES,
        )
        assert results["success_rate"] == 100
    assert agent.reset_counts == [len(episode_indices)] * 2
    assert min(agent.act_counts) < len(episode_indices)


def test_episodic_evaluation_resets_each_episode_with_an_unchanged_goal():
    agent = StraightLineAgent()
    world = make_world(3, pre_wrappers=[FixedGoalWrapper])
    world.set_policy(SwmPolicy(agent))
    assert world.evaluate(episodes=7, seed=0)["success_rate"] == 100
    assert agent.reset_counts[0] == 3
    assert 7 <= sum(agent.reset_counts) <= 9


def test_missing_goal():
    world = make_world(1)
    world.set_policy(SwmPolicy(StraightLineAgent()))
    with pytest.raises(InputError, match=r"no 'goal' image.*dataset="):
        world.evaluate(episodes=1, seed=0)


@pytest.mark.slow
def test_evaluator_agrees_with_lab_eval(lab, tmp_path):
    collect_expert_dataset(tmp_path / "train.lance", 150, seed=0)
    run_directory = lab.json("train", "spatial", "--data", "train.lance", "--seed", 100)["run"]
    dataset = collect_expert_dataset(tmp_path / "test.lance", 130, seed=10_000)
    episode_indices = np.flatnonzero(dataset.lengths > 26)[:100]
    start_steps = np.random.default_rng(0).integers(dataset.lengths[episode_indices] - 26)

    world = make_world(100)
    world.set_policy(SwmPolicy.load(run_directory))
    results = world.evaluate(
        dataset=dataset,
        episodes_idx=episode_indices.tolist(),
        start_steps=start_steps.tolist(),
        goal_offset=25,
        eval_budget=50,
        callables=CALLABLES,
    )
    lab_result = lab.json("eval", run_directory, "--env", "swm-tworoom", "--trips", 100, "--seed", 100)
    print(f"World.evaluate: {results['success_rate']:.0f} of 100; lab eval: {lab_result['reached']} of 100")
    assert results["success_rate"] >= 97
    assert lab_result["reached"] >= 97
