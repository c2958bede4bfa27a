import numpy as np
import torch

from engine.envs.gymnasium_env import open_env
from tests.engine.envs.helpers import require_preset

EPISODE_COUNT = 16


def measure_rod_angles(frames):
    """The rod's angle from the hanging position in each frame, positive to the right."""
    weights = frames[..., 0].double() - frames[..., 1].double()
    offsets = torch.arange(64) - 31.5
    return torch.atan2((weights * offsets).sum((1, 2)), (weights * offsets[:, None]).sum((1, 2)))


def count_successes(env, choose_torques):
    """Run episodes with `choose_torques(angles, previous_angles)`, reading the angles from the frames."""
    reset = env.reset(0, range(EPISODE_COUNT))
    goal_angles = measure_rod_angles(reset.goal_observations)
    assert ((goal_angles.abs() > 1.15) & (goal_angles.abs() < 1.75)).all()
    angles = previous_angles = measure_rod_angles(reset.observations)
    active = torch.arange(EPISODE_COUNT)
    success_count = 0
    while len(active):
        step = env.step(choose_torques(angles, previous_angles)[:, None], active)
        next_angles = measure_rod_angles(step.observations)
        positions = env.get_positions()[active].double()
        assert torch.allclose(torch.stack([next_angles.sin(), -next_angles.cos()], 1), positions, atol=0.05)
        assert ((next_angles - goal_angles[active])[step.success].abs() < 0.2).all()
        success_count += int(step.success.sum())
        previous_angles = angles[~step.done]
        angles = next_angles[~step.done]
        active = active[~step.done]
    return success_count


def test_goal_needs_energy_pumping():
    require_preset("pendulum")
    rng = np.random.default_rng(0)
    with open_env("pendulum", workers=1) as env:
        assert count_successes(env, lambda angles, _: torch.full_like(angles, 2)) == 0
        assert count_successes(env, lambda angles, _: torch.from_numpy(rng.uniform(-2, 2, len(angles)))) <= 3
        assert count_successes(env, lambda angles, previous: torch.where(angles >= previous, 2.0, -2.0)) >= 15
