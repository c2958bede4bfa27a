"""The encoder and the state filter of `KeypointModel`, each as one CPU kernel. One job is one frame."""

import math
from functools import cache

import torch
from torch import Tensor

from engine.models.base import StateUpdate, View
from engine.models.kernels.ir_builder import FLOAT, INT, Array, Value
from engine.models.kernels.jit import CpuTarget
from engine.models.keypoint.kernels import predictor_cpu
from engine.models.keypoint.kernels.detector_cpu import DETECTOR_WEIGHT_COUNT, DetectorBuilder
from engine.models.keypoint.kernels.elementwise import hypot, round_to_float32, saturate, square
from engine.models.keypoint.kernels.frame_builder import FrameBuilder, FrameKernel, Images
from engine.models.keypoint.kernels.scene_cpu import ClassifierBuilder, FreeSpaceBuilder
from engine.models.keypoint.model import (
    LATENT_SIZE,
    MAX_NOVEL_FRACTION,
    MIN_CHANGE,
    MIN_CHANGED_PIXELS,
    NOVELTY,
    PIXEL_SIZE,
    VELOCITY,
)

CHANNEL_COUNTS = range(1, 17)  # loops over the channels are unrolled
ENCODER_WEIGHT_COUNT = 18
MERGE_WEIGHT_COUNT = 6


@cache
def compile_encoder_kernel(target: CpuTarget, channel_count: int) -> FrameKernel:
    """Write the latent and the scene of each observation."""
    builder = FrameBuilder()
    detector = DetectorBuilder(builder, channel_count)
    classifier = ClassifierBuilder(builder, channel_count)
    free_space = FreeSpaceBuilder(builder)
    pixels = builder.add_tensor_argument(FLOAT, 0)
    frame_stride, channel_stride, row_stride, pixel_stride = (builder.add_int_argument() for _ in range(4))
    observation_size = [builder.add_int_argument() for _ in range(2)]  # width, height
    downsampling = builder.add_int_argument()
    latents = builder.add_tensor_argument(FLOAT, 0, LATENT_SIZE)
    scenes = builder.add_images_argument()
    with builder.if_then(builder.has_workspace):
        free_space.emit_setup()
        for index in builder.parallel_loop():
            source = Images(Array(pixels.get_address(index * frame_stride), FLOAT, (0,)), channel_stride, row_stride)
            detector.emit_frame(source, observation_size, downsampling, pixel_stride)
            detector.emit_logits()
            *position, peak_logit = detector.emit_soft_argmax()
            one = builder.cast(1, FLOAT)
            is_undetected = peak_logit.compare("olt", detector.min_peak_logit)
            novel_fraction = classifier.emit_novel_fraction(detector.frame)
            has_novel_colors = novel_fraction.compare("ogt", round_to_float32(MAX_NOVEL_FRACTION))
            latents[index, NOVELTY] = has_novel_colors.select(one, is_undetected.select(one, 0))
            for axis in range(2):
                latents[index, axis] = position[axis]
                latents[index, VELOCITY.start + axis] = 0
                latents[index, PIXEL_SIZE.start + axis] = builder.cast(downsampling, FLOAT) / observation_size[axis]
            classifier.emit_obstacles(detector.frame, free_space.obstacles)
            free_space.emit_scene(scenes, index)
    return FrameKernel(builder, target)


@cache
def compile_detector_kernel(target: CpuTarget, channel_count: int) -> FrameKernel:
    """Write the keypoint and the peak logit of each downsampled frame."""
    builder = FrameBuilder()
    detector = DetectorBuilder(builder, channel_count)
    frames = builder.add_images_argument()
    positions = builder.add_tensor_argument(FLOAT, 0, 2)
    peak_logits = builder.add_tensor_argument(FLOAT, 0)
    with builder.if_then(builder.has_workspace):
        for index in builder.parallel_loop():
            detector.emit_frame(frames.get_image(index * channel_count), [builder.width, builder.height])
            detector.emit_logits()
            positions[index, 0], positions[index, 1], peak_logits[index] = detector.emit_soft_argmax()
    return FrameKernel(builder, target)


@cache
def compile_merge_kernel(target: CpuTarget) -> FrameKernel:
    """Replace the part of each encoded scene that the agent covers, in place, by that of another state.

    That is the goal at the start of an episode. Later it is the predicted latent with the previous scene, and the
    kernel also writes the velocity, the prediction error and whether the scene has changed.
    """
    builder = FrameBuilder()
    free_space = FreeSpaceBuilder(builder)
    agent_radius, momentum, velocity_gain, speed, error_scale = (
        builder.add_tensor_argument(FLOAT, 1)[0] for _ in range(MERGE_WEIGHT_COUNT - 1)
    )
    (latents, scenes), (other_latents, other_scenes) = (
        (builder.add_tensor_argument(FLOAT, 0, LATENT_SIZE), builder.add_images_argument()) for _ in range(2)
    )
    is_initial = builder.add_int_argument()
    prediction_errors = builder.add_tensor_argument(FLOAT, 0)
    has_changed = builder.add_tensor_argument("i8", 0)
    cover_radius = agent_radius * 1.5 + 1
    other_cover_radius = cover_radius * is_initial  # the goal frame shows the agent too
    with builder.if_then(builder.has_workspace):
        free_space.emit_setup()
        for index in builder.parallel_loop():
            encoded, other = latents.get_subarray(index), other_latents.get_subarray(index)
            for y, x in builder.loop_over_pixels():
                free_space.obstacles[0, y, x] = scenes[index * 2, y, x]
                with builder.if_then(_emit_is_near(encoded, x, y, cover_radius)):
                    is_hidden_in_both = _emit_is_near(other, x, y, other_cover_radius)
                    free_space.obstacles[0, y, x] = is_hidden_in_both.select(
                        scenes[index * 2, y, x], other_scenes[index * 2, y, x]
                    )
            free_space.emit_scene(scenes, index)
            with builder.if_then(is_initial.compare("eq", 0)):
                errors = [encoded[axis] - other[axis] for axis in range(2)]
                prediction_errors[index] = hypot(*errors) / speed + encoded[NOVELTY]
                velocity = _emit_velocity(other, errors, momentum, velocity_gain, speed, error_scale)
                encoded[VELOCITY.start], encoded[VELOCITY.start + 1] = velocity
                maps = (images.get_image(index * 2 + 1) for images in (scenes, other_scenes))
                has_changed[index] = builder.emit("i8", f"zext {_emit_has_changed(builder, *maps)} to i8")
    return FrameKernel(builder, target)


