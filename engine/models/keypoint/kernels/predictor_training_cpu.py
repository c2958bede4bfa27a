"""`PatchPredictor.compute_loss` with its gradients, as one CPU kernel. One job is one sequence.

In PyTorch, a step of the predictor is about a hundred small operations, whose overhead is nearly all of its time.
The kernel records each layer's inputs and the gradients of its outputs, and matrix products sum those over the batch.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from engine.models.kernels.ir_builder import FLOAT, INT, VECTOR, Array, Value
from engine.models.kernels.jit import CpuTarget, Kernel
from engine.models.keypoint.kernels.elementwise import clamp, round_to_float32, saturate, sigmoid
from engine.models.keypoint.kernels.predictor_builder import STATE_SIZE, Pair, PredictorBuilder
from engine.models.keypoint.predictor import HUBER_DELTA, PATCH_SIDE, compute_huber_loss

PATCH_SIZE = PATCH_SIDE**2
INPUT_SIZE = PATCH_SIZE + STATE_SIZE  # of the first layer: the patch, and then the motion
SEQUENCES_PER_CHUNK = 8


class _TrainingBuilder(PredictorBuilder):
    """A row of each record is one step of one sequence. Layer 0 is the first hidden layer, and layer 1 the second."""

    def __init__(self, hidden_dim: int) -> None:
        super().__init__(hidden_dim)
        self.initial_states = self.add_tensor_argument(FLOAT, 0, STATE_SIZE)
        self.actions = self.add_tensor_argument(FLOAT, 0)
        self.targets = self.add_tensor_argument(FLOAT, 0, 2)
        self.transforms = self.add_tensor_argument(FLOAT, 0, 2, 2)
        self.positions, self.errors = (self.add_tensor_argument(FLOAT, 0, 2) for _ in range(2))
        self.inputs = self.add_tensor_argument(FLOAT, 0, INPUT_SIZE)
        self.activations, self.gradients = (self.add_tensor_argument(VECTOR, 0, 2, len(self.blocks)) for _ in range(2))
        self.output_gradients = self.add_tensor_argument(FLOAT, 0, STATE_SIZE)
        self.horizon, self.action_size = (self.add_int_argument() for _ in range(2))
        self.patch_order = self.allocate(INT, PATCH_SIZE)
        self.features, self.motion_features = (self.allocate(VECTOR, len(self.blocks)) for _ in range(2))

    def emit_patch_order(self, transform: Array) -> None:
        """A dihedral `transform` permutes the patch. Fill `patch_order` with each element's new index."""
        radius = PATCH_SIDE // 2
        for index in self.loop(PATCH_SIZE):
            offset = [self.cast(value - radius, FLOAT) for value in (index // PATCH_SIDE, index % PATCH_SIDE)]
            x, y = _apply_transform(offset, transform)
            new_index = clamp((x + radius) * PATCH_SIDE + (y + radius), 0, PATCH_SIZE - 1)
            self.patch_order[index] = self.emit(INT, f"fptosi {new_index} to {INT}")

    def emit_forward_step(self, sequence: Value, row: Value, state: Array) -> None:
        """Advance `state`. This leaves the activation functions' derivatives in `gradients`."""
        transform = self.transforms.get_subarray(sequence)
        inputs = self.inputs.get_subarray(row)
        self.positions[row, 0], self.positions[row, 1] = state[0], state[1]
        self._emit_transformed_patch(sequence, row, inputs)
        self.emit_linear(inputs, self.patch_weight, self.patch_bias, self.features)
        command, impulse = self.emit_action_effects(self.actions, row, self.action_size)
        velocity = _apply_transform([state[2], state[3]], transform)
        motion = self.emit_motion_features(velocity, _apply_transform(command, transform), self.motion_features)
        for index in range(STATE_SIZE):
            inputs[PATCH_SIZE + index] = motion[index]
        self._emit_activations(row, 0, [self.features[block] + self.motion_features[block] for block in self.blocks])
        self.emit_linear(_as_floats(self.activations, row, 0), self.hidden_weight, self.hidden_bias, self.features)
        activations = self._emit_activations(row, 1, [self.features[block] for block in self.blocks])
        outputs = [self.emit_output(activations, output) for output in range(STATE_SIZE)]
        corrections = [*_undo_transform(outputs[:2], transform), *_undo_transform(outputs[2:], transform)]
        self.emit_next_state(state, command, impulse, corrections)
        for axis in range(2):
            self.errors[row, axis] = (state[axis] - self.targets[row, axis]) / self.speed

    def emit_backward_step(self, sequence: Value, row: Value, state_gradient: Array) -> None:
        """Carry `state_gradient`, that of the summed loss, from after the step `row` to before it."""
        transform = self.transforms.get_subarray(sequence)
        for axis in range(2):
            state_gradient[axis] += saturate(self.errors[row, axis] / round_to_float32(HUBER_DELTA), -1, 1) / self.speed
        velocity_gradient = [self.momentum * state_gradient[2 + axis] for axis in range(2)]
        move_gradient = [state_gradient[axis] + velocity_gradient[axis] for axis in range(2)]
        corrections = [*_apply_transform(move_gradient, transform), *_apply_transform(velocity_gradient, transform)]
        for output, gradient in enumerate(corrections):
            self.output_gradients[row, output] = gradient * self.speed
        self._emit_layer_gradients(row, 1, self.output_gradients.get_subarray(row), self.output_weight)
        gradients = self._emit_layer_gradients(row, 0, _as_floats(self.gradients, row, 1), self.hidden_weight_rows)
        with self.if_then((row % self.horizon).compare("ne", 0)):  # the first state is given
            motion_gradient = [self.emit_dot(gradients, self.motion_weight.get_subarray(axis)) for axis in range(2)]
            slopes = self.allocate(FLOAT, PATCH_SIZE)
            for axis, gradient in enumerate(_undo_transform(motion_gradient, transform)):
                state_gradient[2 + axis] = move_gradient[axis] + gradient / self.speed * 2
                self._emit_transformed_patch(sequence, row, slopes, derivative_axis=axis)
                self.emit_linear(slopes, self.patch_weight, None, self.features)
                state_gradient[axis] += self.emit_dot(gradients, self.features)

    def _emit_transformed_patch(
        self, sequence: Value, row: Value, outputs: Array, derivative_axis: int | None = None
    ) -> None:
        self.emit_patch(sequence, [self.positions[row, 0], self.positions[row, 1]], derivative_axis)
        for index in self.loop(PATCH_SIZE):
            outputs[self.patch_order[index]] = _as_floats(self.patch, 0)[index]

    def _emit_activations(self, row: Value, layer: int, preactivations: Sequence[Value]) -> list[Value]:
        activations = []
        for block, value in enumerate(preactivations):
            gate = sigmoid(value)
            activations.append(value * gate)
            self.activations[row, layer, block] = activations[-1]
            self.gradients[row, layer, block] = gate + activations[-1] * (1 - gate)
        return activations

    def _emit_layer_gradients(self, row: Value, layer: int, next_gradients: Array, next_weight: Array) -> list[Value]:
        self.emit_linear(next_gradients, next_weight, None, self.features)
        for block in self.blocks:
            self.gradients[row, layer, block] *= self.features[block]
        return [self.gradients[row, layer, block] for block in self.blocks]


def _as_floats(vectors: Array, *index: Value | int) -> Array:
    return Array(vectors.get_address(index), FLOAT, (0,))


def _apply_transform(vector: Pair, transform: Array) -> Pair:
    return [vector[0] * transform[0, axis] + vector[1] * transform[1, axis] for axis in range(2)]


def _undo_transform(vector: Pair, transform: Array) -> Pair:
    return [vector[0] * transform[axis, 0] + vector[1] * transform[axis, 1] for axis in range(2)]


@cache
def compile_training_kernel(target: CpuTarget, hidden_dim: int) -> Kernel:
    """Roll each sequence out, and propagate the gradient of its loss back through time."""
    builder = _TrainingBuilder(hidden_dim)
    state, state_gradient = (builder.allocate(FLOAT, STATE_SIZE) for _ in range(2))
    for sequence in builder.parallel_loop():
        builder.emit_patch_order(builder.transforms.get_subarray(sequence))
        for element in range(STATE_SIZE):
            state[element] = builder.initial_states[sequence, element]
            state_gradient[element] = 0
        for step in builder.loop(builder.horizon):
            builder.emit_forward_step(sequence, sequence * builder.horizon + step, state)
        for step in builder.loop(builder.horizon):
            builder.emit_backward_step(sequence, (sequence + 1) * builder.horizon - 1 - step, state_gradient)
    return Kernel(builder, target)


class PredictionLoss(torch.autograd.Function):
    """`PatchPredictor.compute_loss` of `batch`, whose transforms are dihedral. Only the layers get gradients."""

    @staticmethod
    def forward(context: Any, target: CpuTarget, batch: Sequence[Tensor], *weights: Tensor) -> Tensor:
        maps, _, actions, *_ = batch
        count, horizon, action_size = actions.shape
        hidden_dim = len(weights[0])
        sizes = 2, 2, INPUT_SIZE, 2 * hidden_dim, 2 * hidden_dim, STATE_SIZE
        records = [maps.new_empty(count * horizon, size) for size in sizes]
        arguments: tuple[Tensor | int, ...] = (maps, *maps.shape[:1:-1], *batch[1:], *records, horizon, action_size)
        kernel = compile_training_kernel(target, hidden_dim)
        kernel(*weights, *arguments, job_count=count, chunk_size=SEQUENCES_PER_CHUNK)
        context.save_for_backward(*records[2:])
        return compute_huber_loss(records[1])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, loss_gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, activations, gradients, output_gradients = context.saved_tensors
        scale = loss_gradient / (2 * len(inputs))  # the loss is a mean over the steps and the axes
        gradients, output_gradients = gradients * scale, output_gradients * scale
        first_activations, second_activations = activations.chunk(2, 1)
        first_gradients, second_gradients = gradients.chunk(2, 1)
        patch_weight, motion_weight = (first_gradients.T @ inputs).split(PATCH_SIZE, 1)
        patch_bias, hidden_bias = gradients.sum(0).chunk(2)
        results = [None, None, patch_weight, patch_bias, motion_weight]
        results += [second_gradients.T @ first_activations, hidden_bias]
        results += [output_gradients.T @ second_activations, output_gradients.sum(0)]
        return *results, *[None] * (len(context.needs_input_grad) - len(results))
