"""The interface of a world model: an encoder, a latent dynamics model and a position probe."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from engine.models.locator import Locator

# Maps latents [n, *latent] and actions [n, action_size] to the next latents.
type Predictor = Callable[[Tensor, Tensor], Tensor]

CONTEXT_CHANGE_THRESHOLD = 0.1  # relative to the range of the context's values
MIN_CONTEXT_RANGE = 0.5  # about the range that a wall produces; an empty room has none


class View(NamedTuple):
    """The latent state of n observations."""

    code: Tensor  # [n, *latent]: the latent, which actions change
    scene: Tensor  # [n, *context]: the static context; [n, 0] if the model keeps everything in the latent

    def select(self, index: Tensor | slice) -> "View":
        """The states at `index` along the batch dimension."""
        return View(self.code[index], self.scene[index])

    def index_select(self, indices: Tensor) -> "View":
        """`select` of integer `indices` [n] on the states' device, at a fraction of its cost."""
        return View(self.code.index_select(0, indices), self.scene.index_select(0, indices))


class StateUpdate(NamedTuple):
    """What a model makes of n real steps."""

    view: View  # of `WorldModel.update_state`
    predicted_latents: Tensor  # [n, *latent]
    prediction_errors: Tensor  # [n]
    has_context_changed: Tensor  # [n], bool


class SequenceBatch(NamedTuple):
    """A training batch. The sequences of one group share a layout."""

    observations: Tensor  # [groups, sequences, steps + 1, channels, image_size, image_size]
    actions: Tensor  # [groups, sequences, steps, action_size]


class WorldModel(nn.Module):
    """A subclass defines `encode` and `predictor`, and sets `locator`."""

    locator: Locator
    action_size = 2  # `build_model` sets it from the design
    latent_scale = 1.0  # the standard deviation that training gives each latent channel
    smoothing_start_fraction = 0.0  # the fraction of training before the losses on smoothed latents begin

    def encode(self, observations: Tensor) -> View:
        """Encode `observations` [n, channels, image_size, image_size]."""
        raise NotImplementedError

    def predictor(self, scene: Tensor) -> Predictor:
        """The one-step dynamics in the contexts `scene` [n or 1, *context]. Work that all steps share is done here."""
        raise NotImplementedError

    def get_smoothing_fn(self, context: Tensor) -> Callable[[Tensor], Tensor]:
        """A linear map of latents [n, m, *latent], given `context` [n, *context], to the space that compares them."""
        return lambda latents: latents

    def rollout(self, view: View, actions: Tensor) -> Tensor:
        """Open-loop latents [n, samples, steps, *latent] after each of `actions` [n, samples, steps, action_size]."""
        batch_size, sample_count = actions.shape[:2]
        predict = self.predictor(view.scene if len(view.scene) == 1 else view.scene.repeat_interleave(sample_count, 0))
        latents = [view.code.repeat_interleave(sample_count, 0)]
        for step_actions in actions.flatten(0, 1).unbind(1):
            latents.append(predict(latents[-1], step_actions))
        return torch.stack(latents[1:], 1).unflatten(0, (batch_size, sample_count))

    def initialize_state(self, encoded: View, goal: View) -> View:
        """The state at the start of an episode, from the `encoded` first observation and the encoded `goal`."""
        return encoded

    def update_state(self, previous: View, actions: Tensor, predicted_latents: Tensor, encoded: View) -> View:
        """The state after a real step. A model that filters its state overrides this.

        `actions` [n, action_size] were taken in the state `previous`, and were predicted to give `predicted_latents`
        [n, *latent]. `encoded` is the encoding of the observation that they really gave.
        """
        return encoded

    def compute_prediction_error(self, predicted_latents: Tensor, encoded: View) -> Tensor:
        """The RMS error [n] of `predicted_latents` [n, *latent], in units of `latent_scale`."""
        return ((predicted_latents - encoded.code) / self.latent_scale).square().flatten(1).mean(1).sqrt()

    def detect_context_change(self, old: View, new: View) -> Tensor:
        """Whether the layout differs between the states `old` and `new`, as booleans [n]."""
        if not old.scene.numel():
            return torch.zeros(len(old.code), dtype=torch.bool, device=old.code.device)
        is_map = old.scene.dim() == 4
        change = (new.scene - old.scene).abs()
        if is_map and old.scene.shape[2:] == old.code.shape[2:]:
            # The agent leaks into a context map, so the cells that it occupies in either state are masked.
            latents = torch.stack([old.code, new.code]).flatten(3)
            salience = (latents - latents.mean(3, keepdim=True)).abs().amax(2, keepdim=True)
            change = change.flatten(2) * (salience < 0.1 * salience.amax(3, keepdim=True)).all(0)
        contexts = torch.stack([old.scene, new.scene], 1)
        values = contexts.flatten(3) if is_map else contexts.reshape(len(contexts), 2, 1, -1)
        value_range = (values.amax(3) - values.amin(3)).amax((1, 2)).clamp(min=MIN_CONTEXT_RANGE)
        return change.reshape(len(change), -1).amax(1) > CONTEXT_CHANGE_THRESHOLD * value_range

    def get_image_positions(self, latents: Tensor) -> Tensor | None:
        """Where `latents` [..., *latent] put the agent in the frame, or None if the model cannot tell.

        The result [..., 2] is x and y as fractions of the frame's width and height. y increases with the row index.
        """
        return None

    @property
    def device(self) -> torch.device:
        return self.locator.bounds.device


class Halve(nn.Module):
    """BlurPool: anti-aliased downsampling by 2. Without the blur, an object would differ at odd and even pixels."""

    taps: Tensor

    def __init__(self, image_size: int = 32) -> None:
        super().__init__()
        offsets = (torch.arange(image_size) - (2 * torch.arange(image_size // 2)[:, None] + 0.5)).abs()
        self.register_buffer("taps", ((2 - offsets) / 4).clamp(min=0), persistent=False)  # rows of [1, 3, 3, 1] / 8

    def forward(self, images: Tensor) -> Tensor:
        return self.taps @ (images @ self.taps.T)