def _emit_is_near(position: Array, x: Value, y: Value, radius: Value) -> Value:
    return (square(position[1] - y) + square(position[0] - x)).compare("olt", square(radius))


def _emit_has_changed(builder: FrameBuilder, free_space: Images, previous_free_space: Images) -> Value:
    """`KeypointModel.detect_context_change`."""
    flip_count = builder.allocate(INT, 1)
    flip_count[0] = 0
    for y, x in builder.loop_over_pixels():
        change = builder.call(FLOAT, "fabs", free_space[0, y, x] - previous_free_space[0, y, x])
        flip_count[0] += builder.emit(INT, f"zext {change.compare('ogt', round_to_float32(MIN_CHANGE))} to {INT}")
    return flip_count[0].compare("sge", MIN_CHANGED_PIXELS)


def _emit_velocity(
    predicted: Array, errors: list[Value], momentum: Value, velocity_gain: Value, speed: Value, error_scale: Value
) -> list[Value]:
    """`FreeMotion.correct_velocity`, and the model's limit on its norm."""
    squared_error = square(errors[0]) + square(errors[1])
    gain = velocity_gain + (1 - velocity_gain) * squared_error / (squared_error + square(error_scale * 6))
    x, y = (predicted[VELOCITY.start + axis] + momentum * gain * errors[axis] for axis in range(2))
    excess = saturate(hypot(x, y) / (speed * 3), 1, 2.0**127)
    return [x / excess, y / excess]


def get_scene_shape(observations: Tensor, downsampling: int) -> tuple[int, ...]:
    """The shape of the scenes that `observations` [n, channels, height, width] give."""
    count, _, height, width = observations.shape
    return count, 2, math.ceil(height / downsampling), math.ceil(width / downsampling)


def encode(target: CpuTarget, observations: Tensor, downsampling: int, *weights: Tensor) -> View:
    """`KeypointModel.encode`."""
    count, channel_count, height, width = observations.shape
    scene_shape = get_scene_shape(observations, downsampling)
    view = View(observations.new_empty(count, LATENT_SIZE), observations.new_empty(scene_shape))
    kernel = compile_encoder_kernel(target, channel_count)
    pixels = observations.data_ptr(), *observations.stride()  # in any layout, since a copy would take longer
    kernel(scene_shape, *weights, *pixels, width, height, downsampling, *view)
    return view


def detect(target: CpuTarget, frames: Tensor, *encoder_weights: Tensor) -> tuple[Tensor, Tensor]:
    """`KeypointDetector.detect`."""
    outputs = frames.new_empty(len(frames), 2), frames.new_empty(len(frames))
    kernel = compile_detector_kernel(target, frames.shape[1])
    kernel(frames.shape, *encoder_weights[:DETECTOR_WEIGHT_COUNT], frames, *outputs)
    return outputs


def initialize_state(target: CpuTarget, encoded: View, goal: View, *weights: Tensor) -> View:
    """`KeypointModel.initialize_state`."""
    view = View(*(tensor.clone(memory_format=torch.contiguous_format) for tensor in encoded))
    compile_merge_kernel(target)(view.scene.shape, *weights, *view, *goal, 1, 0, 0)
    return view


def advance_state(
    target: CpuTarget, previous: View, actions: Tensor, observations: Tensor, downsampling: int, *weights: Tensor
) -> StateUpdate:
    """`engine.models.dispatch.advance_state`. `weights` are the encoder's, the merge kernel's and the predictor's."""
    view = encode(target, observations, downsampling, *weights[:ENCODER_WEIGHT_COUNT])
    predicted = predictor_cpu.rollout(target, previous, actions, *weights[ENCODER_WEIGHT_COUNT + MERGE_WEIGHT_COUNT :])
    scene_shape = view.scene.shape
    outputs = predicted.new_empty(scene_shape[0]), predicted.new_empty(scene_shape[0], dtype=torch.bool)
    merge_weights = weights[ENCODER_WEIGHT_COUNT:][:MERGE_WEIGHT_COUNT]
    compile_merge_kernel(target)(scene_shape, *merge_weights, *view, predicted, previous.scene, 0, *outputs)
    return StateUpdate(view, predicted, *outputs)
