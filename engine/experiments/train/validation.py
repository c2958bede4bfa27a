"""Validation on held-out sequences: the metrics, and their baselines. `verdict.py` interprets them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from engine.card import CheckpointMetadata, ValidationMetrics
from engine.data.sequences import SequenceDataset
from engine.experiments.diagnose.crossings import count_straight_runs, count_wall_crossings
from engine.experiments.train.verdict import add_verdict
from engine.models.base import SequenceBatch, View, WorldModel
from engine.models.checkpoint import Checkpoint
from engine.models.dispatch import encode_observations, rollout_latents
from engine.models.locator import POSITION_DIM, compute_locator_error, fit_locator
from engine.models.losses import compute_std
from engine.planning.measures import Transition
from engine.planning.registry import make_cost_function
from engine.schema import DEFAULT_IMAGE_SIZE
from engine.seeding import derive_seed
from engine.world.room import Room, standard_room

FRAME_COUNT = 10_000  # that the position probe is fitted to
VALIDATION_FRACTION = 0.3  # held-out frames, relative to FRAME_COUNT
MAX_PIXELS = 10**8  # encoded for either purpose, which bounds the time for large images
MAX_STEPS = 24  # of a sequence; most later steps of a random walk press against a wall, which defeats the probe's fit
MAX_CHECKED_ROOMS = 9
MIN_COLLISION_COUNT = 10  # sequences; a fraction of fewer is too noisy to report
LAG_FRACTION = 0.25  # of the neighboring actions that is mixed into an action
PLANNING_GOALS = 64
WAVEFRONT_PLANNING_GOALS = 5  # it builds a graph for each goal
PLANNING_CANDIDATES = 32  # per goal


class EncodedSequences(NamedTuple):
    """Sequences with their open-loop predictions."""

    latents: Tensor  # [sequences, steps + 1, *latent]
    contexts: Tensor  # [sequences, *context], of each first observation
    predicted: Tensor  # [sequences, steps, *latent]
    actions: Tensor  # [sequences, steps, action_size]

    def predict(self, model: WorldModel, actions: Tensor) -> Tensor:
        """The open-loop latents [sequences, steps, *latent] under other `actions`."""
        return rollout_latents(model, View(self.latents[:, 0].contiguous(), self.contexts), actions[:, None])[:, 0]


def finalize_checkpoint(checkpoint: Checkpoint, dataset: SequenceDataset, first_batch: int = 0) -> Checkpoint:
    """Fit the position probe in place, validate, and return `checkpoint` with the result in `metadata.health`."""
    fit_position_probe(checkpoint, dataset, first_batch)
    return replace(checkpoint, metadata=checkpoint.metadata.copy_with(health=validate_model(checkpoint, dataset)))


@torch.no_grad()
def fit_position_probe(checkpoint: Checkpoint, dataset: SequenceDataset, first_batch: int = 0) -> None:
    """Fit the model's locator to the training batches from `first_batch` on, if its actions can be displacements."""
    model = checkpoint.model
    if model.action_size != POSITION_DIM:
        return
    batches = _iterate_batches(lambda index: dataset.get_batch(first_batch + index), FRAME_COUNT)
    sequences = _concatenate([_encode_batch(model, batch) for batch in batches])
    if sequences.predicted.isfinite().all():
        fit_locator(model.locator, sequences.latents, sequences.predicted, sequences.actions)


