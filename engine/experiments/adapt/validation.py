"""The position probe and the validation of an adapted model with a learned latent."""

from dataclasses import replace

from torch import Tensor

from engine.errors import InputError
from engine.experiments.adapt.replay import ReplayBuffer
from engine.experiments.adapt.source import SourceDomain
from engine.experiments.adapt.target import VALIDATION_BATCH_SIZE, TargetDomain
from engine.experiments.adapt.trajectory import HORIZON
from engine.experiments.train.validation import fit_position_probe, validate_model
from engine.models.base import SequenceBatch
from engine.models.checkpoint import Checkpoint
from engine.seeding import derive_seed

VALIDATION_GROUP_SIZE = 8


def validate_adapted_model(
    checkpoint: Checkpoint,
    source: SourceDomain,
    target: TargetDomain,
    replay: ReplayBuffer | None,
    walk_starts: Tensor,
    refit_probe: bool = True,
) -> Checkpoint:
    """`checkpoint` with the result of validation.

    With `refit_probe`, its position probe is first fitted in place, to `replay` and to the walk's sequences at
    `walk_starts` [n].
    """
    dataset = MixedDataset(source, target, replay, walk_starts)
    if refit_probe:
        fit_position_probe(checkpoint, dataset)
    # Without replay the model is allowed to forget the rooms of its training, so they are not tested.
    tested = checkpoint.metadata if replay else checkpoint.metadata.copy_with(rooms=())
    health = validate_model(replace(checkpoint, metadata=tested), dataset)
    return replace(checkpoint, metadata=checkpoint.metadata.copy_with(health=health))


class MixedDataset:
    """A `SequenceDataset` whose batches alternate between the target domain and, with `replay`, the source domain.

    The position probe is fitted to the walk and to `replay`. Validation reads neither of them.
    """

    preprocessor = None
    env_name = None
    warnings = ()

    def __init__(
        self, source: SourceDomain, target: TargetDomain, replay: ReplayBuffer | None, walk_starts: Tensor
    ) -> None:
        self._target = target
        self._replay = replay
        self._source_dataset = source.open_sequences(VALIDATION_BATCH_SIZE) if replay else None
        self._walk_starts = walk_starts
        if not (replay or len(self._walk_starts)):
            raise InputError(f"the walk in {target.name} holds no {HORIZON} steps of one episode: raise --steps")

    def get_batch(self, index: int) -> SequenceBatch:
        if self._replay and (index % 2 or not len(self._walk_starts)):
            return self._replay.get_batch(index // 2)
        seed = derive_seed("closing", index)
        return self._target.trajectory.sample_batch(self._walk_starts, VALIDATION_BATCH_SIZE, seed)

    def get_validation_batch(self, index: int) -> SequenceBatch:
        if self._source_dataset is not None and index % 2:
            batch = self._source_dataset.get_validation_batch(index // 2)
        else:
            batch = self._target.get_validation_batch(index)
        # Validation needs one group size for all batches.
        count = batch.actions.shape[1] // VALIDATION_GROUP_SIZE * VALIDATION_GROUP_SIZE
        return SequenceBatch(
            *(tensor[:, :count].reshape(-1, VALIDATION_GROUP_SIZE, *tensor.shape[2:]) for tensor in batch)
        )

    def compute_collision_rates(self) -> tuple[float | None, float | None]:
        return (None, None) if self._source_dataset is None else self._source_dataset.compute_collision_rates()
