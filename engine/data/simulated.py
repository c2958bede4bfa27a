"""Training sequences from the built-in simulator, sampled anew for every batch."""

import math
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from engine.actions import clip_actions
from engine.errors import InputError
from engine.models.base import SequenceBatch
from engine.models.observations import add_door_channel, resize_observations, stack_history
from engine.seeding import derive_seed
from engine.settings import TrainSettings
from engine.world.camera import render
from engine.world.catalog import find_rooms
from engine.world.room import BORDER_MARGIN, STEP_SIZE, Room, standard_room
from engine.world.rules import has_crossed_wall
from engine.world.simulator import is_free, roll
from engine.world.trajectories import make_rotation_matrix, rotate_images, sample_trajectories

MAX_BLOCK_BATCHES = 100  # batches whose trajectories are simulated in one call
MAX_BLOCK_STEPS = 200_000
VALIDATION_BLOCK_BATCHES = 16
MAX_TILT = math.radians(12)
MAX_GROUPS = 4  # layouts in a batch
MAX_ROOMS = 100
WALL_MARGIN = 0.12  # a start "near" a wall or a corner is within this distance along each axis
MAX_REJECTION_ROUNDS = 1000


def find_training_rooms(settings: TrainSettings) -> list[Room]:
    """The layouts that `settings.room` names, or else the standard room with each of `settings.doors`."""
    if not settings.room:
        return [standard_room(door) for door in settings.doors]
    rooms = find_rooms(settings.room)
    if len(rooms) > MAX_ROOMS:
        raise InputError(f"room '{settings.room}' names {len(rooms):,} rooms, and training takes at most {MAX_ROOMS}")
    return rooms


def sample_start_positions(room: Room, count: int, generator: torch.Generator, door_starts: bool = True) -> Tensor:
    """Free positions [count, 2] in any layout. Candidates are 30% uniform, 30% near a wall, 40% near a wall's corner.

    Collisions happen at walls and doors lie between corners, so both are oversampled. Without `door_starts`, those
    near a corner are near a wall instead.
    """
    device = generator.device
    walls = torch.tensor(room.walls or [(0.0, 0.0, 1.0, 1.0)], device=device)
    corners = walls[:, [0, 1, 0, 3, 2, 1, 2, 3]].view(-1, 2)
    is_interior = ((corners > BORDER_MARGIN) & (corners < 1 - BORDER_MARGIN)).all(1)
    corners = corners[is_interior] if is_interior.any() else corners
    wall_weights = (walls[:, 2:] - walls[:, :2]).sum(1)
    accepted = torch.empty(0, 2, device=device)
    for _ in range(MAX_REJECTION_ROUNDS):
        category, uniform, fraction, offset = torch.rand(4, 2 * count, 2, generator=generator, device=device)
        chosen_walls = walls[torch.multinomial(wall_weights, 2 * count, replacement=True, generator=generator)]
        wall_points = torch.lerp(chosen_walls[:, :2], chosen_walls[:, 2:], fraction)
        corner_points = corners[torch.randint(len(corners), (2 * count,), generator=generator, device=device)]
        centers = torch.where(category[:, :1] < 0.6, wall_points, corner_points) if door_starts else wall_points
        nearby = centers + WALL_MARGIN * (2 * offset - 1)
        candidates = torch.where(category[:, :1] < 0.3, uniform, nearby)
        accepted = torch.cat([accepted, candidates[is_free(room, candidates)]])
        if len(accepted) >= count:
            return accepted[:count]
    raise InputError(f"the room '{room.name}' has too little free space to sample start positions in")


class _Block(NamedTuple):
    """The trajectories of consecutive batches. Each group of a batch occupies one slot."""

    positions: Tensor  # [slots, sequences, steps + 1, 2]
    actions: Tensor  # [slots, sequences, steps, 2]
    wall_images: Tensor  # [slots, 32, 32]
    rooms: list[Room]  # [slots]


