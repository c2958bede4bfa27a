"""3×3 convolution of a map [256 cells, 2 channels] as a matrix product (im2col and col2im), in Triton.

Each of the 9 taps × 2 channels has a column, and the columns are padded to 32. The two channels of a cell move between
threads as one packed word. Gathers are over flat arrays: Triton lowers those to shared memory, and others to a large
number of warp shuffles.
"""

import triton
import triton.language as tl


@triton.jit
def matmul(left, right, addend, DTYPE: tl.constexpr):  # type: ignore[no-untyped-def]
    """`left @ right + addend`, with products in DTYPE and sums in float32."""
    return tl.dot(left.to(DTYPE), right.to(DTYPE), addend)


@triton.jit
def get_weight_offsets(HIDDEN_DIM: tl.constexpr, LATENT_STRIDE: tl.constexpr, HIDDEN_STRIDE: tl.constexpr):  # type: ignore[no-untyped-def]
    """The offsets [32, HIDDEN_DIM] of a convolution's weights, and the mask of the rows that are not padding."""
    column = tl.arange(0, 32)[:, None]
    return column % 2 * LATENT_STRIDE + column // 2 + tl.arange(0, HIDDEN_DIM)[None, :] * HIDDEN_STRIDE, column < 18


@triton.jit
def im2col(feature_map, SIGN: tl.constexpr, DTYPE: tl.constexpr):  # type: ignore[no-untyped-def]
    """The patches [256, 32] of `feature_map`. A SIGN of -1 flips the taps, as the backward pass needs."""
    neighbor, is_inside = _get_neighbors(SIGN)
    words = _pack(feature_map, DTYPE)
    padded = tl.reshape(tl.trans(tl.join(words, tl.zeros_like(words))), (512,))
    gathered = tl.reshape(tl.gather(padded, tl.where(is_inside, neighbor, 256), 0), (4, 256, 4))
    channel0, channel1 = _unpack(tl.reshape(tl.permute(gathered, (1, 0, 2)), (256, 16)), DTYPE)
    return tl.reshape(tl.join(channel0, channel1), (256, 32))


@triton.jit
def col2im(columns, SIGN: tl.constexpr, DTYPE: tl.constexpr):  # type: ignore[no-untyped-def]
    """The map [256, 2] that sums each tap's two `columns` [256, 32] at that tap's offset. The padding must be 0."""
    neighbor, is_inside = _get_neighbors(SIGN)
    words = tl.reshape(_pack(tl.reshape(columns, (256, 16, 2)), DTYPE), (256, 4, 4))
    slot = tl.arange(0, 4096)
    source = tl.where(is_inside, slot // 1024 * 1024 + neighbor * 4 + slot % 4, 4095)
    gathered = tl.gather(tl.reshape(tl.permute(words, (1, 0, 2)), (4096,)), source, 0)
    channel0, channel1 = _unpack(tl.reshape(gathered, (4, 256, 4)), DTYPE)
    return tl.join(tl.sum(tl.sum(channel0.to(tl.float32), 0), 1), tl.sum(tl.sum(channel1.to(tl.float32), 0), 1))


@triton.jit
def _get_neighbors(SIGN: tl.constexpr):  # type: ignore[no-untyped-def]
    """The cell that each slot reads. Slots are [4 taps, cells, 4 taps], which avoids shared-memory bank conflicts."""
    slot = tl.arange(0, 4096)
    cell = slot // 4 % 256
    tap = slot // 1024 * 4 + slot % 4
    y = cell // 16 + SIGN * (tap // 3 - 1)
    x = cell % 16 + SIGN * (tap % 3 - 1)
    return y * 16 + x, (tap < 9) & (y >= 0) & (y < 16) & (x >= 0) & (x < 16)


@triton.jit
def _pack(pairs, DTYPE: tl.constexpr):  # type: ignore[no-untyped-def]
    low, high = tl.split(pairs)
    if tl.bfloat16 == DTYPE:  # Triton would convert each half with a separate, slow instruction
        return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", [low, high], tl.uint32, True, 1)
    else:
        return low.to(tl.uint32, bitcast=True).to(tl.uint64) | high.to(tl.uint32, bitcast=True).to(tl.uint64) << 32


@triton.jit
def _unpack(words, DTYPE: tl.constexpr):  # type: ignore[no-untyped-def]
    BITS: tl.constexpr = DTYPE.primitive_bitwidth
    HALF_WORD: tl.constexpr = tl.uint16 if BITS == 16 else tl.uint32
    return words.to(HALF_WORD).to(DTYPE, bitcast=True), (words >> BITS).to(HALF_WORD).to(DTYPE, bitcast=True)
