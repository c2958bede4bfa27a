"""The replay buffer: a fixed set of training sequences. It is the only old data that adaptation learns from."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from engine.data.sequences import SequenceDataset
from engine.experiments.adapt.trajectory import HORIZON
from engine.models.base import SequenceBatch

MAX_REPLAY_BYTES = 1 << 30


class ReplayBuffer(NamedTuple):
    """Sequences in the groups that training had. Those of one group share a layout."""

    observations: Tensor  # [groups, sequences, HORIZON + 1, channels, height, width], as float16
    actions: Tensor  # [groups, sequences, HORIZON, action_size]

    @classmethod
    def from_dataset(cls, dataset: SequenceDataset, max_transition_count: int) -> Self:
        """The first groups of `dataset` that fit `max_transition_count` and `MAX_REPLAY_BYTES`, and at least one."""
        observations: list[Tensor] = []
        actions: list[Tensor] = []
        batch_index = 0
        group_count = 1
        while len(actions) < group_count:
            batch = dataset.get_batch(batch_index)
            batch_index += 1
            observations += batch.observations[:, :, : HORIZON + 1].half()
            actions += batch.actions[:, :, :HORIZON]
            max_group_count = max_transition_count // (len(actions[0]) * HORIZON)
            group_count = max(1, min(max_group_count, MAX_REPLAY_BYTES // observations[0].nbytes))
        return cls(torch.stack(observations[:group_count]), torch.stack(actions[:group_count]))

    @property
    def group_count(self) -> int:
        return len(self.actions)

    @property
    def transition_count(self) -> int:
        return self.actions.shape[:3].numel()

    def get_batch(self, index: int) -> SequenceBatch:
        """The group at `index`, cyclically, as a batch of one group."""
        index %= self.group_count
        return SequenceBatch(self.observations[index, None].float(), self.actions[index, None])


def describe_replay(replay: ReplayBuffer | None) -> str:
    """The old data that an adaptation learns from, as a phrase for users."""
    return f"replay of {replay.transition_count:,} stored steps of the old world" if replay else "no old data"
