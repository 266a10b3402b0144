# mypy: allow-untyped-defs
"""mHC's pre and post steps. A token is n streams of `width` numbers, and v is its normalised projection.

The projection's columns are the branches: n of pre, then, unless it is the head, n of post and n² of res.
"""

import triton
import triton.language as tl

from .grouped_matmul import product
from .numerics import dot, sigmoid
from .tiles import (
    load_box,
    load_tile,
    load_vector,
    load_wide,
    offset,
    positions,
    store_box,
    store_tile,
    store_vector,
)


@triton.jit
def project(
    mix, inv_rms, x, x_stride, folded, tokens, features, columns, norm_eps,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """mix = x · foldedᵀ and 1 / rms(x), in one pass over x."""
    across = tl.cdiv(columns, COLUMNS)
    for tile in range(tl.program_id(0), offset(tl.cdiv(tokens, ROWS), across), tl.num_programs(0)):
        row, column = offset(tile // across, ROWS), tile % across * COLUMNS
        total, squares = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS,), tl.float32)
        for k in range(0, features, DEPTH):
            part = load_wide(x, x_stride, row, tokens, k, features, ROWS, DEPTH)
            if x.dtype.element_ty == tl.float32:
                # Changes no value. ascendnpu-ir 1.2.0 crashes if one load feeds both the cube and the vector unit.
                part = tl.where(part == 0, 0.0, part)
            squares += tl.sum(part * part, 1)
            weights = load_tile(folded, features, column, columns, k, features, COLUMNS, DEPTH)
            total = dot(part, tl.trans(weights), total)
        store_tile(mix, columns, row, tokens, column, columns, total)
        if column == 0:
            store_vector(inv_rms, row, tokens, 1 / tl.sqrt(squares / tl.cast(features, tl.float32) + norm_eps))


@triton.jit
def _branch(
    mix, inv_rms, alpha, beta, row, tokens, columns, start, count, ROWS: tl.constexpr, COUNT: tl.constexpr
):  # fmt: skip
    """One branch's logits, and its part of v. `alpha` points at the branch's own."""
    v = load_wide(mix, columns, row, tokens, start, start + count, ROWS, COUNT) * inv_rms
    return tl.load(alpha) * v + load_vector(beta, start, start + count, COUNT)[None, :], v


