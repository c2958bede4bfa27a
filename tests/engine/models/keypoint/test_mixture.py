"""The mixture against its experts, each run alone."""

from copy import deepcopy

import pytest
import torch

from engine.models.checkpoint import load_checkpoint
from engine.models.keypoint.mixture import combine_experts
from engine.models.keypoint.model import POSITION
from engine.module_snapshot import has_custom_code
from engine.world.camera import render
from engine.world.room import standard_room
from engine.world.simulator import step

ROOM = standard_room(0.5)
STARTS = torch.tensor([[0.25, 0.3], [0.75, 0.6]])


@pytest.fixture
def expert():
    return load_checkpoint("keypoint").model


def test_each_frame_selects_the_expert_of_its_colors(expert):
    brighter = deepcopy(expert)
    for tensor in (
        brighter.detector.standardize.mean,
        brighter.scene_encoder.standardize.mean,
        brighter.scene_encoder.palette,
    ):
        tensor += 0.5
    frames = render(ROOM, STARTS)
    mixture = combine_experts([expert, brighter])
    actual = mixture.encode(frames + torch.tensor([0, 0.5]).view(2, 1, 1, 1))
    expected = expert.encode(frames)
    assert mixture.select_experts(actual.code).tolist() == [0, 1]
    torch.testing.assert_close(actual.code[:, : expected.code.shape[1]], expected.code, atol=1e-3, rtol=0)
    torch.testing.assert_close(actual.scene, expected.scene, atol=1e-3, rtol=0)


def test_each_episode_selects_the_expert_of_its_physics(expert):
    reversed_expert = deepcopy(expert)
    reversed_expert.dynamics.motion.action_to_move.neg_()
    mixture = combine_experts([expert, reversed_expert])
    state = mixture.encode(render(ROOM, STARTS))
    assert mixture.select_experts(state.code).tolist() == [1, 1]

    actions = torch.tensor([[0.0, 1.0], [0.0, 1.0]])
    frames = render(ROOM, step(ROOM, STARTS, actions * torch.tensor([[1], [-1]])))
    predicted = mixture.predictor(state.scene)(state.code, actions)
    state = mixture.update_state(state, actions, predicted, mixture.encode(frames))
    assert mixture.select_experts(state.code).tolist() == [0, 1]

    candidates = torch.randn(2, 3, 4, 2, generator=torch.Generator().manual_seed(0)) / 2
    actual = mixture.rollout(state, candidates)[..., POSITION]
    for index, model in enumerate([expert, reversed_expert]):
        expected = model.rollout(model.encode(frames), candidates)[..., POSITION]
        torch.testing.assert_close(actual[index], expected[index], atol=0.1, rtol=0)


def test_mixture_does_not_count_as_patched():
    """Otherwise a GPU would never replay it as a graph."""
    model = load_checkpoint("bundled:keypoint").model
    assert not has_custom_code(combine_experts([model, model]))
