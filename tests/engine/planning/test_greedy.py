import pytest
import torch

from engine.planning.greedy import GreedyPlanner, RandomPlanner
from engine.strategy import PlannerSettings

ACTION_DIMS = pytest.mark.parametrize("action_dim", [1, 2, 3, 12])


@ACTION_DIMS
@pytest.mark.parametrize("norm", [1, -1, 0.3, -0.3])
def test_greedy_finds_target_action_on_first_axis(action_dim, norm):
    target = norm * torch.eye(action_dim)[0]
    planner = GreedyPlanner(PlannerSettings.parse({"name": "greedy"}))
    (result,) = planner.search(lambda actions: (actions - target).norm(dim=-1), torch.zeros(3, 2, action_dim), [])
    torch.testing.assert_close(result.plan, target.expand(3, 2, action_dim))


@ACTION_DIMS
def test_greedy_descends_any_linear_cost(action_dim):
    gradients = torch.randn(100, 1, 1, action_dim, generator=torch.Generator().manual_seed(0))
    planner = GreedyPlanner(PlannerSettings.parse({"name": "greedy"}))
    (result,) = planner.search(lambda actions: (actions * gradients).sum(-1), torch.zeros(100, 2, action_dim), [])
    cosines = torch.cosine_similarity(result.plan[:, 0], -gradients[:, 0, 0])
    assert cosines.min() >= action_dim**-0.5 - 1e-6  # what the best axis achieves at worst


@ACTION_DIMS
def test_random_planner_samples_unbiased_unit_actions(action_dim):
    generators = [torch.Generator().manual_seed(seed) for seed in range(1000)]
    (result,) = RandomPlanner().search(pytest.fail, torch.zeros(1000, 1, action_dim), generators)
    assert result.plan.shape == (1000, 1, action_dim)
    torch.testing.assert_close(result.plan.norm(dim=-1), torch.ones(1000, 1))
    assert result.plan.mean(0).abs().max() < 0.1
