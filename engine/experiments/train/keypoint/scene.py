"""Fitting the scene encoder without labels: free space is the smallest region that holds the visited positions."""

from collections.abc import Callable, Generator, Sequence
from functools import partial
from itertools import batched, chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad, softplus

from engine.experiments.train.keypoint.motion import compute_free_errors, get_collision_threshold
from engine.experiments.train.keypoint.optimization import CPU, ScheduledUpdate, reset_layers, train_on_device
from engine.experiments.train.keypoint.tracks import Tracks
from engine.models.keypoint.model import KeypointModel
from engine.models.keypoint.sampling import crop_images, sample_bilinear
from engine.models.keypoint.scene import KERNEL_RADIUS, PALETTE_SIZE, SceneEncoder, get_block_colors
from engine.models.optimizer import FusedAdam
from engine.seeding import derive_seed

COLOR_LEARNING_RATE = 0.05
CLASSIFIER_LEARNING_RATE = 0.01
FOOTPRINT_LEARNING_RATE = 0.12
BATCH_SIZE = 64  # crops
FOREGROUND_PIXELS = 48  # of each example frame
INVARIANCE_BATCH_SIZE = 512  # pixels
CONTRAST_RADIUS = 6  # pixels around a visited position that it is contrasted with
CROP_RADIUS = CONTRAST_RADIUS + KERNEL_RADIUS
CONTRAST_WINDOW = (..., slice(KERNEL_RADIUS, -KERNEL_RADIUS), slice(KERNEL_RADIUS, -KERNEL_RADIUS))  # of a crop
VOLUME_WEIGHT = 0.4  # a position or color is free if it is visited at least this often, relative to its surroundings
COLOR_TEMPERATURE = 4.0
COLOR_LEVELS = 2**16  # in 0..1; colors of one level count as equal
INVARIANCE_WEIGHT = 0.01
SPARSITY_WEIGHT = 1e-4
MIN_PALETTE_TOLERANCE = 0.08  # of the range of the training colors


class _Crops(NamedTuple):
    colors: Tensor  # [n, channels, side, side], of backgrounds around visited positions
    inside: Tensor  # [n, 1, side, side]: 1 inside the frame
    offsets: Tensor  # [n, 2], of the visited position from the center
    foreground_colors: Tensor  # [1, channels, m, 1], of real frames where they differ from their backgrounds
    background_colors: Tensor  # the same pixels of the backgrounds


