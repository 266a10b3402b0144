# mypy: allow-untyped-defs
"""What the staged attention and loss do between their products. The arrays are as in gathered.py."""

import triton
import triton.language as tl

from .numerics import INFINITY, relu
from .slots import in_rows
from .softmax import add_logits, divergence_terms, inverse_of, over_lanes, reported_maximum, shift_of, softmax_step
from .tiles import kernel, load_tile, load_vector, offset, positions, store_tile, store_vector


@triton.jit
def _live(rows, j, SLOTS: tl.constexpr):
    return tl.load(rows + j + tl.arange(0, SLOTS)).to(tl.float32) > 0


@triton.jit
def _live_tile(array, slots, head, heads, j, live, HEADS: tl.constexpr):
    return tl.where(live[None, :], load_tile(array, slots, head, heads, j, slots, HEADS, live.shape[0]), 0.0)


@triton.jit
def _logits(dots, slots, head, heads, j, live, scale, HEADS: tl.constexpr):
    tile = scale * load_tile(dots, slots, head, heads, j, slots, HEADS, live.shape[0])
    return tl.where(live[None, :], tile, -INFINITY)


@kernel
def softmax(
    probabilities, d_dots, maximum, exp_sum, means, sink_terms, dots, d_probabilities, sinks, rows, counts,
    queries, band, band_rows, slots, heads, scale, HEADS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """Fills `probabilities`, in the keys' dtype, and the statistics.

    Given `d_probabilities`, it fills `d_dots`, the band's Σ p·dp in `means` and the sinks' terms instead.
    """
    tiles = tl.cdiv(heads, HEADS)
    for task in range(tl.program_id(0), band_rows * tiles, tl.num_programs(0)):
        t, head = task // tiles, task % tiles * HEADS
        count, chosen = tl.load(in_rows(counts, t, band_rows, 1)), in_rows(rows, t, band_rows, slots)
        own, own_heads = in_rows(0, t, band_rows, offset(heads, slots)), in_rows(0, band + t, queries, heads)
        sink = load_vector(in_rows(sinks, 0, 1, heads), head, heads, HEADS)
        top, total, mean = sink, tl.exp(sink - shift_of(sink)), tl.zeros((HEADS,), tl.float32)
        for j in range(0, count, SLOTS):
            live = _live(chosen, j, SLOTS)
            top, weights, decay = softmax_step(top, _logits(dots + own, slots, head, heads, j, live, scale, HEADS), 1)
            total = total * decay + tl.sum(weights, 1)
            if d_probabilities is not None:
                d_p = _live_tile(d_probabilities + own, slots, head, heads, j, live, HEADS)
                mean = mean * decay + tl.sum(weights * d_p, 1)
        share = inverse_of(total)
        mean *= share
        for j in range(0, count, SLOTS):
            live = _live(chosen, j, SLOTS)
            weights = tl.exp(_logits(dots + own, slots, head, heads, j, live, scale, HEADS) - shift_of(top)[:, None])
            p = tl.where(live[None, :], weights * share[:, None], 0.0)
            store_tile(probabilities + own, slots, head, heads, j, slots, p)
            if d_probabilities is not None:
                gap = _live_tile(d_probabilities + own, slots, head, heads, j, live, HEADS) - mean[:, None]
                store_tile(d_dots + own, slots, head, heads, j, slots, tl.where(live[None, :], scale * p * gap, 0.0))
        if d_probabilities is None:
            store_vector(maximum + own_heads, head, heads, reported_maximum(top, total))
            store_vector(exp_sum + own_heads, head, heads, total)
        else:
            store_vector(in_rows(means, t, band_rows, heads), head, heads, mean)
            store_vector(sink_terms + own_heads, head, heads, -mean * (tl.exp(sink - shift_of(top)) * share))


@triton.jit
def _real(head, heads, HEADS: tl.constexpr):
    return positions(HEADS)[:, None] < tl.cast(heads - head, tl.float32)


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
        top, shares, decay = softmax_step(top, tl.where(_real(head, heads, HEADS), logs, -INFINITY), 0)
        total = total * decay + tl.sum(shares, 0)
    scores = tl.zeros(live.shape, tl.float32)
    for head in range(0, index_heads, INDEX_HEADS):
        tile = load_tile(index_dots, slots, head, index_heads, j, slots, INDEX_HEADS, live.shape[0])
        w = load_vector(weights, head, index_heads, INDEX_HEADS)
        scores += tl.sum(w[:, None] * relu(tile), 0)
    return tl.where(live, top + tl.log(total), -INFINITY), tl.where(live, scores, -INFINITY)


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
            p_top, p_total = add_logits(p_top, p_total, masses)
            y_top, y_total = add_logits(y_top, y_total, scores)
        p_peak, p_norm = over_lanes(p_top, p_total)
        y_peak, y_norm = over_lanes(y_top, y_total)
        terms = tl.zeros((SLOTS,), tl.float32)
        for j in range(0, count, SLOTS):
            live = _live(chosen, j, SLOTS)
            masses, scores = _slot_logs(
                teacher, top, total, heads, scale, student, w, index_heads, slots, j, live, HEADS, INDEX_HEADS
            )
            slot_terms, gaps = divergence_terms(masses - p_peak - p_norm, scores - y_peak - y_norm, live)
            terms += slot_terms
            store_vector(in_rows(d_scores, t, band_rows, slots), j, slots, gaps)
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
