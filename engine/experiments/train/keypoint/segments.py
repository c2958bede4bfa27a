"""Episodes cut into segments of bounded length, whose frames are read on demand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

REFERENCE_COUNT = 7  # frames of a segment whose median is its background
READ_CHUNK_SIZE = 32  # frames that are held at their native resolution at once

# Maps frame indices [n] to preprocessed frames [n, channels, height, width], or to actions [n, action_size].
type FrameReader = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class FrameSegments:
    """Runs of consecutive frames, padded to one length by repeating the last frame with a zero action.

    The scene is taken to be static within a segment.
    """

    read_frames: FrameReader
    frame_indices: Tensor  # [segments, length]
    actions: Tensor  # [segments, length - 1, action_size], normalized
    lengths: Tensor  # [segments], in frames

    @classmethod
    def from_ranges(cls, read_frames: FrameReader, read_actions: FrameReader, ranges: Sequence[Sequence[int]]) -> Self:
        """One segment for each (start, stop) of `ranges`. The action at index i leads from frame i to frame i + 1."""
        starts, stops = torch.tensor(ranges).T
        lengths = stops - starts
        offsets = torch.arange(int(lengths.max()))
        frame_indices = starts[:, None] + offsets.minimum(lengths[:, None] - 1)
        is_step = offsets[1:] < lengths[:, None]
        step_actions = read_actions(frame_indices[:, :-1][is_step])
        actions = torch.zeros(*is_step.shape, step_actions.shape[1])
        actions[is_step] = step_actions
        return cls(read_frames, frame_indices, actions, lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def select(self, indices: Tensor) -> Self:
        """The segments at `indices` [n]."""
        return replace(
            self,
            frame_indices=self.frame_indices[indices],
            actions=self.actions[indices],
            lengths=self.lengths[indices],
        )

    def get_step_mask(self) -> Tensor:
        """Which steps [segments, length - 1] are real and not padding."""
        return torch.arange(self.actions.shape[1]) < self.lengths[:, None] - 1

    def get_reference_offsets(self) -> Tensor:
        """Evenly spaced offsets [segments, REFERENCE_COUNT] into each segment."""
        return (torch.linspace(0, 1, REFERENCE_COUNT) * (self.lengths[:, None] - 1)).round().long()

    def read_transformed(self, frame_indices: Tensor, transform: Callable[[Tensor], Tensor]) -> Tensor:
        """`transform` of the frames at `frame_indices` of any shape, applied in chunks to bound the memory."""
        chunks = [transform(self.read_frames(chunk)) for chunk in frame_indices.flatten().split(READ_CHUNK_SIZE)]
        return torch.cat(chunks).unflatten(0, frame_indices.shape)
