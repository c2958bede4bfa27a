"""A score that needs no ground truth: the held-out sequences whose end a model predicts."""

from statistics import median_low

import torch

from engine.experiments.adapt.trajectory import HORIZON, Trajectory
from engine.experiments.diagnose.crossings import CrossingCounts
from engine.models.base import View, WorldModel
from engine.models.dispatch import encode_observations, rollout_latents

EPISODE_COUNT = 32
EPISODE_STEPS = 12  # those before the last HORIZON let a model with a filtered state estimate the velocity
MAX_RELATIVE_ERROR = 0.35  # of a right prediction, relative to the median error of predicting no change


@torch.no_grad()
def count_right_predictions(model: WorldModel, held_out: Trajectory) -> CrossingCounts:
    """Roll out `HORIZON` actions once in each episode of `held_out`, and compare the end with the real one.

    A sequence counts as blocked if one of its steps leaves the frame unchanged, and otherwise as open.
    """
    ranges = [(start, stop) for start, stop in held_out.get_episode_ranges() if stop - start > HORIZON]
    if not ranges:
        return CrossingCounts(0, 0, 0, 0)
    frame_count = median_low(stop - start for start, stop in ranges)
    starts = torch.tensor([start for start, stop in ranges if stop - start >= frame_count])
    ends = starts + frame_count - 1

    def encode(indices: torch.Tensor) -> View:
        return encode_observations(model, held_out.read_observations(indices))

    end_state = encode(ends)
    state = model.initialize_state(encode(starts), end_state)
    for offset in range(frame_count - 1 - HORIZON):
        actions = held_out.actions[starts + offset]
        predicted = rollout_latents(model, state, actions[:, None, None])[:, 0, 0]
        state = model.update_state(state, actions, predicted, encode(starts + offset + 1))
    steps = ends[:, None] + torch.arange(-HORIZON, 0)
    predicted = rollout_latents(model, state, held_out.actions[steps][:, None])[:, 0, -1]
    tolerance = MAX_RELATIVE_ERROR * model.compute_prediction_error(state.code, end_state).median()
    is_right = model.compute_prediction_error(predicted, end_state) < tolerance
    has_changed = [(held_out.read_frames(step) != held_out.read_frames(step + 1)).flatten(1).any(1) for step in steps.T]
    is_open = torch.stack(has_changed).all(0)
    masks = (is_open, is_open & is_right, ~is_open, ~is_open & is_right)
    return CrossingCounts(*(int(mask.sum()) for mask in masks))
