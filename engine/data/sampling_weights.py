"""Label-free statistics of unmixed frames, by which informative sequences are sampled more often."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize, unfold

CHUNK_SIZE = 1024  # frames
MAX_LAYOUTS = 64  # that are distinguished; each further segment counts as its own layout
LANDMARK_COUNT = 1000  # reference points of the kernel density estimate
ACTION_BIN_COUNT = 20
COLLISION_RATIO = 0.7  # of the median change after an action of the same norm


def detect_collisions(images: Tensor, starts: Tensor, actions: Tensor, action_repeat: int) -> NDArray[np.bool_]:
    """For each transition, whether channel 0 of `images` changed much less than is usual for the action's norm.

    Transition i leads from frame `starts[i]` under `actions[i]` to the frame `action_repeat` later.
    """
    differences = (images[chunk + action_repeat, 0].float() - images[chunk, 0] for chunk in starts.split(CHUNK_SIZE))
    changes = torch.cat([difference.norm(dim=(1, 2)) for difference in differences]).numpy()
    is_collision = np.zeros(len(changes), bool)
    bins = np.array_split(actions.norm(dim=1).numpy().argsort(), min(ACTION_BIN_COUNT, len(changes)))
    for indices in bins[2:]:  # the weakest actions barely move the agent in any case
        is_collision[indices] = changes[indices] < COLLISION_RATIO * np.median(changes[indices])
    return is_collision


def compute_rarity(images: Tensor) -> NDArray[np.float32]:
    """For each of `images` [n, channels, 32, 32], the inverse density of the static channels around the agent."""
    feature_chunks = []
    for chunk in images.split(CHUNK_SIZE):
        cells = avg_pool2d(chunk.float(), 2)
        agent_weights = normalize((cells[:, 0].flatten(1) - 0.05).relu(), p=1)
        static_patches = unfold(cells, 3, padding=1)[:, 9:]  # 3×3 cells of each channel but the first
        feature_chunks.append((static_patches @ agent_weights[..., None])[..., 0])
    features = torch.cat(feature_chunks)
    landmarks = features[torch.randperm(len(features), generator=torch.Generator().manual_seed(0))[:LANDMARK_COUNT]]
    bandwidth = 0.1 * (features - features.mean(0)).square().sum(1).mean() + 1e-6
    log_kernels = (-torch.cdist(chunk, landmarks).square() / bandwidth for chunk in feature_chunks)
    densities = torch.cat([log_kernel.clamp(min=-20).exp().mean(1) for log_kernel in log_kernels])
    return (1 / (densities + 1 / LANDMARK_COUNT)).numpy()


def cluster_layouts(images: Tensor) -> NDArray[np.int64]:
    """A label for each of `images` [n, channels, 32, 32], shared by those whose static channels match."""
    scenes = images[:, 1:].flatten(1)
    labels = torch.zeros(len(scenes), dtype=torch.int64)
    remaining = torch.arange(len(scenes))
    for label in range(MAX_LAYOUTS):
        if not len(remaining):
            break
        is_match = (scenes[remaining] - scenes[remaining[0]]).abs().gt(0.5).sum(1) <= 2
        labels[remaining[is_match]] = label
        remaining = remaining[~is_match]
    labels[remaining] = MAX_LAYOUTS + torch.arange(len(remaining))
    return labels.numpy()
