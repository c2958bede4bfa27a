"""Fitting the keypoint detector without labels: the agent is the moving thing that follows the actions."""

import math
from collections.abc import Generator
from dataclasses import dataclass
from functools import partial

import torch
from scipy import ndimage
from torch import Tensor
from torch.nn.functional import avg_pool2d

from engine.experiments.train.keypoint.motion import compute_action_score
from engine.experiments.train.keypoint.optimization import CPU, ScheduledUpdate, reset_layers, train_on_device
from engine.experiments.train.keypoint.segments import FrameSegments
from engine.models.keypoint.detector import KeypointDetector
from engine.models.keypoint.dispatch import compute_heatmaps, detect_keypoints
from engine.models.keypoint.model import KeypointModel
from engine.models.keypoint.sampling import get_squared_distances
from engine.models.optimizer import FusedAdam
from engine.seeding import derive_seed

LEARNING_RATE = 0.02
BATCH_SIZE = 32
CLIP_LENGTH = 20  # consecutive frames
MAX_CLIPS = 64
MAX_SAMPLE_VALUES = 40_000_000  # in the frames of all clips
MAX_CANDIDATES = 3  # moving objects that are tried
CANDIDATE_STEPS = 80
MIN_REMAINING_FOREGROUND = 0.05  # the fraction of the foreground that is worth another candidate
MIN_MOVING_CONTRAST = 0.1  # of the range of the colors
MIN_AGENT_RADIUS = 1.75  # pixels that downsampling leaves
MAX_AGENT_RADIUS = 4.0
MIN_FRAME_SIDE = 48  # pixels along the longer side that downsampling leaves, unless the agent is too large
MAX_FRAME_SIDE = 256


@dataclass(frozen=True)
class DetectorReport:
    """What the fit saw, for validation to explain a failure with."""

    moving_fraction: float  # of the pixels, in a typical frame
    agent_fraction: float  # of the foreground, which lies at the keypoint
    action_score: float  # see compute_action_score


@dataclass(frozen=True)
class _Clips:
    frames: Tensor  # [clips, length, channels, height, width]
    actions: Tensor  # [clips, length - 1, action_size]
    step_mask: Tensor  # [clips, length - 1]
    references: Tensor  # [clips, references, channels, height, width], spread over each clip's segment


