"""Training sequences from a recorded dataset of any size, in bounded memory."""

import math

import numpy as np
import torch

from engine.data.prepare import PreparedDataset, prepare_dataset
from engine.data.segments import Segments, count_frames
from engine.data.shard import Shard
from engine.models.base import SequenceBatch
from engine.seeding import derive_seed
from engine.settings import TrainSettings

MAX_SHARD_FRAMES = 32_768
MAX_SHARD_BYTES = 128 << 20  # preprocessed
MAX_SHARD_INPUT_VALUES = 600_000_000  # pixel values that are read for one shard, and for all before the first step
POOL_BYTES = 1 << 30
VALIDATION_SHARD_COUNT = 2
SAMPLES_PER_FRAME = 8  # how often a frame is sampled, on average, before the window has moved past it
MAX_ROWS = 4  # layouts in a batch


class ShardPool:
    """A window that slides over the shards, cyclically, as a function of the batch index alone.

    The window starts with the shards that are quick to read, and grows to what fits in `POOL_BYTES`. If that is all of
    them, it then stays. A shard is loaded when it is first sampled.
    """

    def __init__(
        self,
        prepared: PreparedDataset,
        segments: Segments,
        settings: TrainSettings,
        device: torch.device,
        max_shard_count: int | None = None,
    ) -> None:
        self._prepared = prepared
        self._settings = settings
        self._device = device
        self._loaded_shards: dict[int, Shard] = {}

        frame_bytes = 2 * math.prod(prepared.preprocessor.output_shape)
        max_input_frames = MAX_SHARD_INPUT_VALUES // math.prod(prepared.dataset.frame_shape)
        max_frames = max(1, min(MAX_SHARD_FRAMES, MAX_SHARD_BYTES // frame_bytes, max_input_frames))
        frame_count = (
            int(count_frames(segments).sum()) + len(segments) * (settings.history - 1) * settings.action_repeat
        )
        shard_count = min(len(segments), math.ceil(frame_count / max_frames))
        shard_frames = math.ceil(frame_count / shard_count)
        self._shard_segments = np.array_split(segments, shard_count)[:max_shard_count]
        self._capacity = min(len(self._shard_segments), max(1, POOL_BYTES // (shard_frames * frame_bytes)))
        self._initial_count = min(self._capacity, max(1, max_input_frames // shard_frames))
        frames_per_batch = settings.clips * (settings.horizon + 1)
        self._batches_per_shard = math.ceil(SAMPLES_PER_FRAME * shard_frames / frames_per_batch)

    def move_window(self, batch_index: int) -> list[int]:
        """The indices of the shards that batch `batch_index` samples from. All others are unloaded."""
        stop = self._initial_count + batch_index // self._batches_per_shard
        window = [index % len(self._shard_segments) for index in range(max(0, stop - self._capacity), stop)]
        self._loaded_shards = {index: self._loaded_shards[index] for index in window if index in self._loaded_shards}
        return window

    def get_shard(self, shard_index: int) -> Shard:
        """The shard at `shard_index`, loaded if necessary."""
        if shard_index not in self._loaded_shards:
            prepared = self._prepared
            segments = self._shard_segments[shard_index]
            shard = Shard(prepared.dataset, prepared.preprocessor, segments, self._settings, self._device)
            self._loaded_shards[shard_index] = shard
        return self._loaded_shards[shard_index]


class RecordedDataset:
    """The sequences of `settings.data`. A batch depends on the settings and its index alone, so resuming is exact."""

    def __init__(self, settings: TrainSettings, device: torch.device, prepared: PreparedDataset | None = None) -> None:
        """`prepared` replaces `settings.data`, for example to read with a checkpoint's own preprocessor."""
        prepared = prepared or prepare_dataset(settings)
        self.settings = settings
        self.preprocessor = prepared.preprocessor
        self.warnings = prepared.warnings
        self.env_name = prepared.dataset.env_name
        self._training_pool = ShardPool(prepared, prepared.training_segments, settings, device)
        self._validation_pool = ShardPool(
            prepared, prepared.validation_segments, settings, device, VALIDATION_SHARD_COUNT
        )
        first_shard = self._training_pool.get_shard(0)
        self._collision_rate = first_shard.collision_rate
        self._has_one_layout = first_shard.has_one_layout

    def get_batch(self, index: int) -> SequenceBatch:
        """Training batch `index`. The sequences in one row share a layout."""
        rng = np.random.default_rng(derive_seed("clips", self.settings.seed, index))
        return self._sample_batch(self._training_pool, self._training_pool.move_window(index), rng)

    def get_validation_batch(self, index: int) -> SequenceBatch:
        """A batch like those of `get_batch`, from frames that training never samples."""
        rng = np.random.default_rng(derive_seed("validation", self.settings.seed, index))
        return self._sample_batch(self._validation_pool, self._validation_pool.move_window(index), rng)

    def compute_collision_rates(self) -> tuple[float | None, None]:
        """The estimated fraction of sequences with a collision. That of wall crossings needs ground truth."""
        return self._collision_rate, None

    def _sample_batch(self, pool: ShardPool, window: list[int], rng: np.random.Generator) -> SequenceBatch:
        batch_size = self.settings.clips
        if self._has_one_layout:
            row_count = 1
            shard_indices, counts = np.unique(rng.choice(window, batch_size), return_counts=True)
        else:
            row_count = min(MAX_ROWS, batch_size // 2)
            shard_indices = rng.choice(window, row_count)
            counts = np.full(row_count, batch_size // row_count)
        parts = [
            pool.get_shard(int(shard_index)).sample_sequences(rng, int(count), same_layout=not self._has_one_layout)
            for shard_index, count in zip(shard_indices, counts, strict=True)
        ]
        observations, actions = (
            torch.cat(tensors).unflatten(0, (row_count, -1)) for tensors in zip(*parts, strict=True)
        )
        return SequenceBatch(observations.float(), actions)
