"""From a file that stable-worldmodel recorded to an agent in its environment, with no code in between."""

import pytest


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dataset_format", "policy", "episode_count", "step_count"),
    [("expert.lance", "lance", "expert", 150, 100), ("random.h5", "hdf5", "random", 300, 30)],
)
def test_spatial_model_solves_tworoom(lab, name, dataset_format, policy, episode_count, step_count):
    swm = pytest.importorskip("stable_worldmodel")
    from stable_worldmodel.envs.two_room import ExpertPolicy

    world = swm.World("swm/TwoRoom-v1", num_envs=4, image_shape=(224, 224), max_episode_steps=step_count)
    world.set_policy(ExpertPolicy(action_noise=2.0, seed=0) if policy == "expert" else swm.policy.RandomPolicy(seed=0))
    world.collect(name, episodes=episode_count, seed=0, format=dataset_format, progress=False)
    world.close()

    record = lab.json("train", "spatial", "--data", name, "--seed", 100)
    result = lab.json("eval", record["run"], "--env", "swm-tworoom", "--trips", 100, "--seed", 100)
    print(f"{name}: {result['reached']} of {result['trips']}")
    assert record["state"] == "done"
    assert result["reached"] >= 97
