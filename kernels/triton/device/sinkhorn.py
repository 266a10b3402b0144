# mypy: allow-untyped-defs
"""Sinkhorn. A tile is [row, column, token], so that every sum adds whole vectors of tokens."""

import triton
import triton.language as tl

from .tiles import kernel, load_box, offset, positions, store_box

ROW_SUM = tl.constexpr(1)
COLUMN_SUM = tl.constexpr(0)


@triton.jit
def _load(base, stride, token, tokens, n, N: tl.constexpr, TOKENS: tl.constexpr):
    matrices = load_box(base, stride, token, tokens, n, 0, n, TOKENS, N, N)
    return tl.reshape(tl.trans(tl.reshape(matrices, (TOKENS, N * N))), (N, N, TOKENS))


@triton.jit
def _store(base, token, tokens, n, m, N: tl.constexpr, TOKENS: tl.constexpr):
    store_box(base, n * n, token, tokens, n, 0, n, tl.reshape(tl.trans(tl.reshape(m, (N * N, TOKENS))), (TOKENS, N, N)))


@triton.jit
def _start(logits, n, eps, N: tl.constexpr):
    """The softmax, the loop's first matrix, and what to add to its sums: eps, or 1 where padding would give 0 / 0."""
    real = tl.broadcast_to(positions(N)[:, None], (N, logits.shape[2])) < tl.cast(n, tl.float32)
    inside = tl.where(real, 1.0, 0.0)
    logits = tl.where(inside[None, :, :] > 0, logits, -float("inf"))
    e = tl.exp(logits - tl.max(logits, 1)[:, None, :])
    softmax = e / tl.sum(e, 1)[:, None, :]
    return softmax, (softmax + eps * inside[None, :, :]) * inside[:, None, :], tl.where(real, eps, 1.0)


@triton.jit
def _normalize(m, guard, AXIS: tl.constexpr):
    return m / tl.expand_dims(tl.sum(m, AXIS) + guard, AXIS)


@triton.jit
def _normalize_backward(d_m, m, guard, AXIS: tl.constexpr):
    """`m` is the step's input."""
    total = tl.expand_dims(tl.sum(m, AXIS) + guard, AXIS)
    return (d_m - tl.expand_dims(tl.sum(d_m * (m / total), AXIS), AXIS)) / total


@kernel
def sinkhorn(y, logits, logits_stride, tokens, n, iterations, eps, N: tl.constexpr, TOKENS: tl.constexpr):
    for token in range(offset(tl.program_id(0), TOKENS), tokens, tl.num_programs(0) * TOKENS):
        _, m, guard = _start(_load(logits, logits_stride, token, tokens, n, N, TOKENS), n, eps, N)
        m = _normalize(m, guard, COLUMN_SUM)
        for _step in range(iterations - 1):
            m = _normalize(_normalize(m, guard, ROW_SUM), guard, COLUMN_SUM)
        _store(y, token, tokens, n, m, N, TOKENS)


