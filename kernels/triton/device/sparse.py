# mypy: allow-untyped-defs
"""What sparse attention and its loss do between their products. The arrays are as in gathered.py."""

import triton
import triton.language as tl

from .gathered import in_rows
from .numerics import INFINITY, relu
from .tiles import kernel, load_tile, load_vector, offset, positions, store_tile, store_vector


@triton.jit
def _live(rows, j, SLOTS: tl.constexpr):
    return tl.load(rows + j + tl.arange(0, SLOTS)).to(tl.float32) > 0


@triton.jit
def _shift(top):
    return tl.where(top == -INFINITY, 0.0, top)


@triton.jit
def _live_tile(array, slots, head, heads, j, live, HEADS: tl.constexpr):
    return tl.where(live[None, :], load_tile(array, slots, head, heads, j, slots, HEADS, live.shape[0]), 0.0)


@triton.jit
def _logits(dots, slots, head, heads, j, live, scale, HEADS: tl.constexpr):
    tile = scale * load_tile(dots, slots, head, heads, j, slots, HEADS, live.shape[0])
    return tl.where(live[None, :], tile, -INFINITY)


@kernel
def softmax(
    dots, d_probabilities, maximum, exp_sum, d_sinks, sinks, rows, counts, queries, band, band_rows, slots,
    heads, scale, HEADS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """Replaces the dots by probabilities. Backward also replaces their gradient by that of the dots."""
    tiles = tl.cdiv(heads, HEADS)
    for task in range(tl.program_id(0), band_rows * tiles, tl.num_programs(0)):
        t, head = task // tiles, task % tiles * HEADS
        count, chosen = tl.load(in_rows(counts, t, band_rows, 1)), in_rows(rows, t, band_rows, slots)
        own = in_rows(dots, t, band_rows, offset(heads, slots))
        if d_probabilities is not None:
            seeds = in_rows(d_probabilities, t, band_rows, offset(heads, slots))
        sink = load_vector(in_rows(sinks, 0, 1, heads), head, heads, HEADS)
        top, total, mean = sink, tl.exp(sink - _shift(sink)), tl.zeros((HEADS,), tl.float32)
        for j in range(0, count, SLOTS):
            live = _live(chosen, j, SLOTS)
            logits = _logits(own, slots, head, heads, j, live, scale, HEADS)
            new_top = tl.maximum(top, tl.max(logits, 1))
            weights, decay = tl.exp(logits - _shift(new_top)[:, None]), tl.exp(top - _shift(new_top))
            top, total = new_top, total * decay + tl.sum(weights, 1)
            if d_probabilities is not None:
                mean = mean * decay + tl.sum(weights * _live_tile(seeds, slots, head, heads, j, live, HEADS), 1)
        share = tl.where(total == 0, 0.0, 1 / total)
        mean *= share
        for j in range(0, count, SLOTS):
            live = _live(chosen, j, SLOTS)
            weights = tl.exp(_logits(own, slots, head, heads, j, live, scale, HEADS) - _shift(top)[:, None])
            p = tl.where(live[None, :], weights * share[:, None], 0.0)
            store_tile(own, slots, head, heads, j, slots, p)
            if d_probabilities is not None:
                gap = _live_tile(seeds, slots, head, heads, j, live, HEADS) - mean[:, None]
                store_tile(seeds, slots, head, heads, j, slots, tl.where(live[None, :], scale * p * gap, 0.0))
        if d_probabilities is None:
            top = tl.where(total == total, top, total)  # tl.max passes over NaN
            store_vector(in_rows(maximum, band + t, queries, heads), head, heads, top)
            store_vector(in_rows(exp_sum, band + t, queries, heads), head, heads, total)
        else:
            sunk = tl.exp(sink - _shift(top)) * share
            store_vector(in_rows(d_sinks, band + t, queries, heads), head, heads, -mean * sunk)


@triton.jit
def _real(head, heads, HEADS: tl.constexpr):
    return positions(HEADS)[:, None] < tl.cast(heads - head, tl.float32)


@triton.jit
def _fold(top, total, logs):
    """One step of each column's running maximum and sum of exponentials."""
    new_top = tl.maximum(top, tl.max(logs, 0))
    return new_top, total * tl.exp(top - _shift(new_top)) + tl.sum(tl.exp(logs - _shift(new_top)[None, :]), 0)


@triton.jit
def _slot_logs(
    dots, maximum, exp_sum, heads, scale, index_dots, weights, index_heads, slots, j, live,
    HEADS: tl.constexpr, INDEX_HEADS: tl.constexpr,
):  # fmt: skip
    """The logarithm of the attention's mass on each slot, and the indexer's score; -inf for an empty one."""
    top, total = tl.full(live.shape, -INFINITY, tl.float32), tl.zeros(live.shape, tl.float32)
    for head in range(0, heads, HEADS):
        logs = scale * load_tile(dots, slots, head, heads, j, slots, HEADS, live.shape[0])
        logs -= load_vector(maximum, head, heads, HEADS)[:, None]
        logs -= tl.log(load_vector(exp_sum, head, heads, HEADS))[:, None]
        top, total = _fold(top, total, tl.where(_real(head, heads, HEADS), logs, -INFINITY))
    scores = tl.zeros(live.shape, tl.float32)
    for head in range(0, index_heads, INDEX_HEADS):
        tile = load_tile(index_dots, slots, head, index_heads, j, slots, INDEX_HEADS, live.shape[0])
        w = load_vector(weights, head, index_heads, INDEX_HEADS)
        scores += tl.sum(w[:, None] * relu(tile), 0)
    return tl.where(live, top + tl.log(total), -INFINITY), tl.where(live, scores, -INFINITY)


@triton.jit
def _add_logs(top, total, logs):
    new_top = tl.maximum(top, logs)
    return new_top, total * tl.exp(top - _shift(new_top)) + tl.exp(logs - _shift(new_top))


@triton.jit
def _over_lanes(top, total):
    """The maximum and the logarithm of the sum, each in a vector of one."""
    peak = tl.max(top[None, :], 1)
    return peak, tl.log(tl.sum((total * tl.exp(top - peak))[None, :], 1))


@kernel
def divergence(
    kl, d_scores, dots, index_dots, maximum, exp_sum, weights, rows, counts, queries, band, band_rows, slots,
    heads, index_heads, scale, HEADS: tl.constexpr, INDEX_HEADS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """Each query's KL, and the gradient of its scores [batch, band_rows, slots]. The first pass finds both norms."""
    for t in range(tl.program_id(0), band_rows, tl.num_programs(0)):
        count, chosen = tl.load(in_rows(counts, t, band_rows, 1)), in_rows(rows, t, band_rows, slots)
        teacher = in_rows(dots, t, band_rows, offset(heads, slots))
        student = in_rows(index_dots, t, band_rows, offset(index_heads, slots))
        top, total = in_rows(maximum, band + t, queries, heads), in_rows(exp_sum, band + t, queries, heads)
        w = in_rows(weights, band + t, queries, index_heads)
        p_top, p_total = tl.full((SLOTS,), -INFINITY, tl.float32), tl.zeros((SLOTS,), tl.float32)
        y_top, y_total = tl.full((SLOTS,), -INFINITY, tl.float32), tl.zeros((SLOTS,), tl.float32)
        for j in range(0, count, SLOTS):
            live = _live(chosen, j, SLOTS)
            masses, scores = _slot_logs(
                teacher, top, total, heads, scale, student, w, index_heads, slots, j, live, HEADS, INDEX_HEADS
            )
            p_top, p_total = _add_logs(p_top, p_total, masses)
            y_top, y_total = _add_logs(y_top, y_total, scores)
        p_peak, p_norm = _over_lanes(p_top, p_total)
        y_peak, y_norm = _over_lanes(y_top, y_total)
        terms = tl.zeros((SLOTS,), tl.float32)
        for j in range(0, count, SLOTS):
            live = _live(chosen, j, SLOTS)
            masses, scores = _slot_logs(
                teacher, top, total, heads, scale, student, w, index_heads, slots, j, live, HEADS, INDEX_HEADS
            )
            log_p, log_y = masses - p_peak - p_norm, scores - y_peak - y_norm
            p = tl.exp(log_p)
            terms += tl.where(live, p * (tl.where(p == 0, 0.0, log_p) - log_y), 0.0)
            store_vector(in_rows(d_scores, t, band_rows, slots), j, slots, tl.where(live, tl.exp(log_y) - p, 0.0))
        tl.store(in_rows(kl, band + t, queries, 1), tl.sum(terms))


@kernel
def through_relu(
    dots, d_weights, d_scores, weights, rows, counts, queries, band, band_rows, slots, heads,
    HEADS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """Replaces the indexer's dots by their gradient."""
    tiles = tl.cdiv(heads, HEADS)
    for task in range(tl.program_id(0), band_rows * tiles, tl.num_programs(0)):
        t, head = task // tiles, task % tiles * HEADS
        own, total = in_rows(dots, t, band_rows, offset(heads, slots)), tl.zeros((HEADS,), tl.float32)
        w = load_vector(in_rows(weights, band + t, queries, heads), head, heads, HEADS)
        for j in range(0, tl.load(in_rows(counts, t, band_rows, 1)), SLOTS):
            tile = _live_tile(own, slots, head, heads, j, _live(in_rows(rows, t, band_rows, slots), j, SLOTS), HEADS)
            gap = load_vector(in_rows(d_scores, t, band_rows, slots), j, slots, SLOTS)[None, :]
            total += tl.sum(relu(tile) * gap, 1)
            store_tile(own, slots, head, heads, j, slots, tl.where(tile <= 0, 0.0, w[:, None] * gap))
        store_vector(in_rows(d_weights, band + t, queries, heads), head, heads, total)
