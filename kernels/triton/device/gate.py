# mypy: allow-untyped-defs
"""Route and RouteGrad, one launch each. A tile is ROWS whole rows; z is logits, s scores and u the selected scores."""

import triton
import triton.language as tl

from .numerics import INFINITY, sigmoid
from .tiles import kernel, load_tile, load_vector, load_wide, offset, positions, store_tile, token_tile

EPSILON = tl.constexpr(1e-20)
LARGEST = tl.constexpr(3.4028234663852886e38)


@triton.jit
def _sqrt_softplus(z):
    """The score and its slope. exp(z / 2) stays outside the root, since it survives when exp(z) underflows."""
    half = tl.exp(-0.5 * tl.abs(z))
    e = half * half
    # log(1 + e) / e by the series of 2·atanh(e / (2 + e)): triton has no portable log1p.
    inverse = 1 / (2 + e)
    t = (e * inverse) * (e * inverse)
    ratio = 2 * inverse * (1 + t * (1 / 3 + t * (1 / 5 + t * (1 / 7 + t * (1 / 9 + t * (1 / 11 + t * (1 / 13)))))))
    root = tl.sqrt(tl.where(z < 0, ratio, z + e * ratio))
    outside = tl.where(z < 0, half, 1.0)
    return outside * root, outside / (2 * (1 + e) * root)


@triton.jit
def _scores(z, real, SCORING: tl.constexpr):
    """s and ds/dz, or for softmax s twice. `real` marks the columns that are not padding."""
    if SCORING == "softmax":
        z = tl.where(real, z, -INFINITY)
        s = tl.exp(z - tl.max(z, 1)[:, None])
        s = s / tl.sum(s, 1)[:, None]
        slope = s
    elif SCORING == "sigmoid":
        s, slope = sigmoid(z)
    else:
        s, slope = _sqrt_softplus(z)
    return s, slope


@triton.jit
def _pick(values, hit):
    """The one value in each row where `hit` is set, as a column."""
    return tl.sum(tl.where(hit, values, 0.0), 1)[:, None]


@triton.jit
def _top_k(ranked, values, allowed, top_k, SLOTS: tl.constexpr):
    """The `allowed` experts that rank highest, as floats, and their `values`. NaN ranks first; ties go to the lower."""
    expert, slot = positions(ranked.shape[1])[None, :], positions(SLOTS)[None, :]
    ranked = tl.where(allowed, tl.where(ranked == ranked, tl.minimum(ranked, LARGEST), INFINITY), -INFINITY)
    # A score of -inf can still be chosen, so taken experts are struck off a list of their own.
    free = tl.broadcast_to(tl.where(allowed, expert, INFINITY), ranked.shape)
    chosen = tl.zeros((ranked.shape[0], SLOTS), tl.float32)
    picked = tl.zeros((ranked.shape[0], SLOTS), tl.float32)
    for k in range(top_k):
        best = tl.min(tl.where(ranked == tl.max(ranked, 1)[:, None], free, INFINITY), 1)[:, None]
        hit, here = free == best, slot == tl.cast(k, tl.float32)
        chosen, picked = tl.where(here, best, chosen), tl.where(here, _pick(values, hit), picked)
        ranked, free = tl.where(hit, -INFINITY, ranked), tl.where(hit, INFINITY, free)
    return chosen, picked


