"""The keypoint model's kernels against its modules, and the changes to a module that must reach every path."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from engine.actions import get_unit_directions
from engine.card import Design
from engine.devices import untuned
from engine.models.base import View
from engine.models.checkpoint import load_checkpoint
from engine.models.dispatch import advance_state
from engine.models.kernels.jit import get_cpu_targets
from engine.models.keypoint import dispatch, guards
from engine.models.keypoint.model import NOVELTY, POSITION, KeypointModel
from engine.models.keypoint.sampling import get_pixel_positions
from engine.models.keypoint.scene import SceneEncoder
from engine.world.camera import render
from engine.world.maze import generate_maze
from engine.world.room import standard_room

pytestmark = pytest.mark.skipif(not get_cpu_targets(), reason="no kernel covers this CPU")
GUARDS = [guards.ENCODER, guards.INITIAL_STATE, guards.STEP, guards.ROLLOUT, guards.MOVES]
assert_close = partial(torch.testing.assert_close, atol=2e-4, rtol=1e-4)


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def model():
    return copy.deepcopy(load_checkpoint("bundled:keypoint").model)


def make_random_model(action_size, downsampling):
    torch.manual_seed(0)
    model = KeypointModel(Design(model="keypoint", planes=2, width=64, action_size=action_size))
    nn.init.normal_(model.dynamics.output_layer.weight, std=0.3)
    model.scene_encoder.footprint += 0.5 * torch.randn(1, 2, 11, 11) - 1
    for buffer in model.dynamics.motion.buffers():
        buffer.uniform_(0.2, 0.9)
    model.downsampling.fill_(downsampling)
    return model


def check_all_paths(model, frames):
    """Positions reach well beyond the map."""
    generator = torch.Generator().manual_seed(1)
    encoded = model.encode(frames)
    assert_close(dispatch.encode_observations(model, frames), encoded)
    downsampled = model.downsample(frames)
    assert_close(dispatch.detect_keypoints(model, downsampled), model.detector.detect(downsampled))
    count, _, _, width = encoded.scene.shape
    view = View(encoded.code + 3 * torch.randn(count, 7, generator=generator), encoded.scene.flip(0))
    actions = torch.randn(count, 5, 3, model.action_size, generator=generator)
    assert_close(dispatch.rollout_latents(model, view, actions), model.rollout(view, actions))
    for previous in view, View(view.code, encoded.scene):
        actual = advance_state(model, previous, previous.code, actions[:, 0, 0], frames)
        with untuned():
            assert_close(actual, advance_state(model, previous, previous.code, actions[:, 0, 0], frames))
    assert_close(dispatch.initialize_state(model, encoded, view), model.initialize_state(encoded, view))
    positions = width * torch.randn(count, 9, 2, generator=generator)
    arguments = (view.scene[:, 1:], positions, *torch.randn(2, 8, 2, generator=generator))
    assert_close(dispatch.correct_moves(model, *arguments), model.dynamics.correct_moves(*arguments))


def render_frames():
    positions = torch.tensor([[0.04, 0.04], [0.96, 0.96], [0.3, 0.62], [9, 9]])  # the last is out of view
    frames = render(generate_maze(1), positions)
    frames[2, 1, :8] = 2  # an unfamiliar color
    return frames


@pytest.mark.parametrize(
    ("shape", "action_size", "downsampling"), [((2, 2), 1, 1), ((16, 33), 2, 1), ((47, 15), 3, 1), ((37, 62), 2, 3)]
)
def test_kernels_match_random_modules(shape, action_size, downsampling):
    model = make_random_model(action_size, downsampling)
    assert all(guard.get_weights(model) for guard in GUARDS)
    check_all_paths(model, torch.rand(3, 2, *shape))


def test_encoder_reads_any_memory_layout():
    model = make_random_model(2, 3)
    frames = torch.rand(4, 41, 50, 2).permute(0, 3, 1, 2)
    for view in frames, frames[1::2, :, 3:, :-7], frames.mT, frames[:1].expand(3, -1, -1, -1):
        actual = dispatch.encode_observations(model, view)
        assert_close(actual, dispatch.encode_observations(model, view.contiguous()), atol=0, rtol=0)


def test_kernels_match_the_bundled_model(model):
    assert all(guard.get_weights(model) for guard in GUARDS)
    model.detector.min_peak_logit.copy_(model.detector.detect(render_frames())[1][[0, 3]].mean())
    assert dispatch.encode_observations(model, render_frames()).code[:, NOVELTY].tolist() == [0, 0, 1, 1]
    check_all_paths(model, render_frames()[:3])


def test_step_kernel_detects_a_moved_door(model):
    positions = torch.tensor([[0.2, 0.2]])
    previous = model.encode(render(standard_room(0.5), positions).expand(2, -1, -1, -1))
    frames = torch.cat([render(standard_room(door), positions + 0.02) for door in (0.5, 0.8)])
    assert dispatch.run_step_kernels(model, previous, torch.zeros(2, 2), frames).has_context_changed.tolist() == [0, 1]


def test_result_is_independent_of_the_batch_and_the_threads(model):
    frames = render_frames()
    alone = [dispatch.encode_observations(model, frame[None]) for frame in frames]
    thread_count = torch.get_num_threads()
    torch.set_num_threads(5)  # more threads than frames
    try:
        together = dispatch.encode_observations(model, frames)
    finally:
        torch.set_num_threads(thread_count)
    torch.testing.assert_close(tuple(together), tuple(map(torch.cat, zip(*alone, strict=True))), rtol=0, atol=0)


@pytest.mark.parametrize("position", [torch.nan, torch.inf, -1e30])
def test_rollout_stays_inside_the_map_for_any_position(model, position):
    view = model.encode(render_frames())
    view.code[0, POSITION] = position
    latents = dispatch.rollout_latents(model, view, torch.ones(4, 1, 2, 2))
    assert latents[1:].isfinite().all()
    assert latents[0, 0, -1, 0] == pytest.approx(position, nan_ok=True)


def double_output(module):
    module.register_forward_hook(lambda _module, _inputs, output: 2 * output)


MUTATIONS = {
    "weight data": lambda model, patch: model.dynamics.hidden_layer.weight.data.mul_(0.5),
    "patch grid": lambda model, patch: model.dynamics.unit_offsets.mul_(0.5),
    "new buffer": lambda model, patch: setattr(model.detector, "agent_radius", torch.tensor(0.4)),
    "dilation": lambda model, patch: setattr(model.detector.shape_layer, "dilation", [2, 2]),
    "layer hook": lambda model, patch: double_output(model.dynamics.patch_layer),
    "encoder hook": lambda model, patch: double_output(model.scene_encoder.hidden_layer),
    "instance method": lambda model, patch: setattr(model.dynamics.motion, "correct_velocity", torch.add),
    "class method": lambda model, patch: patch.setattr(SceneEncoder, "compute_free_space", lambda _, x: 1 - x),
    "change threshold": lambda model, patch: patch.setattr("engine.models.keypoint.model.MIN_CHANGED_PIXELS", 10**6),
    "error method": lambda model, patch: setattr(model, "compute_prediction_error", lambda latents, _: latents[:, 0]),
    "global": lambda model, patch: patch.setattr("engine.models.keypoint.predictor.silu", torch.tanh),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_every_path_follows_a_changed_module(model, monkeypatch, name):
    assert all(guard.get_weights(model) for guard in GUARDS)
    MUTATIONS[name](model, monkeypatch)
    check_all_paths(model, render_frames()[:3])


def test_gradients_flow_when_they_are_enabled(model):
    actions = torch.zeros(4, 1, 1, 2, requires_grad=True)
    view = model.encode(render_frames())
    with torch.enable_grad():
        dispatch.rollout_latents(model, view, actions)[2, 0, 0, 0].backward()
    assert actions.grad[2, 0, 0, 0] != 0


def test_repeated_patches_get_their_own_corrections(model):
    free_space = torch.ones(3, 1, 40, 40)
    free_space[:, :, :30, 20:22] = 0
    free_space[2] = torch.rand(40, 40, generator=torch.Generator().manual_seed(0))  # more patches than the cache holds
    positions = get_pixel_positions(40, 40).view(1, -1, 2).expand(3, -1, -1)
    arguments = (free_space, positions, torch.zeros(8, 2), 1.6 * get_unit_directions(8))
    assert_close(dispatch.correct_moves(model, *arguments), model.dynamics.correct_moves(*arguments))
