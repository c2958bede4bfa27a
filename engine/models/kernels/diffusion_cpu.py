"""`HeatDiffusion` as a CPU kernel: it solves (I + L) x = latent by banded LDLᵀ factorization, without an inverse.

L is the weighted Laplacian of a 16×16 grid, whose bandwidth is 16, so one column of the factor is one vector. The
substitution handles 16 right-hand sides at once, one per lane.
"""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from engine.models.heat_diffusion import replace_second_channel
from engine.models.kernels.convolution_cpu import MAP_CHANNELS, MAP_SIDE
from engine.models.kernels.ir_builder import FLOAT, INT, LANES, VECTOR, Array, IRBuilder, transpose
from engine.models.kernels.jit import CpuTarget, Kernel

CELL_COUNT = MAP_SIDE * MAP_SIDE
EDGES_PER_AXIS = MAP_SIDE * (MAP_SIDE - 1)
CHUNK_SIZE = 8  # blocks of LANES maps

# The weights of the outermost rows and columns of a map, from the border inward.
type RimWeights = tuple[float, ...]


def make_edge_endpoints() -> Tensor:
    """The cells [2, edges] that each conductance joins: the horizontal edges, then the vertical ones."""
    cells = torch.arange(CELL_COUNT, device="cpu").view(MAP_SIDE, MAP_SIDE)
    horizontal = cells[:, :-1].flatten()
    vertical = cells[:-1].flatten()
    return torch.stack([torch.cat([horizontal, vertical]), torch.cat([horizontal + 1, vertical + MAP_SIDE])])


