"""`KeypointDetector.forward` and its weights' gradients, as one CPU kernel. One job is one frame.

PyTorch's convolutions are slow for so few channels, above all the weight gradient of the dilated one.
"""

from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor

from engine.models.kernels.ir_builder import FLOAT, LANES, VECTOR, Array
from engine.models.kernels.jit import CpuTarget
from engine.models.keypoint.detector import HIDDEN_CHANNELS
from engine.models.keypoint.kernels.detector_cpu import CHANNEL_BLOCK, SHAPE_DILATION, DetectorBuilder
from engine.models.keypoint.kernels.frame_builder import FrameBuilder, FrameKernel, Images

PARAMETER_COUNT = 5  # the leading weights of the detector; the others are buffers
TAP_COUNT = 9


@cache
def compile_training_kernel(target: CpuTarget, channel_count: int) -> FrameKernel:
    """Write each frame's logits. With `is_backward`, read their gradients there, and write the frame's gradients."""
    builder = FrameBuilder()
    detector = DetectorBuilder(builder, channel_count)
    frames, logits = (builder.add_images_argument() for _ in range(2))
    is_backward = builder.add_int_argument()
    color_weight, color_bias, shape_weight, shape_bias, output_weight = (
        builder.add_tensor_argument(FLOAT, 0, HIDDEN_CHANNELS, size)
        for size in (channel_count * TAP_COUNT, 1, HIDDEN_CHANNELS * TAP_COUNT, 1, 1)
    )
    features, color_gradients = (builder.allocate_images(HIDDEN_CHANNELS) for _ in range(2))
    logit_gradients = builder.allocate_images(1)
    with builder.if_then(builder.has_workspace):
        for index in builder.parallel_loop():
            detector.emit_frame(frames.get_image(index * channel_count), [builder.width, builder.height])
            detector.emit_logits(features)
            with builder.if_then(is_backward.compare("eq", 0)):
                builder.copy_images(detector.logits, logits.get_image(index), 1)
            with builder.if_then(is_backward.compare("ne", 0)):
                builder.copy_images(logits.get_image(index), logit_gradients, 1)
                _emit_feature_gradients(detector, logit_gradients, features, output_weight.get_subarray(index))
                _emit_color_gradients(detector, features, color_gradients)
                for outputs, inputs, dilation, margin, weight, bias in (
                    (features, detector.colors, SHAPE_DILATION, 0, shape_weight, shape_bias),
                    (color_gradients, detector.standardized, 1, SHAPE_DILATION, color_weight, color_bias),
                ):
                    _emit_weight_gradients(builder, outputs, inputs, dilation, margin, weight.get_subarray(index))
                    _emit_bias_gradients(builder, outputs, margin, bias.get_subarray(index))
    return FrameKernel(builder, target)


def _emit_feature_gradients(detector: DetectorBuilder, gradients: Images, features: Images, weight: Array) -> None:
    """Write the output layer's gradient to `weight`, and replace `features` by their gradients before the ReLU."""
    builder = detector.builder
    total = builder.allocate(VECTOR, 1)
    for channel in builder.loop(HIDDEN_CHANNELS):
        total[0] = 0
        for y, x in builder.loop_over_pixels(LANES):
            gradient, feature = gradients.load_vector((0, y, x)), features.load_vector((channel, y, x))
            total[0] = builder.fma(gradient, feature, total[0])
            features.store_vector((channel, y, x), (gradient * detector.output_weight[channel]).where_positive(feature))
        weight[channel, 0] = total[0].sum_lanes()


def _emit_color_gradients(detector: DetectorBuilder, feature_gradients: Images, gradients: Images) -> None:
    """Fill `gradients` with those of the color layer's outputs: the transposed convolution, and the skip connection."""
    builder = detector.builder
    transposed = builder.allocate(FLOAT, HIDDEN_CHANNELS, HIDDEN_CHANNELS, 3, 3)
    zeros = builder.allocate(FLOAT, HIDDEN_CHANNELS)
    zeros.clear()
    for output in builder.loop(HIDDEN_CHANNELS):
        for channel in builder.loop(HIDDEN_CHANNELS):
            for dy, dx in product(range(3), repeat=2):
                transposed[channel, output, 2 - dy, 2 - dx] = detector.shape_weight[output, channel, dy, dx]
    for y, x in builder.loop_over_pixels(LANES, SHAPE_DILATION):
        for first in builder.loop(HIDDEN_CHANNELS, CHANNEL_BLOCK):
            sums = detector.emit_convolution(feature_gradients, transposed, zeros, (first, y, x), SHAPE_DILATION)
            for offset in range(CHANNEL_BLOCK):
                pixel = first + offset, y, x
                gradient = sums[offset] + feature_gradients.load_vector(pixel)
                gradients.store_vector(pixel, gradient.where_positive(detector.colors.load_vector(pixel)))


def _emit_weight_gradients(
    builder: FrameBuilder, gradients: Images, inputs: Images, dilation: int, margin: int, weight: Array
) -> None:
    """Fill `weight` [outputs, inputs × 9] for a 3×3 convolution whose output has `margin` and these `gradients`."""
    sums = builder.allocate(VECTOR, 3)
    for output in builder.loop(HIDDEN_CHANNELS):
        for row in builder.loop(weight.shape[1] // 3):
            sums[0] = sums[1] = sums[2] = 0
            shifted = replace(inputs, origin=inputs.get_row((row // 3, (row % 3 - 1) * dilation, 0)))
            for y, x in builder.loop_over_pixels(LANES, margin):
                gradient = gradients.load_vector((output, y, x))
                for dx in range(3):
                    sums[dx] = builder.fma(gradient, shifted.load_vector((0, y, x + (dx - 1) * dilation)), sums[dx])
            for dx in range(3):
                weight[output, row * 3 + dx] = sums[dx].sum_lanes()


def _emit_bias_gradients(builder: FrameBuilder, gradients: Images, margin: int, bias: Array) -> None:
    total = builder.allocate(VECTOR, 1)
    for output in builder.loop(HIDDEN_CHANNELS):
        total[0] = 0
        for y, x in builder.loop_over_pixels(LANES, margin):
            total[0] += gradients.load_vector((output, y, x))
        bias[output, 0] = total[0].sum_lanes()


class HeatmapLogits(torch.autograd.Function):
    """`KeypointDetector.forward`. Only the parameters get gradients, and the backward pass repeats the forward one."""

    @staticmethod
    def forward(context: Any, target: CpuTarget, frames: Tensor, *weights: Tensor) -> Tensor:
        context.kernel = compile_training_kernel(target, frames.shape[1])
        context.save_for_backward(frames, *weights)
        logits = frames.new_empty(len(frames), *frames.shape[2:])
        context.kernel(frames.shape, *weights, frames, logits, 0, *[0] * PARAMETER_COUNT)
        return logits

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, logit_gradients: Tensor) -> tuple[Tensor | None, ...]:
        frames, *weights = context.saved_tensors
        gradients = [weight.new_empty(len(frames), *weight.shape) for weight in weights[:PARAMETER_COUNT]]
        context.kernel(frames.shape, *weights, frames, logit_gradients, 1, *gradients)
        return None, None, *(gradient.sum(0) for gradient in gradients), *[None] * len(weights[PARAMETER_COUNT:])
