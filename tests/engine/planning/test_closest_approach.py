import torch

from engine.card import Design
from engine.models.base import View
from engine.models.checkpoint import build_model
from engine.planning.closest_approach import ClosestApproachCost
from engine.planning.measures import LatentDistanceCost
from engine.planning.sampling import total


def test_passing_through_goal_beats_staying_near_it():
    model = build_model(Design(model="vector", width=8))
    goal = View(torch.zeros(1, 32), torch.zeros(1, 0))
    distances = torch.tensor([[[3.0, 0.0, 3.0, 3.0], [3.0, 1.0, 1.0, 1.0]]])
    latents = distances[..., None] * torch.eye(32)[0]
    env_indices = torch.tensor([0])
    assert total(ClosestApproachCost(model, goal).cost(latents, env_indices)).tolist() == [[3, 6]]
    assert total(LatentDistanceCost(model, goal).cost(latents, env_indices)).tolist() == [[9, 6]]
