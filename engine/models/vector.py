"""The vector model: a 32-dimensional latent with residual MLP dynamics. It memorizes its training layout."""

from typing import cast

import torch
from torch import Tensor, nn

from engine.card import Design
from engine.models.base import Predictor, View, WorldModel
from engine.models.locator import VectorLocator

LATENT_DIM = 32
POOL_STRIDE = 4  # pixels per receptive field, along a side
POOL_SIGMA = 3  # pixels
MOTION_GAIN = 4
DOMAIN_OFFSET = 8  # the distance between two layouts' latents; with less, the predictor confuses the layouts


class GaussianPool(nn.Module):
    """Sums each channel over a grid of overlapping Gaussian receptive fields: 8×8 of them at 32 pixels.

    A weight per pixel would need data at every pixel, and would make the latent non-smooth between pixels. With a
    `history`, the older frames are replaced by amplified frame differences, since one step changes a frame little.
    """

    taps: Tensor  # [fields, image_size]

    def __init__(self, image_size: int, history: int = 1) -> None:
        super().__init__()
        self.history = history
        centers = torch.linspace(0, image_size - 1, image_size // POOL_STRIDE)
        offsets = (torch.arange(image_size) - centers[:, None]) / POOL_SIGMA
        taps = 0.4 * (-0.5 * offsets.square()).clamp(min=-20).exp()  # the built-in agent's sum then peaks near 1
        self.register_buffer("taps", taps, persistent=False)

    def forward(self, observations: Tensor) -> Tensor:
        return self.amplify_motion(((observations @ self.taps.T).mT @ self.taps.T).flatten(1))

    def amplify_motion(self, features: Tensor) -> Tensor:
        """Replace the older frames in `features` [n, history × size] by their differences."""
        if self.history == 1:
            return features
        frames = features.unflatten(1, (self.history, -1))
        return torch.cat([MOTION_GAIN * frames.diff(dim=1).flatten(1), frames[:, -1]], 1)


class VectorModel(WorldModel):
    """The names of the layers are checkpoint keys. `change` is the predictor's residual."""

    locator: VectorLocator

    def __init__(self, design: Design) -> None:
        super().__init__()
        hidden_dim = design.width
        pool = GaussianPool(design.image_size, design.history)
        self.encoder = nn.Sequential(
            pool, nn.Linear(design.planes * len(pool.taps) ** 2, 128), nn.SiLU(), nn.Linear(128, LATENT_DIM)
        )
        self.change = nn.Sequential(
            nn.Linear(LATENT_DIM + design.action_size, hidden_dim),
            nn.ReLU(),
            nn.Linear(hidden_dim, hidden_dim),
            nn.ReLU(),
            nn.Linear(hidden_dim, LATENT_DIM),
        )
        self.locator = VectorLocator(LATENT_DIM)

    def encode(self, observations: Tensor) -> View:
        latents = self.encoder(observations).float()
        return View(latents, latents[:, :0])

    def predictor(self, scene: Tensor) -> Predictor:
        return lambda latents, actions: latents + self.change(torch.cat([latents, actions], -1))

    @torch.no_grad()
    def add_domain_offset(self, source_observations: Tensor, target_observation: Tensor) -> Tensor:
        """Map what is novel in `target_observation` to an unused latent axis, and return that offset [32].

        `source_observations` [n, ...] are from the training distribution. An input direction that never varied in
        training would perturb the whole latent: enough to degrade every prediction, but too little for the predictor
        to learn separate dynamics per layout. So the first layer is made invariant to that direction, except for one
        spare hidden unit, which writes it along the latent's axis of least variance.
        """
        pool, input_layer, activation, output_layer = cast(
            tuple[GaussianPool, nn.Linear, nn.SiLU, nn.Linear], self.encoder
        )
        features = pool(source_observations)
        feature_mean = features.mean(0)
        variances, eigenvectors = torch.linalg.eigh(torch.cov(features.T.double()))
        null_space = eigenvectors[:, variances < 1e-12 * variances[-1]].float()
        novelty = null_space @ null_space.T @ (pool(target_observation[None])[0] - feature_mean)
        if novelty.norm() < 0.01:
            return feature_mean.new_zeros(LATENT_DIM)

        # Free the least important hidden unit: ridge regression moves its contribution to the others and the bias.
        hidden = activation(input_layer(features))
        latents = output_layer(hidden)
        spare_unit = int((hidden.std(0) * output_layer.weight.norm(dim=0)).argmin())
        hidden[:, spare_unit] = 1
        ridge = 1e-2 * torch.eye(len(hidden.T)).to(hidden)
        pseudo_inverse = torch.linalg.solve(hidden.T @ hidden + ridge, hidden.T)
        output_layer.weight[:, spare_unit] = 0
        correction = pseudo_inverse @ (latents - output_layer(hidden))
        output_layer.weight.add_(correction.T)
        output_layer.bias.add_(correction[spare_unit])

        detector = novelty / novelty.square().sum()
        unused_axis = torch.linalg.eigh(torch.cov(latents.T)).eigenvectors[:, 0]
        _make_invariant(input_layer, detector, novelty, feature_mean)
        input_layer.weight[spare_unit] = DOMAIN_OFFSET * detector
        input_layer.bias[spare_unit] = -DOMAIN_OFFSET * detector @ feature_mean
        output_layer.weight[:, spare_unit] = unused_axis
        for layer in self.change[0], self.locator.read[0]:
            _make_invariant(cast(nn.Linear, layer), unused_axis, unused_axis, latents.mean(0))
        return activation(unused_axis.new_tensor(DOMAIN_OFFSET)) * unused_axis


def _make_invariant(layer: nn.Linear, detector: Tensor, direction: Tensor, mean: Tensor) -> None:
    """Give `layer` the same output at `mean + direction` as at `mean`. `detector @ direction` must be 1."""
    response = layer.weight[:, : len(direction)] @ direction
    layer.weight[:, : len(direction)] -= torch.outer(response, detector)
    layer.bias.add_(response * (detector @ mean))
