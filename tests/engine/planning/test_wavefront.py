import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.csgraph import dijkstra
from scipy.stats import spearmanr

from engine import Agent
from engine.models.checkpoint import load_checkpoint
from engine.planning.measures import Transition
from engine.planning.wavefront import WavefrontCost, intersects_barrier, run_value_iteration
from engine.world.camera import render
from engine.world.catalog import find_room, list_bundled_rooms
from engine.world.episodes import sample_episode
from engine.world.geometry import get_cell_centers, walking_distance
from engine.world.room import Room, standard_room
from engine.world.rules import has_reached_goal
from engine.world.simulator import roll, step

ROOM = standard_room(0.8)


@pytest.fixture(scope="module")
def model():
    return load_checkpoint("spatial").model


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


def encode_positions(model, positions):
    return model.encode(render(ROOM, torch.tensor(positions)))


def make_wavefront(model, starts, goals):
    wavefront = WavefrontCost(model, encode_positions(model, goals))
    wavefront.observe(Transition(torch.arange(len(starts)), encode_positions(model, starts), None))
    return wavefront


def report_collision(wavefront, env_index, position):
    """Report that the agent stayed at `position` where the model predicted a full step to the right."""
    predicted = encode_positions(wavefront.model, [(position[0] + 0.05, position[1])]).code
    state = encode_positions(wavefront.model, [position])
    return wavefront.observe(Transition(torch.tensor([env_index]), state, predicted))


@pytest.mark.parametrize("model_name", ["simulator", "spatial"])
@pytest.mark.parametrize("room_name", ["zigzag", "trap", "maze:1000"])
def test_field_matches_exact_walking_distance(lab, model_name, room_name):
    output = lab.json("field", model_name, "--room", room_name, "--size", 24, "--seed", 1)
    field = np.array(output["field"], float)
    distances = walking_distance(find_room(room_name), get_cell_centers(24).reshape(-1, 2), tuple(output["goal"]))
    is_free = np.isfinite(np.array(output["true"], float))
    actual = field[is_free]
    expected = distances.reshape(24, 24)[is_free]
    assert spearmanr(actual, expected).statistic > 0.98
    assert np.median(actual / expected) == pytest.approx(1.05, abs=0.1)


def test_path_passes_through_door(model):
    path = make_wavefront(model, [(0.2, 0.2)], [(0.8, 0.2)]).get_path(0)
    start, door, goal = model.locator(encode_positions(model, [(0.2, 0.2), (0.5, 0.75), (0.8, 0.2)]).code)
    # Positions are in units of one full action.
    torch.testing.assert_close(path[[0, -1]], torch.stack([start, goal]), atol=1, rtol=0)
    assert (path - door).norm(dim=1).min() < 1.5


def test_unpredicted_collision_adds_barrier_to_one_environment(model):
    wavefront = make_wavefront(model, [(0.7, 0.3)] * 2, [(0.9, 0.3)] * 2)
    assert report_collision(wavefront, 1, (0.7, 0.3))
    assert wavefront.barrier_counts.tolist() == [0, 1]
    assert wavefront.get_map_version(1) != wavefront.get_map_version(0)
    latents_ahead = encode_positions(model, [(0.75, 0.3)] * 2).code[:, None, None]
    free_cost, blocked_cost = wavefront.cost(latents_ahead, torch.arange(2)).flatten()
    assert blocked_cost > free_cost + 30


def test_partial_reset_matches_new_cost_and_keeps_other_graphs(model):
    wavefront = make_wavefront(model, [(0.7, 0.3), (0.2, 0.2)], [(0.9, 0.3), (0.8, 0.2)])
    report_collision(wavefront, 0, (0.7, 0.3))
    report_collision(wavefront, 1, (0.2, 0.2))
    kept_times = wavefront.arrival_times[0].clone()

    env_indices = torch.tensor([1])
    assert wavefront.reset_goals(env_indices, encode_positions(model, [(0.1, 0.6)])) is wavefront
    wavefront.observe(Transition(env_indices, encode_positions(model, [(0.9, 0.9)]), None))

    expected = make_wavefront(model, [(0.9, 0.9)], [(0.1, 0.6)])
    torch.testing.assert_close(wavefront.arrival_times[1], expected.arrival_times[0])
    torch.testing.assert_close(wavefront.node_penalties[1], expected.node_penalties[0])
    assert torch.equal(wavefront.arrival_times[0], kept_times)
    assert wavefront.barrier_counts.tolist() == [1, 0]


