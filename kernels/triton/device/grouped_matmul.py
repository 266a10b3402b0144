# mypy: allow-untyped-defs
"""Grouped matmul. Every program walks the group list and takes its turn of each group's tiles.

The grid's second axis shares out the samples. An operand is [samples, planes, rows, columns]. Its planes are the
groups' matrices, or else the terms that `split` has made of one matrix.
"""

import triton
import triton.language as tl

from .numerics import INFINITY, bfloat16_terms, dot
from .tiles import (
    first_turn,
    kernel,
    load_tile,
    load_vector,
    load_wide,
    offset,
    segment_end,
    store_tile,
    token_tile,
)


@kernel
def split(
    terms, x, x_sample_stride, x_stride, samples, tokens, width, pitch, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """x's three bfloat16 terms, as [samples, tokens, 3, pitch]."""
    across = tl.cdiv(width, COLUMNS)
    for tile in range(tl.program_id(0), offset(samples, tl.cdiv(tokens, ROWS)) * across, tl.num_programs(0)):
        sample, token, row, stop = token_tile(tile // across, tokens, ROWS)
        column = tile % across * COLUMNS
        wide = load_wide(x + offset(sample, x_sample_stride), x_stride, token, tokens, column, width, ROWS, COLUMNS)
        high, middle, low = bfloat16_terms(wide)
        store_tile(terms, offset(3, pitch), row, stop, column, width, high)
        store_tile(terms + pitch, offset(3, pitch), row, stop, column, width, middle)
        store_tile(terms + offset(2, pitch), offset(3, pitch), row, stop, column, width, low)


@triton.jit
def _operand(
    base, stride, row, rows, column, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TRANSPOSED: tl.constexpr
):  # fmt: skip
    if TRANSPOSED:
        tile = tl.trans(load_tile(base, stride, column, columns, row, rows, COLUMNS, ROWS))
    else:
        tile = load_tile(base, stride, row, rows, column, columns, ROWS, COLUMNS)
    return tile


@triton.jit
def product(
    a, a_plane_stride, a_stride, b, b_plane_stride, b_stride, row, rows, column, columns, start, stop,
    A_TERMS: tl.constexpr, B_TERMS: tl.constexpr, A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """The tile at (row, column) of a[:, start:stop] · b[start:stop]."""
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(start, stop, DEPTH):
        for j in tl.static_range(B_TERMS):
            right = _operand(
                b + offset(j, b_plane_stride), b_stride, k, stop, column, columns, DEPTH, COLUMNS, B_TRANSPOSED
            )
            for i in tl.static_range(A_TERMS):
                if i + j < 3:  # the other pairs are as small as float32's rounding
                    left = _operand(
                        a + offset(i, a_plane_stride), a_stride, row, rows, k, stop, ROWS, DEPTH, A_TRANSPOSED
                    )
                    total = dot(left, right, total)
    return total


@triton.jit
def _store_result(y, stride, row, rows, column, columns, total, IN_HALVES: tl.constexpr):
    if IN_HALVES:
        HALF: tl.constexpr = total.shape[1] // 2
        left, right = tl.split(tl.permute(tl.reshape(total, (total.shape[0], 2, HALF)), (0, 2, 1)))
        store_tile(y, stride, row, rows, column, columns, left)
        store_tile(y, stride, row, rows, column + HALF, columns, right)
    else:
        store_tile(y, stride, row, rows, column, columns, total)


@triton.jit
def zero_uncovered_rows(y, group_list, samples, groups, tokens, columns, SIZES: tl.constexpr, COLUMNS: tl.constexpr):
    """A walk of its own: inside that of the products, ascendnpu-ir 1.2.0 reads freed memory and often crashes."""
    across, zeros = tl.cdiv(columns, COLUMNS), tl.zeros((16, COLUMNS), y.dtype.element_ty)
    for sample in range(tl.program_id(1), samples, tl.num_programs(1)):
        own_y, start = y + offset(sample, tokens) * columns, tl.cast(0, tl.int64)
        for group in range(groups):
            start = segment_end(group_list, offset(sample, groups) + group, start, tokens, SIZES)
        for tile in range(tl.program_id(0), tl.cdiv(tokens - start, 16) * across, tl.num_programs(0)):
            store_tile(own_y, columns, start + tile // across * 16, tokens, tile % across * COLUMNS, columns, zeros)


@kernel
def grouped_rows(
    y, a, a_sample_stride, a_plane_stride, a_stride, b, b_sample_stride, b_plane_stride, b_stride,
    bias, bias_sample_stride, group_list, samples, groups, tokens, columns, depth, parts, part_depth,
    SIZES: tl.constexpr, A_TERMS: tl.constexpr, B_TERMS: tl.constexpr,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, IN_HALVES: tl.constexpr,
):  # fmt: skip
    """y[rows of g] = a[rows of g] · b[g] + bias[g], and zero past the last group.

    With no list it is a plain matmul. Its depth may then be cut into parts, and y is [samples, parts, tokens, columns].
    """
    across = tl.cdiv(columns, COLUMNS)
    for sample in range(tl.program_id(1), samples, tl.num_programs(1)):
        own_y = y + offset(sample, parts) * tokens * columns
        start, dealt = tl.cast(0, tl.int64), tl.cast(0, tl.int64)
        for group in range(groups):
            end = segment_end(group_list, offset(sample, groups) + group, start, tokens, SIZES)
            tiles = tl.cdiv(end - start, ROWS) * across * parts
            for tile in range(first_turn(dealt), tiles, tl.num_programs(0)):
                part, column = tile // across % parts, tile % across * COLUMNS
                row, k = start + tile // across // parts * ROWS, part * part_depth
                total = product(
                    a + offset(sample, a_sample_stride), a_plane_stride, a_stride,
                    b + offset(sample, b_sample_stride) + offset(group, b_plane_stride), b_plane_stride, b_stride,
                    row, end, column, columns, k, tl.minimum(k + part_depth, depth),
                    A_TERMS, B_TERMS, A_TRANSPOSED, B_TRANSPOSED, ROWS, COLUMNS, DEPTH,
                )  # fmt: skip
                if bias is not None:
                    own_bias = bias + offset(sample, bias_sample_stride) + offset(group, columns)
                    total += load_vector(own_bias, column, columns, COLUMNS)[None, :]
                _store_result(own_y + part * tokens * columns, columns, row, end, column, columns, total, IN_HALVES)
            start, dealt = end, dealt + tiles
    if group_list is not None:
        zero_uncovered_rows(y, group_list, samples, groups, tokens, columns, SIZES, COLUMNS)


@kernel
def grouped_outer(
    y, y_plane_stride, y_stride, a, a_sample_stride, a_plane_stride, a_stride, b, b_sample_stride, b_plane_stride,
    b_stride, group_list, samples, groups, rows, columns, tokens, part_depth,
    SIZES: tl.constexpr, ACCUMULATE: tl.constexpr, RUN: tl.constexpr, A_TERMS: tl.constexpr, B_TERMS: tl.constexpr,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, IN_HALVES: tl.constexpr,
):  # fmt: skip
    """y[g] = a[:, part g] · b[part g], or that added to y[g]. With no list, each part has `part_depth` tokens.

    With RUN, the matrix unit sums only so many tokens at a time, and Kahan's method adds up the runs.
    """
    across = tl.cdiv(columns, COLUMNS)
    tiles = offset(tl.cdiv(rows, ROWS), across)
    for sample in range(tl.program_id(1), samples, tl.num_programs(1)):
        own_a, own_b = a + offset(sample, a_sample_stride), b + offset(sample, b_sample_stride)
        start = tl.cast(0, tl.int64)
        for group in range(offset(sample, groups), offset(sample + 1, groups)):
            if group_list is None:
                end = tl.minimum(start + part_depth, tokens)
            else:
                end = segment_end(group_list, group, start, tokens, SIZES)
            target = y + offset(group, y_plane_stride)
            # The matrix unit clears its accumulator with the first product, so an empty group must not reach it.
            for tile in range(first_turn(group * tiles), tl.where(end > start, tiles, 0), tl.num_programs(0)):
                row, column = tile // across * ROWS, tile % across * COLUMNS
                if RUN is None:
                    total = product(
                        own_a, a_plane_stride, a_stride, own_b, b_plane_stride, b_stride, row, rows, column, columns,
                        start, end, A_TERMS, B_TERMS, A_TRANSPOSED, B_TRANSPOSED, ROWS, COLUMNS, DEPTH,
                    )  # fmt: skip
                else:
                    total, lost = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
                    for k in range(start, end, RUN):
                        run = lost + product(
                            own_a, a_plane_stride, a_stride, own_b, b_plane_stride, b_stride,
                            row, rows, column, columns, k, tl.minimum(k + RUN, end),
                            A_TERMS, B_TERMS, A_TRANSPOSED, B_TRANSPOSED, ROWS, COLUMNS, DEPTH,
                        )  # fmt: skip
                        grown = total + run
                        total, lost = grown, tl.where(tl.abs(grown) < INFINITY, run - (grown - total), 0.0)
                if ACCUMULATE:
                    total += load_wide(target, y_stride, row, rows, column, columns, ROWS, COLUMNS)
                _store_result(target, y_stride, row, rows, column, columns, total, IN_HALVES)
            start = end
    # A walk of its own, as `zero_uncovered_rows` is.
    if group_list is not None and not ACCUMULATE:
        zeros = tl.zeros((ROWS, COLUMNS), y.dtype.element_ty)
        for sample in range(tl.program_id(1), samples, tl.num_programs(1)):
            start = tl.cast(0, tl.int64)
            for group in range(offset(sample, groups), offset(sample + 1, groups)):
                end = segment_end(group_list, group, start, tokens, SIZES)
                target = y + offset(group, y_plane_stride)
                for tile in range(first_turn(group * tiles), tl.where(end > start, 0, tiles), tl.num_programs(0)):
                    store_tile(target, y_stride, tile // across * ROWS, rows, tile % across * COLUMNS, columns, zeros)
                start = end
