"""From an environment's observations to the tensors that a model encodes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.card import SIMULATOR
from engine.errors import InputError
from engine.models.base import View
from engine.models.checkpoint import Checkpoint
from engine.models.dispatch import encode_observations
from engine.models.observations import resize_observations
from engine.schema import DEFAULT_IMAGE_SIZE

MAX_PIXEL_VALUE = 2  # leaves room for noise on 0..1, and catches 0..255


def to_tensor(observations: Any, parameter_name: str) -> Tensor:
    """Users' observations as a tensor of the same shape. Floating-point values become float32."""
    if isinstance(observations, tuple) and any(isinstance(item, Mapping) for item in observations):
        raise InputError(f"{parameter_name} is a tuple with an info dictionary: unpack it, and pass the image alone")
    if isinstance(observations, Mapping):
        raise InputError(f"{parameter_name} is a dictionary with keys {list(observations)}: pass its image alone")
    if isinstance(observations, Tensor):
        return observations.detach().float() if observations.is_floating_point() else observations
    if isinstance(observations, list | tuple) and observations and isinstance(observations[0], Tensor):
        observations = [to_tensor(item, parameter_name).cpu() for item in observations]
    try:
        array = np.asarray(observations)
    except ValueError:
        raise InputError(f"{parameter_name} holds arrays of different shapes") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{parameter_name} must be an array of numbers, not {type(observations).__name__}")
    return torch.from_numpy(np.array(array, np.uint8 if array.dtype == np.uint8 else np.float32, order="C"))


class ObservationEncoder:
    """Applies a checkpoint's preprocessing and its encoder, and converts actions.

    A model of the built-in room has no preprocessor. It takes that room's images, with channels first unless
    `channels_last` is set.
    """

    def __init__(self, checkpoint: Checkpoint, channels_last: bool = False) -> None:
        self.model = checkpoint.model
        self.design = checkpoint.metadata.design
        self.preprocessor = checkpoint.metadata.intake
        self.channels_last = channels_last
        self.needs_reference = self.preprocessor is not None and bool(self.preprocessor.contrast)  # see `preprocess`
        self.env_action_size = self.model.action_size if self.preprocessor is None else self.preprocessor.action_size

    def to_env_actions(self, actions: Tensor) -> Tensor:
        """Normalized `actions` [n, action_size] in the environment's units and bounds."""
        if self.preprocessor is None:
            return actions
        return torch.from_numpy(self.preprocessor.to_env_actions(actions.cpu().numpy()))

    def to_model_actions(self, actions: Tensor) -> Tensor:
        """The inverse of `to_env_actions`, on the model's device."""
        if self.preprocessor is not None:
            actions = torch.from_numpy(self.preprocessor.to_model_actions(actions.cpu().numpy()))
        return actions.to(self.model.device, torch.float32)

    def preprocess(self, observations: Tensor, reference: Tensor) -> Tensor:
        """Frames [n, channels, height, width] of `observations` [n, ...], on the model's device.

        `reference` [n, k, ...] holds observations of the same layouts. Where color does not separate the agent from
        the walls, the static background is estimated from them.
        """
        if self.preprocessor is not None:
            array = self.preprocessor.process_frames(observations.cpu().numpy(), reference.cpu().numpy())
            return torch.from_numpy(array).to(self.model.device)
        frames = observations.to(self.model.device, torch.float32)
        if self.design.model == SIMULATOR:
            return frames
        if self.channels_last:
            frames = frames.movedim(-1, 1).contiguous()
        self._check_frames(frames)
        return resize_observations(frames, self.design.image_size)

    def start_history(self, frames: Tensor) -> Tensor:
        """The frame history [n, history × channels, ...] of an agent that has been at rest in `frames`."""
        return torch.cat([frames] * self.design.history, 1) if self.design.history > 1 else frames.contiguous()

    def extend_history(self, history: Tensor, frames: Tensor) -> Tensor:
        """`history` with `frames` appended, and its oldest frame dropped."""
        return torch.cat([history[:, frames.shape[1] :], frames], 1)

    @torch.no_grad()
    def encode(self, history: Tensor) -> View:
        """The latents and contexts of frame histories [n, history × channels, height, width]."""
        return encode_observations(self.model, history)

    def encode_at_rest(self, observations: Tensor, reference: Tensor) -> View:
        """Encode `observations` [n, ...] that have no history, such as goals."""
        return self.encode(self.start_history(self.preprocess(observations, reference)))

    def _check_frames(self, frames: Tensor) -> None:
        expected_shape = [self.design.planes // self.design.history, DEFAULT_IMAGE_SIZE, DEFAULT_IMAGE_SIZE]
        if list(frames.shape[1:]) != expected_shape:
            raise InputError(
                f"this model takes observations of shape {expected_shape} (channels, height, width), "
                f"not {list(frames.shape[1:])}"
            )
        peak = float(torch.linalg.vector_norm(frames, torch.inf))
        if not math.isfinite(peak):
            raise InputError("the observation holds NaN or infinity: its values must lie in 0..1")
        if peak > MAX_PIXEL_VALUE:
            raise InputError(f"the observation's values must lie in 0..1, but they reach {peak:g}")
