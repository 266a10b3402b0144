"""Calls of the sparse stage."""

from typing import Any

import torch
from torch import Tensor

import hmops
from hmops.ops.dsa.strategies import indexer_vectors
from hmops.ops.sparse.documents import owned_entries
from hmops.reference.precision import wide_dtype
from hmops.testing._blocks import document_lengths, sizes
from hmops.testing._call import Call
from hmops.testing._operands import Operands, call_strategy, inverse_root


class _Documents:
    """`queries`, `entries` and `window` are the leading axes of those tensors."""

    def __init__(self, operands: Operands, length: int) -> None:
        self.operands, self.ratio = operands, operands.choice(1, 2, 4)
        batch, keys = operands.choice(1, 2), length
        self.ends: list[Any] = [None, None]
        self.real: dict[str, Any] = {"queries": batch * length, "entries": None, "window": None}
        if operands.flag():
            keys = operands.choice(length, length // 2, length + 3)
            query_ends, key_ends = operands.draw(document_lengths(batch * length, batch * keys))
            self.ends = [operands.index_list(query_ends), operands.index_list(key_ends)]
            self.real = {
                "queries": query_ends[-1],
                "entries": owned_entries(key_ends, self.ratio),
                "window": key_ends[-1],
            }
        self.queries, self.entries, self.window = (batch, length), (batch, -(-keys // self.ratio)), (batch, keys)

    def padded(self, tensor: Tensor, kind: str) -> Tensor:
        rows = torch.arange(tensor.shape[0] * tensor.shape[1]).view(tensor.shape[:2])
        return tensor if self.real[kind] is None else self.operands.with_nan(tensor, rows >= self.real[kind])

    def tensor(self, kind: str, heads: int, width: int, grad: bool = True) -> Tensor:
        return self.padded(self.operands.tensor(*getattr(self, kind), heads, width, at_most=8, grad=grad), kind)

    def indexer(self, heads: int, width: int, exact: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        operands = self.operands
        q, k = indexer_vectors(operands, (*self.queries, heads, width), (*self.entries, 1, width), exact)
        w = operands.parameter(*self.queries, heads, scale=inverse_root(heads), at_most=8)
        if exact:
            w = (torch.randint(-2, 4, w.shape, generator=operands.generator()) / 2).to(w.dtype)
        return self.padded(q, "queries"), self.padded(k, "entries"), self.padded(w, "queries")

    def slots(self) -> Tensor | None:
        """Some are empty, repeated, not yet visible or out of range."""
        if not self.operands.choice(True, True, False):
            return None
        shape = self.queries[0] * self.queries[1], 1, self.operands.draw(sizes(1, self.operands.max_size))
        return self.operands.indices(torch.randint(-2, self.entries[1] + 2, shape, generator=self.operands.generator()))

    def ropes(self, heads: int, grad: bool = True) -> tuple[Tensor | None, Tensor | None]:
        width = self.operands.choice(0, 1, 2, 9)
        if not width:
            return None, None
        return self.tensor("queries", heads, width, grad), self.tensor("entries", 1, width, grad)


@call_strategy
def dsa_indexer(operands: Operands) -> Call:
    """Calls of `hmops.dsa_indexer`, which has no gradient. Their scores are exact in float32, and often tie."""
    length, heads, width = operands.axes(3, volume=2)
    documents = _Documents(operands, length)
    indexer = (tensor.detach() for tensor in documents.indexer(heads, width, exact=True))
    count = operands.draw(sizes(1, operands.max_size))
    return Call(hmops.dsa_indexer, *indexer, *documents.ends, count, compress_ratio=documents.ratio)


@call_strategy
def dsa_sparse_attention(operands: Operands) -> Call:
    """Calls of `hmops.dsa_sparse_attention`: entries with or without ropes, a window, or both; sinks or none."""
    length, heads, width = operands.axes(3, volume=2)
    documents, kind = _Documents(operands, length), operands.choice("entries", "both", "window")
    entries = None if kind == "window" else documents.tensor("entries", 1, width)
    ropes = documents.ropes(heads) if kind == "entries" else (None, None)
    options: dict[str, Any] = {"compress_ratio": documents.ratio}
    if kind != "entries":
        options["window_kv"] = documents.tensor("window", 1, width)
        options["sliding_window"] = operands.draw(sizes(1, operands.max_size))
    if operands.flag():
        options["sinks"] = operands.parameter(heads, at_most=8)
    slots, scale = None if entries is None else documents.slots(), inverse_root(width) * operands.choice(1.0, 0.3, -1.0)
    query = documents.tensor("queries", heads, width)
    return Call(hmops.dsa_sparse_attention, query, entries, *ropes, slots, scale, *documents.ends, **options)


@call_strategy
def dsa_kl_loss(operands: Operands) -> Call:
    """Calls of `hmops.dsa_kl_loss`, with the statistics of an attention that gives some of its mass elsewhere."""
    length, index_heads, index_width = operands.axes(3, volume=2)
    documents, heads = _Documents(operands, length), operands.choice(1, 3, 17)
    width = operands.draw(sizes(1, min(operands.max_size, 70)))
    query, key = documents.tensor("queries", heads, width, False), documents.tensor("entries", 1, width, False)
    (query_rope, key_rope), slots, scale = documents.ropes(heads, False), documents.slots(), inverse_root(width)
    options: dict[str, Any] = {"compress_ratio": documents.ratio}
    sinks = torch.full((heads,), operands.choice(0.0, -torch.inf, 200.0), dtype=wide_dtype(operands.dtype))
    query_ends, key_ends = documents.ends
    with hmops.backend("reference"):
        _, *statistics = hmops.dsa_sparse_attention(
            query, key, query_rope, key_rope, slots, scale, query_ends, key_ends, sinks=sinks, **options
        )
    teacher = query, key, slots, *statistics, query_rope, key_rope
    indexer = documents.indexer(index_heads, index_width)
    return Call(hmops.dsa_kl_loss, *indexer, *teacher, *documents.ends, scale, operands.choice(1.0, 0.3), **options)
