"""Diagnostics that need no ground truth: open-loop prediction error by horizon, and checks for collapse."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.card import SIMULATOR
from engine.data.collection import CollectSettings, collect_episodes
from engine.data.episodes import EpisodeDataset
from engine.data.readers import open_dataset
from engine.errors import InputError
from engine.models.base import View
from engine.models.checkpoint import Checkpoint
from engine.models.dispatch import rollout_latents
from engine.models.losses import compute_std
from engine.planning.observations import ObservationEncoder, to_tensor
from engine.seeding import derive_seed

SEQUENCE_COUNT = 128
SEQUENCES_PER_CHUNK = 8
MAX_HORIZON = 16
MIN_WARMUP_STEPS = 2  # observed before a rollout, so that a model with a filtered state knows the velocity
COLLAPSED_STD = 0.3  # training aims at 1
COLLECTED_EPISODE_COUNT = 32


@dataclass(frozen=True)
class HorizonError:
    """Mean squared errors after `horizon` model steps, in units of the latent's variance."""

    horizon: int
    error: float
    no_change_error: float  # of predicting that the latent stays as it is
    shuffled_action_error: float  # of the model, given another sequence's actions


@dataclass(frozen=True)
class OpenLoopReport:
    sequences: int
    spread: float  # the latent's standard deviation
    effective_rank: float  # the exponential of the entropy of the latents' principal variances
    latent_size: int
    collapsed: bool
    horizons: list[HorizonError]


def diagnose_in_env(checkpoint: Checkpoint, env: str, seed: int) -> OpenLoopReport:
    """`diagnose_on_dataset`, on fresh episodes of random actions."""
    design = checkpoint.metadata.design
    step_count = (max(design.history, MIN_WARMUP_STEPS) + 2 * MAX_HORIZON) * design.action_repeat
    settings = CollectSettings(
        episodes=COLLECTED_EPISODE_COUNT,
        steps=step_count,
        seed=derive_seed("diagnose", seed),
        action_repeat=design.action_repeat,
    )
    with TemporaryDirectory() as directory:
        for _ in collect_episodes(env, Path(directory, "episodes"), settings):
            pass
        return diagnose_on_dataset(checkpoint, open_dataset(Path(directory, "episodes")), seed, env)


