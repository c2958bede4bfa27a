"""The edges between the pixels of a keypoint model's maps, and what each costs.

Every pixel has an edge to each of 16 neighbors, which keeps the error of a straight line under 3%. An edge is closed
where the map has no free space, and slow near obstacles and where the predictor expects a move to fall short.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize, pad

from engine.devices import OPTIMIZATIONS_ENABLED
from engine.models.kernels.ir_builder import FLOAT, LANES
from engine.models.kernels.jit import CpuTarget, get_cpu_targets
from engine.models.keypoint.dispatch import are_kernel_inputs, correct_moves
from engine.models.keypoint.kernels.elementwise import round_to_float32, saturate
from engine.models.keypoint.kernels.frame_builder import FrameBuilder, FrameKernel
from engine.models.keypoint.mixture import get_experts
from engine.models.keypoint.model import KeypointModel
from engine.models.keypoint.scene import FREE_THRESHOLD

CLEARANCE_WEIGHT = 1.5  # the added slowness of a pixel, for the fraction of its neighbors that are blocked
MAX_SLOWNESS = 2.5  # of an edge that the predictor expects to be obstructed
BLOCKED_SLOWNESS = 3.0  # of the edges that lead out of an obstacle
FADE_RADIUS = 4  # pixels; a goal may lie beside a wall, so the extra slowness fades out around it
MIN_CLEAR_SPACE = 0.75  # of the free-space map; a patch with no lower value is open space, and is not probed

# (x, y) offsets. The knight's move at an odd index lies between the unit moves on either side of it.
EDGE_OFFSETS = (
    *((1, 0), (2, 1), (1, 1), (1, 2), (0, 1), (-1, 2), (-1, 1), (-2, 1)),
    *((-1, 0), (-2, -1), (-1, -1), (-1, -2), (0, -1), (1, -2), (1, -1), (2, -1)),
)
EDGE_REACH = 2  # pixels
DIRECTION_COUNT = len(EDGE_OFFSETS) // 2  # those of the unit moves
# The two neighbors that a slanted edge passes between, which must be free too; for any other edge, its end.
EDGE_SIDES = tuple(
    tuple((index + sign * (0, 1, 2, 1)[index % 4]) % len(EDGE_OFFSETS) for sign in (-1, 1))
    for index in range(len(EDGE_OFFSETS))
)


class _EdgeTable(NamedTuple):
    """The edges as tensors on a device."""

    window_rows: Tensor  # [16]: each neighbor's row in the window around a pixel
    window_columns: Tensor  # [16]
    sides: Tensor  # [2, 16]
    lengths: Tensor  # [16, 1, 1]


class EdgeProber:
    """Tries a typical move in 8 directions from every pixel near an obstacle, with the predictor of `model`."""

    def __init__(self, model: KeypointModel) -> None:
        self.model = get_experts(model)[-1]  # a mixture plans with the dynamics of its newest expert
        motion = model.dynamics.motion
        self.acceleration = motion.get_acceleration()
        directions = normalize(motion.speed.new_tensor(EDGE_OFFSETS[::2]), dim=1)
        self.commands = directions * min(self.acceleration, float(motion.speed))
        self.velocities = (directions * motion.speed - self.commands) * motion.momentum
        move_lengths = (self.velocities + self.commands).norm(dim=1).clamp(min=1e-6)
        self.projections = directions / move_lengths[:, None]  # from corrections to fractions of moves
        self.patch_radius = int(model.dynamics.get_patch_radius().ceil())

    def compute_slowness(self, free_space: Tensor) -> Tensor:
        """The time per unit length [n, 8, height, width] in `free_space` [n, height, width]; 1 in open space."""
        count, height, width = free_space.shape
        padded = pad(free_space, (self.patch_radius,) * 4)
        patch_minima = padded.unfold(1, height, 1).mT.amin(1).unfold(2, width, 1).amin(2)
        is_probed = (free_space > FREE_THRESHOLD) & (patch_minima < MIN_CLEAR_SPACE)
        map_indices, rows, columns = is_probed.nonzero(as_tuple=True)
        progress = self._predict_progress(free_space, map_indices, torch.stack([columns, rows], 1).float())
        slowness = free_space.new_ones(count, DIRECTION_COUNT, height, width)
        slowness[map_indices, :, rows, columns] = (progress + 0.15).clamp(1 / MAX_SLOWNESS, 1).reciprocal()
        return slowness

    def _predict_progress(self, free_space: Tensor, map_indices: Tensor, positions: Tensor) -> Tensor:
        """The fraction [m, 8] of each move that is made from `positions` [m, 2] in the sorted `map_indices` [m]."""
        if len(free_space) == 1:
            return self._predict_map_progress(free_space, positions[None])[0]
        counts = map_indices.bincount(minlength=len(free_space))
        max_count = int(counts.max())
        # Each map's positions are padded to the largest count.
        slots = (torch.arange(max_count, device=counts.device) < counts[:, None]).flatten().nonzero()[:, 0]
        padded = positions.new_zeros(len(counts) * max_count, 2).index_copy_(0, slots, positions)
        progress = self._predict_map_progress(free_space, padded.view(len(counts), max_count, 2))
        return progress.flatten(0, 1).index_select(0, slots)

    def _predict_map_progress(self, free_space: Tensor, positions: Tensor) -> Tensor:
        """`_predict_progress` [n, m, 8] for the same number of `positions` [n, m, 2] in each map."""
        corrections = correct_moves(self.model, free_space[:, None], positions, self.velocities, self.commands)
        x, y = (corrections * self.projections).unbind(-1)
        return 1 + (x + y)


def compute_edge_costs(free_space: Tensor, slowness: Tensor, goal_distances: Tensor) -> Tensor:
    """The cost [n, 16, height, width] of each edge, infinite where it is closed. An edge may leave the map.

    `slowness` is [n, 8, height, width], and the others are [n, height, width]. No edge enters an obstacle, but unit
    edges lead out of one, so that a position that is just inside has a time too.
    """
    count, height, width = free_space.shape
    if (
        OPTIMIZATIONS_ENABLED.get()
        and get_cpu_targets()
        and are_kernel_inputs(free_space, slowness, goal_distances)
        and (slowness.shape, goal_distances.shape) == ((count, DIRECTION_COUNT, height, width), free_space.shape)
    ):
        costs = slowness.new_empty(count, len(EDGE_OFFSETS), height, width)
        compile_cost_kernel(get_cpu_targets()[0])(costs.shape, free_space, goal_distances, slowness, costs)
        return costs

    table = _get_edge_table(free_space.device)
    is_free = free_space[:, None] > FREE_THRESHOLD
    slowness = torch.stack([slowness, (slowness + slowness.roll(-1, 1)) / 2], 2).flatten(1, 2)
    slowness = slowness + CLEARANCE_WEIGHT * (1 - avg_pool2d(is_free.float(), 3, 1, 1))
    slowness = 1 + (slowness - 1) * (goal_distances[:, None] / FADE_RADIUS).clamp(max=1)
    is_end_free = gather_neighbors(is_free[:, 0], False)
    first_side, second_side = (is_end_free.index_select(1, sides) for sides in table.sides)
    slowness = slowness.where(is_free & is_end_free & first_side & second_side, torch.inf)
    slowness[:, ::4].masked_fill_(~is_free, BLOCKED_SLOWNESS)
    return slowness * table.lengths


@cache
def compile_cost_kernel(target: CpuTarget) -> FrameKernel:
    """`compute_edge_costs`. One job is one map."""
    builder = FrameBuilder()
    free_space, goal_distances, slowness, costs = (builder.add_images_argument() for _ in range(4))
    is_free, fades = (builder.allocate_images(1) for _ in range(2))  # 1 or 0, and 0 in the margin
    unit_slowness = builder.allocate_images(DIRECTION_COUNT)
    edge_costs = builder.allocate_images(len(EDGE_OFFSETS))
    with builder.if_then(builder.has_workspace):
        for index in builder.parallel_loop():
            for y, x in builder.loop_over_pixels():
                is_free[0, y, x] = (
                    free_space[index, y, x].compare("ogt", FREE_THRESHOLD).select(builder.cast(1, FLOAT), 0)
                )
                fades[0, y, x] = saturate(goal_distances[index, y, x] / FADE_RADIUS, 0, 1)
            builder.copy_images(slowness.get_image(index * DIRECTION_COUNT), unit_slowness, DIRECTION_COUNT)
            for y, x in builder.loop_over_pixels(LANES):
                window = {(dx, dy): is_free.load_vector((0, y + dy, x + dx)) for dx, dy in ((0, 0), *EDGE_OFFSETS)}
                free_count = sum((window[offset] for offset in EDGE_OFFSETS[::2]), window[0, 0])
                clearance = (1 - free_count / 9) * CLEARANCE_WEIGHT
                for edge, offset in enumerate(EDGE_OFFSETS):
                    first, second = (
                        unit_slowness.load_vector(((edge + side) // 2 % DIRECTION_COUNT, y, x)) for side in range(2)
                    )
                    cost = ((first + second) * 0.5 + clearance - 1) * fades.load_vector((0, y, x)) + 1
                    first_side, second_side = (window[EDGE_OFFSETS[side]] for side in EDGE_SIDES[edge])
                    cost /= window[0, 0] * window[offset] * first_side * second_side  # infinite if one of them is 0
                    if edge % 4 == 0:
                        cost = window[0, 0].compare("ogt", 0).select(cost, BLOCKED_SLOWNESS)
                    edge_costs.store_vector((edge, y, x), cost * round_to_float32(math.hypot(*offset)))
            builder.copy_images(edge_costs, costs.get_image(index * len(EDGE_OFFSETS)), len(EDGE_OFFSETS))
    return FrameKernel(builder, target)


def gather_neighbors(images: Tensor, outside_value: float) -> Tensor:
    """The value [n, 16, height, width] of `images` [n, height, width] at the end of each edge."""
    _, height, width = images.shape
    table = _get_edge_table(images.device)
    shifted = pad(images, (EDGE_REACH,) * 4, value=outside_value).unfold(1, height, 1).unfold(2, width, 1)
    return shifted[:, table.window_rows, table.window_columns]


@cache
def _get_edge_table(device: torch.device) -> _EdgeTable:
    columns, rows = torch.tensor(EDGE_OFFSETS, device=device).T + EDGE_REACH
    lengths = torch.tensor([math.hypot(*offset) for offset in EDGE_OFFSETS], dtype=torch.float32, device=device)
    return _EdgeTable(rows, columns, torch.tensor(EDGE_SIDES, device=device).T, lengths[:, None, None])