def test_bundled_model_succeeds_in_other_rooms(lab):
    room_options = [word for name in (*list_bundled_rooms(), "maze:1000-1005") for word in ("--room", name)]
    for options in (["--doors", "0.1,0.9"], room_options):
        result = lab.json("eval", "spatial", *options, "--trips", 3, "--seed", 1)
        assert (result["reached"], result["unreachable"]) == (result["trips"], 0)


@pytest.mark.parametrize("room", [standard_room(0.5), Room(walls=())], ids=["one door", "empty"])
def test_agent_motion_does_not_rebuild_graph(room, monkeypatch):
    start = torch.tensor([0.3, 0.3])
    agent = Agent.load("spatial", device="cpu")
    agent.reset(render(room, torch.tensor([0.9, 0.9])))
    agent.act(render(room, start))
    monkeypatch.setattr("engine.planning.wavefront.build_transition_graph", lambda *_: pytest.fail("graph rebuilt"))
    # Along the wall, through the door, and down to the border.
    positions = roll(room, start, torch.tensor([(1, 0)] * 5 + [(0.6, 0.6)] * 8 + [(0, -1)] * 15))
    for observation in render(room, positions):
        agent.act(observation)
    assert positions[-1, 0] > 0.53


@pytest.mark.parametrize(
    "walls",
    [
        [(0.2, 0, 0.25, 0.82), (0.39, 0.18, 0.44, 1), (0.58, 0, 0.63, 0.82), (0.77, 0.18, 0.82, 1)],
        [(0.49, 0, 0.505, 0.7)],
        [(0.4, 0, 0.6, 0.75)],
    ],
    ids=["long detour around thin walls", "wall too thin to see", "thick wall"],
)
@pytest.mark.parametrize("episode_index", range(4))
def test_agent_passes_walls_of_other_thicknesses(walls, episode_index):
    room = Room(walls=walls, start=(0.05, 0.05, 0.15, 0.3), goal=(0.85, 0.5, 0.95, 0.95))
    episode = sample_episode(room, 1, episode_index)
    position = torch.tensor(episode.start)
    goal = torch.tensor(episode.goal)
    agent = Agent.load("spatial", device="cpu")
    agent.reset(render(room, goal))
    for _ in range(room.max_steps):
        position = step(room, position, torch.from_numpy(agent.act(render(room, position))))
        if has_reached_goal(position, goal):
            break
    assert has_reached_goal(position, goal)


@pytest.mark.parametrize("seed", range(5))
def test_value_iteration_matches_dijkstra(seed):
    rng = np.random.default_rng(seed)
    node_count = 200
    successors = (np.arange(node_count)[:, None] + rng.integers(-6, 4, (node_count, 3))).clip(0, node_count - 1)
    edge_costs = rng.uniform(0.1, 2, successors.shape)
    adjacency = np.full((node_count, node_count), np.inf)
    np.minimum.at(adjacency, (np.arange(node_count)[:, None], successors), edge_costs)
    values = torch.full((1, node_count), torch.inf, dtype=torch.float64)
    values[0, 0] = 0
    actual = run_value_iteration(values, torch.from_numpy(successors)[None], torch.from_numpy(edge_costs)[None])
    np.testing.assert_allclose(actual[0], dijkstra(adjacency.T, indices=0))


@given(st.lists(st.integers(-20, 20), min_size=8, max_size=8))
@settings(derandomize=True, deadline=None)
def test_segment_intersection_matches_linear_solve(coordinates):
    start, end, barrier_start, barrier_end = torch.tensor(coordinates, dtype=torch.float64).view(4, 2)
    matrix = torch.stack([end - start, barrier_start - barrier_end], 1)
    expected = abs(matrix.det()) > 0.5 and all(
        1e-9 < fraction < 1 - 1e-9 for fraction in torch.linalg.solve(matrix, barrier_start - start)
    )
    barriers = torch.stack([barrier_start, barrier_end])[None, None]
    assert intersects_barrier(start.view(1, 1, 1, 2), end.view(1, 1, 1, 2), barriers).item() == expected
