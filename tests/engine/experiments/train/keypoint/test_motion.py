import numpy as np
import pytest
import torch

from engine.experiments.train.keypoint.motion import compute_action_score, fit_free_motion
from engine.models.keypoint.motion import FreeMotion
from tests.engine.models.keypoint.point_worlds import PointWorld

MIRRORED_AXES = ((0.6, 0.8), (0.8, -0.6))


def make_tracks(world, noise_std):
    """True positions with a detector's noise, actions and the step mask."""
    _, actions, positions = world.collect(60, 50)
    positions = positions + noise_std * np.random.default_rng(1).normal(size=positions.shape)
    return torch.from_numpy(positions).float(), torch.from_numpy(actions[:, :-1]), torch.ones(60, 49, dtype=torch.bool)


@pytest.mark.parametrize(("momentum", "gain"), [(0, 1.5), (0.6, 0.6), (0.85, 0.25), (0.99, 0.08)])
@pytest.mark.parametrize("noise_std", [0.02, 0.1])
def test_fit_recovers_momentum_and_axes_despite_collisions(momentum, gain, noise_std):
    motion = FreeMotion(2)
    fit_free_motion(motion, *make_tracks(PointWorld(momentum=momentum, gain=gain, axes=MIRRORED_AXES), noise_std))
    assert motion.momentum == pytest.approx(momentum, abs=0.06 if momentum else 0)
    actual = motion.action_to_move + motion.action_to_velocity
    np.testing.assert_allclose(actual / gain, MIRRORED_AXES, atol=0.2)


def test_action_score_tells_the_agent_from_a_moving_object():
    world = PointWorld(momentum=0.8, gain=0.4)
    positions, actions, step_mask = make_tracks(world, 0.05)
    phases = np.random.default_rng(0).random((60, 3))
    distractors = np.stack([world.get_distractor_positions(phases, time) for time in range(50)], 1)
    assert compute_action_score(positions, actions, step_mask) > 0.3
    assert compute_action_score(torch.from_numpy(distractors).float(), actions, step_mask) < 0.1
