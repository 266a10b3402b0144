# mypy: allow-untyped-defs
"""Around the experts: SwiGLU, and moving whole rows by an index list."""

import triton
import triton.language as tl

from .numerics import sigmoid
from .tiles import kernel, load_vector, load_wide, offset, store_tile, store_vector


@triton.jit
def _clamp(gate, up, limit):
    """Comparisons, because min and max would swallow NaN."""
    return tl.where(gate > limit, limit, gate), tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))


@triton.jit
def _activation(gate, up, limit):
    if limit is not None:
        gate, up = _clamp(gate, up, limit)
    s, _ = sigmoid(gate)
    return gate * s * up


@triton.jit
def _activation_gradients(seed, raw_gate, raw_up, limit):
    gate, up = raw_gate, raw_up
    if limit is not None:
        gate, up = _clamp(gate, up, limit)
    s, slope = sigmoid(gate)
    d_gate, d_up = seed * up * (s + gate * slope), seed * (gate * s)
    if limit is not None:
        d_gate, d_up = tl.where(raw_gate > limit, 0.0, d_gate), tl.where(tl.abs(raw_up) > limit, 0.0, d_up)
    return d_gate, d_up


@kernel
def swiglu(out, d_y, d_y_stride, x, x_stride, tokens, width, limit, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Writes y, or d_x if it is given d_y."""
    across = tl.cdiv(width, COLUMNS)
    for tile in range(tl.program_id(0), offset(tl.cdiv(tokens, ROWS), across), tl.num_programs(0)):
        row, column = offset(tile // across, ROWS), tile % across * COLUMNS
        gate = load_wide(x, x_stride, row, tokens, column, width, ROWS, COLUMNS)
        up = load_wide(x + width, x_stride, row, tokens, column, width, ROWS, COLUMNS)
        if d_y is None:
            store_tile(out, width, row, tokens, column, width, _activation(gate, up, limit))
        else:
            seed = load_wide(d_y, d_y_stride, row, tokens, column, width, ROWS, COLUMNS)
            d_gate, d_up = _activation_gradients(seed, gate, up, limit)
            store_tile(out, offset(2, width), row, tokens, column, width, d_gate)
            store_tile(out + width, offset(2, width), row, tokens, column, width, d_up)


@triton.jit
def _row_of(sorted_indices, slot, slots):
    return tl.minimum(tl.maximum(tl.load(sorted_indices + slot).to(tl.int64), 0), slots - 1)


@kernel
def permute_rows(
    permuted, sorted_indices, x, x_sample_stride, x_stride, slot_of_row, samples, tokens, top_k, width,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """permuted[r] = x[slot_of_row[r] // K], and sorted_indices, the inverse of slot_of_row."""
    slots = offset(tokens, top_k)
    for row in range(tl.program_id(0), samples * slots, tl.num_programs(0)):
        sample, slot = row // slots, _row_of(slot_of_row, row, slots)
        store_vector(
            sorted_indices + sample * slots, slot, slots, tl.full((1,), tl.cast(row % slots, tl.int32), tl.int32)
        )
        source = x + sample * x_sample_stride + slot // top_k * x_stride
        for column in range(0, width, COLUMNS):
            store_vector(permuted + offset(row, width), column, width, load_vector(source, column, width, COLUMNS))


@kernel
def gather_rows(
    y, permuted, permuted_sample_stride, permuted_stride, sorted_indices, probs, samples, tokens, top_k, width,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """y[t] = Σₖ probs[t, k]·permuted[sorted_indices[t·K + k]]."""
    slots = offset(tokens, top_k)
    for token in range(tl.program_id(0), offset(samples, tokens), tl.num_programs(0)):
        rows = permuted + offset(token // tokens, permuted_sample_stride)
        for column in range(0, width, COLUMNS):
            total = tl.zeros((COLUMNS,), tl.float32)
            for k in range(top_k):
                slot = offset(token, top_k) + k
                part = load_vector(
                    rows + _row_of(sorted_indices, slot, slots) * permuted_stride, column, width, COLUMNS
                )
                if probs is not None:
                    part *= tl.load(probs + slot)
                total += part
            store_vector(y + offset(token, width), column, width, total)


@kernel
def scatter_rows(
    out, d_probs, x, x_sample_stride, x_stride, permuted, permuted_sample_stride, permuted_stride,
    sorted_indices, probs, samples, tokens, top_k, width,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """The transpose of `gather_rows`: out[sorted_indices[t·K + k]] = probs[t, k]·x[t], and the gradient of probs."""
    slots = offset(tokens, top_k)
    for slot in range(tl.program_id(0), samples * slots, tl.num_programs(0)):
        sample, row = slot // slots, _row_of(sorted_indices, slot, slots)
        source = x + sample * x_sample_stride + slot % slots // top_k * x_stride
        total = tl.zeros((1,), tl.float32)
        for column in range(0, width, COLUMNS):
            part = load_vector(source, column, width, COLUMNS)
            if d_probs is not None:
                gathered = permuted + sample * permuted_sample_stride + row * permuted_stride
                total += tl.sum((part * load_vector(gathered, column, width, COLUMNS))[None, :], 1)
            if out is not None:
                if probs is not None:
                    part *= tl.load(probs + slot)
                store_vector(out + (sample * slots + row) * width, column, width, part)
        if d_probs is not None:
            store_vector(d_probs, slot, samples * slots, total)


@kernel
def slot_gradients(
    d_z, d_probs, weighted, z, z_stride, u, u_stride, sorted_indices, probs, tokens, top_k, width, limit,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """In each slot's row, with its weight w and a = swiglu(z): swiglu′(z)·(w·u), ⟨u, a⟩ and w·a. Any may be None."""
    slots = offset(tokens, top_k)
    for slot in range(tl.program_id(0), slots, tl.num_programs(0)):
        row, weight, total = _row_of(sorted_indices, slot, slots), tl.load(probs + slot), tl.zeros((1,), tl.float32)
        for column in range(0, width, COLUMNS):
            gate = load_vector(z + row * z_stride, column, width, COLUMNS)
            up = load_vector(z + row * z_stride + width, column, width, COLUMNS)
            a = _activation(gate, up, limit)
            if weighted is not None:
                store_vector(weighted + row * width, column, width, weight * a)
            if u is not None:
                seed = load_vector(u + row * u_stride, column, width, COLUMNS)
                if d_probs is not None:
                    total += tl.sum((seed * a)[None, :], 1)
                if d_z is not None:
                    d_gate, d_up = _activation_gradients(weight * seed, gate, up, limit)
                    store_vector(d_z + 2 * row * width, column, width, d_gate)
                    store_vector(d_z + (2 * row + 1) * width, column, width, d_up)
        if d_probs is not None:
            store_vector(d_probs, slot, slots, total)
