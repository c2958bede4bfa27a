"""The simulator as a world model: the oracle baseline that `simulator` names."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from engine.card import SIMULATOR, CheckpointMetadata, Design, ValidationMetrics, format_bundled_name, is_simulator
from engine.models.base import Predictor, View, WorldModel
from engine.models.checkpoint import Checkpoint, load_checkpoint
from engine.models.locator import Locator
from engine.tensors import apply_by_group
from engine.world.room import BORDER_MARGIN, STEP_SIZE, Room
from engine.world.simulator import roll, step


class _ExactLocator(Locator):
    def forward(self, latents: Tensor) -> Tensor:
        return (latents - BORDER_MARGIN) / STEP_SIZE


class OracleModel(WorldModel):
    """It observes the true state. Its latent is the position, and its context is the index of the room."""

    def __init__(self) -> None:
        super().__init__()
        self.locator = _ExactLocator()
        self._room_indices: dict[Room, int] = {}
        self._rooms: list[Room] = []

    def observe_state(self, room: Room, positions: Tensor) -> Tensor:
        """This model's camera: states [..., 3] of x, y and the room's index."""
        if room not in self._room_indices:
            self._room_indices[room] = len(self._rooms)
            self._rooms.append(room)
        return pad(positions, (0, 1), value=self._room_indices[room])

    def encode(self, observations: Tensor) -> View:
        return View(observations[:, :2].contiguous(), observations[:, 2:].contiguous())

    def predictor(self, scene: Tensor) -> Predictor:
        return lambda positions, actions: apply_by_group(
            scene[:, 0].long().expand(len(positions)),
            lambda index, rows: step(self._rooms[index], positions[rows], actions[rows]),
        )

    def rollout(self, view: View, actions: Tensor) -> Tensor:
        return apply_by_group(
            view.scene[:, 0].long().expand(len(actions)),
            lambda index, rows: roll(self._rooms[index], view.code[rows, None], actions[rows]),
        )

    def detect_context_change(self, old: View, new: View) -> Tensor:
        return old.scene[:, 0] != new.scene[:, 0]


def open_model(name: str | Path, device: torch.device | str = "cpu") -> Checkpoint:
    """Load any MODEL, or the simulator."""
    if not is_simulator(name):
        return load_checkpoint(name, device)
    metadata = CheckpointMetadata(design=Design(model=SIMULATOR, width=2), health=ValidationMetrics(locator_error=0))
    return Checkpoint(format_bundled_name(SIMULATOR), OracleModel().to(device), metadata)