class _CropSampler:
    """Draws crops around the steps of `tracks` that moved freely."""

    def __init__(self, model: KeypointModel, tracks: Tracks) -> None:
        motion = model.dynamics.motion
        self.positions = tracks.positions
        is_free = compute_free_errors(motion, tracks.positions, tracks.actions) < get_collision_threshold(motion)
        move_lengths = (tracks.positions.diff(dim=1).norm(dim=-1) / motion.speed).clamp(max=1)
        self.weights = (
            (move_lengths + 1e-6) * (is_free + 1e-4) * (tracks.is_complete[:, None] + 0.01) * tracks.step_mask
        )
        self.max_position = torch.tensor(tracks.backgrounds.shape[:1:-1]) - 1
        padding = (CROP_RADIUS + 1,) * 4
        self.backgrounds = pad(tracks.backgrounds, padding, mode="replicate")
        self.inside = pad(torch.ones_like(tracks.backgrounds[:1, :1]), padding)

        pairs = torch.stack([tracks.example_frames, tracks.backgrounds[tracks.example_indices]]).flatten(3)
        differences = (pairs[0] - pairs[1]).square().sum(1)
        pixel_indices = differences.topk(min(FOREGROUND_PIXELS, differences.shape[1])).indices
        self.color_pairs = pairs.take_along_dim(pixel_indices[None, :, None], 3).transpose(1, 2).flatten(2)

    def sample(self, batch_size: int, generator: torch.Generator) -> _Crops:
        indices = torch.multinomial(self.weights.flatten(), batch_size, replacement=True, generator=generator)
        segment_indices, step_indices = indices // self.weights.shape[1], indices % self.weights.shape[1]
        # The ends of steps pile up on the faces of walls, so a random point along each step is taken.
        ends = self.positions[segment_indices, step_indices], self.positions[segment_indices, step_indices + 1]
        positions = torch.lerp(*ends, torch.rand(batch_size, 1, generator=generator))
        # Half of the crops are resampled to have the position at their center. They show the blended colors of walls
        # that are not on the pixel grid, and locate a wall's face more finely than a pixel.
        is_resampled = torch.arange(batch_size)[:, None] % 2 == 1
        positions = positions.clamp(min=0).minimum(self.max_position)
        centers = positions.floor().where(is_resampled, positions.round())
        shifts = (positions - centers) * is_resampled

        def crop_shifted(images: Tensor, image_indices: Tensor) -> Tensor:
            crops = crop_images(images, image_indices, centers.long() + 1, 2 * CROP_RADIUS + 2)
            shift_x, shift_y = shifts.T[..., None, None, None]
            crops = crops[..., :-1].lerp(crops[..., 1:], shift_x)
            return crops[..., :-1, :].lerp(crops[..., 1:, :], shift_y)

        pixel_indices = torch.randint(self.color_pairs.shape[2], (INVARIANCE_BATCH_SIZE,), generator=generator)
        return _Crops(
            crop_shifted(self.backgrounds, segment_indices),
            crop_shifted(self.inside, torch.zeros_like(segment_indices)),
            positions - centers - shifts,
            *self.color_pairs[:, None, :, pixel_indices, None],
        )


