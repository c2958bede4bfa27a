"""Exploration policies, and the walk in latent space. Neither sees a true position.

Positions are those of the model's position probe, so their unit is one action.
"""

import math
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from engine.actions import clip_actions
from engine.experiments.adapt.latent_sequences import LatentSequences
from engine.experiments.adapt.trajectory import Trajectory
from engine.models.base import View, WorldModel
from engine.models.dispatch import encode_observations, predict_positions, rollout_latents
from engine.planning.landmark_graph import generate_random_actions

CANDIDATE_COUNT = 128
CANDIDATE_STEPS = 14  # along one random heading and then another
ACTION_NOISE_STD = 0.1
RECEDING_HORIZON = 5  # actions of the best candidate that are applied before replanning
DISCOUNT = 0.95
MEMORY_STEPS = 1000  # the latest steps, which exploration and stitching take into account
CHANGE_THRESHOLD = 0.4  # a larger one-step error of the original model shows that the world has changed
COLLISION_THRESHOLD = 0.5  # of the distance between a displacement and its action
BORDER_MARGIN = 1  # no door can open in the outer boundary, so collisions this near it are ignored
MAX_CONTACTS = 128  # from the replay buffer, and again from the walk
WALL_LENGTH_SCALE = 2.5  # how far a contact extends along its wall: across a door
WALL_DEPTH_SCALE = 0.6
WALL_DEPTH = 0.2  # of the middle of an action that tests a wall
FULL_PUSH = 0.7  # the component along a wall's normal that tests it; the rest of an action slides along
SATURATION_CONTACTS = 2  # that establish a wall
CHANGE_BANDWIDTH = 1.5
VISIT_BANDWIDTH = 0.7


class RecentSteps(NamedTuple):
    """The last `MEMORY_STEPS` steps of the walk, without resets."""

    starts: Tensor  # [n, 2]
    actions: Tensor  # [n, 2]
    ends: Tensor  # [n, 2]
    end_latents: Tensor  # [n, *latent]
    original_errors: Tensor  # [n, 2]: the position that the original model predicts, minus the real one

    @property
    def shortfalls(self) -> Tensor:
        """The part [n, 2] of each action that caused no move."""
        return self.starts + self.actions - self.ends

    @property
    def is_changed(self) -> Tensor:
        """Whether [n] the original model mispredicts each step."""
        return self.original_errors.norm(dim=1) > CHANGE_THRESHOLD


class Contacts(NamedTuple):
    """Points on walls."""

    positions: Tensor  # [n, 2]
    normals: Tensor  # [n, 2], into the wall


@torch.no_grad()
def compute_step_error(model: WorldModel, start: View, action: Tensor, end: View, can_locate: bool) -> float:
    """The error of `model` on `action` [action_size] from `start` to `end` [1]: between positions, or else latents."""
    predicted = rollout_latents(model, start, action.view(1, 1, 1, -1))[0, 0]
    if can_locate:
        return float((model.locator(predicted) - model.locator(end.code)).norm())
    return float(model.compute_prediction_error(predicted, end))


class ExplorationBuffer:
    """The encoded observations of a trajectory, and the one-step prediction error of each step when it was taken.

    `model` is being fine-tuned, and `original_model` is its state before that. Without `can_locate` there are no
    positions.
    """

    @torch.no_grad()
    def __init__(self, model: WorldModel, original_model: WorldModel, trajectory: Trajectory, can_locate: bool) -> None:
        self.model = model
        self.original_model = original_model
        self.trajectory = trajectory
        self.can_locate = can_locate
        first = encode_observations(model, trajectory.read_observations(torch.tensor([0])))
        self.states = View(*(tensor.new_zeros(trajectory.capacity + 1, *tensor.shape[1:]) for tensor in first))
        self.positions = trajectory.actions.new_zeros(trajectory.capacity + 1, 2)
        self.prediction_errors = trajectory.actions.new_zeros(trajectory.capacity)  # 0 at a reset
        self._original_errors = trajectory.actions.new_zeros(trajectory.capacity, 2)
        self._encode_updated_observations()

    def get_state_at(self, index: int) -> View:
        """The encoding [1, ...] of observation `index`."""
        return self.states.select(slice(index, index + 1))

    @torch.no_grad()
    def observe(self) -> None:
        """Take in the trajectory's last step."""
        self._encode_updated_observations()
        step = self.trajectory.step_count - 1
        if not self.trajectory.is_valid[step]:
            return
        start, action, end = self.get_state_at(step), self.trajectory.actions[step], self.get_state_at(step + 1)
        self.prediction_errors[step] = compute_step_error(self.model, start, action, end, self.can_locate)
        if self.can_locate:
            predicted = rollout_latents(self.original_model, start, action.view(1, 1, 1, -1))[0, 0, 0]
            self._original_errors[step] = self.model.locator(predicted) - self.positions[step + 1]

    def get_recent_steps(self) -> RecentSteps:
        """The steps that exploration and stitching take into account. They need `can_locate`."""
        trajectory = self.trajectory
        steps = trajectory.is_valid.nonzero()[-MEMORY_STEPS:, 0]
        return RecentSteps(
            self.positions[steps],
            trajectory.actions[steps],
            self.positions[steps + 1],
            self.states.code[steps + 1],
            self._original_errors[steps],
        )

    def get_sequences(self, starts: Tensor, length: int) -> LatentSequences:
        """The sequences of `length` steps from the indices `starts` [n]."""
        indices = starts[:, None] + torch.arange(length + 1)
        actions = self.trajectory.actions[indices[:, :-1]]
        return LatentSequences(self.states.code[indices], self.states.scene[starts], actions)

    def _encode_updated_observations(self) -> None:
        indices = self.trajectory.get_updated_indices()
        encoded = encode_observations(self.model, self.trajectory.read_observations(indices))
        self.states.code[indices] = encoded.code
        self.states.scene[indices] = encoded.scene
        if self.can_locate:
            self.positions[indices] = self.model.locator(encoded.code)


