# mypy: allow-untyped-defs
"""Grouped matmul with a weight in FP8 or FP4, each tile of which is decoded on its way to the matrix unit.

Both formats are float16s with shorter exponents. So a shift puts a code's bits in place, and the chip's own conversion
does the rest, subnormal codes included. Codes arrive as int8, whose sign spreads as they are widened.
"""

import triton
import triton.language as tl

from .grouped_matmul import zero_uncovered_rows
from .numerics import dot
from .tiles import first_turn, kernel, load_tile, load_vector, offset, segment_end, store_tile


@triton.jit
def _scale_values(bits):
    """From float32's bits, or from e8m0's, whose least is subnormal and whose greatest is NaN."""
    if bits.dtype == tl.int8:
        exponent = bits.to(tl.int32) & 255
        bits = (exponent << 23) | tl.where((exponent == 0) | (exponent == 255), 0x400000, 0)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _fp8_tile(codes, factors):
    """[N, K], from codes [N, K] and the scales of the blocks that they lie in."""
    N: tl.constexpr = codes.shape[0]
    K: tl.constexpr = codes.shape[1]
    DOWN: tl.constexpr = factors.shape[0]
    ACROSS: tl.constexpr = factors.shape[1]
    shifted = codes.to(tl.int16) << 7
    bits = shifted ^ ((shifted + 0x80) & 0x4000)  # only NaN's seven ones carry into the exponent's first bit
    values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    if ACROSS == 1:  # Ascend would pad a third axis of one
        values = tl.reshape(values, (DOWN, N // DOWN * K)) * factors
    else:
        if DOWN < N:
            factors = tl.reshape(tl.broadcast_to(factors[:, None, :], (DOWN, N // DOWN, ACROSS)), (N, ACROSS))
        values = tl.reshape(values, (N, ACROSS, K // ACROSS)) * factors[:, :, None]
    return tl.reshape(values, (N, K))


@triton.jit
def _fp4_tile(pairs, factors):
    """[K, N], from pairs of codes [N, K/2] and their scales.

    It is transposed first so that a byte's two codes part along an outer axis: Ascend pads a last axis of 2 to 16.
    """
    N: tl.constexpr = pairs.shape[0]
    K: tl.constexpr = 2 * pairs.shape[1]
    BLOCKS: tl.constexpr = factors.shape[1]
    to_the_top = (0x1000 - 0xF00 * tl.arange(0, 2)).to(tl.int16)  # of the low four bits, and of the high
    bits = ((tl.trans(pairs.to(tl.int16))[:, None, :] * to_the_top[None, :, None]) >> 3) & -0x7200
    values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    return tl.reshape(tl.reshape(values, (BLOCKS, K // BLOCKS, N)) * tl.trans(factors)[:, None, :], (K, N))


@triton.jit
def _decoded(
    codes, codes_stride, scales, scales_stride, n, outputs, k, inputs, DTYPE: tl.constexpr, TRANSPOSED: tl.constexpr,
    FP4: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """The tile at (n, k) of a weight as it is stored, or its transpose. A tile is whole blocks, or lies within one."""
    factors = _scale_values(
        load_tile(
            scales, scales_stride, n // BLOCK_N, tl.cdiv(outputs, BLOCK_N), k // BLOCK_K, tl.cdiv(inputs, BLOCK_K),
            (N + BLOCK_N - 1) // BLOCK_N, (K + BLOCK_K - 1) // BLOCK_K,
        )
    )  # fmt: skip
    if FP4:
        tile = _fp4_tile(load_tile(codes, codes_stride, n, outputs, k // 2, inputs // 2, N, K // 2), factors).to(DTYPE)
    else:
        tile = _fp8_tile(load_tile(codes, codes_stride, n, outputs, k, inputs, N, K), factors).to(DTYPE)
    if TRANSPOSED != FP4:
        tile = tl.trans(tile)
    return tile


@kernel
def packed_rows(
    y, x, x_sample_stride, x_stride, codes, codes_sample_stride, codes_group_stride, codes_stride,
    scales, scales_sample_stride, scales_group_stride, scales_stride, bias, bias_sample_stride, group_list,
    samples, groups, tokens, columns, depth,
    SIZES: tl.constexpr, SUMS_OVER_K: tl.constexpr, FP4: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """As `grouped_rows`. The weight is stored as [N, K], so a sum over K multiplies by its transpose."""
    across = tl.cdiv(columns, COLUMNS)
    for sample in range(tl.program_id(1), samples, tl.num_programs(1)):
        own_x, own_y = x + offset(sample, x_sample_stride), y + offset(sample, tokens) * columns
        start, dealt = tl.cast(0, tl.int64), tl.cast(0, tl.int64)
        for group in range(groups):
            own_codes = codes + offset(sample, codes_sample_stride) + offset(group, codes_group_stride)
            own_scales = scales + offset(sample, scales_sample_stride) + offset(group, scales_group_stride)
            end = segment_end(group_list, offset(sample, groups) + group, start, tokens, SIZES)
            tiles = tl.cdiv(end - start, ROWS) * across
            for tile in range(first_turn(dealt), tiles, tl.num_programs(0)):
                row, column = start + tile // across * ROWS, tile % across * COLUMNS
                total = tl.zeros((ROWS, COLUMNS), tl.float32)
                for step in range(0, depth, DEPTH):
                    if SUMS_OVER_K:
                        weight = _decoded(
                            own_codes, codes_stride, own_scales, scales_stride, column, columns, step, depth,
                            x.dtype.element_ty, True, FP4, BLOCK_N, BLOCK_K, COLUMNS, DEPTH,
                        )  # fmt: skip
                    else:
                        weight = _decoded(
                            own_codes, codes_stride, own_scales, scales_stride, step, depth, column, columns,
                            x.dtype.element_ty, False, FP4, BLOCK_N, BLOCK_K, DEPTH, COLUMNS,
                        )  # fmt: skip
                    total = dot(load_tile(own_x, x_stride, row, end, step, depth, ROWS, DEPTH), weight, total)
                if bias is not None:
                    own_bias = bias + offset(sample, bias_sample_stride) + offset(group, columns)
                    total += load_vector(own_bias, column, columns, COLUMNS)[None, :]
                store_tile(own_y, columns, row, end, column, columns, total)
            start, dealt = end, dealt + tiles
    zero_uncovered_rows(y, group_list, samples, groups, tokens, columns, SIZES, COLUMNS)
