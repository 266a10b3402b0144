# mypy: allow-untyped-defs
"""Sparse attention, fused as fused.py describes.

As in flash attention, probabilities and the logits' gradients are rounded to the keys' dtype before a product.
"""

import triton
import triton.language as tl

from .fused import (
    add_slot_terms,
    afresh,
    entry_rows_of,
    head_tile,
    load_rows,
    logits_of,
    real_heads,
    rows_at,
    store_rows,
    unchained,
)
from .neighbours import is_finished, mark_unfinished, query_tile, seen_by_heads
from .numerics import INFINITY, dot
from .slots import entry_slots, in_rows, readers, wanted_entries
from .softmax import inverse_of, reported_maximum, shift_of, softmax_step, weighted
from .tiles import kernel, offset


@triton.jit
def _step_count(window_kv, indices, top_k, sees, SLOTS: tl.constexpr):
    """Tiles of the window, and then of entries. A query with no key gets one that is empty."""
    _, seen, _, recent = sees
    window_steps = 0 if window_kv is None else tl.cdiv(recent, SLOTS)
    return tl.maximum(window_steps + tl.cdiv(entry_slots(indices, top_k, seen), SLOTS), 1)


@triton.jit
def _keys_of_step(step, compressed_kv, window_kv, indices, t, queries, top_k, sees, SLOTS: tl.constexpr):
    """The array that they lie in, their rows, which slots are filled, and whether they are the window's."""
    first_entry, seen, first_token, recent = sees
    if window_kv is None:
        source, in_window = compressed_kv, False
        rows, live = entry_rows_of(indices, t, queries, top_k, first_entry, seen, step * SLOTS, SLOTS)
    else:
        slot = (step - tl.cdiv(recent, SLOTS)) * SLOTS
        in_window = slot < 0
        source = window_kv if compressed_kv is None else tl.where(in_window, window_kv, compressed_kv)
        wanted = wanted_entries(indices, t, queries, top_k, tl.maximum(slot, 0), SLOTS)
        wanted = tl.where(in_window, step * SLOTS + tl.arange(0, SLOTS), wanted)
        rows = tl.where(in_window, first_token, first_entry).to(tl.int64) + wanted
        live = (wanted >= 0) & (wanted < tl.where(in_window, recent, seen))
    return source, rows, live, in_window


@kernel
def attend(
    output, softmax_max, softmax_sum, query, query_rope, compressed_kv, entry_ropes, window_kv, sinks, indices, visible,
    unfinished, queries, entry_rows, window_rows, top_k, scale,
    N: tl.constexpr, D: tl.constexpr, ROPE: tl.constexpr, QUERIES: tl.constexpr,
    HEADS: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr, ROPE_WIDTH: tl.constexpr,
):  # fmt: skip
    """A program serves a tile of heads: one query's, or as neighbours.py describes."""
    t, own, h, real, sees, is_served = query_tile(visible, queries, N, HEADS, QUERIES)
    if unfinished is not None and QUERIES == 1:  # noqa: SIM102 (the first is decided as it compiles)
        if is_finished(unfinished + own + h, real):
            return
    q, q_rope = load_rows(query + own * D, h, real, D, D, WIDTH), None
    if compressed_kv is not None:
        compressed_kv = in_rows(compressed_kv, 0, entry_rows, D)
    if window_kv is not None:
        window_kv = in_rows(window_kv, 0, window_rows, D)
    if ROPE:
        q_rope = load_rows(query_rope + own * ROPE, h, real, ROPE, ROPE, ROPE_WIDTH)
        entry_ropes = in_rows(entry_ropes, 0, entry_rows, ROPE)

    top, total = tl.full((HEADS,), -INFINITY, tl.float32), tl.zeros((HEADS,), tl.float32)
    sums, steps = tl.zeros((HEADS, WIDTH), tl.float32), _step_count(window_kv, indices, top_k, sees, SLOTS)
    tl.assume(steps > 0)
    for step in tl.range(0, steps, disable_licm=True):
        source, rows, live, in_window = _keys_of_step(
            step, compressed_kv, window_kv, indices, t, queries, top_k, sees, SLOTS
        )
        keys = load_rows(source, rows, live, D, D, WIDTH)
        key_ropes = load_rows(entry_ropes, rows, live, ROPE, ROPE, ROPE_WIDTH) if ROPE else None
        logits = logits_of(q, keys, q_rope, key_ropes, scale, step >= -top_k)
        seen = seen_by_heads(visible, t, queries, h, real, rows, live, in_window, N, QUERIES)
        top, weights, decay = softmax_step(top, tl.where(seen, logits, -INFINITY), 1)
        total = total * decay + tl.sum(weights, 1)
        sums = dot(weights.to(keys.dtype), keys, sums * decay[:, None])

    if QUERIES > 1:
        mark_unfinished(unfinished + own + h, real, is_served, tl.sum(tl.abs(sums), 1))
    has_keys, decay = total != 0, 1.0
    if sinks is not None:
        sink = tl.load(in_rows(sinks, 0, 1, N) + (own + h) % N, real, 0)
        top, sunk, decay = softmax_step(top, sink[:, None], 1)
        total = total * decay + tl.sum(sunk, 1)
    store_rows(output + own * (D + ROPE), h, real, sums * tl.where(has_keys, decay / total, 0.0)[:, None], D + ROPE, D)
    if ROPE:
        store_rows(output + own * (D + ROPE) + D, h, real, tl.zeros_like(q_rope), D + ROPE, ROPE)
    tl.store(softmax_max + own + h, reported_maximum(top, total), real)
    tl.store(softmax_sum + own + h, total, real)


