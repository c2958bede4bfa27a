"""Dispatch of a training step to `kernels.vector_step`, in place of `jepa_losses` and autograd."""

from collections.abc import Mapping
from copy import deepcopy
from functools import cache, partial
from typing import cast

import torch
from torch import Tensor

from engine.models import vector_guards
from engine.models.base import SequenceBatch, WorldModel
from engine.models.kernel_validation import check_kernel, compute_relative_error, randomize_weights
from engine.models.kernels import vector_step, vector_training_cpu
from engine.models.kernels.jit import get_cpu_targets
from engine.models.losses import compute_step_weights, jepa_losses
from engine.models.vector import GaussianPool, VectorModel

SUPPORTED_LOSSES = frozenset({"spread", "clip_spread", "covariance", "centring"})  # a vector has no centring term
TOLERANCE = 1e-3

_get_step_weights = cache(compute_step_weights)


class FusedStep:
    """The closed-form gradients of a vector model on a CPU. They are used only after agreeing with autograd's."""

    def __init__(self, model: WorldModel, loss_weights: Mapping[str, float]) -> None:
        self.model = model
        self.loss_weights = loss_weights
        self._is_supported = all(name in SUPPORTED_LOSSES for name, weight in loss_weights.items() if weight)
        self._is_validated = False

    def backpropagate(self, batch: SequenceBatch, jitter: Tensor) -> dict[str, Tensor] | None:
        """Set the parameters' gradients and return the loss terms, or return None if autograd has to run."""
        parameters = _get_parameters(self.model) if self._is_supported else None
        if parameters is None or not _fits_kernels(self.model, batch):
            return None
        if not self._is_validated:
            compute_error = partial(self._compute_error, batch, jitter)
            self._is_validated = self._is_supported = check_kernel("vector training step", compute_error, TOLERANCE)
            if not self._is_supported:
                return None
        terms, gradients = self._compute_gradients(self.model, parameters, batch, jitter)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        return terms

    def _compute_gradients(
        self, model: WorldModel, parameters: tuple[Tensor, ...], batch: SequenceBatch, jitter: Tensor
    ) -> tuple[dict[str, Tensor], list[Tensor]]:
        step_weights = _get_step_weights(batch.actions.shape[2], jitter.device)
        return vector_step.compute_gradients(
            get_cpu_targets()[0], _get_pool(model), parameters, batch, jitter, self.loss_weights, step_weights
        )

    @torch.enable_grad()
    def _compute_error(self, batch: SequenceBatch, jitter: Tensor) -> float:
        """The largest relative error of a term or a gradient on random weights. It detects edits to `jepa_losses`."""
        probe = deepcopy(self.model)
        randomize_weights(probe, torch.Generator().manual_seed(0))
        parameters = _get_parameters(probe)
        assert parameters is not None
        expected_terms = jepa_losses(probe, batch, jitter, self.loss_weights)
        total = torch.stack([self.loss_weights.get(name, 1) * term for name, term in expected_terms.items()]).sum()
        expected = [term.detach() for term in expected_terms.values()]
        expected.append(torch.cat([gradient.flatten() for gradient in torch.autograd.grad(total, parameters)]))
        terms, gradients = self._compute_gradients(probe, parameters, batch, jitter)
        if list(terms) != list(expected_terms):
            raise ValueError(f"its terms are {list(terms)}, and those of jepa_losses are {list(expected_terms)}")
        actual = [*terms.values(), torch.cat([gradient.flatten() for gradient in gradients])]
        return float(torch.tensor(list(map(compute_relative_error, actual, expected))).max())


def _get_parameters(model: WorldModel) -> tuple[Tensor, ...] | None:
    encoder_weights = vector_guards.ENCODER.get_weights(model)
    predictor_weights = encoder_weights and vector_guards.TRAINING_ROLLOUT.get_weights(model)
    if not (encoder_weights and predictor_weights and vector_training_cpu.has_kernel_sizes(predictor_weights)):
        return None
    parameters = (*encoder_weights[1:], *predictor_weights)  # the first is the pooling's buffer
    are_trainable = all(parameter.requires_grad for parameter in parameters)
    return parameters if are_trainable and len(encoder_weights[-1]) == len(predictor_weights[-1]) else None


def _get_pool(model: WorldModel) -> GaussianPool:
    return cast(GaussianPool, cast(VectorModel, model).encoder[0])


def _fits_kernels(model: WorldModel, batch: SequenceBatch) -> bool:
    """The kernels read raw memory, so any other batch goes to the model, which may reject it."""
    observations, actions = batch
    side = _get_pool(model).taps.shape[1]
    return (
        observations.dtype == actions.dtype == torch.float32
        and observations.is_cpu
        and actions.is_cpu
        and observations.shape[4:] == (side, side)
        and actions.shape == (*observations.shape[:2], observations.shape[2] - 1, model.action_size)
    )
