"""A plug-in world model. Usage: lab train examples/model.py:Bilinear"""

import torch
from torch import Tensor, nn

from engine.card import Design
from engine.models.base import Halve, Predictor, View, WorldModel
from engine.models.locator import VectorLocator

LATENT_DIM = 32


class Bilinear(WorldModel):
    """Predicts the next latent as the current one plus a latent-dependent linear map of the rectified action."""

    def __init__(self, design: Design) -> None:
        super().__init__()
        hidden_dim = design.width
        self.encoder = nn.Sequential(
            Halve(),
            nn.Flatten(),
            nn.Linear(design.planes * 16 * 16, hidden_dim),
            nn.ReLU(),
            nn.Linear(hidden_dim, LATENT_DIM),
        )
        self.directions = nn.Sequential(
            nn.Linear(LATENT_DIM, hidden_dim), nn.Tanh(), nn.Linear(hidden_dim, 4 * LATENT_DIM)
        )
        self.locator = VectorLocator(LATENT_DIM)

    def encode(self, observations: Tensor) -> View:
        latents = self.encoder(observations).float()
        return View(latents, scene=latents[:, :0])  # this model has no static context

    def predictor(self, context: Tensor) -> Predictor:
        def predict(latents: Tensor, actions: Tensor) -> Tensor:
            # Each sign of each axis is a separate input, because a wall blocks one direction and not its opposite.
            rectified_actions = torch.cat([actions, -actions], 1).relu()  # [n, 4]
            jacobians = self.directions(latents).unflatten(1, (LATENT_DIM, 4))
            return latents + (jacobians * rectified_actions[:, None]).sum(2)

        return predict