@triton.jit
def _weights(logits, top):
    """Probabilities times their sum. The bound matters if the forward rounded a huge logit another way."""
    return tl.exp(tl.minimum(logits - top, 0.0, propagate_nan=tl.PropagateNan.ALL))


@kernel
def query_gradients(
    d_query, d_query_rope, sink_terms, means, d_output, output, softmax_max, softmax_sum,
    query, query_rope, compressed_kv, entry_ropes, window_kv, sinks, indices, visible,
    unfinished, queries, entry_rows, window_rows, top_k, scale,
    N: tl.constexpr, D: tl.constexpr, ROPE: tl.constexpr, QUERIES: tl.constexpr,
    HEADS: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr, ROPE_WIDTH: tl.constexpr,
):  # fmt: skip
    """A program serves a tile of heads: one query's, or as neighbours.py describes.

    It also leaves Σ p·dp in `means`, for the keys' gradient.
    """
    t, own, h, real, sees, _ = query_tile(visible, queries, N, HEADS, QUERIES)
    if unfinished is not None and QUERIES == 1:  # noqa: SIM102 (the first is decided as it compiles)
        if is_finished(unfinished + own + h, real):
            return
    d_output, output = d_output + own * (D + ROPE), output + own * (D + ROPE)
    mean, size = tl.zeros((HEADS,), tl.float32), tl.zeros((HEADS,), tl.float32)
    for column in range(0, D, 64):  # whole, the two tiles would not fit in registers
        pointers, mask = rows_at(column, h, real, D + ROPE, 64, 64)
        mask = mask & (tl.arange(0, 64)[None, :] < D - column)
        part = tl.load(output + pointers, mask, 0).to(tl.float32)
        mean, size = mean + tl.sum(part * tl.load(d_output + pointers, mask, 0), 1), size + tl.sum(tl.abs(part), 1)
    top = shift_of(tl.load(softmax_max + own + h, real, 0))
    tl.store(means + own + h, mean, real)
    if sink_terms is not None:
        sink = tl.load(in_rows(sinks, 0, 1, N) + (own + h) % N, real, 0)
        sunk = _weights(sink, top) * inverse_of(tl.load(softmax_sum + own + h, real, 0))
        tl.store(sink_terms + own + h, tl.where(size == 0, 0.0, -mean * sunk), real)  # padding's cotangent may be NaN

    q, q_rope = load_rows(query + own * D, h, real, D, D, WIDTH), None
    cotangent = load_rows(d_output, h, real, D + ROPE, D, WIDTH)
    if compressed_kv is not None:
        compressed_kv = in_rows(compressed_kv, 0, entry_rows, D)
    if window_kv is not None:
        window_kv = in_rows(window_kv, 0, window_rows, D)
    if ROPE:
        q_rope = load_rows(query_rope + own * ROPE, h, real, ROPE, ROPE, ROPE_WIDTH)
        entry_ropes = in_rows(entry_ropes, 0, entry_rows, ROPE)

    # Under a loss scale, float16 has no room to divide by the sum last. Within `top`, it needs no more registers.
    DIVIDES_FIRST: tl.constexpr = q.dtype == tl.float16
    if DIVIDES_FIRST:
        top += tl.log(tl.maximum(tl.load(softmax_sum + own + h, real, 0), 1.0))

    d_q, d_q_rope = tl.zeros((HEADS, WIDTH), tl.float32), tl.zeros((HEADS, ROPE_WIDTH), tl.float32)
    steps = _step_count(window_kv, indices, top_k, sees, SLOTS)
    tl.assume(steps > 0)
    for step in tl.range(0, steps, disable_licm=True):
        source, rows, live, in_window = _keys_of_step(
            step, compressed_kv, window_kv, indices, t, queries, top_k, sees, SLOTS
        )
        seen = seen_by_heads(visible, t, queries, h, real, rows, live, in_window, N, QUERIES)
        keys, always = load_rows(source, rows, live, D, D, WIDTH), step >= -top_k
        key_ropes = load_rows(entry_ropes, rows, live, ROPE, ROPE, ROPE_WIDTH) if ROPE else None
        weights = _weights(logits_of(q, keys, q_rope, key_ropes, scale, always), top[:, None])
        d_logits = unchained(dot(cotangent, tl.trans(keys), None) - mean[:, None], weights, always)
        d_logits = tl.where(seen, d_logits, 0.0).to(keys.dtype)
        d_q = dot(d_logits, keys, d_q)
        if ROPE:
            d_q_rope = dot(d_logits, key_ropes, d_q_rope)

    own, h = afresh(own, top_k), afresh(h, top_k)
    if QUERIES > 1:
        _, own, _, _, _, is_served = query_tile(afresh(visible, top_k), afresh(queries, top_k), N, HEADS, QUERIES)
        mark_unfinished(unfinished + own + h, real, is_served, tl.sum(tl.abs(d_q), 1) + tl.sum(tl.abs(d_q_rope), 1))
    factor = scale if DIVIDES_FIRST else scale * inverse_of(tl.load(softmax_sum + own + h, real, 0))[:, None]
    if d_query is not None:
        store_rows(d_query + own * D, h, real, weighted(d_q, factor), D, D)
    if d_query_rope is not None:
        store_rows(d_query_rope + own * ROPE, h, real, weighted(d_q_rope, factor), ROPE, ROPE)