@torch.no_grad()
def diagnose_on_dataset(checkpoint: Checkpoint, dataset: EpisodeDataset, seed: int, name: str) -> OpenLoopReport:
    """Roll the model out along sequences of `dataset`, which errors call `name`."""
    model = checkpoint.model
    design = checkpoint.metadata.design
    if design.model == SIMULATOR:
        raise InputError(f"'{SIMULATOR}' is the built-in room's own dynamics, so it cannot be measured on {name}")
    encoder = ObservationEncoder(checkpoint, channels_last=True)
    if dataset.actions.shape[1] != encoder.env_action_size:
        raise InputError(
            f"{checkpoint.name} does not fit {name}: its actions have size {encoder.env_action_size}, "
            f"and those of {name} have size {dataset.actions.shape[1]}"
        )
    longest_step_count = (int(dataset.episode_lengths.max()) - 1) // design.action_repeat
    if longest_step_count < design.history:
        raise InputError(f"the episodes of {name} are too short for a history of {design.history} frames and one step")
    warmup_steps = min(max(design.history - 1, MIN_WARMUP_STEPS), longest_step_count - 1)
    horizon = min(MAX_HORIZON, longest_step_count - warmup_steps)
    frame_indices = _sample_sequences(dataset, (warmup_steps + horizon) * design.action_repeat, seed)

    all_actions = _read_actions(dataset, frame_indices, encoder)
    other_actions = all_actions.roll(len(all_actions) // 2, 0)
    squared_errors = []
    final_latents = []
    for start in range(0, len(frame_indices), SEQUENCES_PER_CHUNK):
        rows = slice(start, start + SEQUENCES_PER_CHUNK)
        try:
            views = list(_encode_sequences(dataset, frame_indices[rows, :: design.action_repeat], encoder))
        except InputError as error:
            raise InputError(f"{checkpoint.name} does not fit {name}: {error}") from None
        actions = all_actions[rows]
        state = model.initialize_state(views[0], views[-1])
        for step in range(warmup_steps):
            predicted = rollout_latents(model, state, actions[:, None, step : step + 1])[:, 0, 0]
            state = model.update_state(state, actions[:, step], predicted, views[step + 1])
        candidates = torch.stack([actions, other_actions[rows]], 1)[:, :, warmup_steps:]
        predicted, shuffled = rollout_latents(model, state, candidates).unbind(1)
        errors = [
            model.compute_prediction_error(latents, target)
            for step, target in enumerate(views[warmup_steps + 1 :])
            for latents in (predicted[:, step], state.code, shuffled[:, step])
        ]
        squared_errors.append(torch.stack(errors, 1).square())
        final_latents.append(views[-1].code)  # short episodes may all start in the same state

    means = torch.cat(squared_errors).mean(0).view(horizon, 3).tolist()
    latents = torch.cat(final_latents) / model.latent_scale
    std = float(compute_std(latents[None]).mean())
    return OpenLoopReport(
        sequences=len(latents),
        spread=std,
        effective_rank=compute_effective_rank(latents.flatten(1)),
        latent_size=latents[0].numel(),
        collapsed=not std >= COLLAPSED_STD,
        horizons=[HorizonError(step + 1, *row) for step, row in enumerate(means)],
    )


def compute_effective_rank(latents: Tensor) -> float:
    """How many directions hold the variance of `latents` [n, size]: k if k directions share it equally."""
    variances = torch.linalg.svdvals((latents - latents.mean(0)).nan_to_num().double()).square()
    if not variances.sum() > 0:
        return 0.0
    return float(torch.special.entr(variances / variances.sum()).sum().exp())


def _sample_sequences(dataset: EpisodeDataset, step_count: int, seed: int) -> NDArray[np.int64]:
    """Frame indices [sequences, step_count + 1], each row within one episode, in the order in which they are stored."""
    start_counts = np.maximum(dataset.episode_lengths - step_count, 0)
    rng = np.random.default_rng(derive_seed("diagnose", "sequences", seed))
    total = int(start_counts.sum())
    choices = np.sort(rng.choice(total, min(SEQUENCE_COUNT, total), replace=False))
    episodes = start_counts.cumsum().searchsorted(choices, "right")
    skipped_frames = dataset.episode_lengths - start_counts
    starts = choices + (skipped_frames.cumsum() - skipped_frames)[episodes]
    return starts[:, None] + np.arange(step_count + 1)


def _read_actions(dataset: EpisodeDataset, frame_indices: NDArray[np.int64], encoder: ObservationEncoder) -> Tensor:
    """Normalized actions [sequences, model steps, action_size], averaged over each model step."""
    actions = torch.from_numpy(dataset.actions[frame_indices[:, :-1]])
    normalized = encoder.to_model_actions(actions.flatten(0, 1))
    return normalized.view(len(actions), -1, encoder.design.action_repeat, normalized.shape[-1]).mean(2)


def _encode_sequences(
    dataset: EpisodeDataset, frame_indices: NDArray[np.int64], encoder: ObservationEncoder
) -> Iterator[View]:
    """The view of each time step of the sequences `frame_indices` [n, steps + 1]."""
    frames = to_tensor(dataset.read_frames(frame_indices.ravel()), "frames").unflatten(0, frame_indices.shape)
    reference = frames[:, [0, -1]]
    history = encoder.start_history(encoder.preprocess(frames[:, 0], reference))
    yield encoder.encode(history)
    for observations in frames[:, 1:].unbind(1):
        history = encoder.extend_history(history, encoder.preprocess(observations, reference))
        yield encoder.encode(history)
