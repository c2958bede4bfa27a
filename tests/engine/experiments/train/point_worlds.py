"""Variants of the standard room with one known defect each, as sequence datasets."""

import torch

from engine.actions import clip_actions
from engine.models.base import SequenceBatch
from engine.models.observations import stack_history
from engine.seeding import derive_seed
from engine.world.camera import render
from engine.world.room import standard_room
from engine.world.simulator import step
from engine.world.trajectories import sample_trajectories

BURN_IN_STEPS = 4  # so that a sequence begins in motion
POOL_SIZE = 4000


class PointDataset:
    """The velocity is `momentum` times the last one plus the rest times the action."""

    preprocessor = None
    env_name = None
    warnings = ()

    def __init__(self, settings, momentum=0.0, shuffle_actions=False, position_noise=0.0, pixel_noise=0.0):
        self.settings = settings
        self.pixel_noise = pixel_noise
        self.room = standard_room(0.5)
        generator = torch.Generator().manual_seed(0)
        frame_count = settings.horizon + settings.history
        position = sample_trajectories(self.room, POOL_SIZE, 1, generator)[0][:, 0]
        actions = clip_actions(torch.randn(POOL_SIZE, BURN_IN_STEPS + frame_count, 2, generator=generator))
        velocity = torch.zeros(POOL_SIZE, 2)
        trajectory = []
        for action in actions.unbind(1):
            velocity = momentum * velocity + (1 - momentum**2) ** 0.5 * action
            position = step(self.room, position, velocity)
            trajectory.append(position)
        positions = torch.stack(trajectory[-frame_count:], 1)
        self.positions = positions + position_noise * torch.randn(positions.shape, generator=generator)
        self.actions = actions[:, -settings.horizon :].roll(int(shuffle_actions), 0)

    def get_batch(self, index):
        return self.sample_batch(index, 0, POOL_SIZE * 3 // 4)

    def get_validation_batch(self, index):
        return self.sample_batch(index, POOL_SIZE * 3 // 4, POOL_SIZE)

    def compute_collision_rates(self):
        return None, None

    def sample_batch(self, index, start, stop):
        generator = torch.Generator().manual_seed(derive_seed("point world", index))
        indices = torch.randint(start, stop, (1, self.settings.clips), generator=generator)
        frames = render(self.room, self.positions[indices])
        if self.pixel_noise:
            frames = frames + self.pixel_noise * torch.randn(frames.shape, generator=generator)
        return SequenceBatch(stack_history(frames, self.settings.history), self.actions[indices])