@kernel
def key_gradients(
    d_keys, d_key_ropes, means, d_output, softmax_max, softmax_sum, query, query_rope, kv, key_ropes, indices, spans,
    queries, key_rows, band, band_rows, target_rows, top_k, pieces, halvings, scale,
    N: tl.constexpr, D: tl.constexpr, ROPE: tl.constexpr, IN_ORDER: tl.constexpr,
    HEADS: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr, ROPE_WIDTH: tl.constexpr,
):  # fmt: skip
    """A program holds a tile of keys, and sums over all the heads and queries that it serves before it writes.

    With `indices`, a tile is one query's, and its terms go where `add_slot_terms` puts them. Without, it is SLOTS
    neighbouring rows. Their readers are cut into `pieces`, each with its own gradient: [batch, pieces, key_rows, D].
    """
    TILES: tl.constexpr = (N + HEADS - 1) // HEADS
    spans, task, piece = in_rows(spans, 0, queries, 4), tl.program_id(0) // pieces, tl.program_id(0) % pieces
    if indices is None:
        rows = offset(task, SLOTS) + tl.arange(0, SLOTS)
        filled = rows < key_rows
        first, stop = readers(spans, 0, queries, task * SLOTS, task * SLOTS + SLOTS, halvings)
        each = tl.cdiv(tl.maximum(stop - first, 0), pieces)
        first, stop = first + piece * each, tl.minimum(first + piece * each + each, stop)
    else:
        first = band + task
        first_entry, seen = tl.load(spans + offset(first, 4)), tl.load(spans + offset(first, 4) + 1)
        rows, filled = entry_rows_of(indices, first, queries, top_k, first_entry, seen, piece * SLOTS, SLOTS)
        stop = first + tl.max(filled.to(tl.int32))

    total, rope_total = tl.zeros((SLOTS, WIDTH), tl.float32), tl.zeros((SLOTS, ROPE_WIDTH), tl.float32)
    steps = (stop - first) * TILES
    if steps > 0:
        k = load_rows(in_rows(kv, 0, key_rows, D), rows, filled, D, D, WIDTH)
        k_rope = (
            load_rows(in_rows(key_ropes, 0, key_rows, ROPE), rows, filled, ROPE, ROPE, ROPE_WIDTH) if ROPE else None
        )
        tl.assume(steps > 0)
        for step in tl.range(0, steps, disable_licm=True):
            t, own, h, real = head_tile(offset(first, TILES) + step, queries, N, HEADS)
            # Each head's query and cotangent are neighbouring rows, so one product gives both logits and dp.
            pair, is_query = afresh(tl.arange(0, 2 * HEADS) // 2, step + top_k), tl.arange(0, 2 * HEADS) % 2 == 0
            sound, counts, always = real_heads(pair, own, N, HEADS), real[None, :], step >= -top_k
            if indices is None:
                # A head that holds NaN is read as zeros, or it would spoil keys that it does not see. Its mean, which
                # is NaN too, still reaches the others.
                row, count = tl.load(spans + t * 4), tl.load(spans + t * 4 + 1)
                sound &= tl.where(count > 0, tl.abs(tl.load(means + own + pair, sound, 0)), INFINITY) < INFINITY
                counts &= ((rows >= row) & (rows < row + count))[:, None]
            of_query, mask = rows_at(query + own * D, pair, sound, D, D, WIDTH)
            of_cotangent, mask = rows_at(d_output + own * (D + ROPE), pair, sound, D + ROPE, D, WIDTH)
            both = tl.load(tl.where(is_query[:, None], of_query, of_cotangent), mask, 0)
            products = unchained(dot(k, tl.trans(both), None), scale, always)
            if ROPE:
                q_rope = load_rows(query_rope + own * ROPE, pair, sound & is_query, ROPE, ROPE, ROPE_WIDTH)
                products += unchained(dot(k_rope, tl.trans(q_rope), None), scale, always)
            logits, scaled_d_p = tl.split(tl.reshape(products, (SLOTS, HEADS, 2)))
            top, mean = shift_of(tl.load(softmax_max + own + h, real, 0)), tl.load(means + own + h, real, 0)
            p = _weights(logits, top[None, :]) * inverse_of(tl.load(softmax_sum + own + h, real, 0))[None, :]
            d_dots = p * (scaled_d_p - scale * mean[None, :])
            weights = tl.interleave(tl.where(counts, d_dots, 0.0), tl.where(counts, p, 0.0)).to(k.dtype)
            total = dot(weights, both, total)
            if ROPE:
                rope_total = dot(weights, q_rope, rope_total)

    if indices is None:
        store_rows(in_rows(d_keys, offset(piece, key_rows), offset(pieces, key_rows), D), rows, filled, total, D, D)
        if ROPE:
            d_key_ropes = in_rows(d_key_ropes, offset(piece, key_rows), offset(pieces, key_rows), ROPE)
            store_rows(d_key_ropes, rows, filled, rope_total, ROPE, ROPE)
    elif steps > 0:
        slot = afresh(piece * SLOTS, top_k)
        rows, filled = entry_rows_of(indices, first, queries, top_k, first_entry, seen, slot, SLOTS)
        # With a mask, the atomics would spill registers. So an empty slot adds to the row before the keys'.
        rows, filled = tl.where(filled, rows, -1), tl.full((SLOTS,), True, tl.int1)
        place = offset(task, target_rows // band_rows) + slot
        if ROPE:
            add_slot_terms(in_rows(d_key_ropes, 0, target_rows, ROPE), rows, filled, rope_total, place, ROPE, IN_ORDER)
        add_slot_terms(in_rows(d_keys, 0, target_rows, D), rows, filled, total, place, D, IN_ORDER)
