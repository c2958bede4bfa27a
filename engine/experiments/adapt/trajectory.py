"""Observations and actions in the order in which they occurred, across any number of episodes."""

import torch
from torch import Tensor

from engine.errors import InputError
from engine.models.base import SequenceBatch
from engine.planning.observations import ObservationEncoder

HORIZON = 6  # actions in a training sequence
MAX_BYTES = 2 << 30  # of raw observations
REFERENCE_OFFSETS = (0, 4, 8, 16, 32)  # the frames of an episode that its background is estimated from


class Trajectory:
    """Step i applies `actions[i]` at observation i, and is followed by observation i + 1.

    After a reset, that observation starts a new episode and `is_valid[i]` is False. Observations are stored raw, and
    are preprocessed when they are read.
    """

    def __init__(self, encoder: ObservationEncoder, first_observation: Tensor, capacity: int) -> None:
        max_capacity = MAX_BYTES // first_observation.nbytes - 1
        if capacity > max_capacity:
            raise InputError(
                f"steps must be at most {max_capacity:,} for frames of shape {list(first_observation.shape)}, "
                f"not {capacity:,}: the walk is kept in memory"
            )
        self.encoder = encoder
        self.capacity = capacity
        self.step_count = 0
        self.actions = torch.zeros(capacity, encoder.model.action_size, device=encoder.model.device)  # normalized
        self.is_valid = torch.zeros(capacity, dtype=torch.bool)
        self._episode_starts = torch.zeros(capacity + 1, dtype=torch.long)  # for each observation
        self._observations = first_observation.new_empty(capacity + 1, *first_observation.shape)
        self._observations[0] = first_observation

    def append(self, action: Tensor, observation: Tensor, is_reset: bool = False) -> None:
        """Record `action` [action_size] and the next raw `observation`, which starts an episode if `is_reset`."""
        step = self.step_count
        self.actions[step] = action
        self.is_valid[step] = not is_reset
        self._episode_starts[step + 1] = step + 1 if is_reset else self._episode_starts[step]
        self._observations[step + 1] = observation
        self.step_count += 1

    def get_updated_indices(self) -> Tensor:
        """The observations that the last step added, or changed by improving the estimate of their background."""
        start = int(self._episode_starts[self.step_count])
        preprocessor = self.encoder.preprocessor
        is_refined = preprocessor and preprocessor.contrast and self.step_count - start in REFERENCE_OFFSETS
        return torch.arange(start if is_refined else self.step_count, self.step_count + 1)

    def get_episode_ranges(self) -> list[tuple[int, int]]:
        """The (start, stop) range of the observations of each episode."""
        starts = self._episode_starts[: self.step_count + 1].unique().tolist()
        return list(zip(starts, [*starts[1:], self.step_count + 1], strict=True))

    def get_sequence_starts(self) -> Tensor:
        """The indices [n] from which `HORIZON` steps lie within one episode."""
        if self.step_count < HORIZON:
            return torch.zeros(0, dtype=torch.long)
        return self.is_valid[: self.step_count].unfold(0, HORIZON, 1).all(1).nonzero()[:, 0]

    def read_frames(self, indices: Tensor) -> Tensor:
        """The preprocessed frames [n, channels, height, width] at `indices` [n]."""
        observations = self._observations[indices]
        reference = observations[:, None]
        if self.encoder.preprocessor and self.encoder.preprocessor.contrast:
            starts = self._episode_starts[indices, None]
            candidates = (starts + torch.tensor(REFERENCE_OFFSETS)).clamp(max=self.step_count)
            reference = self._observations[candidates.where(self._episode_starts[candidates] == starts, starts)]
        return self.encoder.preprocess(observations, reference)

    def read_observations(self, indices: Tensor) -> Tensor:
        """The frame histories [n, history × channels, height, width] at `indices` [n], as the model encodes them."""
        starts = self._episode_starts[indices]
        lags = reversed(range(self.encoder.design.history))
        return torch.cat([self.read_frames((indices - lag).maximum(starts)) for lag in lags], 1)

    def sample_batch(self, candidate_starts: Tensor, batch_size: int, seed: int) -> SequenceBatch:
        """One group of `batch_size` sequences, which start at random elements of `candidate_starts` [n]."""
        choices = torch.randint(len(candidate_starts), (batch_size,), generator=torch.Generator().manual_seed(seed))
        indices = candidate_starts[choices, None] + torch.arange(HORIZON + 1)
        observations = self.read_observations(indices.flatten()).unflatten(0, indices.shape)
        return SequenceBatch(observations[None], self.actions[indices[:, :-1]][None])