def sample_random_actions(step_count: int, action_size: int, seed: int) -> Tensor:
    """Open-loop actions [step_count, action_size] that hold each random heading for several steps."""
    return torch.stack(list(islice(generate_random_actions(np.random.default_rng(seed), action_size), step_count)))


def find_contacts(model: WorldModel, starts: Tensor, actions: Tensor, ends: Tensor) -> Contacts:
    """Up to `MAX_CONTACTS` of the collisions with inner walls, among steps whose arguments are each [..., 2]."""
    shortfalls = starts + actions - ends
    is_contact = (shortfalls.norm(dim=-1) > COLLISION_THRESHOLD) & _is_interior(model, starts + actions)
    stride = max(1, math.ceil(int(is_contact.sum()) / MAX_CONTACTS))
    return Contacts(ends[is_contact][::stride], normalize(shortfalls[is_contact][::stride], dim=1))


@torch.no_grad()
def select_exploration_actions(
    buffer: ExplorationBuffer, replay_contacts: Contacts | None, generator: torch.Generator
) -> Tensor:
    """Curiosity-driven exploration: the first actions [RECEDING_HORIZON, 2] of the best of some random candidates.

    A door can open or close only in a wall, so the intrinsic reward is for pushing against a known wall or its
    extension. It doubles where the original model was wrong, and falls with the count of earlier pushes nearby. The
    agent therefore slides along each wall, and returns to what has changed.
    """
    model = buffer.model
    step_count = buffer.trajectory.step_count
    candidates = _sample_candidates(generator).to(buffer.positions)
    latents = rollout_latents(model, buffer.get_state_at(step_count), candidates[None, :, :-1].contiguous())[0]
    start_positions = buffer.positions[step_count].expand(CANDIDATE_COUNT, 1, 2)
    positions = torch.cat([start_positions, predict_positions(model, latents)], 1)

    steps = buffer.get_recent_steps()
    contacts = find_contacts(model, steps.starts, steps.actions, steps.ends)
    if replay_contacts is not None:
        contacts = Contacts(*map(torch.cat, zip(replay_contacts, contacts, strict=True)))
    rewards = _compute_wall_scores(model, contacts, positions, candidates)
    if steps.is_changed.any():
        alignments = (candidates @ normalize(steps.original_errors[steps.is_changed], dim=1).T).square()
        proximities = compute_similarities(positions, steps.starts[steps.is_changed], CHANGE_BANDWIDTH)
        rewards *= 1 + (alignments * proximities).amax(-1)

    past_scores = _compute_wall_scores(model, contacts, steps.starts, steps.actions)
    visit_counts = compute_similarities(positions, steps.starts, VISIT_BANDWIDTH) @ past_scores
    earlier_visits = compute_similarities(positions, positions, VISIT_BANDWIDTH).tril(-1)  # in the same candidate
    visit_counts += (earlier_visits * rewards.clamp(max=1)[:, None]).sum(-1)
    discounts = DISCOUNT ** torch.arange(CANDIDATE_STEPS, device=rewards.device)
    returns = (rewards / (1 + visit_counts).square()) @ discounts
    return candidates[returns.nan_to_num().argmax(), :RECEDING_HORIZON]


def compute_similarities(queries: Tensor, keys: Tensor, bandwidth: float) -> Tensor:
    """The Gaussian kernel [..., queries, keys] of positions."""
    return _apply_gaussian(torch.cdist(queries, keys).div_(bandwidth))


def _apply_gaussian(deviations: Tensor) -> Tensor:
    return deviations.square_().mul_(-0.5).clamp_(min=-20).exp_()


def _sample_candidates(generator: torch.Generator) -> Tensor:
    headings = 2 * math.pi * torch.rand(CANDIDATE_COUNT, 2, generator=generator)
    turn_steps = torch.randint(2, CANDIDATE_STEPS, (CANDIDATE_COUNT, 1), generator=generator)
    angles = torch.where(torch.arange(CANDIDATE_STEPS) < turn_steps, headings[:, :1], headings[:, 1:])
    noise = ACTION_NOISE_STD * torch.randn(*angles.shape, 2, generator=generator)
    return clip_actions(torch.stack([angles.cos(), angles.sin()], -1) + noise)


def _is_interior(model: WorldModel, positions: Tensor) -> Tensor:
    low, high = model.locator.bounds
    return ((positions > low + BORDER_MARGIN) & (positions < high - BORDER_MARGIN)).all(-1)


def _compute_wall_scores(model: WorldModel, contacts: Contacts, positions: Tensor, actions: Tensor) -> Tensor:
    """How well [...], from 0 to 1, each of `actions` [..., 2] at `positions` [..., 2] tests a wall of `contacts`."""
    depths = (positions + actions / 2) @ contacts.normals.T - (contacts.positions * contacts.normals).sum(1)
    scores = compute_similarities(positions, contacts.positions, WALL_LENGTH_SCALE)
    scores *= _apply_gaussian((depths - WALL_DEPTH) / WALL_DEPTH_SCALE)
    scores *= (actions @ contacts.normals.T / FULL_PUSH).clamp_(0, 1).square_()
    return (scores.sum(-1) / SATURATION_CONTACTS).clamp(max=1) * _is_interior(model, positions + actions)