@triton.jit
def _open_experts(ranked, experts, groups, top_k_groups, group_top_k, GROUPS: tl.constexpr):
    """Which experts are in the best groups."""
    expert, group = positions(ranked.shape[1])[None, :], positions(GROUPS)[None, :]
    width = tl.cast(experts // groups, tl.float32)
    merits = tl.zeros((ranked.shape[0], GROUPS), tl.float32)
    for g in range(groups):
        start = tl.cast(g, tl.float32) * width
        rest = tl.where((expert >= start) & (expert < start + width), ranked, -INFINITY)
        merit = _pick(rest, rest != rest)
        rest = tl.where(rest == rest, rest, -INFINITY)
        for _ in range(group_top_k):
            peak = tl.max(rest, 1)[:, None]
            rest = tl.where(expert == tl.min(tl.where(rest == peak, expert, INFINITY), 1)[:, None], -INFINITY, rest)
            merit += peak
        merits = tl.where(group == tl.cast(g, tl.float32), merit, merits)
    best, _best_merits = _top_k(merits, merits, group < tl.cast(groups, tl.float32), top_k_groups, GROUPS)
    is_open = tl.zeros(ranked.shape, tl.float32)
    for k in range(top_k_groups):
        starts = _pick(best, group == tl.cast(k, tl.float32)) * width
        is_open = tl.where((expert >= starts) & (expert < starts + width), 1.0, is_open)
    return is_open > 0


@triton.jit
def _gather(values, chosen, top_k):
    expert, slot = positions(values.shape[1])[None, :], positions(chosen.shape[1])[None, :]
    picked = tl.zeros(chosen.shape, tl.float32)
    for k in range(top_k):
        here = slot == tl.cast(k, tl.float32)
        picked = tl.where(here, _pick(values, expert == _pick(chosen, here)), picked)
    return picked


@triton.jit
def _scatter(values, chosen, top_k, EXPERTS: tl.constexpr):
    """Each slot's value, added into its expert's column."""
    expert, slot = positions(EXPERTS)[None, :], positions(values.shape[1])[None, :]
    dense = tl.zeros((values.shape[0], EXPERTS), tl.float32)
    for k in range(top_k):
        here = slot == tl.cast(k, tl.float32)
        dense += tl.where(expert == _pick(chosen, here), _pick(values, here), 0.0)
    return dense


@kernel
def route(
    weights, indices, kept, logits, logits_sample_stride, logits_stride, text_bias, vision_bias, image_mask, given,
    groups, top_k_groups, group_top_k, samples, tokens, experts, top_k, scale,
    SCORING: tl.constexpr, NORMALIZE: tl.constexpr, ROWS: tl.constexpr, EXPERTS: tl.constexpr, SLOTS: tl.constexpr,
    GROUPS: tl.constexpr,
):  # fmt: skip
    real = positions(EXPERTS)[None, :] < tl.cast(experts, tl.float32)
    filled = positions(SLOTS)[None, :] < tl.cast(top_k, tl.float32)
    for tile in range(tl.program_id(0), offset(samples, tl.cdiv(tokens, ROWS)), tl.num_programs(0)):
        sample, token, row, stop = token_tile(tile, tokens, ROWS)
        own_logits = logits + offset(sample, logits_sample_stride)
        z = load_wide(own_logits, logits_stride, token, tokens, 0, experts, ROWS, EXPERTS)
        s, _ = _scores(z, real, SCORING)
        values = s if SCORING == "softmax" else z
        if given is not None:
            wished = load_wide(given, top_k, row, stop, 0, top_k, ROWS, SLOTS)
            chosen = tl.minimum(tl.maximum(wished, 0.0), tl.cast(experts - 1, tl.float32))
            picked = tl.where(chosen == wished, _gather(values, chosen, top_k), float("nan"))
        else:
            bias = load_vector(text_bias + offset(sample, experts), 0, experts, EXPERTS)[None, :]
            if image_mask is not None:
                other = load_vector(vision_bias + offset(sample, experts), 0, experts, EXPERTS)[None, :]
                bias = tl.where(load_vector(image_mask, row, stop, ROWS)[:, None] != 0, other, bias)
            if GROUPS is not None:
                allowed = _open_experts(s + bias, experts, groups, top_k_groups, group_top_k, GROUPS)
            else:
                allowed = real
            chosen, picked = _top_k(s + bias, values, allowed, top_k, SLOTS)
        if SCORING == "softmax":
            u = picked
            store_tile(kept, experts, row, stop, 0, experts, z)
        else:
            store_tile(kept, top_k, row, stop, 0, top_k, picked)
            u, _ = _scores(picked, filled, SCORING)
        if NORMALIZE:
            u = u / (_pick(u, filled) + EPSILON)
        store_tile(weights, top_k, row, stop, 0, top_k, u * scale)
        store_tile(indices, top_k, row, stop, 0, top_k, chosen.to(tl.int32))


@triton.jit
def _normalize_backward(d_w, u, uses):
    """`uses` counts the slots of each score, and `d_w` is summed over them."""
    total = tl.sum(uses * u, 1)[:, None] + EPSILON
    return (d_w - uses * tl.sum(d_w * (u / total), 1)[:, None]) / total  # total² would underflow


@kernel
def route_backward(
    d_z, d_weights, d_weights_stride, d_kept, d_logits, d_logits_stride, indices, kept, tokens, experts, top_k, scale,
    SCORING: tl.constexpr, NORMALIZE: tl.constexpr, ROWS: tl.constexpr, EXPERTS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    for row in range(offset(tl.program_id(0), ROWS), tokens, tl.num_programs(0) * ROWS):
        chosen = load_tile(indices, top_k, row, tokens, 0, top_k, ROWS, SLOTS).to(tl.int32).to(tl.float32)
        d_u = scale * load_wide(d_weights, d_weights_stride, row, tokens, 0, top_k, ROWS, SLOTS)
        if SCORING == "softmax":
            real = positions(EXPERTS)[None, :] < tl.cast(experts, tl.float32)
            s, _ = _scores(load_wide(kept, experts, row, tokens, 0, experts, ROWS, EXPERTS), real, SCORING)
            d_s = _scatter(d_u, chosen, top_k, EXPERTS)
            if NORMALIZE:
                taken = _scatter(tl.full((ROWS, SLOTS), 1, tl.float32), chosen, top_k, EXPERTS)
                d_s = _normalize_backward(d_s, s, taken)
            dense = s * (d_s - tl.sum(d_s * s, 1)[:, None])
            if d_kept is not None:
                dense += load_wide(d_kept, experts, row, tokens, 0, experts, ROWS, EXPERTS)
        else:
            filled = positions(SLOTS)[None, :] < tl.cast(top_k, tl.float32)
            u, slope = _scores(load_wide(kept, top_k, row, tokens, 0, top_k, ROWS, SLOTS), filled, SCORING)
            if NORMALIZE:
                d_u = _normalize_backward(d_u, tl.where(filled, u, 0.0), 1.0)
            d_selected = d_u * slope
            if d_kept is not None:
                d_selected += load_wide(d_kept, top_k, row, tokens, 0, top_k, ROWS, SLOTS)
            dense = _scatter(d_selected, chosen, top_k, EXPERTS)
        if d_logits is not None:
            dense += load_wide(d_logits, d_logits_stride, row, tokens, 0, experts, ROWS, EXPERTS)
        store_tile(d_z, experts, row, tokens, 0, experts, dense)
