import math

import numpy as np
import pytest

from engine.errors import InputError
from engine.world.arrival import arrival_at, arrival_time
from engine.world.catalog import find_room, list_bundled_rooms
from engine.world.geometry import compute_visible_distances, get_cell_centers, walking_distance
from engine.world.room import BORDER_MARGIN, Room, standard_room

ROOM = standard_room(0.8125)
GOAL = (0.85, 0.5)


def sample_free_points(room, count):
    return np.array([point for point in np.random.default_rng(0).random((count, 2)) if room.is_free(point)])


def test_exact_distance_around_one_wall():
    detour_length = 2 * math.hypot(0.31875, 0.21875) + 0.0625
    points = np.array([(0.15, 0.5), (0.85, 0.9), GOAL])
    assert walking_distance(ROOM, points, GOAL) == pytest.approx([detour_length, 0.4, 0], abs=1e-5)


def test_exact_distance_around_two_walls():
    corners = [(0.1, 0.1), (0.26875, 0.75625), (0.33125, 0.75625), (0.62875, 0.24375), (0.69125, 0.24375), (0.9, 0.9)]
    length = sum(map(math.dist, corners, corners[1:], strict=False))
    assert walking_distance(find_room("zigzag"), np.array(corners[:1]), corners[-1]) == pytest.approx(length, abs=1e-5)


def test_visibility_matches_dense_sampling():
    room = find_room("four-rooms")
    points = sample_free_points(room, 40)
    segment_points = np.linspace(*np.broadcast_arrays(points[:, None], points), 2000)
    inside = [
        ((wall[:2] <= segment_points) & (segment_points <= wall[2:])).all(-1).any(0) for wall in np.array(room.walls)
    ]
    expected = np.where(np.any(inside, 0), np.inf, np.linalg.norm(segment_points[0] - segment_points[-1], axis=-1))
    np.testing.assert_allclose(compute_visible_distances(room, points, points), expected)


@pytest.mark.parametrize(("size", "mean_error"), [(64, 0.0066), (128, 0.0034), (256, 0.0017)])
def test_field_error_is_under_one_and_a_half_cells(size, mean_error):
    field = arrival_time(ROOM, GOAL, size)
    is_reachable = np.isfinite(field)
    error = abs(field[is_reachable] - walking_distance(ROOM, get_cell_centers(size)[is_reachable], GOAL))
    assert is_reachable.mean() == pytest.approx(0.9375**2 - 0.0625 * 0.75)
    assert error.max() < 1.5 / size
    assert error.mean() < mean_error


@pytest.mark.parametrize("name", [*list_bundled_rooms(), "maze:0", "maze:1", "maze:2"])
def test_field_matches_exact_distance_in_other_rooms(name):
    room = find_room(name)
    points = sample_free_points(room, 400)
    for goal in map(tuple, points[:4]):
        exact = walking_distance(room, points, goal)
        np.testing.assert_allclose(arrival_at(room, goal, points), exact, atol=2 / 128, rtol=0.03)


@pytest.mark.parametrize(
    "goal", [(BORDER_MARGIN, BORDER_MARGIN), (1 - BORDER_MARGIN, 1 - BORDER_MARGIN), (0.46874, 0.2), (0.5, 0.3063)]
)
def test_goal_beside_wall_or_in_corner(goal):
    room = standard_room(0.4)
    points = sample_free_points(room, 300)
    np.testing.assert_allclose(arrival_at(room, goal, points), walking_distance(room, points, goal), atol=3 / 128)


@pytest.mark.parametrize(
    "walls",
    [
        standard_room().walls,
        [(0.503, 0, 0.5031, 1)],
        [(0.45, 0, 0.55, 0.5), (0.45, 0.5, 0.55, 1)],
        [(0.45, 0, 0.503, 0.5), (0.503, 0.5, 0.55, 1)],
    ],
    ids=["no door", "thinner than a cell", "seam", "corners that touch"],
)
def test_disconnected_region_is_unreachable(walls):
    room = Room(walls=walls)
    points = np.array([(x, y) for x in np.linspace(0.4001, 0.6001, 201) for y in (0.3, 0.4999, 0.5001)])
    points = points[[room.is_free(point) for point in points]]
    is_behind_wall = points[:, 0] > 0.503
    for goal in (points[0], points[~is_behind_wall][-1]):
        for distances in (arrival_at(room, tuple(goal), points), walking_distance(room, points, tuple(goal))):
            assert np.array_equal(np.isinf(distances), is_behind_wall)


def test_pocket_smaller_than_source_is_disconnected():
    room = Room(walls=[(0.05, 0, 0.1, 0.1), (0, 0.05, 0.1, 0.1)])
    inside, outside = arrival_at(room, (0.04, 0.04), np.array([(0.045, 0.045), (0.2, 0.2)]))
    assert (inside, outside) == (pytest.approx(0.007, abs=0.005), math.inf)


def test_goal_in_wall_is_unreachable():
    assert np.isinf(arrival_time(ROOM, (0.5, 0.2))).all()


@pytest.mark.parametrize("size", [*range(1, 13), 17, 23])
def test_coarse_field_never_leaks_and_is_exact_beside_goal(size):
    rooms = [Room(walls=()), standard_room(), *map(standard_room, (0.1, 0.5)), find_room("trap"), find_room("maze:3")]
    centers = get_cell_centers(size).reshape(-1, 2)
    for room in rooms:
        for goal in map(tuple, sample_free_points(room, 15)):
            field = arrival_time(room, goal, size).ravel()
            exact = walking_distance(room, centers, goal)
            # A gap narrower than a cell may close, so on a coarse grid only a lower bound holds.
            assert (field >= exact - 1 / size).all(), (room.name, goal)
            if not room.walls:
                is_free = [room.is_free(center) for center in centers]
                np.testing.assert_allclose(field[is_free], exact[is_free], atol=0.5 / size)
                assert field.min() == pytest.approx(exact[is_free].min())


def test_source_that_fills_its_room_gives_straight_line_distances():
    # At this size the door closes, and the source disk covers the whole column to the right of the wall.
    field = arrival_time(standard_room(0.5), (0.85, 0.5), 4)
    np.testing.assert_allclose(field[:, 3], np.hypot(0.025, [0.375, 0.125, 0.125, 0.375]))
    assert np.isinf(field[:, :3]).all()


@pytest.mark.parametrize("size", [0, -1, 10**6])
def test_invalid_size_is_rejected(size):
    with pytest.raises(InputError, match=rf"size must lie in 1\.\.4096, got {size}"):
        arrival_time(ROOM, GOAL, size)
