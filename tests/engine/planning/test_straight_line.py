"""The straight-line control."""

import torch

from engine.card import Design
from engine.models.base import View
from engine.models.keypoint.model import POSITION, KeypointModel
from engine.planning.straight_line import StraightLineCost


def test_cost_is_the_distance_between_positions():
    model = KeypointModel(Design(model="keypoint", planes=3, width=4))
    goal = model.encode(torch.zeros(2, 3, 16, 16))
    goal.code[:, POSITION] = torch.tensor([[1.0, 1.0], [10.0, 2.0]])
    latents = torch.full((1, 1, 2, goal.code.shape[1]), 9.0)  # the velocity must not count
    latents[0, 0, :, POSITION] = torch.tensor([[13.0, 6.0], [10.0, 2.0]])
    cost_fn = StraightLineCost(model, View(goal.code, goal.scene))
    assert cost_fn.cost(latents, torch.tensor([1])).tolist() == [[[5, 0]]]
