"""`PatchPredictor` as parts of a CPU kernel. Each lane holds one hidden unit, so one trajectory fills the vectors."""

import math
from collections.abc import Sequence

from engine.models.kernels.ir_builder import FLOAT, INT, LANES, VECTOR, Array, IRBuilder, Value
from engine.models.keypoint.kernels.elementwise import clamp, round_to_float32, saturate, silu
from engine.models.keypoint.predictor import MIN_PATCH_RADIUS, PATCH_SIDE

HIDDEN_DIMS = range(LANES, 129, LANES)  # a layer's sums should stay in registers
STATE_SIZE = 4
MAX_COORDINATE = 2**22  # pixels; beyond any map, and exact in float32
PATCH_VECTORS = math.ceil(PATCH_SIDE**2 / LANES)

type Pair = Sequence[Value]  # x and y


class PredictorBuilder(IRBuilder):
    """Declares the predictor's weights, the free-space maps and their width and height as the leading arguments."""

    def __init__(self, hidden_dim: int) -> None:
        super().__init__()
        self.blocks = range(hidden_dim // LANES)
        self.patch_weight = self._transpose_weight(self.add_tensor_argument(FLOAT, 0), PATCH_SIDE**2)
        self.patch_bias = self.add_tensor_argument(VECTOR, len(self.blocks))
        self.motion_weight = self._transpose_weight(self.add_tensor_argument(FLOAT, 0), STATE_SIZE)
        self.hidden_weight_rows = self.add_tensor_argument(VECTOR, hidden_dim, len(self.blocks))
        self.hidden_weight = self._transpose_weight(self.hidden_weight_rows, hidden_dim)
        self.hidden_bias = self.add_tensor_argument(VECTOR, len(self.blocks))
        self.output_weight = self.add_tensor_argument(VECTOR, STATE_SIZE, len(self.blocks))
        self.output_bias = self.add_tensor_argument(FLOAT, STATE_SIZE)
        self.speed = self.add_tensor_argument(FLOAT, 1)[0]
        self.momentum = self.add_tensor_argument(FLOAT, 1)[0]
        self.action_to_move = self.add_tensor_argument(FLOAT, 0, 2)
        self.action_to_velocity = self.add_tensor_argument(FLOAT, 0, 2)
        self.drift = self.add_tensor_argument(FLOAT, 2)
        self.maps = self.add_tensor_argument(FLOAT, 0)
        self.map_size = [self.add_int_argument() for _ in range(2)]  # width, height
        self.patch_radius = saturate(self.speed * 1.25 + 0.5, MIN_PATCH_RADIUS, 2.0**127)
        self.patch = self.allocate(VECTOR, PATCH_VECTORS)
        self.patch.clear()

    def emit_patch(self, map_index: Value, position: Pair, derivative_axis: int | None = None) -> None:
        """Fill `patch` with the network's input at `position`, or with its derivative along `derivative_axis`.

        A patch is a grid, so its interpolation is separable.
        """
        blocked_value = 2 if derivative_axis is None else 0
        width, height = self.map_size
        free_space = Array(self.maps.get_address(map_index * height * width), FLOAT, (0,))
        columns, x_weights = self._emit_taps(position[0], width, derivative_axis == 0)
        rows, y_weights = self._emit_taps(position[1], height, derivative_axis == 1)
        patch = Array(self.patch.pointer, FLOAT, (0,))
        for j in self.loop(PATCH_SIDE):
            starts = [rows[j, tap] * width for tap in range(2)]
            for i in self.loop(PATCH_SIDE):
                upper, lower = (
                    free_space[start + columns[i, 0]] * x_weights[i, 0]
                    + free_space[start + columns[i, 1]] * x_weights[i, 1]
                    for start in starts
                )
                patch[i * PATCH_SIDE + j] = blocked_value - (upper * y_weights[j, 0] + lower * y_weights[j, 1]) * 2

    def emit_patch_features(self, features: Array) -> None:
        """Fill `features` with the embedding of `patch`."""
        patch = Array(self.patch.pointer, FLOAT, (0,))
        self.emit_linear(patch, self.patch_weight, self.patch_bias, features)

    def emit_action_effects(self, actions: Array, row: Value, action_size: Value) -> tuple[Pair, Pair]:
        """What `row` of `actions` [rows, action_size] adds to the move, with the drift, and to the next velocity."""
        effects = self.allocate(FLOAT, 2, 2)
        for axis in range(2):
            effects[0, axis] = effects[1, axis] = 0
        for component in self.loop(action_size):
            action = actions[row * action_size + component]
            for axis in range(2):
                effects[0, axis] += action * self.action_to_move[component, axis]
                effects[1, axis] += action * self.action_to_velocity[component, axis]
        return [effects[0, axis] + self.drift[axis] for axis in range(2)], [effects[1, axis] for axis in range(2)]

    def emit_next_state(self, state: Array, command: Pair, impulse: Pair, corrections: Sequence[Value]) -> None:
        """Advance `state` by one step, from the results of `emit_action_effects` and the four `corrections`."""
        for axis in range(2):
            move = state[2 + axis] + command[axis] + corrections[axis]
            state[axis] += move
            state[2 + axis] = self.momentum * (move + corrections[2 + axis]) + impulse[axis]

    def emit_motion_features(self, velocity: Pair, command: Pair, features: Array) -> Array:
        """Fill `features` with the embedding of a move. Returns the layer's four inputs."""
        motion = self.allocate(FLOAT, STATE_SIZE)
        for index, value in enumerate([velocity[0] + command[0], velocity[1] + command[1], *command]):
            motion[index] = value / self.speed * 2
        self.emit_linear(motion, self.motion_weight, None, features)
        return motion

    def emit_corrections(self, patch_features: Array, motion_features: Array, corrections: Array) -> None:
        """Fill `corrections` [moves, 2 or 4] as `PatchPredictor.compute_corrections` does, for `motion_features`.

        Each layer has its own loop over the moves, so that the processor overlaps their latencies.
        """
        move_count, output_count = corrections.shape
        activations, preactivations = (self.allocate(VECTOR, move_count, len(self.blocks)) for _ in range(2))
        for move in self.loop(move_count):
            for block in self.blocks:
                activations[move, block] = silu(patch_features[block] + motion_features[move, block])
        for move in self.loop(move_count):
            units = Array(activations.get_address(move), FLOAT, (0,))
            self.emit_linear(units, self.hidden_weight, self.hidden_bias, preactivations.get_subarray(move))
        for move in self.loop(move_count):
            vectors = [silu(preactivations[move, block]) for block in self.blocks]
            for output in range(output_count):
                corrections[move, output] = self.emit_output(vectors, output)

    def emit_output(self, activations: Sequence[Value], output: int) -> Value:
        """The correction of index `output`, from the last hidden layer's `activations`."""
        product = self.emit_dot(activations, self.output_weight.get_subarray(output))
        return (product + self.output_bias[output]) * self.speed

    def emit_dot(self, vectors: Sequence[Value], row: Array) -> Value:
        """The dot product of the hidden units `vectors` and `row`."""
        products = self.cast(0, VECTOR)
        for block in self.blocks:
            products = self.fma(vectors[block], row[block], products)
        return products.sum_lanes()

    def _transpose_weight(self, argument: Array, input_count: int) -> Array:
        """A linear layer's weight [hidden_dim, input_count] as vectors [input_count, blocks]."""
        output_count = len(self.blocks) * LANES
        weight = Array(argument.pointer, FLOAT, (output_count, input_count))
        transposed = self.allocate(FLOAT, input_count, output_count)
        for column in self.loop(input_count):
            for row in self.loop(output_count):
                transposed[column, row] = weight[row, column]
        return Array(transposed.pointer, VECTOR, (input_count, output_count // LANES))

    def emit_linear(self, inputs: Array, weight: Array, bias: Array | None, outputs: Array) -> None:
        """Fill the hidden units `outputs` from the floats `inputs` and `weight` [inputs, blocks]."""
        sums = self.allocate(VECTOR, len(self.blocks))
        for block in self.blocks:
            sums[block] = 0 if bias is None else bias[block]
        for index in self.loop(weight.shape[0]):
            broadcast = self.cast(inputs[index], VECTOR)
            for block in self.blocks:
                sums[block] = self.fma(broadcast, weight[index, block], sums[block])
        for block in self.blocks:
            outputs[block] = sums[block]

    def _emit_taps(self, center: Value, size: Value, is_derivative: bool) -> tuple[Array, Array]:
        """The pixel indices and weights [PATCH_SIDE, 2] along one axis. A pixel outside the map has weight 0."""
        indices = self.allocate(INT, PATCH_SIDE, 2)
        weights = self.allocate(FLOAT, PATCH_SIDE, 2)
        spacing = self.patch_radius * round_to_float32(2 / (PATCH_SIDE - 1))
        # Offsets from the center's pixel round alike everywhere, so that equal surroundings give equal patches.
        center = clamp(center, -MAX_COORDINATE, MAX_COORDINATE)
        center_floor = self.call(FLOAT, "floor", center)
        for index in self.loop(PATCH_SIDE):
            offset = clamp(center - center_floor + spacing * (index - PATCH_SIDE // 2), -MAX_COORDINATE, MAX_COORDINATE)
            floor = self.call(FLOAT, "floor", offset)
            fraction = offset - floor
            tap_weights = [self.cast(-1, FLOAT), self.cast(1, FLOAT)] if is_derivative else [1 - fraction, fraction]
            for tap, weight in enumerate(tap_weights):
                pixel = self.emit(INT, f"fptosi {center_floor + floor} to {INT}") + tap
                indices[index, tap] = clamp(pixel, 0, size - 1)
                weights[index, tap] = pixel.compare("ult", size).select(weight, 0)
        return indices, weights
