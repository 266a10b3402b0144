# mypy: allow-untyped-defs
"""mHC's pre and post steps. A token is n streams of `width` numbers, and v is its normalised projection.

The projection's columns are the branches: n of pre, then, unless it is the head, n of post and n² of res.
"""

import triton
import triton.language as tl

from .grouped_matmul import product
from .numerics import sigmoid
from .tiles import (
    kernel,
    load_box,
    load_vector,
    load_wide,
    offset,
    positions,
    store_box,
    store_tile,
    store_vector,
    token_tile,
)


@triton.jit
def _branch(mix, inv_rms, alpha, beta, row, rows, columns, start, count, ROWS: tl.constexpr, COUNT: tl.constexpr):
    """One branch's logits, and its part of v. `alpha` points at the branch's own."""
    v = load_wide(mix, columns, row, rows, start, start + count, ROWS, COUNT) * inv_rms
    return tl.load(alpha) * v + load_vector(beta, start, start + count, COUNT)[None, :], v


@kernel
def collapse(
    y, h_post, res_logits, inv_rms, x, x_sample_stride, x_stride, mix, alphas, betas,
    samples, tokens, n, width, branches, columns, norm_eps, hc_eps,
    ROWS: tl.constexpr, N: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """1 / rms(x), the branches, and y = Σᵢ preᵢ·xᵢ."""
    for tile in range(tl.program_id(0), offset(samples, tl.cdiv(tokens, ROWS)), tl.num_programs(0)):
        sample, token, row, stop = token_tile(tile, tokens, ROWS)
        own_x = x + offset(sample, x_sample_stride)
        alpha, beta = alphas + offset(sample, branches), betas + offset(sample, columns)
        squares = tl.zeros((ROWS, COLUMNS), tl.float32)
        for column in range(0, width, COLUMNS):
            streams = load_box(own_x, x_stride, token, tokens, n, column, width, ROWS, N, COLUMNS)
            squares += tl.sum(streams * streams, 1)
        norm = 1 / tl.sqrt(tl.sum(squares, 1) / tl.cast(offset(n, width), tl.float32) + norm_eps)
        store_vector(inv_rms, row, stop, norm)
        r = norm[:, None]
        if h_post is not None:
            post, _v = _branch(mix, r, alpha + 1, beta, row, stop, columns, n, n, ROWS, N)
            store_tile(h_post, n, row, stop, 0, n, 2 * sigmoid(post)[0])
            res, _v = _branch(mix, r, alpha + 2, beta, row, stop, columns, 2 * n, n * n, ROWS, N * N)
            store_tile(res_logits, n * n, row, stop, 0, n * n, res)
        logits, _v = _branch(mix, r, alpha, beta, row, stop, columns, 0, n, ROWS, N)
        pre = tl.where(positions(N)[None, :] < tl.cast(n, tl.float32), sigmoid(logits)[0] + hc_eps, 0.0)
        for column in range(0, width, COLUMNS):
            streams = load_box(own_x, x_stride, token, tokens, n, column, width, ROWS, N, COLUMNS)
            store_tile(y, width, row, stop, column, width, tl.sum(pre[:, :, None] * streams, 1))


@triton.jit
def _branch_backward(d_mix, summands, d_logits, v, inv_rms, alpha, row, rows, columns, start, count):
    """Stores the branch's d_mix, and its `summands` of d_beta and d_alpha. Returns Σ d_mix·v."""
    stop = start + count
    d_branch = d_logits * tl.load(alpha) * inv_rms
    store_tile(d_mix, columns, row, rows, start, stop, d_branch)
    store_tile(summands, 2 * columns, row, rows, start, stop, d_logits)
    store_tile(summands + columns, 2 * columns, row, rows, start, stop, d_logits * v)
    return tl.sum(d_branch * v, 1)


@kernel
def collapse_backward(
    d_mix, summands, pre, pull, d_y, d_y_sample_stride, d_y_stride, d_h_post, d_res_logits,
    x, x_sample_stride, x_stride, mix, inv_rms, alphas, betas, samples, tokens, n, width, branches, columns, hc_eps,
    ROWS: tl.constexpr, N: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """All of the backward that is small for each token. `pull` is how hard the norm pulls x back along itself."""
    for tile in range(tl.program_id(0), offset(samples, tl.cdiv(tokens, ROWS)), tl.num_programs(0)):
        sample, token, row, stop = token_tile(tile, tokens, ROWS)
        own_x, own_d_y = x + offset(sample, x_sample_stride), d_y + offset(sample, d_y_sample_stride)
        alpha, beta = alphas + offset(sample, branches), betas + offset(sample, columns)
        d_pre = tl.zeros((ROWS, N), tl.float32)
        for column in range(0, width, COLUMNS):
            streams = load_box(own_x, x_stride, token, tokens, n, column, width, ROWS, N, COLUMNS)
            seed = load_wide(own_d_y, d_y_stride, token, tokens, column, width, ROWS, COLUMNS)
            d_pre += tl.sum(streams * seed[:, None, :], 2)
        r = load_vector(inv_rms, row, stop, ROWS)[:, None]
        logits, v = _branch(mix, r, alpha, beta, row, stop, columns, 0, n, ROWS, N)
        gate, slope = sigmoid(logits)
        store_tile(pre, n, row, stop, 0, n, gate + hc_eps)
        along = _branch_backward(d_mix, summands, d_pre * slope, v, r, alpha, row, stop, columns, 0, n)
        if d_h_post is not None:
            logits, v = _branch(mix, r, alpha + 1, beta, row, stop, columns, n, n, ROWS, N)
            d_post = 2 * sigmoid(logits)[1] * load_wide(d_h_post, n, row, stop, 0, n, ROWS, N)
            along += _branch_backward(d_mix, summands, d_post, v, r, alpha + 1, row, stop, columns, n, n)
            _logits, v_res = _branch(mix, r, alpha + 2, beta, row, stop, columns, 2 * n, n * n, ROWS, N * N)
            d_res = load_wide(d_res_logits, n * n, row, stop, 0, n * n, ROWS, N * N)
            along += _branch_backward(d_mix, summands, d_res, v_res, r, alpha + 2, row, stop, columns, 2 * n, n * n)
        store_vector(pull, row, stop, along / tl.cast(offset(n, width), tl.float32))


@kernel
def project_backward(
    d_x, d_mix, d_mix_sample_stride, d_mix_plane_stride, d_mix_stride,
    folded, folded_sample_stride, folded_plane_stride, folded_stride, pre, pull, inv_rms,
    d_y, d_y_sample_stride, d_y_stride, d_residual, d_residual_sample_stride, d_residual_stride,
    x, x_sample_stride, x_stride, samples, tokens, n, width, columns,
    TERMS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """d_x through the projection, the norm, y and the residual, written once. `pre` is [n, samples, tokens]."""
    across = tl.cdiv(width, COLUMNS)
    for tile in range(tl.program_id(0), offset(samples, tl.cdiv(tokens, ROWS)) * across * n, tl.num_programs(0)):
        sample, token, row, stop = token_tile(tile // (across * n), tokens, ROWS)
        column, stream = tile // n % across * COLUMNS, tile % n
        feature, end = offset(stream, width) + column, offset(stream + 1, width)
        total = product(
            d_mix + offset(sample, d_mix_sample_stride), d_mix_plane_stride, d_mix_stride,
            folded + offset(sample, folded_sample_stride), folded_plane_stride, folded_stride,
            token, tokens, feature, end, 0, columns, TERMS, TERMS, False, False, ROWS, COLUMNS, DEPTH,
        )  # fmt: skip
        part = load_wide(x + offset(sample, x_sample_stride), x_stride, token, tokens, feature, end, ROWS, COLUMNS)
        normalised = part * load_vector(inv_rms, row, stop, ROWS)[:, None]
        total -= load_vector(pull, row, stop, ROWS)[:, None] * normalised
        gate = load_vector(pre + offset(stream, samples) * tokens, row, stop, ROWS)[:, None]
        own_d_y = d_y + offset(sample, d_y_sample_stride)
        total += gate * load_wide(own_d_y, d_y_stride, token, tokens, column, width, ROWS, COLUMNS)
        if d_residual is not None:
            own_d_residual = d_residual + offset(sample, d_residual_sample_stride)
            total += load_wide(own_d_residual, d_residual_stride, token, tokens, feature, end, ROWS, COLUMNS)
        store_tile(d_x, offset(n, width), row, stop, feature, end, total)


@kernel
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


@kernel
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