def fit_scene_encoder(
    model: KeypointModel,
    datasets: Sequence[Tracks],
    step_count: int,
    seed: int,
    fit_footprint: bool = True,
    device: torch.device = CPU,
) -> Generator[Tensor]:
    """Fit `model.scene_encoder` to equal shares of `datasets`. Yields the loss of each of `step_count` updates.

    Without `fit_footprint` only the obstacle classifier is fitted again, which suits a new look of the same world.
    The updates run on `device`.
    """
    encoder = model.scene_encoder
    generator = torch.Generator().manual_seed(derive_seed("keypoint scene", seed))
    reset_layers(encoder, derive_seed("keypoint scene weights", seed))
    encoder.standardize.fit(datasets[0].example_frames)
    _fit_palette(encoder, datasets)
    samplers = [_CropSampler(model, tracks) for tracks in datasets]
    with train_on_device(encoder, device):
        encoder.footprint.requires_grad_(fit_footprint)
        classifier_optimizer = FusedAdam([*encoder.hidden_layer.parameters(), *encoder.output_layer.parameters()])
        volume_rates = {
            classifier_optimizer: CLASSIFIER_LEARNING_RATE,
            FusedAdam([encoder.footprint]): FOOTPRINT_LEARNING_RATE,
        }
        for compute_loss, rates, phase_step_count in (
            (_compute_color_loss, {classifier_optimizer: COLOR_LEARNING_RATE}, step_count // 3),
            (_compute_volume_loss, volume_rates, step_count - step_count // 3),
        ):
            update = ScheduledUpdate(
                encoder, partial(_compute_total_loss, encoder, compute_loss), rates, phase_step_count
            )
            for step in range(phase_step_count):
                crops = [sampler.sample(BATCH_SIZE // len(samplers), generator) for sampler in samplers]
                yield update(step, *chain(*crops))


def _compute_total_loss(
    encoder: SceneEncoder, compute_loss: Callable[[SceneEncoder, _Crops], Tensor], *batch: Tensor
) -> Tensor:
    """The mean loss over the datasets. `batch` holds the fields of each one's `_Crops` in turn."""
    datasets = map(_Crops._make, batched(batch, len(_Crops._fields)))
    losses = [_compute_invariance_loss(encoder, crops) + compute_loss(encoder, crops) for crops in datasets]
    return torch.stack(losses).mean()


def _compute_obstacle_logits(encoder: SceneEncoder, colors: Tensor) -> Tensor:
    """`encoder.compute_obstacle_logits(colors)`. A CPU classifies each run of equal pixels once."""
    if not colors.is_cpu:  # a CUDA graph needs fixed shapes
        return encoder.compute_obstacle_logits(colors)
    pixels = colors.transpose(0, 1).flatten(1)
    levels = np.rint(pixels.numpy() * COLOR_LEVELS)
    is_run_start = np.append(True, (levels[:, 1:] != levels[:, :-1]).any(0))
    run_colors = pixels.index_select(1, torch.from_numpy(np.flatnonzero(is_run_start)))
    logits = encoder.compute_obstacle_logits(run_colors[None, :, :, None])
    return logits.flatten().index_select(0, torch.from_numpy(is_run_start.cumsum() - 1)).view_as(colors[:, :1])


def _compute_color_loss(encoder: SceneEncoder, crops: _Crops) -> Tensor:
    """Classify the color under the agent against the colors around it: a color that is never visited is an obstacle.

    This loss cannot saturate. It gives the volume loss, which can, a start on the right side of every color.
    """
    logits = _compute_obstacle_logits(encoder, crops.colors[CONTRAST_WINDOW]) / COLOR_TEMPERATURE
    visited_logits = logits[..., CONTRAST_RADIUS, CONTRAST_RADIUS]
    return softplus(visited_logits).mean() + VOLUME_WEIGHT * (softplus(-logits) * crops.inside[CONTRAST_WINDOW]).mean()


def _compute_volume_loss(encoder: SceneEncoder, crops: _Crops) -> Tensor:
    """A hinge loss that keeps visited positions free and blocks the rest. Its optimum is all or nothing."""
    # 0 in free space, and 1 or more in an obstacle.
    blocked = encoder.compute_overlap(
        _compute_obstacle_logits(encoder, crops.colors).sigmoid() * crops.inside, crops.inside
    )[CONTRAST_WINDOW]
    leaky_blocked = torch.minimum(blocked, 1 + 0.02 * (blocked - 1))  # the leak lets a mistake be undone
    visited = sample_bilinear(leaky_blocked, (crops.offsets + CONTRAST_RADIUS)[:, None, None])
    return visited.mean() + VOLUME_WEIGHT * (1 - blocked).relu().mean() + SPARSITY_WEIGHT * encoder.get_kernel().sum()


def _compute_invariance_loss(encoder: SceneEncoder, crops: _Crops) -> Tensor:
    """The agent, noise and whatever else moves must not change the map."""
    targets = encoder(crops.background_colors).detach()
    logits = encoder.compute_obstacle_logits(crops.foreground_colors)
    return INVARIANCE_WEIGHT * binary_cross_entropy_with_logits(logits, targets)


def _fit_palette(encoder: SceneEncoder, datasets: Sequence[Tracks]) -> None:
    """Cover the flat colors of the training frames by farthest-point sampling."""
    blocks = [get_block_colors(tracks.example_frames[::2]) for tracks in datasets]
    colors, deviations = (torch.cat([part.flatten(0, 1) for part in column]) for column in zip(*blocks, strict=True))
    min_tolerance = MIN_PALETTE_TOLERANCE * (colors.amax(0) - colors.amin(0)).norm()
    colors = colors[deviations <= min_tolerance.maximum(deviations.median())]
    distances = torch.full((len(colors),), torch.inf)
    for index in range(PALETTE_SIZE):
        encoder.palette[index] = colors[distances.argmax()]
        distances = distances.minimum((colors - encoder.palette[index]).norm(dim=1))
    encoder.palette_tolerance.copy_(distances.max().maximum(min_tolerance))
