import math

import pytest
import torch

from engine.planning.sampling import SamplingPlanner, compute_mppi_weights, elite_weights
from engine.strategy import PlannerSettings

CEM_AND_MPPI = pytest.mark.parametrize("name", ["cem", "mppi"])
TARGET = torch.tensor([0.5, -0.25, 0.1, -0.3])


def run_planner(cost, name, seeds=(0,), action_dim=2, **overrides):
    settings = PlannerSettings.parse({"name": name, "horizon": 3} | overrides)
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    initial_plan = torch.zeros(len(seeds), settings.horizon, action_dim)
    return list(SamplingPlanner(settings).search(cost, initial_plan, generators))


def compute_quadratic_cost(actions):
    return 10 * ((actions - TARGET[: actions.shape[-1]]) ** 2).sum(-1)


@CEM_AND_MPPI
@pytest.mark.parametrize("action_dim", [1, 2, 3, 4])
def test_plan_converges_to_quadratic_minimum(name, action_dim):
    iterations = run_planner(compute_quadratic_cost, name, action_dim=action_dim, rounds=9, samples=4096)
    assert [result.iteration for result in iterations] == list(range(1, 10))
    assert iterations[-1].plan.shape == (1, 3, action_dim)
    assert (iterations[-1].plan - TARGET[:action_dim]).abs().max() < 0.1
    assert not iterations[0].is_flat


@CEM_AND_MPPI
@pytest.mark.parametrize("noise", [0.6, 1e6])
def test_cost_receives_only_clipped_actions(name, noise):
    max_norms = []

    def compute_unbounded_cost(actions):
        max_norms.append(actions.norm(dim=-1).max())
        return -100 * actions.sum(-1)

    plan = run_planner(compute_unbounded_cost, name, noise=noise)[-1].plan
    assert 0.999 < max(max_norms) <= 1 + 1e-6
    assert plan.norm(dim=-1).max() <= 1 + 1e-6


@CEM_AND_MPPI
@pytest.mark.parametrize("invalid_cost", [math.nan, math.inf, -math.inf])
def test_non_finite_costs_get_zero_weight(name, invalid_cost):
    def compute_cost(actions):
        return compute_quadratic_cost(actions).where(actions[..., 0] < 0.3, invalid_cost)

    first, *_, last = run_planner(compute_cost, name, horizon=1)
    is_invalid = first.pushes[..., 0, 0] >= 0.3
    assert 0 < is_invalid.sum() < is_invalid.numel()
    assert first.weights[is_invalid].sum() == 0
    assert first.weights.sum() == pytest.approx(1)
    assert last.plan.isfinite().all()


@CEM_AND_MPPI
@pytest.mark.parametrize("value", [0.0, 7.5, -3.0, math.nan, math.inf])
def test_constant_cost_is_flat_and_plan_stays_finite(name, value):
    for result in run_planner(lambda actions: torch.full(actions.shape[:-1], value), name):
        assert result.is_flat.all()
        assert result.plan.isfinite().all()
        assert result.weights.sum() == pytest.approx(1)


@CEM_AND_MPPI
def test_plan_is_independent_of_batch(name):
    batched = run_planner(compute_quadratic_cost, name, seeds=(1, 2, 3), rounds=3)
    single = run_planner(compute_quadratic_cost, name, seeds=(2,), rounds=3)
    torch.testing.assert_close(batched[-1].plan[1], single[-1].plan[0])


def test_cem_weights_elites_uniformly():
    assert elite_weights(torch.tensor([[3.0, 1, 4, 2]]), 2).tolist() == [[0, 0.5, 0, 0.5]]


def test_cem_refits_mean_and_std_to_elites():
    settings = {"samples": 20_000, "elites": 2000, "rounds": 2, "horizon": 1, "noise": 0.2}
    first, second = run_planner(compute_quadratic_cost, "cem", **settings)
    elite_actions = first.pushes[0, first.costs[0].argsort()[:2000]]
    torch.testing.assert_close(first.plan[0], elite_actions.mean(0))
    torch.testing.assert_close(second.pushes[0].std(0), elite_actions.std(0) + 0.05, rtol=0.02, atol=0)


@pytest.mark.parametrize(
    ("temperature", "expected"),
    [(1 / math.log(2), [2 / 7, 4 / 7, 1 / 7]), (5e-324, [0, 1, 0]), (1e308, [1 / 3] * 3)],
)
def test_mppi_weights_are_softmax_at_any_temperature(temperature, expected):
    weights = compute_mppi_weights(torch.tensor([[1001.0, 1000, 1002]]), temperature)
    assert weights[0].tolist() == pytest.approx(expected)


def test_mppi_update_on_linear_cost_matches_closed_form():
    # The mean moves by -variance * slope / temperature. The noise is small enough that no action is clipped.
    settings = {"samples": 100_000, "horizon": 1, "rounds": 1, "noise": 0.02, "cost_scale": 1, "temperature": 0.3}
    (result,) = run_planner(lambda actions: 10 * actions[..., 0], "mppi", **settings)
    assert result.plan[0, 0].tolist() == pytest.approx([-(0.02**2) * 10 / 0.3, 0], abs=3e-4)