@torch.no_grad()
def validate_model(checkpoint: Checkpoint, dataset: SequenceDataset) -> ValidationMetrics:
    """Measure a model, which must be in eval mode, on the validation batches of `dataset`. Nothing is modified."""
    model, metadata = checkpoint.model, checkpoint.metadata
    parts, static_latents = [], []
    for batch in _iterate_batches(dataset.get_validation_batch, VALIDATION_FRACTION * FRAME_COUNT):
        parts.append(_encode_batch(model, batch))
        if metadata.design.history > 1 and model.action_size == POSITION_DIM:
            static_latents.append(_encode_batch(model, _remove_motion(batch, metadata.design.history)).latents)
    sequences = _concatenate(parts)
    collision_rate, crossing_rate = dataset.compute_collision_rates()
    # Only planar motion without momentum is known to be able to go straight to a goal and stay there.
    is_planar_motion = metadata.design.history == 1 and model.action_size == POSITION_DIM
    health = ValidationMetrics(
        sampling_measure="code" if is_planar_motion else "closest",
        # A dataset infers collisions from frames that change less than the action implies, which assumes such motion.
        clips_bumping=collision_rate if is_planar_motion or metadata.intake is None else None,
        clips_crossing=crossing_rate,
    )
    if not (sequences.latents.isfinite().all() and sequences.predicted.isfinite().all()):
        return add_verdict(health, metadata)

    health = _add_metrics(health, _compute_prediction_metrics(model, sequences, group_size=batch.actions.shape[1]))
    health = _add_metrics(health, _compute_error_metrics(model, sequences))
    if model.action_size == POSITION_DIM:
        # With a history, a probe can fit the velocity, whose change is also the action. A goal observation has no
        # motion, so the probe must work on such observations too.
        latent_sets = [sequences.latents, torch.cat(static_latents)] if static_latents else [sequences.latents]
        error = max(compute_locator_error(model.locator, latents, sequences.actions) for latents in latent_sets)
        health = _add_metrics(health, {"locator_error": error})
    if health.can_locate:
        health = _add_metrics(health, {"bumps_foreseen": _compute_collision_recall(model, sequences)})
    if health.prediction_error is not None:
        measure = metadata.copy_with(health=health).get_default_planning().measure
        error = _compute_planning_error(model, measure, sequences)
        health = _add_metrics(health, {"planning_error": error})
    health = _add_metrics(health, _compute_wall_metrics(checkpoint))
    return add_verdict(health, metadata)


def _add_metrics(health: ValidationMetrics, metrics: dict[str, float]) -> ValidationMetrics:
    return health.copy_with(**{key: value for key, value in metrics.items() if math.isfinite(value)})


def _iterate_batches(get_batch: Callable[[int], SequenceBatch], frame_count: float) -> Iterator[SequenceBatch]:
    index = 0
    while True:
        observations, actions = get_batch(index)
        batch = SequenceBatch(observations[:, :, : MAX_STEPS + 1], actions[:, :, :MAX_STEPS])
        yield batch
        index += 1
        frames_done = index * batch.observations.shape[:3].numel()
        if frames_done >= frame_count or frames_done * batch.observations.shape[-2:].numel() >= MAX_PIXELS:
            return


def _encode_batch(model: WorldModel, batch: SequenceBatch) -> EncodedSequences:
    frame_count = batch.observations.shape[2]
    actions = batch.actions.flatten(0, 1)
    encoded = encode_observations(model, batch.observations.flatten(0, 2))
    initial = encoded.select(slice(None, None, frame_count))
    predicted = rollout_latents(model, initial, actions[:, None])[:, 0]
    return EncodedSequences(encoded.code.unflatten(0, (-1, frame_count)), initial.scene.clone(), predicted, actions)


def _concatenate(parts: list[EncodedSequences]) -> EncodedSequences:
    return EncodedSequences(*map(torch.cat, zip(*parts, strict=True)))


def _remove_motion(batch: SequenceBatch, history: int) -> SequenceBatch:
    """Fill each observation's history with its newest frame, as in a goal observation."""
    newest_frames = batch.observations.chunk(history, 3)[-1]
    return SequenceBatch(newest_frames.repeat(1, 1, 1, history, 1, 1), batch.actions)


def _compute_prediction_metrics(model: WorldModel, sequences: EncodedSequences, group_size: int) -> dict[str, float]:
    latents = sequences.latents
    # Within each layout, so that a latent that encodes only the layout counts as collapsed.
    group_latents = latents.unflatten(0, (-1, group_size)).flatten(1, 2)
    no_change_error = (latents[:, 1:] - latents[:, :1]).square().mean()
    shuffled_prediction = sequences.predict(model, sequences.actions.roll(1, 0))
    errors = sequences.predicted - latents[:, 1:]
    return {
        "spread": float(compute_std(group_latents / model.latent_scale).mean()),
        "prediction_error": float(errors.square().mean() / no_change_error),
        "shuffled_action_error": float((shuffled_prediction - latents[:, 1:]).square().mean() / no_change_error),
    }