@kernel
def sinkhorn_backward(
    d_logits, history, d_y, d_y_stride, logits, logits_stride, tokens, n, iterations, eps,
    N: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """Replays the loop into this program's part of `history` [programs, iterations, tile], then walks it back."""
    SIZE: tl.constexpr = N * N * TOKENS
    history += offset(tl.program_id(0), iterations) * SIZE
    for token in range(offset(tl.program_id(0), TOKENS), tokens, tl.num_programs(0) * TOKENS):
        softmax, first, guard = _start(_load(logits, logits_stride, token, tokens, n, N, TOKENS), n, eps, N)
        m = _normalize(first, guard, COLUMN_SUM)
        for step in range(iterations - 1):
            tl.store(history + offset(step, SIZE) + tl.arange(0, SIZE), tl.reshape(m, (SIZE,)))
            m = _normalize(_normalize(m, guard, ROW_SUM), guard, COLUMN_SUM)
        tl.debug_barrier()
        d_m = _load(d_y, d_y_stride, token, tokens, n, N, TOKENS)
        for step in range(iterations - 1):
            saved = tl.load(history + offset(iterations - 2 - step, SIZE) + tl.arange(0, SIZE))
            before = tl.reshape(saved, (N, N, TOKENS))
            d_m = _normalize_backward(d_m, _normalize(before, guard, ROW_SUM), guard, COLUMN_SUM)
            d_m = _normalize_backward(d_m, before, guard, ROW_SUM)
        tl.debug_barrier()
        d_m = _normalize_backward(d_m, first, guard, COLUMN_SUM)
        _store(d_logits, token, tokens, n, softmax * (d_m - tl.sum(d_m * softmax, 1)[:, None, :]), N, TOKENS)


# The same two over dual numbers. t_a is the tangent of a.


@triton.jit
def _dot(a, b, AXIS: tl.constexpr):
    return tl.expand_dims(tl.sum(a * b, AXIS), AXIS)


@triton.jit
def _normalize_dual(m, t_m, guard, AXIS: tl.constexpr):
    total = tl.expand_dims(tl.sum(m, AXIS) + guard, AXIS)
    m = m / total
    return m, (t_m - m * tl.expand_dims(tl.sum(t_m, AXIS), AXIS)) / total


@triton.jit
def _iterate_dual(m, t_m, guard):
    m, t_m = _normalize_dual(m, t_m, guard, ROW_SUM)
    return _normalize_dual(m, t_m, guard, COLUMN_SUM)


@triton.jit
def _normalize_backward_dual(d_m, t_d_m, m, t_m, guard, AXIS: tl.constexpr):
    total, t_total = tl.expand_dims(tl.sum(m, AXIS) + guard, AXIS), tl.expand_dims(tl.sum(t_m, AXIS), AXIS)
    m, t_m = _normalize_dual(m, t_m, guard, AXIS)
    t_mean = _dot(t_d_m, m, AXIS) + _dot(d_m, t_m, AXIS)
    d_m = (d_m - _dot(d_m, m, AXIS)) / total
    return d_m, (t_d_m - t_mean - d_m * t_total) / total


@kernel
def sinkhorn_jvp(
    t_y, t_logits, t_stride, logits, logits_stride, tokens, n, iterations, eps, N: tl.constexpr, TOKENS: tl.constexpr
):
    for token in range(offset(tl.program_id(0), TOKENS), tokens, tl.num_programs(0) * TOKENS):
        softmax, m, guard = _start(_load(logits, logits_stride, token, tokens, n, N, TOKENS), n, eps, N)
        t_m = _load(t_logits, t_stride, token, tokens, n, N, TOKENS)
        m, t_m = _normalize_dual(m, softmax * (t_m - _dot(softmax, t_m, ROW_SUM)), guard, COLUMN_SUM)
        for _step in range(iterations - 1):
            m, t_m = _iterate_dual(m, t_m, guard)
        _store(t_y, token, tokens, n, t_m, N, TOKENS)


@kernel
def sinkhorn_hvp(
    t_d_logits, history, t_d_y, t_d_y_stride, t_logits, t_stride, d_y, d_y_stride, logits, logits_stride,
    tokens, n, iterations, eps, N: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """`history` is [programs, iterations, 2, tile]."""
    SIZE: tl.constexpr = N * N * TOKENS
    history += offset(tl.program_id(0), iterations) * 2 * SIZE
    for token in range(offset(tl.program_id(0), TOKENS), tokens, tl.num_programs(0) * TOKENS):
        softmax, first, guard = _start(_load(logits, logits_stride, token, tokens, n, N, TOKENS), n, eps, N)
        t_first = _load(t_logits, t_stride, token, tokens, n, N, TOKENS)
        t_first = softmax * (t_first - _dot(softmax, t_first, ROW_SUM))
        m, t_m = _normalize_dual(first, t_first, guard, COLUMN_SUM)
        for step in range(iterations - 1):
            tl.store(history + offset(2 * step, SIZE) + tl.arange(0, SIZE), tl.reshape(m, (SIZE,)))
            tl.store(history + offset(2 * step + 1, SIZE) + tl.arange(0, SIZE), tl.reshape(t_m, (SIZE,)))
            m, t_m = _iterate_dual(m, t_m, guard)
        tl.debug_barrier()
        d_m = _load(d_y, d_y_stride, token, tokens, n, N, TOKENS)
        t_d_m = _load(t_d_y, t_d_y_stride, token, tokens, n, N, TOKENS)
        for step in range(iterations - 1):
            saved = history + offset(2 * (iterations - 2 - step), SIZE)
            before = tl.reshape(tl.load(saved + tl.arange(0, SIZE)), (N, N, TOKENS))
            t_before = tl.reshape(tl.load(saved + SIZE + tl.arange(0, SIZE)), (N, N, TOKENS))
            between, t_between = _normalize_dual(before, t_before, guard, ROW_SUM)
            d_m, t_d_m = _normalize_backward_dual(d_m, t_d_m, between, t_between, guard, COLUMN_SUM)
            d_m, t_d_m = _normalize_backward_dual(d_m, t_d_m, before, t_before, guard, ROW_SUM)
        tl.debug_barrier()
        d_m, t_d_m = _normalize_backward_dual(d_m, t_d_m, first, t_first, guard, COLUMN_SUM)
        t_mean = _dot(t_d_m, softmax, ROW_SUM) + _dot(d_m, t_first, ROW_SUM)
        t_d_m = t_first * (d_m - _dot(d_m, softmax, ROW_SUM)) + softmax * (t_d_m - t_mean)
        _store(t_d_logits, token, tokens, n, t_d_m, N, TOKENS)