class SimulatedDataset:
    """Random-action trajectories in built-in rooms. This implements `SequenceDataset`.

    With `turn`, a batch has two groups, each rotated by a multiple of 90° and possibly mirrored. With `tilt`, the
    second is also tilted by up to 12°, so that walls occur at every alignment with the pixel grid.
    """

    preprocessor = None
    env_name = None
    warnings = ()

    def __init__(self, settings: TrainSettings, device: torch.device, rooms: list[Room] | None = None) -> None:
        """`rooms` replaces the layouts that `settings` names."""
        self.settings = settings
        self.device = device
        self.rooms = rooms or find_training_rooms(settings)
        self.group_count = 2 if settings.turn else min(len(self.rooms), MAX_GROUPS, settings.clips // 2)
        self.sequences_per_group = settings.clips // self.group_count
        self.block_size = max(1, min(MAX_BLOCK_BATCHES, MAX_BLOCK_STEPS // (settings.clips * settings.horizon)))
        self._block_key: tuple[str, int] | None = None

    def get_batch(self, index: int) -> SequenceBatch:
        """The training batch at `index`."""
        return self._render_batch("clips", index, self.block_size)

    def get_validation_batch(self, index: int) -> SequenceBatch:
        """A batch from a random stream that training never uses."""
        return self._render_batch("validation", index, min(self.block_size, VALIDATION_BLOCK_BATCHES))

    def compute_collision_rates(self) -> tuple[float, float | None]:
        """The fractions of sequences that have a collision and, in the standard room, that cross its wall."""
        generator = torch.Generator(self.device).manual_seed(derive_seed("contacts", self.settings.seed))
        trajectories = [self._sample_trajectories(room, 500, generator) for room in self.rooms]
        positions, actions = map(torch.cat, zip(*trajectories, strict=True))
        free_displacements = self.settings.action_repeat * STEP_SIZE * actions
        collides = ((positions.diff(dim=1) - free_displacements).abs() > 1e-4).flatten(1).any(1)
        crosses = has_crossed_wall(positions[:, :1, 0], positions).any(1)
        return float(collides.float().mean()), None if self.settings.room else float(crosses.float().mean())

    def _render_batch(self, stream: str, index: int, block_size: int) -> SequenceBatch:
        settings = self.settings
        block_index, offset = divmod(index, block_size)
        if self._block_key != (stream, block_index):
            self._block = self._sample_block(stream, block_index, block_size * self.group_count)
            self._block_key = (stream, block_index)
        slots = slice(offset * self.group_count, (offset + 1) * self.group_count)
        frames = render(self.rooms[0], self._block.positions[slots])
        frames[:, :, :, 1] = self._block.wall_images[slots, None, None]
        if settings.door_input:
            groups = zip(frames, self._block.rooms[slots], strict=True)
            frames = torch.stack([add_door_channel(group, room.door or 0) for group, room in groups])
        observations = stack_history(resize_observations(frames, settings.image_size), settings.history)
        return SequenceBatch(observations, self._block.actions[slots, :, settings.history - 1 :])

    def _sample_trajectories(self, room: Room, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Positions [count, steps + 1, 2] and actions [count, steps, 2], including the steps that fill the history."""
        step_count = self.settings.horizon + self.settings.history - 1
        repeat = self.settings.action_repeat
        if room.door is None:
            starts = sample_start_positions(room, count, generator, self.settings.door_starts)
            noise = torch.randn(count, step_count + 1, 2, generator=generator, device=self.device)
            actions = clip_actions(0.7 * noise[:, :1] + 0.5 * noise[:, 1:])  # a heading, plus noise at each step
        else:
            positions, actions = sample_trajectories(room, count, step_count, generator, self.settings.door_starts)
            if repeat == 1:
                return positions, actions
            starts = positions[:, 0]
        later_positions = roll(room, starts, actions.repeat_interleave(repeat, 1))[:, repeat - 1 :: repeat]
        return torch.cat([starts[:, None], later_positions], 1), actions

    def _sample_block(self, stream: str, block_index: int, slot_count: int) -> _Block:
        settings = self.settings
        seed = derive_seed(stream, settings.seed, block_index)
        rng = Random(seed)
        generator = torch.Generator(self.device).manual_seed(seed)
        rooms = [self.rooms[(block_index * slot_count + slot) % len(self.rooms)] for slot in range(slot_count)]
        if settings.turn:
            rng.shuffle(rooms)
        sequence_count = self.sequences_per_group * (2 if settings.turn else 1)  # tilting rejects some
        step_count = settings.horizon + settings.history - 1
        block = _Block(
            torch.empty(slot_count, sequence_count, step_count + 1, 2, device=self.device),
            torch.empty(slot_count, sequence_count, step_count, 2, device=self.device),
            torch.empty(slot_count, 32, 32, device=self.device),
            rooms,
        )
        slots_by_room: dict[Room, list[int]] = {}
        for slot, room in enumerate(rooms):
            slots_by_room.setdefault(room, []).append(slot)
        for room in sorted(slots_by_room, key=lambda room: room.door or 0):
            slots = slots_by_room[room]
            positions, actions = self._sample_trajectories(room, len(slots) * sequence_count, generator)
            block.positions[slots] = positions.unflatten(0, (len(slots), sequence_count))
            block.actions[slots] = actions.unflatten(0, (len(slots), sequence_count))
            block.wall_images[slots] = render(room, positions[0, 0])[1]
        return self._augment_rotation(block, rng) if settings.turn else block

    def _augment_rotation(self, block: _Block, rng: Random) -> _Block:
        """The agent is rotationally symmetric, so rendering it at a rotated position rotates its image."""
        max_tilt = MAX_TILT if self.settings.tilt else 0
        tilts = [rng.uniform(-max_tilt, max_tilt) * (slot % 2) for slot in range(len(block.rooms))]
        matrices = [make_rotation_matrix(rng.randrange(4) * math.pi / 2 + tilt, rng.random() < 0.5) for tilt in tilts]
        rotations = torch.tensor(matrices, device=self.device)
        rotated = (block.positions - 0.5) @ rotations[:, None] + 0.5
        # A tilted room's border differs from the image's, so a tilted trajectory must touch neither.
        extent = (torch.cat([block.positions, rotated], 2) - 0.5).abs().amax((2, 3))
        touches_border = extent >= 0.5 - BORDER_MARGIN - 1e-6
        touches_border &= torch.tensor(tilts, device=self.device)[:, None] != 0
        kept_indices = touches_border.byte().argsort(dim=1, stable=True)[:, : self.sequences_per_group, None, None]
        return _Block(
            rotated.take_along_dim(kept_indices, 1),
            (block.actions @ rotations[:, None]).take_along_dim(kept_indices, 1),
            rotate_images(block.wall_images, rotations),
            block.rooms,
        )
