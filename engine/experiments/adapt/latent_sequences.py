"""Encoded sequences, which a predictor is fine-tuned on while the encoder is frozen."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from engine.experiments.adapt.trajectory import HORIZON
from engine.models.base import SequenceBatch, WorldModel
from engine.models.dispatch import encode_observations


class LatentSequences(NamedTuple):
    """Sequences of `HORIZON` steps."""

    latents: Tensor  # [n, HORIZON + 1, *latent]
    contexts: Tensor  # [n, *context], of each first observation
    actions: Tensor  # [n, HORIZON, action_size]

    def select(self, index: Tensor | slice) -> "LatentSequences":
        """The sequences at `index`."""
        return LatentSequences(*(tensor[index] for tensor in self))

    def sample(self, count: int, generator: torch.Generator) -> "LatentSequences":
        """`count` of the sequences, with replacement."""
        return self.select(torch.randint(len(self.actions), (count,), generator=generator))


def concatenate_sequences(parts: Iterable[LatentSequences]) -> LatentSequences:
    """The sequences of all `parts`, in order."""
    return LatentSequences(*map(torch.cat, zip(*parts, strict=True)))


@torch.no_grad()
def encode_batches(model: WorldModel, batches: Iterable[SequenceBatch]) -> LatentSequences:
    """The sequences of all `batches`, encoded."""
    parts = []
    for observations, actions in batches:
        latents, contexts = encode_observations(model, observations.flatten(0, 2))
        start_contexts = contexts[:: HORIZON + 1].clone()
        parts.append(LatentSequences(latents.unflatten(0, (-1, HORIZON + 1)), start_contexts, actions.flatten(0, 1)))
    return concatenate_sequences(parts)
