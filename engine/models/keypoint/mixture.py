"""A hard mixture of keypoint models: one frozen expert for each look or physics that the model has learned.

Two worlds can contradict each other: the floor of one may have the color of the other's walls, or the same frame may
respond to other action axes. So they share no weights, and the expert is selected by its fit to the observations.

A latent is that of the selected expert, followed by each expert's own latent and its accumulated misfit.
"""

from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn

from engine.card import Design
from engine.models.base import Predictor, View, WorldModel
from engine.models.keypoint.dispatch import encode_observations, rollout_latents
from engine.models.keypoint.model import NOVELTY, POSITION, KeypointModel

NOVELTY_MISFIT = 2.0  # it exceeds any distance between two colors
COLOR_TOLERANCE = 0.03  # of a frame's mean color, below which experts tie
RECENCY_MARGIN = 1e-3  # the newest of equally good experts is selected
MISFIT_DECAY = 0.9  # per step


class KeypointMixture(KeypointModel):
    """Each frame selects a detector and a scene encoder, and the recent prediction errors select the dynamics.

    The experts are in the order of learning. Scales that planning reads, such as the speed, are the newest one's.
    """

    def __init__(self, experts: Sequence[KeypointModel]) -> None:
        WorldModel.__init__(self)
        self.experts = nn.ModuleList(experts)
        self.action_size = experts[0].action_size
        # A longer planning horizon is safe for every expert, and a shorter one is not.
        self.locator = deepcopy(max((expert.locator for expert in experts), key=lambda locator: locator.steps_per_edge))

    def __getattr__(self, name: str) -> Tensor | nn.Module:
        if name in ("detector", "scene_encoder", "dynamics", "downsampling"):
            return getattr(self.experts[-1], name)
        return super().__getattr__(name)

    def encode(self, observations: Tensor) -> View:
        """Encode `observations` [n, channels, height, width] with the expert whose look they match best."""
        experts = get_experts(self)
        views = [encode_observations(expert, observations) for expert in experts]
        mean_colors = observations.mean((2, 3))
        distances = [(mean_colors - expert.scene_encoder.standardize.mean.flatten()).norm(dim=1) for expert in experts]
        novelties = torch.stack([view.code[:, NOVELTY] for view in views], 1)
        ages = torch.arange(len(experts) - 1, -1, -1, device=observations.device)
        misfits = NOVELTY_MISFIT * novelties + torch.stack(distances, 1).clamp(min=COLOR_TOLERANCE)
        misfits = misfits + RECENCY_MARGIN * ages
        misfits = misfits - misfits.amin(1, keepdim=True)
        view = _select_views(views, misfits.argmin(1))
        return View(self._pack(view.code[:, None].expand(-1, len(experts), -1), misfits), view.scene)

    def predictor(self, scene: Tensor) -> Predictor:
        """The step function. Its latents [k, size] are split evenly, in order, among the scenes."""
        predictors = [expert.predictor(scene) for expert in get_experts(self)]

        def predict(latents: Tensor, actions: Tensor) -> Tensor:
            expert_latents, misfits = self._unpack(latents)
            predicted = [step(expert_latents[:, index], actions) for index, step in enumerate(predictors)]
            return self._pack(torch.stack(predicted, 1), misfits)

        return predict

    def rollout(self, view: View, actions: Tensor) -> Tensor:
        """The latents [n, samples, steps, size] after each of `actions` [n, samples, steps, action_size]."""
        expert_latents, misfits = self._unpack(view.code)
        rollouts = [
            rollout_latents(expert, View(expert_latents[:, index], view.scene), actions)
            for index, expert in enumerate(get_experts(self))
        ]
        return self._pack(torch.stack(rollouts, -2), misfits[:, None, None].expand(*actions.shape[:3], -1))

    def initialize_state(self, encoded: View, goal: View) -> View:
        """As a single expert does."""
        views = [expert.initialize_state(encoded, goal) for expert in get_experts(self)]
        return _select_views(views, self.select_experts(encoded.code))

    def update_state(self, previous: View, actions: Tensor, predicted_latents: Tensor, encoded: View) -> View:
        """Filter each expert's state, and add its prediction error to its misfit."""
        previous_latents, previous_misfits = self._unpack(previous.code)
        predicted, _ = self._unpack(predicted_latents)
        observed, look_misfits = self._unpack(encoded.code)
        errors = (predicted[..., POSITION] - observed[..., POSITION]).norm(dim=-1) / self.dynamics.motion.speed
        misfits = MISFIT_DECAY * previous_misfits + look_misfits + errors.clamp(max=1)
        misfits = misfits - misfits.amin(1, keepdim=True)
        views = [
            expert.update_state(
                View(previous_latents[:, index], previous.scene),
                actions,
                predicted[:, index],
                View(observed[:, index], encoded.scene),
            )
            for index, expert in enumerate(get_experts(self))
        ]
        latents = self._pack(torch.stack([view.code for view in views], 1), misfits)
        return View(latents, _select_views(views, look_misfits.argmin(1)).scene)

    def select_experts(self, latents: Tensor) -> Tensor:
        """The index [...] of the expert that `latents` [..., size] select."""
        return self._unpack(latents)[1].argmin(-1)

    def _pack(self, expert_latents: Tensor, misfits: Tensor) -> Tensor:
        """One latent from `expert_latents` [..., experts, size] and `misfits` [..., experts]."""
        selected = expert_latents.take_along_dim(misfits.argmin(-1)[..., None, None], -2)[..., 0, :]
        return torch.cat([selected, expert_latents.flatten(-2), misfits], -1)

    def _unpack(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        count = len(self.experts)
        return latents[..., :-count].unflatten(-1, (count + 1, -1))[..., 1:, :], latents[..., -count:]


def _select_views(views: Sequence[View], indices: Tensor) -> View:
    """Row i of `views[indices[i]]`, for each row."""
    rows = torch.arange(len(indices), device=indices.device)
    return View(*(torch.stack(tensors)[indices, rows] for tensors in zip(*views, strict=True)))


def get_experts(model: KeypointModel) -> list[KeypointModel]:
    """The experts of a mixture, or else `model` itself."""
    return list(model.experts) if isinstance(model, KeypointMixture) else [model]  # type: ignore[arg-type]


def get_active_expert(model: KeypointModel, latent: Tensor) -> KeypointModel:
    """The expert of `model` that `latent` [size] selects."""
    return get_experts(model)[int(model.select_experts(latent))] if isinstance(model, KeypointMixture) else model


def combine_experts(experts: Sequence[KeypointModel]) -> KeypointModel:
    """The mixture of `experts`, or the only one."""
    return experts[0] if len(experts) == 1 else KeypointMixture(experts)


def build_keypoint_model(design: Design) -> KeypointModel:
    """A keypoint model of `design.expert_count` experts, with initial weights."""
    return combine_experts([KeypointModel(design) for _ in range(design.expert_count)])
