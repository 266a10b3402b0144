# mypy: allow-untyped-defs
"""The sparse loss, fused as fused.py describes. One number for each slot and tile of heads passes through memory."""

import triton
import triton.language as tl

from .fused import add_slot_terms, afresh, entry_rows_of, head_tile, load_rows, logits_of, store_rows, unchained
from .numerics import INFINITY, dot, relu
from .slots import entry_slots, in_rows, load_visible
from .softmax import add_logits, divergence_terms, over_lanes, shift_of, weighted
from .tiles import kernel, offset

# The dots' gradient is rounded with its largest possible value here, since float16 would lose small ones.
_LIFT = tl.constexpr(2.0**14)


@triton.jit
def _step_count(indices, top_k, seen, slots, SLOTS: tl.constexpr):
    """A query with no entry gets one tile, which is empty."""
    return tl.maximum(tl.cdiv(tl.minimum(entry_slots(indices, top_k, seen), slots), SLOTS), 1)


@kernel
def teacher_masses(
    masses, softmax_max, softmax_sum, query, query_rope, compressed_kv, entry_ropes, indices, visible,
    queries, entry_rows, band, band_rows, slots, top_k, scale,
    N: tl.constexpr, D: tl.constexpr, ROPE: tl.constexpr,
    HEADS: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr, ROPE_WIDTH: tl.constexpr,
):  # fmt: skip
    """`masses` [batch, band_rows, tiles, slots] gets the logarithm of what each tile of heads gives each slot."""
    TILES: tl.constexpr = (N + HEADS - 1) // HEADS
    t, own, h, real = head_tile(offset(band, TILES) + tl.program_id(0), queries, N, HEADS)
    first_entry, seen, _, _ = load_visible(visible, t, queries)
    masses = in_rows(masses, tl.program_id(0), band_rows * TILES, slots)
    q, q_rope = load_rows(query + own * D, h, real, D, D, WIDTH), None
    top, log_sum = tl.load(softmax_max + own + h, real, 0), tl.log(tl.load(softmax_sum + own + h, real, 1))
    compressed_kv = in_rows(compressed_kv, 0, entry_rows, D)
    if ROPE:
        q_rope = load_rows(query_rope + own * ROPE, h, real, ROPE, ROPE, ROPE_WIDTH)
        entry_ropes = in_rows(entry_ropes, 0, entry_rows, ROPE)
    steps = _step_count(indices, top_k, seen, slots, SLOTS)
    tl.assume(steps > 0)
    for step in tl.range(0, steps, disable_licm=True):
        rows, live = entry_rows_of(indices, t, queries, top_k, first_entry, seen, step * SLOTS, SLOTS)
        keys = load_rows(compressed_kv, rows, live, D, D, WIDTH)
        key_ropes = load_rows(entry_ropes, rows, live, ROPE, ROPE, ROPE_WIDTH) if ROPE else None
        logs = logits_of(q, keys, q_rope, key_ropes, scale, step >= -top_k) - top[:, None] - log_sum[:, None]
        logs = tl.where(real[:, None], logs, -INFINITY)
        peak = shift_of(tl.max(logs, 0))
        shares = tl.exp(logs - peak[None, :])
        tl.store(masses + step * SLOTS + tl.arange(0, SLOTS), peak + tl.log(tl.sum(shares, 0)))


@triton.jit
def _slot_logs(masses, slots, step, live, dots, w, real, TEACHERS: tl.constexpr):
    """The logarithm of the attention's mass on each slot, and the indexer's score; -inf for an empty one."""
    top, total = tl.full(live.shape, -INFINITY, tl.float32), tl.zeros(live.shape, tl.float32)
    for tile in tl.static_range(TEACHERS):
        logs = tl.load(masses + offset(tile, slots) + step * live.shape[0] + tl.arange(0, live.shape[0]), live, 0)
        top, total = add_logits(top, total, logs)
    scores = tl.sum(tl.where(real[:, None], w[:, None] * relu(dots), 0.0), 0)
    return tl.where(live, top + tl.log(total), -INFINITY), tl.where(live, scores, -INFINITY)


