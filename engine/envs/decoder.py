"""A model's latents set against true positions in a built-in room. This is privileged: it renders the room."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from engine.envs.oracle import OracleModel
from engine.envs.two_rooms import Camera
from engine.errors import InputError
from engine.models.base import View
from engine.models.checkpoint import Checkpoint
from engine.models.keypoint.model import KeypointModel
from engine.models.observations import add_door_channel
from engine.planning.nearest_neighbors import NearestNeighborIndex
from engine.planning.observations import ObservationEncoder
from engine.world.camera import render
from engine.world.geometry import get_cell_centers
from engine.world.room import Room
from engine.world.simulator import is_free

ENCODING_BATCH_SIZE = 1024
FIT_COUNT = 100  # positions that the map from a locator to the room is fitted to


def get_camera(checkpoint: Checkpoint) -> Camera:
    """The observations that `checkpoint` takes in the built-in rooms."""
    if isinstance(checkpoint.model, OracleModel):
        return checkpoint.model.observe_state
    if checkpoint.metadata.training.get("data") or checkpoint.metadata.training.get("env"):
        raise InputError(f"{checkpoint.name} was trained on another world, not the built-in room: name it with --env")
    return _render_with_door_channel if checkpoint.metadata.design.door_input else render


def _render_with_door_channel(room: Room, positions: Tensor) -> Tensor:
    if room.door is None:
        raise InputError(f"a model with door_input needs the standard room with one door, not '{room.name}'")
    return add_door_channel(render(room, positions), room.door)


class LatentDecoder:
    """Encodes positions in one room, and decodes latents to the nearest of a `grid_size`² grid of positions."""

    def __init__(self, checkpoint: Checkpoint, room: Room, grid_size: int = 32) -> None:
        self.checkpoint = checkpoint
        self.model = checkpoint.model
        self.device = checkpoint.model.device
        self.room = room
        self.grid_size = grid_size
        self.is_exact = isinstance(checkpoint.model, OracleModel)  # its latent is the position
        self._camera = get_camera(checkpoint)
        self._encoder = ObservationEncoder(checkpoint)

    def render(self, positions: Tensor) -> Tensor:
        """The model's observations of agents at `positions` [..., 2]."""
        return self._camera(self.room, positions)

    def encode_positions(self, positions: Tensor) -> View:
        """The model's view of agents at rest at `positions` [n, 2]."""
        batches = map(self.render, positions.split(ENCODING_BATCH_SIZE))
        views = [self._encoder.encode_at_rest(observations, observations[:, None]) for observations in batches]
        return View(*map(torch.cat, zip(*views, strict=True)))

    @cached_property
    def grid_positions(self) -> Tensor:
        """The grid's cell centers [n, 2] that lie in free space."""
        centers = torch.from_numpy(get_cell_centers(self.grid_size)).float().flatten(0, 1).to(self.device)
        positions = centers[is_free(self.room, centers)]
        if not len(positions):
            size = self.grid_size
            raise InputError(f"{self.room.name}: no point of the {size}×{size} decoding grid is free")
        return positions

    @cached_property
    def grid_index(self) -> NearestNeighborIndex:
        """The latents of `grid_positions`."""
        return NearestNeighborIndex(self.encode_positions(self.grid_positions).code)

    def decode(self, latents: Tensor) -> Tensor:
        """The grid positions [..., 2] whose latents are nearest to `latents` [..., *latent]."""
        return latents if self.is_exact else self.grid_positions[self.grid_index.find_nearest(latents)]

    def decode_smooth(self, latents: Tensor) -> Tensor:
        """Positions [..., 2] for drawing: the locator's, where it is exact enough, and otherwise the grid's."""
        image_positions = self.model.get_image_positions(latents) if self.checkpoint.metadata.can_locate else None
        if image_positions is None:
            return self.decode(latents)
        if isinstance(self.model, KeypointModel):  # the frame's fractions are room coordinates
            return image_positions
        return self.to_room_positions(self.model.locator(latents))

    def to_room_positions(self, locator_positions: Tensor) -> Tensor:
        """Map the locator's positions [..., 2] to the room's coordinates."""
        return locator_positions @ self._locator_to_room[:2] + self._locator_to_room[2]

    @cached_property
    def _locator_to_room(self) -> Tensor:
        """The affine map [3, 2], fitted by least squares to positions all over the room."""
        stride = max(1, len(self.grid_positions) // FIT_COUNT) | 1  # an odd stride does not stay in one column
        positions = self.grid_positions[::stride]
        located = pad(self.model.locator(self.encode_positions(positions).code), (0, 1), value=1)
        return torch.linalg.lstsq(located, positions).solution
