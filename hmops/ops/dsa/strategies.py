"""Calls of the family's ops, for property tests."""

from typing import Any

import torch
from torch import Tensor

import hmops
from hmops.ops.dsa.dense_primitives import attention_lse_op
from hmops.ops.dsa.documents import owned_entries
from hmops.reference.precision import wide_dtype
from hmops.testing._blocks import arranged, document_lengths, group_lists, sizes
from hmops.testing._call import Call
from hmops.testing._operands import Operands, call_strategy, inverse_root


def _indexer_vectors(
    operands: Operands, queries: tuple[int, ...], keys: tuple[int, ...], exact: bool = False
) -> tuple[Tensor, Tensor]:
    """q·k is an odd multiple of a unit, and so never at relu's kink: of its products only the first is odd.

    If `exact`, all share one unit, so that no sum of them is rounded.
    """
    generator = operands.generator()

    def lattice(shape: tuple[int, ...], spacing: int, unit: float) -> Tensor:
        points = spacing * torch.randint(-3, 4, shape, generator=generator).double()
        points[..., :1] = 2 * torch.randint(-3, 3, points[..., :1].shape, generator=generator) + 1
        if operands.dtype.itemsize > 2 and not exact and operands.flag():  # a factor on a whole vector changes no sign
            points *= 0.5 + torch.rand((*shape[:-1], 1), generator=generator)
        scaled = (points * unit * operands.magnitude(torch.float16, at_most=8)).to(operands.dtype)
        return arranged(operands.draw, scaled, len(shape) - 1).detach().requires_grad_()

    return lattice(queries, 1, inverse_root(queries[-1]) / 2), lattice(keys, 2, 1 / 4)


class _Packing:
    """The documents of a sparse call. `queries`, `entries` and `window` are the leading axes of those tensors."""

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
        q, k = _indexer_vectors(operands, (*self.queries, heads, width), (*self.entries, 1, width), exact)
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
    documents = _Packing(operands, length)
    indexer = (tensor.detach() for tensor in documents.indexer(heads, width, exact=True))
    count = operands.draw(sizes(1, operands.max_size))
    return Call(hmops.dsa_indexer, *indexer, *documents.ends, count, compress_ratio=documents.ratio)


@call_strategy
def dsa_sparse_attention(operands: Operands) -> Call:
    """Calls of `hmops.dsa_sparse_attention`: entries with or without ropes, a window, or both; sinks or none."""
    length, heads, width = operands.axes(3, volume=2)
    documents, kind = _Packing(operands, length), operands.choice("entries", "both", "window")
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
    documents, heads = _Packing(operands, length), operands.choice(1, 3, 17)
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


@call_strategy
def dsa_compress(operands: Operands) -> Call:
    """Calls of `hmops.dsa_compress`: packed or in batch rows, with overlap or without."""
    length, width = operands.axes(2)
    ratio, overlap, batch = operands.choice(2, 1, 3, 4, 17), operands.flag(), operands.choice(1, 2, 3)
    packs = operands.flag()
    length -= length % ratio if packs and batch > 1 else 0  # else the documents could own more entries than fit
    shape = batch, length, width * (1 + overlap)
    kv, gate = operands.tensor(*shape), operands.tensor(*shape, at_most=8)
    bias, ends = operands.parameter(ratio, shape[2], at_most=8), None
    if packs:
        listed = operands.draw(group_lists(batch * length, operands.choice(1, 2, 4)))
        padding = (torch.arange(batch * length) >= listed[-1]).view(batch, length)
        kv, gate, ends = operands.with_nan(kv, padding), operands.with_nan(gate, padding), operands.index_list(listed)
    return Call(hmops.dsa_compress, kv, gate, bias, ends, overlap=overlap)