def choose_downsampling(segments: FrameSegments) -> int:
    """The integer factor that makes frames cheap while the agent stays a few pixels wide."""
    some = segments.select(torch.linspace(0, len(segments) - 1, min(len(segments), 16)).long())
    radii = []
    for frame_indices in some.frame_indices.gather(1, some.get_reference_offsets()):
        references = segments.read_frames(frame_indices)
        radii += _measure_blob_radii(_compute_foreground(references, references.median(0).values))
    radius = float(torch.tensor(radii or [0.0]).median())
    side = max(references.shape[2:])
    factor = min(int(radius / MIN_AGENT_RADIUS), side // MIN_FRAME_SIDE)
    return max(1, factor, min(math.ceil(radius / MAX_AGENT_RADIUS), side // 24), math.ceil(side / MAX_FRAME_SIDE))


def fit_detector(
    model: KeypointModel, segments: FrameSegments, step_count: int, seed: int, device: torch.device = CPU
) -> Generator[Tensor, None, DetectorReport]:
    """Fit `model.detector` from scratch, in `step_count` updates on `device`. Yields each loss; returns a report."""
    detector = model.detector
    generator = torch.Generator().manual_seed(derive_seed("keypoint detector", seed))
    clips = _sample_clips(model, segments, generator)
    frames = clips.frames.flatten(0, 1)
    detector.standardize.fit(clips.references[:, 0])
    backgrounds = clips.references.median(1).values
    foreground = _compute_clip_foreground(clips.frames, backgrounds)
    moving_fraction = _measure_moving_fraction(clips.frames[:, 0], backgrounds)
    action_score = _select_agent(model, clips, foreground, generator, device)

    # Now that the agent is found, the background can leave it out, and the target can leave out all else that moves.
    reference_positions = detect_positions(model, clips.references.flatten(0, 1))[0]
    backgrounds, _ = compute_backgrounds(
        detector, clips.references, reference_positions.unflatten(0, clips.references.shape[:2])
    )
    foreground = _compute_clip_foreground(clips.frames, backgrounds)
    targets = foreground * _get_object_mask(model, frames)
    agent_fraction = float(targets.sum() / foreground.sum().clamp(min=1e-12))
    _set_agent_radius(detector, targets)
    yield from _run_updates(model, frames, targets, step_count, generator, device, seek_mode=False)

    peak_logits = detect_positions(model, frames)[1]
    with torch.no_grad():
        background_logit = detector(frames[:: len(frames) // 16 + 1]).median()
    detector.min_peak_logit.copy_(torch.lerp(background_logit, peak_logits.quantile(0.05), 0.6))
    return DetectorReport(moving_fraction, agent_fraction, action_score)


@torch.no_grad()
def detect_positions(model: KeypointModel, frames: Tensor) -> tuple[Tensor, Tensor]:
    """`model.detector.detect` over `frames` [n, channels, height, width], in chunks that stay in the CPU's cache."""
    chunk_size = max(1, 2**16 // frames[0, 0].numel())
    positions, peak_logits = zip(*map(partial(detect_keypoints, model), frames.split(chunk_size)), strict=True)
    return torch.cat(positions), torch.cat(peak_logits)


def compute_backgrounds(detector: KeypointDetector, references: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The median of `references` [n, k, channels, height, width] without the agent at `positions` [n, k, 2].

    Also returns whether each background [n] is complete, which it is not if the agent never left some pixel.
    """
    is_covered = get_squared_distances(positions, *references.shape[-2:]) < detector.get_cover_radius().square()
    is_hidden = is_covered.all(1, keepdim=True)
    backgrounds = references.masked_fill((is_covered & ~is_hidden)[:, :, None], torch.nan).nanmedian(1).values
    return backgrounds, ~is_hidden.flatten(1).any(1)


def _sample_clips(model: KeypointModel, segments: FrameSegments, generator: torch.Generator) -> _Clips:
    length = min(CLIP_LENGTH, segments.frame_indices.shape[1])
    frame_size = model.downsample(segments.read_frames(segments.frame_indices[0, :1])).numel()
    count = min(MAX_CLIPS * CLIP_LENGTH, MAX_SAMPLE_VALUES // frame_size, 2 * int(segments.lengths.sum())) // length
    order = torch.randperm(len(segments), generator=generator)
    some = segments.select(order[torch.arange(max(count, 2)) % len(segments)].sort().values)
    starts = torch.rand(len(some), generator=generator) * (some.lengths - length + 1).clamp(min=1)
    offsets = starts.long()[:, None] + torch.arange(length)
    return _Clips(
        some.read_transformed(some.frame_indices.gather(1, offsets), model.downsample),
        some.actions.take_along_dim(offsets[:, :-1, None], 1),
        some.get_step_mask().gather(1, offsets[:, :-1]),
        some.read_transformed(some.frame_indices.gather(1, some.get_reference_offsets()), model.downsample),
    )


def _compute_foreground(frames: Tensor, background: Tensor) -> Tensor:
    """The squared difference [n, height, width] of `frames` from `background`, less the noise floor."""
    differences = (frames - background).square().sum(1)
    noise_floor = 12 * differences[:, ::3, ::3].flatten().median()
    return (differences - noise_floor.maximum(0.02 * differences.amax((1, 2), keepdim=True))).clamp(min=0)


def _compute_clip_foreground(frames: Tensor, backgrounds: Tensor) -> Tensor:
    return torch.cat([_compute_foreground(*pair) for pair in zip(frames, backgrounds, strict=True)])


def _measure_moving_fraction(frames: Tensor, backgrounds: Tensor) -> float:
    """The median fraction of pixels in which `frames` clearly differ from `backgrounds`, both [n, channels, ...]."""
    color_range = (frames.amax((0, 2, 3)) - frames.amin((0, 2, 3))).norm()
    is_moving = avg_pool2d(frames - backgrounds, 2).norm(dim=1) > MIN_MOVING_CONTRAST * color_range  # less noise
    return float(is_moving.float().mean((1, 2)).median())


def _measure_blob_radii(foreground: Tensor) -> list[float]:
    """The radius, at half of its contrast, of the strongest blob of each nonempty `foreground` [n, height, width]."""
    radii = []
    for image in foreground.numpy():
        if image.max() > 0:
            labels, _ = ndimage.label(image > 0.25 * image.max())
            radii.append(math.sqrt((labels == labels.flat[image.argmax()]).sum() / math.pi))
    return radii


def _set_agent_radius(detector: KeypointDetector, targets: Tensor) -> None:
    radius = torch.tensor(_measure_blob_radii(targets[:: len(targets) // 128 + 1]) or [1.0]).median()
    detector.agent_radius.copy_(radius.clamp(1, MAX_AGENT_RADIUS + 1))


def _get_object_mask(model: KeypointModel, frames: Tensor) -> Tensor:
    squared_distances = get_squared_distances(detect_positions(model, frames)[0], *frames.shape[2:])
    return squared_distances < (model.detector.get_cover_radius() + 0.5).square()


def _select_agent(
    model: KeypointModel, clips: _Clips, foreground: Tensor, generator: torch.Generator, device: torch.device
) -> float:
    """Lock the detector onto each moving object in turn, and keep the one that the actions explain best."""
    detector = model.detector
    frames = clips.frames.flatten(0, 1)
    remaining = foreground
    candidates = []
    for _ in range(MAX_CANDIDATES):
        reset_layers(detector, int(torch.randint(2**62, (), generator=generator)))
        _set_agent_radius(detector, remaining)
        for _ in _run_updates(model, frames, remaining, CANDIDATE_STEPS, generator, device, seek_mode=True):
            pass
        positions = detect_positions(model, frames)[0]
        score = compute_action_score(positions.unflatten(0, clips.frames.shape[:2]), clips.actions, clips.step_mask)
        candidates.append((score, {key: value.clone() for key, value in detector.state_dict().items()}))
        squared_distances = get_squared_distances(positions, *frames.shape[2:])
        remaining = remaining * (squared_distances > (detector.get_cover_radius() + 2).square())
        if (remaining.sum((1, 2)) / foreground.sum((1, 2)).clamp(min=1e-12)).median() < MIN_REMAINING_FOREGROUND:
            break
    score, weights = max(candidates, key=lambda candidate: candidate[0])
    detector.load_state_dict(weights)
    return score


def _run_updates(
    model: KeypointModel,
    frames: Tensor,
    targets: Tensor,
    step_count: int,
    generator: torch.Generator,
    device: torch.device,
    seek_mode: bool,
) -> Generator[Tensor]:
    """Match the heatmap of `frames` [n, channels, height, width] to `targets` [n, height, width] by cross-entropy.

    With `seek_mode`, the later updates reward any mass on the target instead, which commits to one of several objects.
    """
    detector = model.detector
    masses = targets.sum((1, 2))
    weights = masses.clamp(max=masses.quantile(0.75)).square() + 1e-30  # a partly hidden object is a poor target
    batch_size = max(4, min(BATCH_SIZE, 2**16 // frames[0, 0].numel()))
    with train_on_device(detector, device):
        rates = {FusedAdam(detector.parameters()): LEARNING_RATE}
        updates = [
            ScheduledUpdate(detector, partial(_compute_loss, model, is_seeking), rates, step_count)
            for is_seeking in (False, True)
        ]
        for step in range(step_count):
            indices = torch.multinomial(weights, batch_size, replacement=True, generator=generator)
            batch_targets = targets[indices] / masses[indices, None, None].clamp(min=1e-12)
            yield updates[seek_mode and step >= step_count // 3](step, frames[indices], batch_targets)


def _compute_loss(model: KeypointModel, is_seeking: bool, frames: Tensor, targets: Tensor) -> Tensor:
    log_probabilities = compute_heatmaps(model, frames).flatten(1).log_softmax(1)
    cross_entropy = -(targets.flatten(1) * log_probabilities).sum(1).mean()
    if not is_seeking:
        return cross_entropy
    coverage = avg_pool2d(targets[:, None], 3, 1, 1).flatten(1)
    return 0.1 * cross_entropy - ((coverage * log_probabilities.clamp(min=-30).exp()).sum(1) + 1e-4).log().mean()