def _emit_factorization(builder: IRBuilder, conductance: Array, diagonal: Array, band: Array) -> None:
    """Factor I + L as (I − B) D (I − B)ᵀ. `band[MAP_SIDE + i]` is column i of B, from just below the diagonal."""
    band_scalars = Array(band.pointer, FLOAT, (0, MAP_SIDE))
    band.clear()
    for cell in builder.loop(CELL_COUNT + MAP_SIDE):
        diagonal[cell] = 1
    for edge in builder.loop(EDGES_PER_AXIS):
        horizontal_edge = (edge + edge // (MAP_SIDE - 1), 1, conductance[edge])
        vertical_edge = (edge, MAP_SIDE, conductance[EDGES_PER_AXIS + edge])
        for cell, offset, value in horizontal_edge, vertical_edge:
            band_scalars[MAP_SIDE + cell, offset - 1] = value
            diagonal[cell] += value
            diagonal[cell + offset] += value
    for cell in builder.loop(CELL_COUNT):
        column = band[MAP_SIDE + cell]
        multipliers = column / diagonal[cell]
        band[MAP_SIDE + cell] = multipliers
        for k in range(MAP_SIDE):
            diagonal[cell + k + 1] -= multipliers.extract_lane(k) * column.extract_lane(k)
            band[MAP_SIDE + cell + k + 1] = builder.fma(
                column.shift_lanes(k + 1), multipliers.extract_lane(k), band[MAP_SIDE + cell + k + 1]
            )


def _emit_substitution(builder: IRBuilder, diagonal: Array, band: Array, solution: Array) -> None:
    """Forward and back substitution, in place. The nearest cell is added last, since the previous step computes it."""
    multipliers = Array(band.pointer, FLOAT, (0, MAP_SIDE))
    for cell in builder.loop(MAP_SIDE + CELL_COUNT, start=MAP_SIDE):
        total = solution[cell]
        for k in reversed(range(MAP_SIDE)):
            total = builder.fma(solution[cell - k - 1], multipliers[cell - k - 1, k], total)
        solution[cell] = total
    for reverse_index in builder.loop(CELL_COUNT):
        cell = MAP_SIDE + CELL_COUNT - 1 - reverse_index
        total = solution[cell] / diagonal[cell - MAP_SIDE]
        for k in reversed(range(MAP_SIDE)):
            total = builder.fma(solution[cell + k + 1], multipliers[cell, k], total)
        solution[cell] = total


@cache
def compile_solve_kernel(target: CpuTarget, rim_weights: RimWeights | None) -> Kernel:
    """One job is a block of LANES single-channel maps of one batch element.

    If `rim_weights` is None, each batch element has its own conductances, and the kernel writes the solutions.
    Otherwise all share one set, and it writes the squared norm of the solution for rim × (latent − goal).
    """
    computes_distances = rim_weights is not None
    builder = IRBuilder()
    conductances = builder.add_tensor_argument(FLOAT, 0, 2 * EDGES_PER_AXIS)
    goals = builder.add_tensor_argument(VECTOR, 0, MAP_CHANNELS, MAP_SIDE)
    inputs = builder.add_tensor_argument(VECTOR, 0, MAP_SIDE)
    if computes_distances:
        outputs = builder.add_tensor_argument(FLOAT, 0)
    else:
        outputs = builder.add_tensor_argument(VECTOR, 0, MAP_SIDE)
    map_count = builder.add_int_argument()  # per batch element
    block_count = builder.add_int_argument()  # per batch element
    diagonal = builder.allocate(FLOAT, CELL_COUNT + MAP_SIDE)
    band = builder.allocate(VECTOR, CELL_COUNT + 2 * MAP_SIDE)
    solution = builder.allocate(VECTOR, CELL_COUNT + 2 * MAP_SIDE)
    squared_norms = builder.allocate(VECTOR, 1)
    solution.clear()
    for job in builder.parallel_loop():
        batch_index = job // block_count
        first_map = job % block_count * LANES
        context_index = batch_index * (0 if computes_distances else 1)
        with builder.if_changed(context_index):
            _emit_factorization(builder, conductances.get_subarray(context_index), diagonal, band)
        # The unused lanes of the last block repeat the last latent.
        map_indices = [
            batch_index * map_count
            + builder.call(INT, "smin", first_map + lane, map_count - MAP_CHANNELS + lane % MAP_CHANNELS)
            for lane in range(LANES)
        ]
        for row in builder.loop(MAP_SIDE):
            vectors = [inputs[map_index, row] for map_index in map_indices]
            if computes_distances:
                vectors = [vector - goals[batch_index, lane % MAP_CHANNELS, row] for lane, vector in enumerate(vectors)]
            for column, vector in enumerate(transpose(vectors)):
                solution[MAP_SIDE + row * MAP_SIDE + column] = vector
        for depth, weight in enumerate(rim_weights or ()):
            for k in builder.loop(MAP_SIDE):
                for line in (depth, MAP_SIDE - 1 - depth):
                    solution[MAP_SIDE + k + line * MAP_SIDE] *= weight
                    solution[MAP_SIDE + k * MAP_SIDE + line] *= weight
        _emit_substitution(builder, diagonal, band, solution)
        if computes_distances:
            squared_norms[0] = 0
            for cell in builder.loop(MAP_SIDE + CELL_COUNT, start=MAP_SIDE):
                squared_norms[0] = builder.fma(solution[cell], solution[cell], squared_norms[0])
            for lane, map_index in enumerate(map_indices):
                outputs[map_index] = squared_norms[0].extract_lane(lane)
        else:
            for row in builder.loop(MAP_SIDE):
                vectors = [solution[MAP_SIDE + row * MAP_SIDE + k] for k in range(MAP_SIDE)]
                for map_index, vector in zip(map_indices, transpose(vectors), strict=True):
                    outputs[map_index, row] = vector
    return Kernel(builder, target)


def _launch(kernel: Kernel, conductance: Tensor, goals: Tensor | int, latents: Tensor, outputs: Tensor) -> Tensor:
    map_count = latents[0].numel() // CELL_COUNT
    block_count = math.ceil(map_count / LANES)
    job_count = len(latents) * block_count
    kernel(conductance, goals, latents, outputs, map_count, block_count, job_count=job_count, chunk_size=CHUNK_SIZE)
    return outputs


def _solve(target: CpuTarget, conductance: Tensor, latents: Tensor) -> Tensor:
    return _launch(compile_solve_kernel(target, None), conductance, 0, latents, latents.new_empty(latents.shape))


def compute_distances(
    target: CpuTarget, conductance: Tensor, rim_weights: RimWeights, latents: Tensor, goals: Tensor
) -> Tensor:
    """The L2 distances [n, ...] from `latents` [n, ..., 2, 16, 16] to `goals` [n, 2, 16, 16], after diffusion.

    `conductance` is [1, edges].
    """
    kernel = compile_solve_kernel(target, rim_weights)
    return _launch(kernel, conductance, goals, latents, latents.new_empty(latents.shape[:-2])).sum(-1).sqrt()


class Diffuse(torch.autograd.Function):
    """Diffuse `latents` [n, m, 2, 16, 16] through `conductance` [n, edges]."""

    @staticmethod
    def forward(ctx: Any, target: CpuTarget, conductance: Tensor, latents: Tensor) -> Tensor:
        smoothed = _solve(target, conductance, latents)
        ctx.target = target
        ctx.save_for_backward(conductance, smoothed)
        return smoothed

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_smoothed: Tensor) -> tuple[None, Tensor, Tensor]:
        conductance, smoothed = ctx.saved_tensors
        adjoint = _solve(ctx.target, conductance, grad_smoothed.contiguous())
        edge_products = [(adjoint.diff(dim=dim) * smoothed.diff(dim=dim)).sum((1, 2)).flatten(1) for dim in (-1, -2)]
        return None, -torch.cat(edge_products, 1), adjoint  # the system is symmetric


def diffuse_second_channel(target: CpuTarget, latents: Tensor, conductance: Tensor) -> Tensor:
    """`SpatialModel.diffuse`."""
    return replace_second_channel(latents, Diffuse.apply(target, conductance, latents)[:, :, 1], conductance)
