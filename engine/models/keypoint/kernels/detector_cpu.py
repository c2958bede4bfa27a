"""`KeypointDetector` as a part of a CPU kernel."""

from collections.abc import Sequence

from engine.models.kernels.ir_builder import FLOAT, INT, LANES, VECTOR, Array, Operand, Value
from engine.models.keypoint.detector import HIDDEN_CHANNELS, WINDOW_RADIUS
from engine.models.keypoint.kernels.elementwise import clamp, exp, hypot
from engine.models.keypoint.kernels.frame_builder import FrameBuilder, Images, load_vector

DETECTOR_WEIGHT_COUNT = 9
RECEPTIVE_RADIUS = 3  # pixels
SHAPE_DILATION = 2
CHANNEL_BLOCK = 4  # output channels whose sums fit in AVX2's registers


class DetectorBuilder:
    """Declares the detector's weights as the next arguments of `builder`."""

    def __init__(self, builder: FrameBuilder, channel_count: int) -> None:
        self.builder = builder
        self.channel_count = channel_count
        self.color_weight = builder.add_tensor_argument(FLOAT, HIDDEN_CHANNELS, channel_count, 3, 3)
        self.color_bias = builder.add_tensor_argument(FLOAT, HIDDEN_CHANNELS)
        self.shape_weight = builder.add_tensor_argument(FLOAT, HIDDEN_CHANNELS, HIDDEN_CHANNELS, 3, 3)
        self.shape_bias = builder.add_tensor_argument(FLOAT, HIDDEN_CHANNELS)
        self.output_weight = builder.add_tensor_argument(FLOAT, HIDDEN_CHANNELS)
        self.mean = builder.add_tensor_argument(FLOAT, channel_count)
        self.std = builder.add_tensor_argument(FLOAT, 1)[0]
        self.agent_radius = builder.add_tensor_argument(FLOAT, 1)[0]
        self.min_peak_logit = builder.add_tensor_argument(FLOAT, 1)[0]
        self.frame = builder.allocate_images(channel_count)
        self.standardized = builder.allocate_images(channel_count)
        self.colors = builder.allocate_images(HIDDEN_CHANNELS)
        self.logits = builder.allocate_images(1)

    def emit_frame(
        self, source: Images, size: Sequence[Value], downsampling: Operand = 1, pixel_stride: Operand = 1
    ) -> None:
        """Fill `frame` with the means of blocks of `source`, of `size` (width, height), and replicate its border.

        `pixel_stride` is the distance in memory between two columns of `source`.
        """
        builder = self.builder
        channels = range(self.channel_count)
        factor = builder.cast(downsampling, INT)
        totals = builder.allocate(FLOAT, self.channel_count)
        for y, x in builder.loop_over_pixels(margin=RECEPTIVE_RADIUS):
            left, top = clamp(x, 0, builder.width - 1) * factor, clamp(y, 0, builder.height - 1) * factor
            for channel in channels:
                self.frame[channel, y, x] = source[channel, top, left * pixel_stride]
                totals[channel] = 0
            with builder.if_then(factor.compare("ne", 1)):
                right, bottom = clamp(left + factor, 0, size[0]), clamp(top + factor, 0, size[1])
                for source_y in builder.loop(bottom, start=top):
                    rows = [source.get_row((channel, source_y, 0)) for channel in channels]
                    for source_x in builder.loop(right, start=left):
                        for channel in channels:
                            totals[channel] += rows[channel][source_x * pixel_stride]
                for channel in channels:
                    self.frame[channel, y, x] = totals[channel] / ((right - left) * (bottom - top))

    def emit_logits(self, saved_features: Images | None = None) -> None:
        """Fill `logits` from `frame`, and `saved_features` with the output layer's inputs."""
        builder = self.builder
        for channel in builder.loop(self.channel_count):
            for y, x in builder.loop_over_pixels(LANES, RECEPTIVE_RADIUS):
                centered = self.frame.load_vector((channel, y, x)) - self.mean[channel]
                self.standardized.store_vector((channel, y, x), centered / self.std)
        for y, x in builder.loop_over_pixels(LANES, SHAPE_DILATION):
            for first in builder.loop(HIDDEN_CHANNELS, CHANNEL_BLOCK):
                sums = self.emit_convolution(self.standardized, self.color_weight, self.color_bias, (first, y, x), 1)
                for index in range(CHANNEL_BLOCK):
                    self.colors.store_vector((first + index, y, x), sums[index].relu())
        logits = builder.allocate(VECTOR, 1)
        for y, x in builder.loop_over_pixels(LANES):
            logits[0] = 0
            for first in builder.loop(HIDDEN_CHANNELS, CHANNEL_BLOCK):
                sums = self.emit_convolution(
                    self.colors, self.shape_weight, self.shape_bias, (first, y, x), SHAPE_DILATION
                )
                for index in range(CHANNEL_BLOCK):
                    features = (sums[index] + self.colors.load_vector((first + index, y, x))).relu()
                    if saved_features:
                        saved_features.store_vector((first + index, y, x), features)
                    logits[0] = builder.fma(features, self.output_weight[first + index], logits[0])
            self.logits.store_vector((0, y, x), logits[0])

    def emit_soft_argmax(self) -> tuple[Value, Value, Value]:
        """The keypoint's x and y, and the peak of `logits`. A row of the window is one vector."""
        builder = self.builder
        peak_logit, peak_x, peak_y = self._emit_argmax()
        left = peak_x - WINDOW_RADIUS
        columns = builder.get_columns(left)
        x_offsets = columns - builder.cast(peak_x, FLOAT)
        last_column = builder.cast(clamp(peak_x + WINDOW_RADIUS, 0, builder.width - 1), FLOAT)
        is_in_window = clamp(columns, 0, last_column).compare("oeq", columns)
        sums = builder.allocate(VECTOR, 2)  # of the weights, and of the weighted y offsets
        sums[0] = sums[1] = 0
        top, bottom = (clamp(peak_y + offset, 0, builder.height - 1) for offset in (-WINDOW_RADIUS, WINDOW_RADIUS))
        for y in builder.loop(bottom + 1, start=top):
            y_offset = builder.cast(y - peak_y, FLOAT)
            distances = hypot(x_offsets, y_offset)
            weights = is_in_window.select(exp(self.logits.load_vector((0, y, left)) - peak_logit), 0)
            weights = distances.compare("ole", self.agent_radius * 2 + 1).select(weights, 0)
            sums[0] += weights
            sums[1] += weights * y_offset
        total = sums[0].sum_lanes()
        return (sums[0] * x_offsets).sum_lanes() / total + peak_x, sums[1].sum_lanes() / total + peak_y, peak_logit

    def _emit_argmax(self) -> tuple[Value, Value, Value]:
        builder = self.builder
        peak_logit = builder.allocate(FLOAT, 1)
        peak = builder.allocate(INT, 2)
        peak_logit[0] = self.logits[0, 0, 0]
        peak[0] = peak[1] = 0
        for y, x in builder.loop_over_pixels():
            logit = self.logits[0, y, x]
            with builder.if_then(logit.compare("ogt", peak_logit[0])):
                peak_logit[0] = logit
                peak[0], peak[1] = x, y
        return peak_logit[0], peak[0], peak[1]

    def emit_convolution(
        self, inputs: Images, weight: Array, bias: Array, index: tuple[Value, Value, Value], dilation: int
    ) -> Array:
        """The `CHANNEL_BLOCK` output vectors of a 3×3 convolution, from the channel, row and column `index` on."""
        builder = self.builder
        first, y, x = index
        sums = builder.allocate(VECTOR, CHANNEL_BLOCK)
        for output in range(CHANNEL_BLOCK):
            sums[output] = bias[first + output]
        for channel in builder.loop(weight.shape[1]):
            for dy in builder.loop(3):
                row = inputs.get_row((channel, y + (dy - 1) * dilation, x))
                for dx in range(3):
                    pixels = load_vector(row, (dx - 1) * dilation)
                    for output in range(CHANNEL_BLOCK):
                        sums[output] = builder.fma(pixels, weight[first + output, channel, dy, dx], sums[output])
        return sums
