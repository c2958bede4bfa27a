"""`SceneEncoder` as parts of a CPU kernel."""

from itertools import product

from engine.models.kernels.ir_builder import FLOAT, INT, LANES, VECTOR, Value
from engine.models.keypoint.kernels.elementwise import exp, saturate, sigmoid, silu, square
from engine.models.keypoint.kernels.frame_builder import FrameBuilder, Images, load_vector
from engine.models.keypoint.scene import HIDDEN_CHANNELS, KERNEL_RADIUS, PALETTE_SIZE

KERNEL_SIDE = 2 * KERNEL_RADIUS + 1
PARTIAL_SUM_COUNT = 4  # independent sums hide the latency of a multiply-add


class ClassifierBuilder:
    """Declares the weights that classify colors as the next arguments of `builder`."""

    def __init__(self, builder: FrameBuilder, channel_count: int) -> None:
        self.builder = builder
        self.channel_count = channel_count
        self.hidden_weight = builder.add_tensor_argument(FLOAT, HIDDEN_CHANNELS, channel_count)
        self.hidden_bias = builder.add_tensor_argument(FLOAT, HIDDEN_CHANNELS)
        self.output_weight = builder.add_tensor_argument(FLOAT, HIDDEN_CHANNELS)
        self.output_bias = builder.add_tensor_argument(FLOAT, 1)[0]
        self.mean = builder.add_tensor_argument(FLOAT, channel_count)
        self.std = builder.add_tensor_argument(FLOAT, 1)[0]
        palette = builder.add_tensor_argument(FLOAT, PALETTE_SIZE, channel_count)
        self.palette_tolerance = builder.add_tensor_argument(FLOAT, 1)[0]
        self.palette = builder.allocate(FLOAT, channel_count, PALETTE_SIZE)
        for index in builder.loop(PALETTE_SIZE):
            for channel in range(channel_count):
                self.palette[channel, index] = palette[index, channel]

    def emit_obstacles(self, frame: Images, obstacles: Images) -> None:
        """Fill the scratch image `obstacles` with the obstacle probabilities of the scratch `frame`."""
        builder = self.builder
        channels = range(self.channel_count)
        logits = builder.allocate(VECTOR, 1)
        for y, x in builder.loop_over_pixels(LANES):
            colors = [(frame.load_vector((channel, y, x)) - self.mean[channel]) / self.std for channel in channels]
            logits[0] = self.output_bias
            for unit in builder.loop(HIDDEN_CHANNELS):
                hidden = self.hidden_bias[unit]
                for channel in channels:
                    hidden = builder.fma(colors[channel], self.hidden_weight[unit, channel], hidden)
                logits[0] = builder.fma(silu(hidden), self.output_weight[unit], logits[0])
            obstacles.store_vector((0, y, x), builder.mask_to_frame(sigmoid(logits[0]), x))

    def emit_novel_fraction(self, frame: Images) -> Value:
        """The fraction of the 2×2 blocks of `frame` that are flat and far from each color of the palette."""
        builder = self.builder
        squared_tolerance = square(self.palette_tolerance)
        novel_count = builder.allocate(INT, 1)
        novel_count[0] = 0
        for y in builder.loop(builder.height - 1, 2):
            for x in builder.loop(builder.width - 1, 2):
                variance = builder.cast(0, FLOAT)
                squared_distances = [builder.cast(0, VECTOR)] * (PALETTE_SIZE // LANES)
                for channel in range(self.channel_count):
                    a, b, c, d = (frame[channel, y + dy, x + dx] for dy, dx in product(range(2), repeat=2))
                    mean = (a + b + c + d) * 0.25
                    variance += (square(a) + square(b) + square(c) + square(d)) * 0.25 - square(mean)
                    for block in range(len(squared_distances)):
                        colors = load_vector(self.palette.get_subarray(channel), block * LANES)
                        squared_distances[block] += square(colors - mean)
                is_novel = variance.compare("olt", squared_tolerance * 0.25)
                for distances in squared_distances:
                    is_far = builder.call("i1", "vector.reduce.and", distances.compare("ogt", squared_tolerance))
                    is_novel = builder.emit("i1", f"and {is_novel}, {is_far.name}")
                novel_count[0] += builder.emit(INT, f"zext {is_novel} to {INT}")
        return builder.cast(novel_count[0], FLOAT) / ((builder.height // 2) * (builder.width // 2))


class FreeSpaceBuilder:
    """Declares the footprint as the next argument of `builder`. The caller fills `obstacles` for each frame."""

    def __init__(self, builder: FrameBuilder) -> None:
        self.builder = builder
        self.footprint = builder.add_tensor_argument(FLOAT, 2, KERNEL_SIDE, KERNEL_SIDE)
        self.kernels = builder.allocate(FLOAT, 2, KERNEL_SIDE, KERNEL_SIDE)
        self.obstacles = builder.allocate_images(1)
        self.empty_free_space = builder.allocate_images(1)  # of a frame without obstacles, not clamped
        self.free_space = builder.allocate_images(1)

    def emit_setup(self) -> None:
        """Fill `kernels` and `empty_free_space`, which all frames share."""
        builder = self.builder
        weights = builder.allocate(FLOAT, 2, KERNEL_SIDE, KERNEL_SIDE)
        kernel_sum = builder.allocate(FLOAT, 1)
        for index in builder.loop(2):
            for y in builder.loop(KERNEL_SIDE):
                for x in builder.loop(KERNEL_SIDE):
                    weights[index, y, x] = exp(self.footprint[index, y, x])
            kernel_sum[0] = 0  # that of the last kernel remains: the one for the region outside the frame
            for y in builder.loop(KERNEL_SIDE):
                for x in builder.loop(KERNEL_SIDE):
                    reflections = product((y, KERNEL_SIDE - 1 - y), (x, KERNEL_SIDE - 1 - x))
                    a, b, c, d = (weights[index, i, j] + weights[index, j, i] for i, j in reflections)
                    self.kernels[index, y, x] = (a + b + c + d) * 0.125
                    kernel_sum[0] += self.kernels[index, y, x]
        inside = self.obstacles
        for y, x in builder.loop_over_pixels(LANES):
            inside.store_vector((0, y, x), builder.mask_to_frame(builder.cast(1, VECTOR), x))
        for y, x in builder.loop_over_pixels(LANES):
            self.empty_free_space.store_vector((0, y, x), self._emit_overlap(inside, 1, y, x) + (1 - kernel_sum[0]))

    def emit_scene(self, scenes: Images, frame_index: Value) -> None:
        """Write `obstacles` and their free-space map to row `frame_index` of `scenes` [n, 2, height, width]."""
        builder = self.builder
        for y, x in builder.loop_over_pixels(LANES):
            free_space = self.empty_free_space.load_vector((0, y, x)) - self._emit_overlap(self.obstacles, 0, y, x)
            self.free_space.store_vector((0, y, x), saturate(free_space, 0, 1))
        builder.copy_images(self.obstacles, scenes.get_image(frame_index * 2), 1)
        builder.copy_images(self.free_space, scenes.get_image(frame_index * 2 + 1), 1)

    def _emit_overlap(self, image: Images, kernel_index: int, y: Value, x: Value) -> Value:
        builder = self.builder
        sums = builder.allocate(VECTOR, PARTIAL_SUM_COUNT)
        for index in range(PARTIAL_SUM_COUNT):
            sums[index] = 0
        for dy in builder.loop(KERNEL_SIDE):
            row = image.get_row((0, y + dy - KERNEL_RADIUS, x - KERNEL_RADIUS))
            for dx in range(KERNEL_SIDE):
                index = dx % PARTIAL_SUM_COUNT
                sums[index] = builder.fma(load_vector(row, dx), self.kernels[kernel_index, dy, dx], sums[index])
        return sum((sums[index] for index in range(1, PARTIAL_SUM_COUNT)), sums[0])
