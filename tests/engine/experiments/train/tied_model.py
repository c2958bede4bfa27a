"""A plug-in model with everything that complicates saving and resuming."""

import torch
from torch import nn

from engine.models.base import Halve, View, WorldModel
from engine.models.locator import VectorLocator

LATENT_DIM = 8


class TiedModel(WorldModel):
    def __init__(self, design):
        super().__init__()
        self.encoder = nn.Sequential(Halve(), nn.Flatten(), nn.Linear(design.planes * 16 * 16, LATENT_DIM))
        self.norm = nn.BatchNorm1d(LATENT_DIM)
        self.shared = nn.Linear(LATENT_DIM, LATENT_DIM)
        self.tied = nn.Linear(LATENT_DIM, LATENT_DIM)
        self.tied.weight = self.shared.weight
        self.dynamics = nn.Sequential(self.shared, nn.Tanh(), nn.Dropout(0.2), self.shared, nn.Tanh(), self.tied)
        self.transposed = nn.Parameter(0.1 * torch.randn(LATENT_DIM, design.action_size).T)
        self.register_buffer("expanded", torch.tensor(0.1).expand(LATENT_DIM))
        self.register_buffer("mask", torch.full((LATENT_DIM,), -torch.inf))
        self.locator = VectorLocator(LATENT_DIM)

    def encode(self, observations):
        latents = self.norm(self.encoder(observations)).float()
        return View(latents, latents[:, :0])

    def predictor(self, scene):
        return lambda latents, actions: latents + self.expanded * self.dynamics(latents) + actions @ self.transposed
