import numpy as np
import pytest
from PIL import Image

from engine.data.fit_preprocessor import fit_preprocessor
from engine.data.preprocessing import resize_frames
from engine.errors import InputError
from tests.engine.data.synthetic import (
    add_noise,
    compress_frames,
    record_pendulum,
    render_points,
    sample_actions,
    save_and_sample,
    simulate_point,
)

ACTIONS = sample_actions(0)
POSITIONS = simulate_point(ACTIONS)
FRAMES = render_points(POSITIONS)
AGENT_PIXEL = (20, 6)  # at 32 px
AGENT_POSITION = np.array([[[6.5, 20.5]]]) / 32
WALL_PIXEL = (25, 16)
DOOR_PIXEL = (16, 16)


def fit(directory, frames=FRAMES, actions=ACTIONS, mode="unmix", image_size=32):
    return fit_preprocessor(save_and_sample(directory, frames, actions), mode, image_size)


@pytest.mark.parametrize("shape", [(224, 224), (65, 48), (20, 32), (32, 32)])
@pytest.mark.parametrize("size", [32, 96])
def test_resize_matches_pillow(shape, size):
    frame = np.random.default_rng(0).random(shape, np.float32)
    expected = Image.fromarray(frame).resize((size, size), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(resize_frames(frame[None, ..., None], size, size)[0, 0], expected, atol=1e-5)


@pytest.mark.parametrize(
    "transform",
    [
        lambda frames: frames / 255,
        lambda frames: 1e6 - 4e3 * frames[..., ::-1],
        lambda frames: frames.astype(np.uint16) * 257,
        compress_frames,
        add_noise,
    ],
)
def test_unmixing_separates_agent_and_wall(tmp_path, transform):
    preprocessor = fit(tmp_path, transform(FRAMES))
    ((agent, wall),) = preprocessor.process_frames(transform(render_points(AGENT_POSITION))[0])
    actual = [agent[AGENT_PIXEL], wall[WALL_PIXEL], agent[WALL_PIXEL], wall[AGENT_PIXEL], wall[DOOR_PIXEL]]
    np.testing.assert_allclose(actual, [1, 1, 0, 0, 0], atol=0.2)

    agents = preprocessor.process_frames(transform(FRAMES[:20])[:, 0])[:, 0]
    agents[agents < 0.05] = 0
    centroids = (agents[:, None] * (np.indices((32, 32))[::-1] + 0.5)).sum((2, 3)) / agents.sum((1, 2))[:, None]
    assert np.median(np.linalg.norm(centroids - 32 * POSITIONS[:20, 0], axis=1)) < 0.25


@pytest.mark.parametrize("transform", [lambda frames: frames, add_noise, lambda frames: frames > 127])
def test_gray_walls_come_from_reference_frames(tmp_path, transform):
    def render_gray(positions):
        return transform(render_points(positions, color=(255,), wall=255, floor=0))[..., 0]

    preprocessor = fit(tmp_path, render_gray(POSITIONS))
    references = render_gray(np.array([[[0.1, 0.1], [0.8, 0.6]]]))
    ((agent, wall),) = preprocessor.process_frames(render_gray(AGENT_POSITION)[0], references)
    assert [agent[AGENT_PIXEL], wall[WALL_PIXEL]] == pytest.approx([1, 1], abs=0.1)
    assert max(agent[:, 12:].max(), wall[:, :12].max(), wall[DOOR_PIXEL]) < 0.06


def test_resize_mode_centers_and_scales(tmp_path):
    (image,) = fit(tmp_path, mode="resize", image_size=48).process_frames(FRAMES[0, :1])
    np.testing.assert_allclose(image, np.moveaxis(FRAMES[0, 0] - 240.0, -1, 0) / 210, atol=1e-5)


def test_native_mode_accepts_larger_frames(tmp_path):
    preprocessor = fit(tmp_path, FRAMES[:, :, :40], mode="native")
    assert preprocessor.output_shape == (3, 40, 48)
    np.testing.assert_allclose(preprocessor.process_frames(FRAMES[0]), np.moveaxis(FRAMES[0], -1, 1) / 255, rtol=1e-6)
    with pytest.raises(InputError, match=r"\[40, 48, 3\] or larger, not \[30, 48, 3\]"):
        preprocessor.process_frames(FRAMES[0, :, :30])


def test_result_is_independent_of_layout_and_batch(tmp_path):
    preprocessor = fit(tmp_path)
    expected = preprocessor.process_frames(FRAMES[0])
    np.testing.assert_array_equal(preprocessor.process_frames(np.moveaxis(FRAMES[0], -1, 1)), expected)
    np.testing.assert_array_equal(preprocessor.process_frames(FRAMES[0, 3:4]), expected[3:4])


def test_unsuitable_frames_are_named(tmp_path):
    preprocessor = fit(tmp_path)
    for frames, message in [
        (FRAMES[0, :, :40], r"shape \[48, 48, 3\], not \[40, 48, 3\]"),
        (FRAMES[0, :, :, :, 0], r"not \[48, 48\]"),
        (FRAMES[0] / 255, "values up to 240"),
        (FRAMES[0] * np.nan, "NaN"),
    ]:
        with pytest.raises(InputError, match=message):
            preprocessor.process_frames(frames)


@pytest.mark.parametrize(("offset", "scale"), [(0.5, 0.5), ([100, -3], [100, 2]), (0.3, 1)])
@pytest.mark.parametrize("momentum", [0, 0.7])
def test_neutral_action_is_found(tmp_path, offset, scale, momentum):
    actions = np.where(ACTIONS > 0, 0.6 * ACTIONS, ACTIONS)  # the neutral action is neither the mean nor the midpoint
    frames = render_points(simulate_point(actions, momentum=momentum))
    preprocessor = fit(tmp_path, frames, offset + actions * scale)
    np.testing.assert_allclose((preprocessor.to_env_actions([[0, 0]])[0] - offset) / scale, 0, atol=0.02)


def test_shifted_action_range_gives_the_same_model_actions(tmp_path):
    expected = fit(tmp_path).to_model_actions(ACTIONS[0])
    actual = fit(tmp_path, actions=(ACTIONS + 1) / 2).to_model_actions((ACTIONS[0] + 1) / 2)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_actions_stay_within_asymmetric_bounds(tmp_path):
    actions = (0.35 * ACTIONS - 0.05).astype(np.float32)
    preprocessor = fit(tmp_path, render_points(simulate_point(actions / 0.4)), actions)
    extremes = preprocessor.to_env_actions([[-9, -9], [9, 9]])
    np.testing.assert_array_equal(extremes, [actions.min((0, 1)), actions.max((0, 1))])
    unit_actions = np.vstack([np.eye(2), -np.eye(2), [[0, 0]]])
    np.testing.assert_allclose(
        preprocessor.to_model_actions(preprocessor.to_env_actions(unit_actions)), unit_actions, atol=1e-6
    )


@pytest.mark.parametrize("std", [0.7, 2])
def test_clipping_by_the_environment_is_detected(tmp_path, std):
    actions = ACTIONS + np.random.default_rng(0).normal(0, std, ACTIONS.shape)
    bounds = fit(tmp_path, render_points(simulate_point(actions)), actions).action_bounds
    np.testing.assert_allclose([bounds.low, bounds.high], [[-1, -1], [1, 1]], atol=0.11)


def test_unclipped_actions_keep_their_range(tmp_path):
    actions = 4 * sample_actions(0, correlation=0.5).astype(np.float32)
    bounds = fit(tmp_path, compress_frames(render_points(simulate_point(actions / 4, 0.1))), actions).action_bounds
    np.testing.assert_array_equal(bounds.high, actions.max((0, 1)))


def test_pendulum_actions_span_the_box(tmp_path):
    torques = 2 * sample_actions(0, 30, 30, size=1)
    preprocessor = fit(tmp_path, record_pendulum(torques), torques)
    np.testing.assert_allclose(preprocessor.to_env_actions([[-1], [0], [1]]), [[-2], [0], [2]], atol=0.03)
