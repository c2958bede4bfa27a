"""Direct convolution of 16×16 feature maps inside a CPU kernel. One row of one channel is one vector.

A padded map is [planes, height + 2], with a row of zeros above and below; a plane holds `pack_size` channels. A 3×3
convolution takes its three rows from that padding. It takes its three columns by shifting the lanes of its latent
side, which has only two channels: the input of a latent-to-hidden layer, or the output of a hidden-to-latent one.
"""

from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

from engine.models.kernels.ir_builder import FLOAT, LANES, VECTOR, Array, IRBuilder, Value
from engine.models.kernels.jit import CpuTarget

MAP_SIDE = LANES
MAP_CHANNELS = 2  # of a latent map, and of a context map
MAP_SHAPE = (MAP_CHANNELS, MAP_SIDE, MAP_SIDE)
CHANNEL_BLOCK = 4  # output channels in a register tile

# Loads one weight, given (hidden channel, latent channel, kernel row, kernel column).
type WeightLoader = Callable[[Value, Value, Value, Value], Value]


class Tile(NamedTuple):
    """One row of a feature map, in several consecutive channels."""

    channels: list[Value]
    row: Value
    vectors: list[Value]


class ConvolutionBuilder:
    """Emits convolutions of maps with `height` rows into `builder`."""

    def __init__(self, builder: IRBuilder, target: CpuTarget, height: int = MAP_SIDE) -> None:
        self.builder = builder
        self.target = target
        self.height = height

    def allocate_padded_map(self, channel_count: int, packed: bool = True) -> Array:
        """Allocate a padded map, and zero its padding."""
        plane_count = channel_count // self.target.pack_size if packed else channel_count
        padded_map = self.builder.allocate(VECTOR, plane_count, self.height + 2)
        for plane in self.builder.loop(plane_count):
            padded_map[plane, 0] = padded_map[plane, self.height + 1] = 0
        return padded_map

    def store_tile(self, padded_map: Array, tile: Tile, relu: bool = False) -> None:
        """Pack `tile` into `padded_map`."""
        pack_size = self.target.pack_size
        first_plane = tile.channels[0] // pack_size
        for index in range(len(tile.vectors) // pack_size):
            words = self.target.pack(tile.vectors[index * pack_size : (index + 1) * pack_size])
            padded_map[first_plane + index, tile.row + 1] = self.target.relu(words) if relu else words

    def store_shifted(self, padded_map: Array, latent_map: Array, packed: bool = True) -> None:
        """Store `latent_map` [MAP_CHANNELS, MAP_SIDE] as 3 × MAP_CHANNELS channels: one copy per kernel column."""
        for row in self.builder.loop(MAP_SIDE):
            vectors = [latent_map[channel, row] for channel in range(MAP_CHANNELS)]
            if packed and self.target.pack_size == MAP_CHANNELS:
                vectors = [self.target.pack(vectors)]
            for plane, (offset, vector) in enumerate(product((-1, 0, 1), vectors)):
                padded_map[plane, row + 1] = vector.shift_lanes(offset)

    def loop_over_tiles(self, channel_count: int) -> Iterator[tuple[list[Value], Value]]:
        """Loop over the channels and the row of each tile of a map."""
        for row in self.builder.loop(self.height):
            for first_channel in self.builder.loop(channel_count, CHANNEL_BLOCK):
                yield [first_channel + offset for offset in range(CHANNEL_BLOCK)], row

    def pack_weights(
        self, output_count: int, tap_count: int, input_count: int, load: Callable[[Value, Value, Value], Value]
    ) -> Array:
        """Pack the weights `load(output channel, tap, input channel)` as [outputs, taps, input planes]."""
        builder = self.builder
        pack_size = self.target.pack_size
        packed = builder.allocate(FLOAT, output_count, tap_count, input_count // pack_size)
        for output in builder.loop(output_count):
            for tap in builder.loop(tap_count):
                for plane in builder.loop(input_count // pack_size):
                    vectors = [
                        builder.cast(load(output, tap, plane * pack_size + offset), VECTOR)
                        for offset in range(pack_size)
                    ]
                    packed[output, tap, plane] = self.target.pack(vectors).extract_lane(0)
        return packed

    def pack_latent_to_hidden(self, hidden_dim: int, load: WeightLoader) -> Array:
        """Pack 3×3 weights for `convolve` of a map that `store_shifted` wrote."""

        def load_shifted(hidden: Value, kernel_row: Value, shifted: Value) -> Value:
            return load(hidden, shifted % MAP_CHANNELS, kernel_row, shifted // MAP_CHANNELS)

        return self.pack_weights(hidden_dim, 3, 3 * MAP_CHANNELS, load_shifted)

    def pack_hidden_to_latent(self, hidden_dim: int, load: WeightLoader) -> Array:
        """Pack 3×3 weights for `convolve_to_latent`."""

        def load_shifted(shifted: Value, kernel_row: Value, hidden: Value) -> Value:
            return load(hidden, shifted % MAP_CHANNELS, kernel_row, shifted // MAP_CHANNELS)

        return self.pack_weights(3 * MAP_CHANNELS, 3, hidden_dim, load_shifted)

    def convolve(
        self, padded_map: Array, weights: Array, bias: Array | None = None, block_size: int = CHANNEL_BLOCK
    ) -> Iterator[Tile]:
        """Loop over the output tiles of a convolution with 1 or 3 rows. `bias` is [channels] or [rows, channels]."""
        builder = self.builder
        tile_rows = self.target.tile_rows
        output_count, tap_count, plane_count = weights.shape
        sums = builder.allocate(VECTOR, block_size, tile_rows)
        for first_row in builder.loop(self.height, tile_rows):
            rows = [first_row + offset for offset in range(tile_rows)]
            for first_channel in builder.loop(output_count, block_size):
                channels = [first_channel + offset for offset in range(block_size)]
                for i, j in product(range(block_size), range(tile_rows)):
                    sums[i, j] = bias[(rows[j], channels[i])[-len(bias.shape) :]] if bias else 0
                for tap in builder.loop(tap_count):
                    for plane in builder.loop(plane_count):
                        window = padded_map.get_subarray(plane, first_row + tap + _get_padding_offset(tap_count))
                        inputs = [window[j] for j in range(tile_rows)]
                        for i in range(block_size):
                            weight = builder.cast(weights[channels[i], tap, plane], VECTOR)
                            for j in range(tile_rows):
                                sums[i, j] = self.target.dot(sums[i, j], inputs[j], weight)
                for j, row in enumerate(rows):
                    yield Tile(channels, row, [sums[i, j] for i in range(block_size)])

    def convolve_to_latent(self, padded_map: Array, weights: Array) -> Iterator[tuple[int, Value, Value]]:
        """Loop over the channel, row and output vector of a 3×3 convolution down to MAP_CHANNELS channels."""
        for tile in self.convolve(padded_map, weights, block_size=3 * MAP_CHANNELS):
            for channel in range(MAP_CHANNELS):
                left, middle, right = tile.vectors[channel::MAP_CHANNELS]
                yield channel, tile.row, left.shift_lanes(-1) + middle + right.shift_lanes(1)

    def accumulate_correlation(self, sums: Array, hidden_map: Array, padded_map: Array) -> None:
        """Add to `sums` [hidden channels, taps, planes] the lane-wise correlation of two unpacked maps.

        Summed over its lanes, this is the gradient of a convolution with respect to its weights.
        """
        builder = self.builder
        hidden_dim, tap_count, plane_count = sums.shape
        if self.target.tile_rows == 1:
            channel_block = plane_block = 2
        else:
            channel_block = CHANNEL_BLOCK
            plane_block = 6 if tap_count == 3 else 4
        registers = builder.allocate(VECTOR, channel_block, plane_block)
        register_indices = list(product(range(channel_block), range(plane_block)))
        for channel in builder.loop(hidden_dim, channel_block):
            for tap in builder.loop(tap_count):
                for plane in builder.loop(plane_count, plane_block):
                    for i, j in register_indices:
                        registers[i, j] = sums[channel + i, tap, plane + j]
                    for row in builder.loop(MAP_SIDE):
                        hidden_rows = [hidden_map[channel + i, row] for i in range(channel_block)]
                        for j in range(plane_block):
                            padded_row = padded_map[plane + j, row + tap + _get_padding_offset(tap_count)]
                            for i in range(channel_block):
                                registers[i, j] = builder.fma(hidden_rows[i], padded_row, registers[i, j])
                    for i, j in register_indices:
                        sums[channel + i, tap, plane + j] = registers[i, j]


def _get_padding_offset(tap_count: int) -> int:
    """A 1×1 convolution skips the row of padding."""
    return 1 if tap_count == 1 else 0
