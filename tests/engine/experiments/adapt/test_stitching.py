"""Stitching against the simulator, with true positions in place of latents."""

from types import SimpleNamespace

import pytest
import torch

from engine.actions import clip_actions
from engine.experiments.adapt.exploration import RecentSteps
from engine.experiments.adapt.stitching import Stitcher, can_stitch
from engine.world.room import STEP_SIZE, Room, standard_room
from engine.world.simulator import is_free, roll, step

OLD_ROOM = standard_room(0.5)
NEW_ROOM = standard_room(0.8)
LATENT_SHIFT = 3.0


def sample_sequences(room, count=2048):
    """Positions in steps, and actions, with starts in the middle third of the room."""
    generator = torch.Generator().manual_seed(0)
    starts = torch.rand(2 * count, 2, generator=generator) * torch.tensor([0.3, 1]) + torch.tensor([0.35, 0])
    starts = starts[is_free(room, starts)][:count]
    noise = torch.randn(count, 7, 2, generator=generator)
    actions = clip_actions(0.7 * noise[:, :1] + 0.5 * noise[:, 1:])
    return torch.cat([starts[:, None], roll(room, starts, actions)], 1) / STEP_SIZE, actions


@pytest.mark.parametrize(("thickness", "expected"), [(1.25, True), (0.3, False)])
def test_stitching_needs_walls_thicker_than_an_action(thickness, expected):
    room = Room(walls=((0.47, 0.0, 0.47 + thickness * STEP_SIZE, 0.8),))
    assert can_stitch(*sample_sequences(room)) == expected


def test_sequences_pass_new_door_and_stop_at_old_one():
    heights = torch.tensor([0.43, 0.5, 0.57, 0.76, 0.8, 0.84])
    starts = torch.stack([torch.full_like(heights, 0.455), heights], 1)
    actions = torch.tensor([1.0, 0.0]).expand(len(starts), 2)
    ends = step(NEW_ROOM, starts, actions) / STEP_SIZE
    errors = step(OLD_ROOM, starts, actions) / STEP_SIZE - ends
    steps = RecentSteps(starts / STEP_SIZE, actions, ends, ends + LATENT_SHIFT, errors)
    buffer = SimpleNamespace(model=SimpleNamespace(locator=lambda latents: latents), get_recent_steps=lambda: steps)
    stitcher = Stitcher(buffer, sample_sequences(OLD_ROOM)[0].view(1, -1, 2))

    sequences = stitcher.make_sequences(500, torch.Generator().manual_seed(0))
    positions = STEP_SIZE * (sequences.latents - LATENT_SHIFT)
    has_crossed = (positions[:, 1:, 0] > 0.5) != (positions[:, :-1, 0] > 0.5)
    crossing_heights = positions[:, 1:, 1][has_crossed]
    assert len(crossing_heights) > 30
    assert ((crossing_heights - 0.8).abs() < 0.1).all()
    assert ((positions[:, -1, 1] - 0.5).abs() < 0.1).sum() > 30
