"""The spatial model: a latent feature map with convolutional, translation-equivariant dynamics.

The dynamics are local. They model walls rather than doors, so they generalize to door positions that were never seen.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import relu

from engine.card import Design
from engine.errors import InputError
from engine.models.base import Halve, Predictor, View, WorldModel
from engine.models.heat_diffusion import HeatDiffusion, replace_second_channel
from engine.models.locator import MapLocator

LATENT_SIDE = 16  # cells
LATENT_CHANNELS = 2  # of the latent, and of the context
DIFFUSION_BATCH_SIZE = 64  # contexts whose 256×256 kernels are in memory at once


class SpatialModel(WorldModel):
    """The names of the layers are checkpoint keys."""

    locator: MapLocator
    latent_scale = 0.25  # a blob on an empty map then peaks near 3

    def __init__(self, design: Design) -> None:
        super().__init__()
        if design.action_size != 2:
            raise InputError(
                f"the spatial model takes actions of size 2, not {design.action_size}: "
                "train vector or a model of your own"
            )
        hidden_dim = design.width
        self.diffuses_in_encoder = design.ts_target == "encoder"
        self.smoothing_start_fraction = 0.3 if self.diffuses_in_encoder else 0.6  # the context must encode walls first
        # The encoder: a per-pixel MLP.
        self.halve = Halve()
        self.look = nn.Linear(design.planes, 16)
        self.sort = nn.Linear(16, 2 * LATENT_CHANNELS)

        # The predictor: a residual convolutional block, conditioned on the action by FiLM (`steer`).
        self.context = nn.Conv2d(LATENT_CHANNELS, hidden_dim, 3, padding=1)
        self.gather = nn.Conv2d(LATENT_CHANNELS, hidden_dim, 3, padding=1, bias=False)
        self.steer = nn.Linear(2, 2 * hidden_dim, bias=False)
        self.mix = nn.Conv2d(hidden_dim, hidden_dim, 1)
        self.scatter = nn.Conv2d(hidden_dim, LATENT_CHANNELS, 3, padding=1, bias=False)
        nn.init.zeros_(self.scatter.weight)  # the initial prediction is no change

        has_border_weights = design.border_weights and not self.diffuses_in_encoder
        self.diffusion = HeatDiffusion(LATENT_CHANNELS, LATENT_SIDE, design.blur, has_border_weights)
        self.locator = MapLocator(LATENT_CHANNELS, LATENT_SIDE)

    def encode(self, observations: Tensor) -> View:
        view = self.encode_cells(observations)
        if not self.diffuses_in_encoder:
            return view
        return View(self.diffuse(view.code[:, None], self.diffusion.conductance(view.scene))[:, 0], view.scene)

    def encode_cells(self, observations: Tensor) -> View:
        """The encoder's first stage, which treats each cell by itself."""
        downsampled = 3 * self.halve(observations)  # [n, channels, 16, 16], with the agent's peak rescaled to about 1
        features = self.look(downsampled.movedim(1, -1))
        latents, context = self.sort(relu(features)).movedim(-1, 1).float().split(LATENT_CHANNELS, 1)
        return View(latents.contiguous(), context.contiguous())

    def diffuse(self, latents: Tensor, conductance: Tensor) -> Tensor:
        """The second stage with `ts_target="encoder"`, on `latents` [n, m, 2, 16, 16] and `conductance` [n, edges].

        The first channel skips it: a predictor that gets no sharp channel does not learn walls.
        """
        maps = latents[:, :, 1]
        batches = zip(maps.flatten(2).split(DIFFUSION_BATCH_SIZE), conductance.split(DIFFUSION_BATCH_SIZE), strict=True)
        diffused = torch.cat([cells @ self.diffusion.build_kernel(edges) for cells, edges in batches])
        return replace_second_channel(latents, diffused.float().view(maps.shape), conductance)

    def predictor(self, scene: Tensor) -> Predictor:
        context_features = self.context(scene.contiguous(memory_format=torch.channels_last))

        def predict(latents: Tensor, actions: Tensor) -> Tensor:
            gain, shift = self.steer(actions)[..., None, None].chunk(2, 1)
            hidden = self.gather(latents.contiguous(memory_format=torch.channels_last)) + context_features
            hidden = relu(hidden * (1 + gain) + shift)
            return latents + self.scatter(relu(self.mix(hidden)))

        return predict

    def get_smoothing_fn(self, context: Tensor) -> Callable[[Tensor], Tensor]:
        if self.diffuses_in_encoder:
            return super().get_smoothing_fn(context)
        # Losses on smoothed latents train only the diffusion, so that they cost the predictor no accuracy.
        kernel = self.diffusion(context.detach())
        return lambda latents: (latents.detach().flatten(1, 2).flatten(2) @ kernel).view(latents.shape)

    def get_image_positions(self, latents: Tensor) -> Tensor:
        return self.locator.compute_center_of_mass(latents).flip(-1) / LATENT_SIDE + 0.5
