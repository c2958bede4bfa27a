"""Segments reduced by the detector to keypoint tracks and one background each. No other frame stays in memory."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.experiments.train.keypoint.detector import compute_backgrounds, detect_positions
from engine.experiments.train.keypoint.segments import FrameSegments
from engine.models.keypoint.model import KeypointModel

MAX_EXAMPLES = 64
SEARCH_MARGIN = 12  # pixels around the positions in the reference frames


@dataclass(frozen=True)
class Tracks:
    """What the scene encoder and the predictor learn from."""

    positions: Tensor  # [segments, length, 2]
    actions: Tensor  # [segments, length - 1, action_size]
    step_mask: Tensor  # [segments, length - 1]
    backgrounds: Tensor  # [segments, channels, height, width], without the agent
    is_complete: Tensor  # [segments]: whether the background is free of the agent
    example_indices: Tensor  # [examples], of segments
    example_frames: Tensor  # [examples, channels, height, width], a real frame of each of those segments


@torch.no_grad()
def extract_tracks(model: KeypointModel, segments: FrameSegments) -> Tracks:
    """Run `model.detector` over every frame of `segments`."""
    rows: list[tuple[Tensor, Tensor, Tensor]] = []
    example_indices = range(0, len(segments), math.ceil(len(segments) / MAX_EXAMPLES))
    example_frames = []
    for frame_indices, length, offsets in zip(
        segments.frame_indices, segments.lengths.tolist(), segments.get_reference_offsets(), strict=True
    ):
        frames = segments.read_transformed(frame_indices[:length], model.downsample)
        positions = _track_agent(model, frames, offsets)
        background, is_complete = compute_backgrounds(model.detector, frames[None, offsets], positions[None, offsets])
        padded_positions = positions[frame_indices - frame_indices[0]]
        if len(rows) in example_indices:
            example_frames.append(frames[length // 2].clone())
        rows.append((padded_positions, background[0], is_complete[0]))
    positions, backgrounds, is_complete = map(torch.stack, zip(*rows, strict=True))
    return Tracks(
        positions,
        segments.actions,
        segments.get_step_mask(),
        backgrounds,
        is_complete,
        torch.tensor(example_indices),
        torch.stack(example_frames),
    )


def _track_agent(model: KeypointModel, frames: Tensor, reference_offsets: Tensor) -> Tensor:
    """The positions [n, 2] in `frames` [n, channels, height, width].

    Only the region around the agent in the reference frames is searched, and the whole frame where that fails.
    """
    size = torch.tensor(frames.shape[:1:-1])
    if size.max() <= 4 * SEARCH_MARGIN:
        return detect_positions(model, frames)[0]
    reference_positions = detect_positions(model, frames[reference_offsets])[0].long()
    # Sizes are rounded up, because a convolution is set up anew for every shape.
    low = (reference_positions.amin(0) - SEARCH_MARGIN).clamp(min=0)
    side = ((reference_positions.amax(0) + SEARCH_MARGIN - low) // 16 * 16 + 16).minimum(size)
    low = low.minimum(size - side)
    high = low + side
    positions, peak_logits = detect_positions(model, frames[..., low[1] : high[1], low[0] : high[0]])
    positions += low
    margin = model.detector.get_cover_radius() + 3
    is_at_edge = ((positions < low + margin) & (low > 0)) | ((positions > high - 1 - margin) & (high < size))
    has_failed = is_at_edge.any(1) | (peak_logits < model.detector.min_peak_logit)
    if has_failed.any():
        positions[has_failed] = detect_positions(model, frames[has_failed])[0]
    return positions