@triton.jit
def collapse(
    y, h_post, res_logits, x, x_stride, mix, inv_rms, alpha, beta, tokens, n, width, columns, hc_eps,
    ROWS: tl.constexpr, N: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The branches, and y = Σᵢ preᵢ·xᵢ."""
    for row in range(offset(tl.program_id(0), ROWS), tokens, tl.num_programs(0) * ROWS):
        r = load_vector(inv_rms, row, tokens, ROWS)[:, None]
        if h_post is not None:
            post, _v = _branch(mix, r, alpha + 1, beta, row, tokens, columns, n, n, ROWS, N)
            store_tile(h_post, n, row, tokens, 0, n, 2 * sigmoid(post)[0])
            res, _v = _branch(mix, r, alpha + 2, beta, row, tokens, columns, 2 * n, n * n, ROWS, N * N)
            store_tile(res_logits, n * n, row, tokens, 0, n * n, res)
        logits, _v = _branch(mix, r, alpha, beta, row, tokens, columns, 0, n, ROWS, N)
        pre = tl.where(positions(N)[None, :] < tl.cast(n, tl.float32), sigmoid(logits)[0] + hc_eps, 0.0)
        for column in range(0, width, COLUMNS):
            streams = load_box(x, x_stride, row, tokens, n, column, width, ROWS, N, COLUMNS)
            store_tile(y, width, row, tokens, column, width, tl.sum(pre[:, :, None] * streams, 1))


@triton.jit
def _branch_backward(d_mix, terms, d_logits, v, inv_rms, alpha, row, tokens, columns, start, count):
    """Stores the branch's d_mix, and its `terms` of d_beta and d_alpha. Returns Σ d_mix·v."""
    stop = start + count
    d_branch = d_logits * tl.load(alpha) * inv_rms
    store_tile(d_mix, columns, row, tokens, start, stop, d_branch)
    store_tile(terms, 2 * columns, row, tokens, start, stop, d_logits)
    store_tile(terms + columns, 2 * columns, row, tokens, start, stop, d_logits * v)
    return tl.sum(d_branch * v, 1)


@triton.jit
def collapse_backward(
    d_mix, terms, pre, pull, d_y, d_y_stride, d_h_post, d_res_logits, x, x_stride, mix, inv_rms, alpha, beta,
    tokens, n, width, columns, hc_eps,
    ROWS: tl.constexpr, N: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """All of the backward that is small for each token. `pull` is how hard the norm pulls x back along itself."""
    for row in range(offset(tl.program_id(0), ROWS), tokens, tl.num_programs(0) * ROWS):
        d_pre = tl.zeros((ROWS, N), tl.float32)
        for column in range(0, width, COLUMNS):
            streams = load_box(x, x_stride, row, tokens, n, column, width, ROWS, N, COLUMNS)
            d_pre += tl.sum(
                streams * load_wide(d_y, d_y_stride, row, tokens, column, width, ROWS, COLUMNS)[:, None, :], 2
            )
        norm = load_vector(inv_rms, row, tokens, ROWS)
        r = norm[:, None]
        logits, v = _branch(mix, r, alpha, beta, row, tokens, columns, 0, n, ROWS, N)
        gate, slope = sigmoid(logits)
        store_tile(pre, n, row, tokens, 0, n, gate + hc_eps)
        along = _branch_backward(d_mix, terms, d_pre * slope, v, r, alpha, row, tokens, columns, 0, n)
        if d_h_post is not None:
            logits, v = _branch(mix, r, alpha + 1, beta, row, tokens, columns, n, n, ROWS, N)
            d_post = 2 * sigmoid(logits)[1] * load_wide(d_h_post, n, row, tokens, 0, n, ROWS, N)
            along += _branch_backward(d_mix, terms, d_post, v, r, alpha + 1, row, tokens, columns, n, n)
            _logits, v_res = _branch(mix, r, alpha + 2, beta, row, tokens, columns, 2 * n, n * n, ROWS, N * N)
            d_res = load_wide(d_res_logits, n * n, row, tokens, 0, n * n, ROWS, N * N)
            along += _branch_backward(d_mix, terms, d_res, v_res, r, alpha + 2, row, tokens, columns, 2 * n, n * n)
        store_vector(pull, row, tokens, along / tl.cast(offset(n, width), tl.float32))


@triton.jit
def project_backward(
    d_x, d_mix, pre, pull, inv_rms, d_y, d_y_stride, d_residual, d_residual_stride, x, x_stride, folded,
    tokens, n, width, columns,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """d_x through the projection, the norm, y and the residual, written once. `pre` is [n, tokens]."""
    across, features = tl.cdiv(width, COLUMNS), offset(n, width)
    for tile in range(tl.program_id(0), offset(tl.cdiv(tokens, ROWS), across * n), tl.num_programs(0)):
        row, column, stream = offset(tile // (across * n), ROWS), tile // n % across * COLUMNS, tile % n
        start = offset(stream, width)
        feature, stop = start + column, start + width
        total = product(
            d_mix, columns, folded, features, row, tokens, feature, stop, 0, columns, False, False, ROWS, COLUMNS, DEPTH
        )
        part = load_wide(x, x_stride, row, tokens, feature, stop, ROWS, COLUMNS)
        total -= load_vector(pull, row, tokens, ROWS)[:, None] * (
            part * load_vector(inv_rms, row, tokens, ROWS)[:, None]
        )
        gate = load_vector(pre + offset(stream, tokens), row, tokens, ROWS)[:, None]
        total += gate * load_wide(d_y, d_y_stride, row, tokens, column, width, ROWS, COLUMNS)
        if d_residual is not None:
            total += load_wide(d_residual, d_residual_stride, row, tokens, feature, stop, ROWS, COLUMNS)
        store_tile(d_x, features, row, tokens, feature, stop, total)


@triton.jit
def post(
    y, x, x_stride, residual, residual_stride, h_post, h_res, tokens, n, width,
    ROWS: tl.constexpr, N: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Each input is read once, and spread over all n output streams by its row of h_res."""
    for row in range(offset(tl.program_id(0), ROWS), tokens, tl.num_programs(0) * ROWS):
        gains = load_wide(h_post, n, row, tokens, 0, n, ROWS, N)[:, :, None]
        for column in range(0, width, COLUMNS):
            total = gains * load_wide(x, x_stride, row, tokens, column, width, ROWS, COLUMNS)[:, None, :]
            for i in range(n):
                shares = load_wide(h_res + i * n, n * n, row, tokens, 0, n, ROWS, N)
                stream = load_wide(
                    residual + offset(i, width), residual_stride, row, tokens, column, width, ROWS, COLUMNS
                )
                total += shares[:, :, None] * stream[:, None, :]
            store_box(y, offset(n, width), row, tokens, n, column, width, total)


@triton.jit
def post_backward(
    d_x, d_residual, d_h_post, d_h_res, d_y, d_y_stride, x, x_stride, residual, residual_stride, h_post, h_res,
    tokens, n, width,
    ROWS: tl.constexpr, N: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    source = positions(N)[None, :, None]
    for row in range(offset(tl.program_id(0), ROWS), tokens, tl.num_programs(0) * ROWS):
        gains = load_wide(h_post, n, row, tokens, 0, n, ROWS, N)[:, :, None]
        d_gains, d_shares = tl.zeros((ROWS, N), tl.float32), tl.zeros((ROWS, N, N), tl.float32)
        for column in range(0, width, COLUMNS):
            d_out = load_box(d_y, d_y_stride, row, tokens, n, column, width, ROWS, N, COLUMNS)
            if d_x is not None:
                store_tile(d_x, width, row, tokens, column, width, tl.sum(gains * d_out, 1))
            if d_h_post is not None:
                d_gains += tl.sum(
                    d_out * load_wide(x, x_stride, row, tokens, column, width, ROWS, COLUMNS)[:, None, :], 2
                )
            for i in range(n):
                start = offset(i, width)
                if d_residual is not None:
                    shares = load_wide(h_res + i * n, n * n, row, tokens, 0, n, ROWS, N)[:, :, None]
                    store_tile(
                        d_residual + start, offset(n, width), row, tokens, column, width, tl.sum(shares * d_out, 1)
                    )
                if d_h_res is not None:
                    stream = load_wide(residual + start, residual_stride, row, tokens, column, width, ROWS, COLUMNS)
                    d_row = tl.sum(d_out * stream[:, None, :], 2)[:, None, :]
                    d_shares += tl.where(source == tl.cast(i, tl.float32), d_row, 0.0)
        if d_h_post is not None:
            store_tile(d_h_post, n, row, tokens, 0, n, d_gains)
        if d_h_res is not None:
            store_box(d_h_res, n * n, row, tokens, n, 0, n, d_shares)
