"""What the vendor's sparse kernels share: their walk over the layout TND, and how they read a query's slots."""

import itertools
from typing import NamedTuple

import torch

from tests.kernels.cann.doubles.refusals import expect, require

_BLOCK = 256  # queries at a time, which only bounds a double's memory


class ReadOutside(AssertionError):
    """The real kernel would have read or written outside a buffer."""


class Block(NamedTuple):
    """Some queries of one document, its keys, and how many of those each query sees."""

    document: int
    queries: slice
    keys: slice
    visible: torch.Tensor

    @property
    def is_visible(self):
        return torch.arange(self.keys.stop - self.keys.start) < self.visible[:, None]


def bounds_of(lengths, rows, leading_zero=True):
    """No kernel checks these values, so bad ones are not refused: they lead it astray."""
    require(lengths is not None, "lengths in the layout TND")
    expect("lengths", lengths, (len(lengths),), torch.int32)
    bounds = [0] * (not leading_zero) + lengths.tolist()
    check_cover(bounds, rows)
    return bounds


def check_cover(bounds, rows):
    if bounds != sorted(bounds) or bounds[0] != 0 or bounds[-1] != rows:
        raise ReadOutside(f"the bounds {bounds} do not cover {rows} rows")


def blocks(query_bounds, key_bounds, ratio=1, remainders=None):
    """The mask is causal and aligned at a document's end: see GetActualSelCount in sparse_flash_mla_grad's arch22."""
    require(len(query_bounds) == len(key_bounds), "as many documents of queries as of keys")
    if remainders is not None:
        expect("remainders", remainders, (len(key_bounds) - 1,), torch.int32)
        assert remainders.min() >= 0
        assert remainders.max() < ratio
    pairs = zip(itertools.pairwise(query_bounds), itertools.pairwise(key_bounds), strict=True)
    for document, ((first, stop), keys) in enumerate(pairs):
        tokens = (keys[1] - keys[0]) * ratio + (0 if remainders is None else int(remainders[document]))
        for start in range(first, stop, _BLOCK):
            queries = slice(start, min(start + _BLOCK, stop))
            seen = torch.arange(queries.start, queries.stop) + 1 + tokens - stop
            yield Block(document, queries, slice(*keys), seen.clamp(min=0) // ratio)


class Reads(NamedTuple):
    """A block's slots: which are read, which of those hold a visible key, and that key's row, or 0."""

    is_read: torch.Tensor
    is_valid: torch.Tensor
    rows: torch.Tensor

    @classmethod
    def of(cls, block, indices):
        """Exactly the first min(K, visible) are read. The gather stops at a negative one."""
        slots = indices[block.queries, 0].long()
        is_read = torch.arange(slots.shape[1]) < block.visible[:, None]
        is_valid = is_read & (slots >= 0).cummin(1).values & (slots < block.visible[:, None])
        return cls(is_read, is_valid, slots.where(is_valid, 0))

    @property
    def is_stale(self):
        """For each query, whether a slot keeps what the buffer held before."""
        return (self.is_read & ~self.is_valid).any(1)

    def counts(self, block):
        """[queries, keys]: in how many slots each key stands."""
        zeros = torch.zeros(len(self.rows), max(1, block.keys.stop - block.keys.start))
        return zeros.scatter_add(1, self.rows, self.is_valid.float())[:, : block.keys.stop - block.keys.start]


def masked_logits(queries, keys, counts, scale):
    """[queries, heads, keys], such that a key weighs as many times as it is read. An unread one has no effect."""
    logits = scale * (queries.float() @ keys.float().T)
    return (logits + counts.log()[:, None]).where(counts[:, None] > 0, -torch.inf)


def weighted_sum(weights, values, dtype):
    """The weights are narrowed for the cube. A value that is not finite reaches the result through its logit."""
    return weights.to(dtype).float() @ values.float().nan_to_num(0, 0, 0)


def attention_gradients(queries, keys, counts, d_out, out, log_sums, scale):
    """Those of the queries, of the keys as keys and of the keys as values. Queries that read nothing add nothing."""
    dtype, width, reads = queries.dtype, d_out.shape[-1], (counts > 0)[:, None]
    probs = (masked_logits(queries, keys, counts, scale) - log_sums[..., None]).exp().where(reads, 0)
    d_probs = d_out.float() @ keys[:, :width].float().T
    d_logits = (probs * (d_probs - (d_out.float() * out.float()).sum(-1, keepdim=True))).where(reads, 0)
    queries, d_out = (rows.where(reads.any(-1, keepdim=True), 0).flatten(0, 1) for rows in (queries, d_out))
    return (
        scale * weighted_sum(d_logits, keys, dtype),
        scale * (d_logits.flatten(0, 1).to(dtype).float().T @ queries.float()),
        probs.flatten(0, 1).to(dtype).float().T @ d_out.float(),
    )