def _compute_error_metrics(model: WorldModel, sequences: EncodedSequences) -> dict[str, float]:
    """Statistics of the one-step prediction errors, which indicate why a model predicts badly."""
    latents, actions = sequences.latents, sequences.actions
    if actions.shape[1] < 3:
        return {}

    def compute_errors(step: int, step_actions: Tensor) -> Tensor:
        state = View(latents[:, step].contiguous(), sequences.contexts)
        predicted = rollout_latents(model, state, step_actions[:, None, None].contiguous())[:, 0, 0]
        return (predicted - latents[:, step + 1]).flatten()

    # Independent noise in each frame enters two consecutive errors with opposite signs.
    autocorrelation = cosine_similarity(compute_errors(0, actions[:, 0]), compute_errors(1, actions[:, 1]), dim=0)
    # If the observation is the whole state, the previous action tells no more about a step than the next one does.
    shift = LAG_FRACTION * (actions[:, 0] - actions[:, 2])
    toward_previous = compute_errors(1, actions[:, 1] + shift).square().mean()
    toward_next = compute_errors(1, actions[:, 1] - shift).square().mean()
    return {"error_autocorrelation": float(autocorrelation), "action_lag": float(1 - toward_previous / toward_next)}


def _compute_planning_error(model: WorldModel, measure: str, sequences: EncodedSequences) -> float:
    """How badly the cost function ranks action sequences toward held-out goals: 0 is perfect, and 1 is chance.

    A goal is a sequence's last observation, which its own actions are known to reach. The result is twice the
    fraction of other sequences' actions whose predicted end costs less than that of its own. Ties count half.
    """
    sequence_count = len(sequences.actions)
    goal_count = min(WAVEFRONT_PLANNING_GOALS if measure == "wavefront" else PLANNING_GOALS, sequence_count)
    device = sequences.actions.device
    indices = torch.linspace(0, sequence_count - 1, goal_count).long()
    generator = torch.Generator().manual_seed(derive_seed("planning error"))
    offsets = torch.randint(1, sequence_count, (goal_count, PLANNING_CANDIDATES), generator=generator)
    offsets[:, 0] = 0  # the first candidate is the sequence's own
    candidates = sequences.actions[((indices[:, None] + offsets) % sequence_count).to(device)]
    latents, contexts = sequences.latents[indices.to(device)], sequences.contexts[indices.to(device)]

    state = View(latents[:, 0].contiguous(), contexts)
    cost_function = make_cost_function(measure, model, View(latents[:, -1].contiguous(), contexts))
    cost_function.observe(Transition(torch.arange(goal_count, device=device), state, None))
    predicted_ends = rollout_latents(model, state, candidates)[:, :, -1].contiguous()
    costs = torch.stack([cost_function.compute_field(ends, index) for index, ends in enumerate(predicted_ends)])
    own_cost, other_costs = costs.nan_to_num(torch.inf).split([1, PLANNING_CANDIDATES - 1], 1)
    goal_errors = (other_costs < own_cost).float().mean(1) + (other_costs <= own_cost).float().mean(1)
    # Among few goals, one that lies against a wall and falls outside the graph would dominate a mean.
    return float(goal_errors.median() if measure == "wavefront" else goal_errors.mean())


def _compute_collision_recall(model: WorldModel, sequences: EncodedSequences) -> float:
    """Of the sequences that end well short of their summed actions, the fraction predicted to end there."""
    start = model.locator(sequences.latents[:, 0])
    end = model.locator(sequences.latents[:, -1])
    predicted_end = model.locator(sequences.predicted[:, -1])
    shortfall = (start + sequences.actions.sum(1) - end).norm(dim=-1)
    collided = shortfall > 0.3 * sequences.actions.norm(dim=-1).sum(1)
    if collided.sum() < MIN_COLLISION_COUNT:
        return math.nan
    return float(((predicted_end - end).norm(dim=-1) < shortfall / 2)[collided].float().mean())


def _compute_wall_metrics(checkpoint: Checkpoint) -> dict[str, float]:
    """Compare predicted crossings with the simulator's, in the built-in rooms that the model was trained in."""
    rooms = _get_checked_rooms(checkpoint.metadata)
    counts = [(count_straight_runs if room.door is None else count_wall_crossings)(checkpoint, room) for room in rooms]
    open_count = sum(count.open for count in counts)
    blocked_count = sum(count.blocked for count in counts)
    if not (open_count and blocked_count):
        return {}
    return {
        "open_right": sum(count.open_right for count in counts) / open_count,
        "blocked_right": sum(count.blocked_right for count in counts) / blocked_count,
    }


def _get_checked_rooms(metadata: CheckpointMetadata) -> list[Room]:
    design = metadata.design
    if (design.image_size, design.history, design.action_repeat) != (DEFAULT_IMAGE_SIZE, 1, 1):
        return []  # the crossing tests take single steps from single frames of the simulator's own size
    rooms = [standard_room(door) for door in metadata.doors]
    rooms += [Room.parse(room.model_dump()) for room in metadata.rooms]
    return rooms[:MAX_CHECKED_ROOMS]
