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
