"""`MapLocator`, the spatial model's position probe, as one CPU kernel: a center of mass, then a linear map."""

from functools import cache

from torch import Tensor

from engine.models.kernels.convolution_cpu import MAP_CHANNELS, MAP_SIDE
from engine.models.kernels.ir_builder import FLOAT, VECTOR, IRBuilder
from engine.models.kernels.jit import CpuTarget, Kernel

MOMENT_COUNT = 3  # the row, the column and the total mass
MASS_EPSILON = 2**-20  # the module's 1e-6, rounded to a constant that LLVM's decimal notation holds exactly
CHUNK_SIZE = 256  # latents


@cache
def compile_locator_kernel(target: CpuTarget) -> Kernel:
    """One job is one latent."""
    builder = IRBuilder()
    salience = builder.add_tensor_argument(FLOAT, MAP_CHANNELS)
    threshold = builder.add_tensor_argument(FLOAT, 1)
    axes = builder.add_tensor_argument(FLOAT, 2, 2)
    moments = builder.add_tensor_argument(VECTOR, MOMENT_COUNT, MAP_SIDE)
    latents = builder.add_tensor_argument(VECTOR, 0, MAP_CHANNELS, MAP_SIDE)
    positions = builder.add_tensor_argument(FLOAT, 0, 2)
    sums = builder.allocate(VECTOR, MOMENT_COUNT)
    for job in builder.parallel_loop():
        for moment in range(MOMENT_COUNT):
            sums[moment] = 0
        for row in builder.loop(MAP_SIDE):
            mass = builder.cast(0 - threshold[0], VECTOR)
            for channel in range(MAP_CHANNELS):
                mass = builder.fma(latents[job, channel, row], salience[channel], mass)
            for moment in range(MOMENT_COUNT):
                sums[moment] = builder.fma(mass.relu(), moments[moment, row], sums[moment])
        row_sum, column_sum, total_mass = (sums[moment].sum_lanes() for moment in range(MOMENT_COUNT))
        for axis in range(2):
            positions[job, axis] = (row_sum * axes[0, axis] + column_sum * axes[1, axis]) / (total_mass + MASS_EPSILON)
    return Kernel(builder, target)


def predict_positions(
    target: CpuTarget, latents: Tensor, salience: Tensor, threshold: Tensor, axes: Tensor, moments: Tensor
) -> Tensor:
    """`MapLocator.forward` without gradients: positions [..., 2] for `latents` [..., 2, 16, 16]."""
    positions = latents.new_empty(*latents.shape[:-3], 2)
    kernel = compile_locator_kernel(target)
    job_count = positions.numel() // 2
    kernel(salience, threshold, axes, moments.T, latents, positions, job_count=job_count, chunk_size=CHUNK_SIZE)
    return positions
