"""Nearest-neighbor search among latents as a CPU kernel. Each lane holds one query.

A spatial latent is a small blob on a background that all latents share. The reference latents are therefore centered
on that background and stored block-sparse: each block of similar latents lists only its nonzero dimensions.
"""

import math
from functools import cache
from itertools import product

import torch
from torch import Tensor

from engine.models.kernels.ir_builder import FLOAT, INT, LANES, VECTOR, IRBuilder, transpose
from engine.models.kernels.jit import CpuTarget, Kernel

LATENT_SIZES = range(LANES, 2049, LANES)
BLOCK_SIZE = 4  # reference latents
SPARSITY_THRESHOLD = 1e-3  # relative to a reference's largest element; bfloat16's rounding error is four times this
MEDIAN_SAMPLE_SIZE = 256


@cache
def compile_search_kernel(target: CpuTarget, latent_size: int) -> Kernel:
    """Maximize query · reference − |reference|² / 2. One job is `target.tile_rows` × LANES queries."""
    builder = IRBuilder()
    tile_rows = target.tile_rows
    center = builder.add_tensor_argument(VECTOR, 0)
    biases = builder.add_tensor_argument(FLOAT, 0, BLOCK_SIZE)
    block_offsets = builder.add_tensor_argument(INT, 0)
    dimensions = builder.add_tensor_argument(INT, 0)
    values = builder.add_tensor_argument(FLOAT, 0, BLOCK_SIZE)
    block_count = builder.add_int_argument()
    queries = builder.add_tensor_argument(VECTOR, 0, latent_size // LANES)
    query_count = builder.add_int_argument()
    nearest_indices = builder.add_tensor_argument(VECTOR, 0, tile_rows)
    transposed_queries = builder.allocate(VECTOR, latent_size, tile_rows)
    scores = builder.allocate(VECTOR, BLOCK_SIZE, tile_rows)
    best_scores = builder.allocate(VECTOR, tile_rows)
    best_indices = builder.allocate(VECTOR, tile_rows)
    score_indices = list(product(range(BLOCK_SIZE), range(tile_rows)))

    for job in builder.parallel_loop():
        for row in builder.loop(tile_rows):
            query_indices = [
                builder.call(INT, "smin", (job * tile_rows + row) * LANES + lane, query_count - 1)
                for lane in range(LANES)
            ]
            for segment in builder.loop(latent_size // LANES):
                centered = [queries[index, segment] - center[segment] for index in query_indices]
                for lane, vector in enumerate(transpose(centered)):
                    transposed_queries[segment * LANES + lane, row] = vector
        for j in range(tile_rows):
            best_scores[j] = -(2.0**127)
            best_indices[j] = 0
        for block in builder.loop(block_count):
            for i, j in score_indices:
                scores[i, j] = biases[block, i]
            for entry in builder.loop(block_offsets[block + 1], start=block_offsets[block]):
                elements = [transposed_queries[dimensions[entry], j] for j in range(tile_rows)]
                for i, j in score_indices:
                    scores[i, j] = builder.fma(elements[j], values[entry, i], scores[i, j])
            for i, j in score_indices:
                is_better = scores[i, j].compare("ogt", best_scores[j])
                best_scores[j] = is_better.select(scores[i, j], best_scores[j])
                reference_index = builder.cast(builder.cast(block * BLOCK_SIZE + i, FLOAT), VECTOR)
                best_indices[j] = is_better.select(reference_index, best_indices[j])
        for j in range(tile_rows):
            nearest_indices[job, j] = best_indices[j]
    return Kernel(builder, target)


class SparseIndex:
    """A block-sparse index of float32 `references` [count, latent_size]."""

    def __init__(self, target: CpuTarget, references: Tensor) -> None:
        center = references[:: 1 + len(references) // MEDIAN_SAMPLE_SIZE].median(0).values
        order = (references - center).abs().argmax(1).argsort(stable=True)
        self._order = torch.cat([order, order[-1:].expand(-len(order) % BLOCK_SIZE)])
        blocks = (references[self._order] - center).unflatten(0, (-1, BLOCK_SIZE)).mT  # [blocks, size, BLOCK_SIZE]
        is_stored = (blocks.abs() > SPARSITY_THRESHOLD * blocks.abs().amax(1, keepdim=True)).any(2)
        is_stored[:, 0] = True  # a kernel's loop runs at least once
        block_offsets = torch.nn.functional.pad(is_stored.sum(1).cumsum(0), (1, 0))
        biases = -0.5 * blocks.square().sum(1)
        dimensions = is_stored.nonzero()[:, 1].contiguous()
        self._target = target
        self._latent_size = references.shape[1]
        self._arguments = (center, biases, block_offsets, dimensions, blocks[is_stored], len(blocks))

    def find_nearest(self, queries: Tensor) -> Tensor:
        """The index [n] of the reference nearest to each of the float32 `queries` [n, latent_size]."""
        queries_per_job = self._target.tile_rows * LANES
        job_count = math.ceil(len(queries) / queries_per_job)
        indices = queries.new_empty(job_count * queries_per_job)
        kernel = compile_search_kernel(self._target, self._latent_size)
        kernel(*self._arguments, queries, len(queries), indices, job_count=job_count)
        return self._order[indices[: len(queries)].long()]
