import math
from contextlib import nullcontext

import pytest
import torch

from engine.devices import untuned
from engine.models.keypoint.sampling import get_squared_distances
from engine.planning.edge_costs import compute_edge_costs
from engine.planning.pixel_graph import UNREACHABLE_TIME, compute_arrival_times


@pytest.fixture(autouse=True, params=[nullcontext, untuned], ids=["dijkstra", "value_iteration"])
def select_solver(request):
    with request.param(), torch.no_grad():
        yield


def compute_times(is_free, goal):
    """With a slowness of 1, which a goal distance of 0 gives."""
    free_space = is_free[None].float()
    edge_costs = compute_edge_costs(free_space, torch.ones(1, 8, *is_free.shape), torch.zeros_like(free_space))
    goal_distances = get_squared_distances(torch.tensor([goal]), *is_free.shape).sqrt()
    return compute_arrival_times(is_free[None], edge_costs, goal_distances)[0][0]


def test_open_space_gives_euclidean_distance():
    times = compute_times(torch.ones(20, 45, dtype=torch.bool), [7.0, 12.0])
    distances = get_squared_distances(torch.tensor([7.0, 12.0]), 20, 45).sqrt()
    assert (times >= distances - 1e-4).all()
    assert (times <= 1.03 * distances + 1e-4).all()


def test_path_goes_around_a_wall():
    is_free = torch.ones(30, 30, dtype=torch.bool)
    is_free[:20, 15] = False
    expected = 2 * math.hypot(9, 18) + 2
    assert compute_times(is_free, [25.0, 2.0])[2, 5] == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("slope", [0, 0.5, 1, -1])
def test_no_edge_crosses_a_wall_of_one_pixel(slope):
    rows = torch.arange(15)[:, None]
    wall_columns = (15 + slope * (rows - 7)).round()
    columns = torch.arange(30)
    times = compute_times(columns != wall_columns, [27.0, 7.0])
    assert (times[columns < wall_columns] >= UNREACHABLE_TIME).all()
    assert (times[columns > wall_columns] < 40).all()


def test_unreachable_times_fall_toward_the_nearest_point():
    is_free = torch.ones(20, 20, dtype=torch.bool)
    is_free[:, 10] = False
    assert divmod(int(compute_times(is_free, [17.0, 4.0])[:, :10].argmin()), 10) == (4, 9)


def test_slowness_applies_in_the_direction_of_travel():
    free_space = torch.ones(1, 3, 61)
    slowness = torch.ones(1, 8, 3, 61)
    slowness[:, [7, 0, 1]] = 2  # toward +x
    goal_distances = get_squared_distances(torch.tensor([[30.0, 1.0]]), 3, 61).sqrt()
    edge_costs = compute_edge_costs(free_space, slowness, goal_distances)
    times = compute_arrival_times(free_space > 0, edge_costs, goal_distances)[0][0, 1]
    assert times[5] - times[15] == pytest.approx(20, abs=1e-3)
    assert times[55] - times[45] == pytest.approx(10, abs=1e-3)


def test_fully_blocked_map_is_unreachable_and_finite():
    times = compute_times(torch.zeros(6, 6, dtype=torch.bool), [2.0, 2.0])
    assert times.isfinite().all()
    assert (times >= UNREACHABLE_TIME).all()


def test_random_maps_give_the_same_times_alone_and_by_value_iteration():
    generator = torch.Generator().manual_seed(0)
    is_free = torch.rand(6, 11, 17, generator=generator) > 0.25
    goal_distances = get_squared_distances(10 * torch.rand(6, 2, generator=generator), 11, 17).sqrt()
    slowness = 1 + 2 * torch.rand(6, 8, 11, 17, generator=generator)
    inputs = (is_free, compute_edge_costs(is_free.float(), slowness, goal_distances), goal_distances)
    times, successors = compute_arrival_times(*inputs)
    with untuned():
        expected = torch.cat([compute_arrival_times(*(tensor[row, None] for tensor in inputs))[0] for row in range(6)])
    torch.testing.assert_close(times, expected, rtol=1e-6, atol=1e-5)
    times = times.flatten(1)
    is_inner = (successors >= 0) & (successors < 11 * 17)
    assert (times.gather(1, successors.clamp(0, 11 * 17 - 1).long()) < times)[is_inner].all()
    assert ((times < 3) | (times >= UNREACHABLE_TIME))[~is_inner].all()
