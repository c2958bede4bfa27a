import math
from random import Random

import numpy as np
import pytest
import torch

from engine.world.catalog import find_room, list_bundled_rooms
from engine.world.room import Room, standard_room
from engine.world.simulator import is_free, roll, step

ROOMS = [standard_room(0.3), Room(walls=()), *map(find_room, [*list_bundled_rooms(), "maze:1", "maze:2"])]
SEALED_WALLS = {
    "plain": [(0.46875, 0, 0.53125, 1)],
    "thin": [(0.5, 0, 0.5000001, 1)],
    "seam": [(0.45, 0, 0.55, 0.5), (0.45, 0.5, 0.55, 1)],
    "corners that touch": [(0.49, 0, 0.5, 0.5), (0.5, 0.5, 0.51, 1)],
    "thin dog-leg": [(0.48, 0, 0.4801, 0.5), (0.48, 0.5, 0.52, 0.5001), (0.5199, 0.5, 0.52, 1)],
}


def compute_reference_step(room, position, action):
    """The dynamics of one agent, in double precision."""
    position = list(position)
    for axis in (0, 1):
        target = position[axis] + 0.05 * action[axis] / max(1, math.hypot(*action))
        for wall in room.walls:
            if wall[1 - axis] <= position[1 - axis] <= wall[3 - axis]:
                if position[axis] < wall[axis]:
                    target = min(target, wall[axis] - 1e-6)
                else:
                    target = max(target, wall[axis + 2] + 1e-6)
        position[axis] = min(max(target, 1 / 32), 31 / 32)
    return position


def sample_free_points(room, count, generator):
    points = torch.rand(count, 2, generator=generator)
    return points[is_free(room, points)]


@pytest.mark.parametrize("room", ROOMS, ids=lambda room: room.name)
def test_step_matches_reference(room):
    generator = torch.Generator().manual_seed(0)
    starts = sample_free_points(room, 1500, generator)
    actions = torch.randn(starts.shape, generator=generator)
    expected = [compute_reference_step(room, *pair) for pair in zip(starts.tolist(), actions.tolist(), strict=True)]
    np.testing.assert_allclose(step(room, starts, actions), expected, atol=2e-6)


@pytest.mark.parametrize(
    ("start", "action", "expected"),
    [
        ((0.2, 0.2), (0.5, 0), (0.225, 0.2)),
        ((0.2, 0.2), (3e30, 4e30), (0.23, 0.24)),
        ((0.45, 0.2), (0.6, 0.8), (0.46875, 0.24)),  # slides along the wall
        ((0.45, 0.5), (1, 0), (0.5, 0.5)),  # enters the door
        ((0.5, 0.58), (0.6, 0.8), (0.53, 0.59375)),  # slides along its side
        ((0.45, 0.6), (0.6, -0.8), (0.46875, 0.56)),  # x moves first, so the corner stops it
        ((0.04, 0.96), (-0.6, 0.8), (1 / 32, 31 / 32)),
    ],
)
def test_worked_examples(start, action, expected):
    actual = step(standard_room(0.5), torch.tensor(start), torch.tensor(action, dtype=torch.float32))
    assert actual.tolist() == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize("name", SEALED_WALLS)
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("sign", [-1, 1])
def test_step_never_crosses_wall(name, axis, sign):
    room = Room(walls=[(y0, x0, y1, x1) if axis else (x0, y0, x1, y1) for x0, y0, x1, y1 in SEALED_WALLS[name]])
    generator = torch.Generator().manual_seed(0)
    # Unit actions, axis-aligned and diagonal, from heights that include that of the seam.
    starts = torch.stack([torch.full((1025,), 0.5 + sign * 0.06), torch.linspace(0.375, 0.625, 1025)], -1)
    actions = torch.randint(-1, 2, (1025, 60, 2), generator=generator).float()
    actions[:, :3] = torch.tensor([-sign, 0.0])
    actions[:, 3::2, 0] = -sign
    if axis:
        starts, actions = starts.flip(-1), actions.flip(-1)
    signed_distances = sign * (roll(room, starts, actions)[..., axis] - 0.5)
    assert -0.02 < signed_distances.min() < 0.0501


def test_agent_never_enters_wall_in_random_rooms():
    for seed in range(20):
        uniform = Random(seed).random
        generator = torch.Generator().manual_seed(seed)
        corners = [(round(0.8 * uniform(), 1), round(0.8 * uniform(), 1)) for _ in range(12)]
        room = Room(walls=[(x, y, x + 0.2 * uniform() ** 4 + 1e-6, y + 0.1) for x, y in corners])
        starts = sample_free_points(room, 200, generator)
        assert is_free(room, roll(room, starts, 2 * torch.randn(len(starts), 40, 2, generator=generator))).all()


def test_rollout_equals_repeated_steps_for_any_batch_shape():
    room = standard_room(0.5)
    actions = torch.randn(3, 4, 6, 2, generator=torch.Generator().manual_seed(0))
    starts = torch.tensor([[0.45, 0.2], [0.45, 0.6], [0.6, 0.4]])[:, None]
    positions = starts
    for expected_positions, action in zip(roll(room, starts, actions).unbind(-2), actions.unbind(-2), strict=True):
        positions = step(room, positions, action)
        torch.testing.assert_close(expected_positions, positions)
    assert step(room, starts, torch.tensor([1.0, 0])).shape == (3, 1, 2)
    assert roll(room, torch.zeros(0, 2), torch.zeros(0, 6, 2)).shape == (0, 6, 2)
