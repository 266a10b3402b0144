# mypy: allow-untyped-defs
"""Moving tiles between memory and the chip. All offsets are 64-bit, and what lies past an edge reads as zero."""

import triton
import triton.language as tl

# Triton compiles afresh for an integer that is 1, or a multiple of 16, unless told not to. These change between steps.
_COUNTS = ["samples", "tokens", "groups", "documents", "queries", "keys", "band", "band_rows"]
_COUNTS += ["entries", "window", "first", "count", "pieces", "halvings"]
_COUNTS += [f"{name}_rows" for name in ("bank", "entry", "window", "key", "target")]
_COUNTS += [f"{name}_pitch" for name in ("index_query", "index_key", "query", "key", "query_rope", "key_rope")]
kernel = triton.jit(do_not_specialize=_COUNTS)


@triton.jit
def offset(index, stride):
    return tl.cast(index, tl.int64) * stride


@triton.jit
def positions(COUNT: tl.constexpr):
    """0, 1, 2, … as floats, the only vectors that Ascend orders in one instruction."""
    return tl.arange(0, COUNT).to(tl.float32)


@triton.jit
def load_vector(base, start, stop, COUNT: tl.constexpr):
    i = tl.arange(0, COUNT)
    start = tl.cast(start, tl.int64)
    return tl.load(base + start + i, i < tl.minimum(stop - start, COUNT).to(tl.int32), 0).to(tl.float32)


@triton.jit
def store_vector(base, start, stop, values):
    i = tl.arange(0, values.shape[0])
    start = tl.cast(start, tl.int64)
    tl.store(base + start + i, values, i < tl.minimum(stop - start, values.shape[0]).to(tl.int32))


@triton.jit
def _rectangle(base, stride, row, rows, column, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    r, c = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    row, column = tl.cast(row, tl.int64), tl.cast(column, tl.int64)
    inside = (r < tl.minimum(rows - row, ROWS).to(tl.int32)) & (c < tl.minimum(columns - column, COLUMNS).to(tl.int32))
    return base + (row * stride + column) + (r.to(tl.int64) * stride + c), inside


@triton.jit
def load_tile(base, stride, row, rows, column, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The tile at (row, column) of a [rows, columns] matrix, in the matrix's dtype."""
    pointers, inside = _rectangle(base, stride, row, rows, column, columns, ROWS, COLUMNS)
    return tl.load(pointers, inside, 0)


@triton.jit
def load_wide(base, stride, row, rows, column, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    pointers, inside = _rectangle(base, stride, row, rows, column, columns, ROWS, COLUMNS)
    return tl.load(pointers, inside, 0).to(tl.float32)


@triton.jit
def store_tile(base, stride, row, rows, column, columns, values):
    pointers, inside = _rectangle(base, stride, row, rows, column, columns, values.shape[0], values.shape[1])
    tl.store(pointers, values, inside)


@triton.jit
def _box(base, stride, row, rows, n, column, width, ROWS: tl.constexpr, N: tl.constexpr, COLUMNS: tl.constexpr):
    r, i, c = tl.arange(0, ROWS)[:, None, None], tl.arange(0, N)[None, :, None], tl.arange(0, COLUMNS)[None, None, :]
    row, column = tl.cast(row, tl.int64), tl.cast(column, tl.int64)
    inside = (r < tl.minimum(rows - row, ROWS).to(tl.int32)) & (i < n)
    inside &= c < tl.minimum(width - column, COLUMNS).to(tl.int32)
    return base + (row * stride + column) + (r.to(tl.int64) * stride + i.to(tl.int64) * width + c), inside


@triton.jit
def load_box(base, stride, row, rows, n, column, width, ROWS: tl.constexpr, N: tl.constexpr, COLUMNS: tl.constexpr):
    """The wide tile at (row, 0, column) of a [rows, n, width] array."""
    pointers, inside = _box(base, stride, row, rows, n, column, width, ROWS, N, COLUMNS)
    return tl.load(pointers, inside, 0).to(tl.float32)


@triton.jit
def store_box(base, stride, row, rows, n, column, width, values):
    pointers, inside = _box(
        base, stride, row, rows, n, column, width, values.shape[0], values.shape[1], values.shape[2]
    )
    tl.store(pointers, values, inside)


@triton.jit
def token_tile(tile, tokens, ROWS: tl.constexpr):
    """A tile's sample and first token. Then, among the rows of all samples, its first and the end of its sample's."""
    each = tl.cdiv(tokens, ROWS)
    sample, token = tile // each, offset(tile % each, ROWS)
    return sample, token, offset(sample, tokens) + token, offset(sample + 1, tokens)


@triton.jit
def first_turn(dealt):
    """Tiles are dealt to the programs in turn. This is our first among the next ones, after `dealt` have gone."""
    programs = tl.num_programs(0)
    return (tl.program_id(0) + programs - dealt % programs) % programs


@triton.jit
def segment_end(segments, index, start, total, SIZES: tl.constexpr):
    """Where a group or document that begins at `start` ends: within [start, total], whatever the list holds."""
    if segments is None:
        end = tl.cast(total, tl.int64)
    else:
        entry = tl.load(segments + index).to(tl.int64)
        if SIZES:
            entry = start + tl.minimum(entry, total)
        end = tl.minimum(tl.maximum(entry, start), total)
    return end