@kernel
def divergence(
    kl, d_query, d_keys, d_weights, masses, index_query, index_key, weights, token_weights, indices, visible,
    queries, entry_rows, band, band_rows, target_rows, slots, top_k,
    N: tl.constexpr, D: tl.constexpr, TEACHERS: tl.constexpr, IN_ORDER: tl.constexpr,
    HEADS: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """A program works out one query's KL and gradients. All N heads of the indexer fit a tile.

    The first pass finds both norms. The keys' terms go where `add_slot_terms` puts them.
    """
    t, own, h, real = head_tile(band + tl.program_id(0), queries, N, HEADS)
    first_entry, seen, _, _ = load_visible(visible, t, queries)
    masses = in_rows(masses, tl.program_id(0), band_rows, offset(TEACHERS, slots))
    q, w = load_rows(index_query + own * D, h, real, D, D, WIDTH), tl.load(weights + own + h, real, 0)
    index_key, steps = in_rows(index_key, 0, entry_rows, D), _step_count(indices, top_k, seen, slots, SLOTS)
    tl.assume(steps > 0)

    p_top, p_total = tl.full((SLOTS,), -INFINITY, tl.float32), tl.zeros((SLOTS,), tl.float32)
    y_top, y_total = p_top, p_total
    for step in tl.range(0, steps, disable_licm=True):
        rows, live = entry_rows_of(indices, t, queries, top_k, first_entry, seen, step * SLOTS, SLOTS)
        dots = dot(q, tl.trans(load_rows(index_key, rows, live, D, D, WIDTH)), None)
        logs, scores = _slot_logs(masses, slots, step, live, dots, w, real, TEACHERS)
        p_top, p_total = add_logits(p_top, p_total, logs)
        y_top, y_total = add_logits(y_top, y_total, scores)
    p_peak, p_norm = over_lanes(p_top, p_total)
    y_peak, y_norm = over_lanes(y_top, y_total)

    factor = 1.0 if token_weights is None else tl.load(in_rows(token_weights, t, queries, 1))
    largest = tl.maximum(tl.max(tl.abs(w)), 2.0**-100)
    shares, unit = w / largest, factor * largest / _LIFT
    terms, d_w = tl.zeros((SLOTS,), tl.float32), tl.zeros((HEADS,), tl.float32)
    d_q = tl.zeros((HEADS, WIDTH), tl.float32)
    for step in tl.range(0, steps, disable_licm=True):
        rows, live = entry_rows_of(indices, t, queries, top_k, first_entry, seen, step * SLOTS, SLOTS)
        keys = load_rows(index_key, rows, live, D, D, WIDTH)
        dots = dot(q, tl.trans(keys), None)
        logs, scores = _slot_logs(masses, slots, step, live, dots, w, real, TEACHERS)
        slot_terms, d_scores = divergence_terms(logs - p_peak - p_norm, scores - y_peak - y_norm, live)
        terms += slot_terms
        if d_query is not None:
            dots = tl.where(real[:, None] & live[None, :], dots, 0.0)
            d_w += tl.sum(relu(dots) * d_scores[None, :], 1)
            d_dots = tl.where(dots <= 0, 0.0, shares[:, None] * d_scores[None, :])
            d_dots = unchained(d_dots, _LIFT, step >= -top_k).to(keys.dtype)
            d_q = dot(d_dots, keys, d_q)
            target, slot = in_rows(d_keys, 0, target_rows, D), offset(tl.program_id(0), slots) + step * SLOTS
            add_slot_terms(target, rows, live, dot(tl.trans(d_dots), q, None) * unit, slot, D, IN_ORDER)

    own, h = afresh(own, top_k), afresh(h, top_k)
    tl.store(in_rows(kl, t, queries, 1), weighted(tl.sum(terms), factor))
    if d_query is not None:
        store_rows(d_query + own * D, h, real, weighted(d_q, unit), D, D)
        tl.store(d_weights + own + h, weighted(d_w, factor), real)