class _Layout:
    """Of a dense call, with its documents. `queries` and `keys` are the token axes."""

    def __init__(self, operands: Operands, queries: int, keys: int) -> None:
        self.operands, layout = operands, operands.choice("TND", "BSND")
        keys = keys if operands.flag() else queries
        batch = () if layout == "TND" else (operands.choice(1, 2, 3),)
        self.queries, self.keys = (*batch, queries), (*batch, keys)
        self.options: dict[str, Any] = {"layout": layout}
        self.ends: list[Tensor | None] = [None, None]
        if layout == "TND" or operands.flag():
            lengths = operands.draw(document_lengths(queries, keys, layout, *batch))
            self.options["query_lengths"], self.options["key_lengths"] = map(operands.index_list, lengths)
            self.ends = [torch.tensor(values).view(*batch, -1) for values in lengths]

    def padded(self, tensor: Tensor, side: int) -> Tensor:
        """`side` is 0 for queries and 1 for keys."""
        ends, tokens = self.ends[side], (self.queries, self.keys)[side][-1]
        return tensor if ends is None else self.operands.with_nan(tensor, torch.arange(tokens) >= ends[..., -1:])


def _dense_indexer(operands: Operands) -> tuple[_Layout, tuple[Tensor, Tensor, Tensor]]:
    queries, keys, heads, width = operands.axes(4, volume=8)
    heads = min(heads, max(1, 2**17 // max(1, queries**2)))  # the keys may become as many as the queries
    tokens = _Layout(operands, queries, keys)
    q, k = _indexer_vectors(operands, (*tokens.queries, heads, width), (*tokens.keys, 1, width))
    w = operands.parameter(*tokens.queries, heads, scale=inverse_root(heads), at_most=8)
    return tokens, (tokens.padded(q, 0), tokens.padded(k, 1), tokens.padded(w, 0))


@call_strategy
def dsa_dense_indexer_lse(operands: Operands) -> Call:
    """Calls of `hmops.dsa_dense_indexer_lse`, which has no gradient, in both layouts."""
    tokens, indexer = _dense_indexer(operands)
    return Call(hmops.dsa_dense_indexer_lse, *(tensor.detach() for tensor in indexer), **tokens.options)


@call_strategy
def dsa_dense_indexer_kl_loss(operands: Operands) -> Call:
    """Calls of `hmops.dsa_dense_indexer_kl_loss`: both layouts, grouped heads, ropes, statistics given or not."""
    tokens, indexer = _dense_indexer(operands)
    key_heads = operands.choice(1, 2, 3)
    heads = key_heads * operands.choice(1, 2)
    width = operands.draw(sizes(1, min(operands.max_size, 70)))

    def pair(query_heads: int, key_heads: int, width: int) -> tuple[Tensor, Tensor]:
        query = operands.tensor(*tokens.queries, query_heads, width, at_most=8, grad=False)
        key = operands.tensor(*tokens.keys, key_heads, width, at_most=8, grad=False)
        return tokens.padded(query, 0), tokens.padded(key, 1)

    teacher, scale = pair(heads, key_heads, width), inverse_root(width) * operands.choice(1.0, 0.3, -1.0)
    options = {"scale": scale, "loss_coefficient": operands.choice(1.0, 0.3), **tokens.options}
    if operands.flag():
        rope_width = min(width, operands.choice(1, 2, 9))
        ropes = pair(operands.choice(heads, 1), operands.choice(key_heads, 1), rope_width)
        options["query_rope"], options["key_rope"] = ropes
    statistics: Any = None, None
    lse = None
    with torch.no_grad(), hmops.backend("reference"):
        # Rounded to float32, statistics leave a teacher that does not quite sum to 1, which differences would notice.
        if (operands.extreme or wide_dtype(operands.dtype) == torch.float64) and operands.flag():
            rope_args = options.get("query_rope"), options.get("key_rope")
            statistics = attention_lse_op(*teacher, *rope_args, *tokens.ends, scale)
        if operands.flag():
            lse = hmops.dsa_dense_indexer_lse(*indexer, **tokens.options)
    return Call(hmops.dsa_dense_indexer_kl_loss, *indexer, *teacher, *statistics, lse, **options)
