"""The frames that a keypoint model learns from: walks in the built-in room, or a recorded dataset."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.actions import clip_actions
from engine.data.prepare import prepare_dataset
from engine.data.preprocessing import Preprocessor
from engine.data.segments import count_frames, iter_frame_chunks
from engine.data.simulated import find_training_rooms, sample_start_positions
from engine.experiments.train.keypoint.segments import FrameSegments
from engine.seeding import derive_seed
from engine.settings import TrainSettings
from engine.world.camera import render
from engine.world.room import Room
from engine.world.simulator import roll

SIMULATED_EPISODES = 300
SIMULATED_VALIDATION_EPISODES = 60
EPISODE_LENGTH = 32  # frames of a simulated episode
HEADING_STEPS = 4  # for which a simulated walk keeps its heading

# A larger dataset is sampled down to these limits, which bound the time and the memory of training.
MAX_FRAMES = 20_000
MAX_PIXELS = 600_000_000  # in all frames
MAX_SEGMENTS = 600
VALIDATION_SHARE = 0.15  # of each limit


@dataclass(frozen=True)
class FrameSource:
    """Training and validation segments that share no frame, and what a checkpoint records about them."""

    training: FrameSegments
    validation: FrameSegments
    rooms: list[Room] = field(default_factory=list)
    preprocessor: Preprocessor | None = None
    env_name: str | None = None
    warnings: list[str] = field(default_factory=list)


def open_frame_source(settings: TrainSettings) -> FrameSource:
    """The dataset `settings.data` at its native resolution, or else walks in the rooms that `settings` name."""
    if not settings.data:
        rooms = find_training_rooms(settings)
        training = simulate_segments(rooms, SIMULATED_EPISODES, derive_seed("keypoint walks", settings.seed))
        validation = simulate_segments(rooms, SIMULATED_VALIDATION_EPISODES, derive_seed("keypoint validation"))
        return FrameSource(training, validation, rooms)

    prepared = prepare_dataset(settings, "native")
    dataset, preprocessor = prepared.dataset, prepared.preprocessor

    def read_frames(frame_indices: Tensor) -> Tensor:
        chunks = iter_frame_chunks(dataset, frame_indices.numpy())
        return torch.cat([torch.from_numpy(preprocessor.process_frames(chunk)) for chunk in chunks])

    def read_actions(frame_indices: Tensor) -> Tensor:
        return torch.from_numpy(preprocessor.to_model_actions(dataset.actions[frame_indices.numpy()]))

    def take_segments(ranges: NDArray[np.int64], share: float) -> FrameSegments:
        max_frames = share * min(MAX_FRAMES, MAX_PIXELS / math.prod(dataset.frame_shape[:2]))
        count = min(int(count_frames(ranges).cumsum().searchsorted(max_frames)) + 1, round(share * MAX_SEGMENTS))
        return FrameSegments.from_ranges(read_frames, read_actions, sorted(map(tuple, ranges[:count].tolist())))

    return FrameSource(
        take_segments(prepared.training_segments, 1),
        take_segments(prepared.validation_segments, VALIDATION_SHARE),
        preprocessor=preprocessor,
        env_name=dataset.env_name,
        warnings=prepared.warnings,
    )


def simulate_segments(rooms: list[Room], episode_count: int, seed: int) -> FrameSegments:
    """Random walks that are dealt in turn to `rooms`, at least one each. Frames are rendered when they are read."""
    generator = torch.Generator().manual_seed(seed)
    episode_count = max(len(rooms), episode_count)
    headings = torch.randn(episode_count, EPISODE_LENGTH // HEADING_STEPS, 2, generator=generator)
    noise = torch.randn(episode_count, EPISODE_LENGTH, 2, generator=generator)
    actions = clip_actions(0.8 * headings.repeat_interleave(HEADING_STEPS, 1) + 0.4 * noise)
    positions = torch.empty(episode_count, EPISODE_LENGTH, 2)
    for room_index, room in enumerate(rooms):
        episodes = slice(room_index, None, len(rooms))
        starts = sample_start_positions(room, len(positions[episodes]), generator)
        positions[episodes] = torch.cat([starts[:, None], roll(room, starts, actions[episodes, :-1])], 1)

    def read_frames(frame_indices: Tensor) -> Tensor:
        room_indices = frame_indices // EPISODE_LENGTH % len(rooms)
        frame_positions = positions.flatten(0, 1)[frame_indices]
        frames = render(rooms[0], frame_positions)
        for room_index in set(room_indices.tolist()) - {0}:
            is_in_room = room_indices == room_index
            frames[is_in_room] = render(rooms[room_index], frame_positions[is_in_room])
        return frames

    ranges = [(start, start + EPISODE_LENGTH) for start in range(0, episode_count * EPISODE_LENGTH, EPISODE_LENGTH)]
    return FrameSegments.from_ranges(read_frames, actions.flatten(0, 1).__getitem__, ranges)
