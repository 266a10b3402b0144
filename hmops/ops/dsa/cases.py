"""Example calls of the family's ops, for `hmops check`, the compile checks and the shared suites."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hmops
from hmops.ops.dsa.indexed_cases import INDEXED
from hmops.testing._records import Draw, Record


class Layer(NamedTuple):
    """`heads` and `indexer` are each a count of heads and their width. Without `slots` every entry is attended to."""

    heads: tuple[int, int]
    indexer: tuple[int, int]
    ratio: int
    slots: int | None
    rope: int = 0
    window: int | None = None


ODD_CSA = Layer((3, 5), (2, 6), 2, 3, window=4)
ODD_MLA = Layer((3, 5), (2, 6), 1, 3, rope=2)
V32 = Layer((128, 512), (64, 128), 1, 2048, rope=64)
V4_CSA = Layer((64, 512), (64, 128), 4, 512, window=128)


def _indexer_inputs(draw: Draw, tokens: int, layer: Layer) -> tuple[Tensor, ...]:
    """Here and below there is a row for each token, of which the entries use the first."""
    heads, width = layer.indexer
    weights = draw(1, tokens, heads, scale=0.5, wide=True)
    return draw(1, tokens, heads, width, scale=width**-0.5), draw(1, tokens, 1, width), weights


def _attended(draw: Draw, tokens: int, layer: Layer) -> tuple[Tensor, ...]:
    """The queries and the entries, then the ropes or the window's keys and the sinks, then any slots and the ends."""
    heads, width = layer.heads
    tensors = [draw(1, tokens, heads, width, scale=width**-0.5), draw(1, tokens, 1, width)]
    if layer.rope:
        tensors += draw(1, tokens, heads, layer.rope, scale=width**-0.5), draw(1, tokens, 1, layer.rope)
    else:
        tensors += draw(1, tokens, 1, width), draw(heads, wide=True)
    if layer.slots:  # some are empty, repeated or not yet visible
        tensors.append(draw.integers(tokens // (2 * layer.ratio) + 2, tokens, 1, layer.slots).int() - 1)
    return *tensors, draw.ends(3, tokens)


def _attend(layer: Layer, query: Tensor, entries: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    ropes: Any = rest[:2] if layer.rope else (None, None)
    options: Any = {} if layer.rope else {"window_kv": rest[0], "sinks": rest[1], "sliding_window": layer.window}
    indices, ends = rest[2] if layer.slots else None, rest[-1]
    return hmops.dsa_sparse_attention(
        query, entries, ropes[0], ropes[1], indices, 0.7, ends, ends, compress_ratio=layer.ratio, **options
    )


def indexer(name: str, layer: Layer) -> Record:
    def call(q: Tensor, k: Tensor, w: Tensor, ends: Tensor) -> tuple[Tensor, ...]:
        return hmops.dsa_indexer(q, k, w, ends, ends, layer.slots or 1, compress_ratio=layer.ratio)[:1]

    return Record(name, call, lambda draw, t: (*_indexer_inputs(draw, t, layer), draw.ends(3, t)), 0)


def attention(name: str, layer: Layer) -> Record:
    return Record(name, lambda *tensors: _attend(layer, *tensors)[:1], lambda draw, t: _attended(draw, t, layer), 4)


def sparse_loss(name: str, layer: Layer, weighted: bool = False) -> Record:
    """The teacher is renormalised, so any statistics will do."""

    def operands(draw: Draw, tokens: int) -> tuple[Tensor, ...]:
        maximum, log_sum = draw(2, 1, tokens, layer.heads[0], wide=True)
        query, entries, *rest = _attended(draw, tokens, layer)
        teacher = query, entries, *(rest if layer.rope else rest[2:])
        weights = [draw(1, tokens, wide=True)] if weighted else []
        return *_indexer_inputs(draw, tokens, layer), maximum.clone(), torch.exp(log_sum), *weights, *teacher

    def call(*tensors: Any) -> tuple[Tensor]:
        q, k, w, maximum, total = tensors[:5]
        query, key, *rest, ends = tensors[5 + weighted :]
        options: Any = {"compress_ratio": layer.ratio, "token_weights": tensors[5] if weighted else None}
        query_rope, key_rope = rest[:2] if layer.rope else (None, None)
        teacher = query, key, rest[-1] if layer.slots else None, maximum, total, query_rope, key_rope
        return (hmops.dsa_kl_loss(q, k, w, *teacher, ends, ends, 0.7, 0.3, **options),)

    return Record(name, call, operands, 3)


def compress(name: str, ratio: int, width: int, overlap: bool) -> Record:
    channels = width * (1 + overlap)

    def operands(draw: Draw, tokens: int) -> tuple[Tensor, ...]:
        bias = draw(ratio, channels, wide=True)
        return draw(1, tokens, channels), draw(1, tokens, channels), bias, draw.ends(3, tokens)

    return Record(
        name, lambda kv, gate, bias, ends: hmops.dsa_compress(kv, gate, bias, ends, overlap=overlap), operands, 3
    )


class Heads(NamedTuple):
    """Of the dense loss. Each pair is a count of heads and their width. The key's rope has one head."""

    indexer: tuple[int, int]
    attention: tuple[int, int]
    key_heads: int
    rope: int


ODD_HEADS = Heads((3, 6), (4, 5), 2, 2)
VENDOR_HEADS = Heads((8, 128), (32, 128), 32, 64)


def dense_operands(draw: Draw, queries: tuple[int, ...], keys: tuple[int, ...], heads: Heads) -> tuple[Tensor, ...]:
    """The indexer's q, k and w, then the teacher's q, k and ropes. `queries` and `keys` are the token axes."""
    (index_heads, index_width), (count, width) = heads.indexer, heads.attention
    mild = index_width**-0.5  # the vendor's loss is exact only while no probability is below 1e-8
    indexer = draw(*queries, *heads.indexer, scale=mild), draw(*keys, 1, index_width)
    teacher = draw(*queries, count, width, scale=mild), draw(*keys, heads.key_heads, width)
    ropes = (draw(*queries, count, heads.rope, scale=mild), draw(*keys, 1, heads.rope)) if heads.rope else ()
    return *indexer, draw(*queries, index_heads, scale=0.5, wide=True), *teacher, *ropes


def dense_loss(
    *tensors: Any, query_lengths: Any = None, key_lengths: Any = None, given: bool = True, **options: Any
) -> Tensor:
    """Of `dense_operands`. The teacher's statistics may be `given`, as the vendor's kernel needs them."""
    q, k, w, query, key = tensors[:5]
    query_rope, key_rope = tensors[5:] or (None, None)
    statistics: Any = None, None
    if given:
        ends = [None if ends is None else torch.as_tensor(ends) for ends in (query_lengths, key_lengths)]
        if options.get("layout") == "BSND":
            ends = [None if lengths is None else lengths.unsqueeze(-1) for lengths in ends]
        with hmops.backend("reference"):
            statistics = hmops.primitives.dsa_dense_attention_lse(query, key, query_rope, key_rope, *ends, 0.7)
    options |= {"query_rope": query_rope, "key_rope": key_rope}
    options |= {"query_lengths": query_lengths, "key_lengths": key_lengths}
    return hmops.dsa_dense_indexer_kl_loss(
        q, k, w, query, key, statistics[0], statistics[1], None, scale=0.7, **options
    )


def _uneven_ends(draw: Draw, tokens: int, uneven: bool) -> tuple[Tensor, ...]:
    """An empty document and padding. If `uneven`, there are first more keys than queries, and then fewer."""
    if not uneven:
        return (draw.ends(3, tokens),)
    return tuple(torch.tensor([first, first, tokens - 1], device=draw.device) for first in (2, 4))


def lse(name: str, heads: Heads, uneven: bool = False) -> Record:
    return Record(
        name,
        lambda q, k, w, *ends: hmops.dsa_dense_indexer_lse(q, k, w, query_lengths=ends[0], key_lengths=ends[-1]),
        lambda draw, t: (*dense_operands(draw, (t,), (t,), heads)[:3], *_uneven_ends(draw, t, uneven)),
        0,
    )


def packed_loss(name: str, heads: Heads, uneven: bool = False, given: bool = False) -> Record:
    def call(*tensors: Tensor) -> tuple[Tensor]:
        tensors, ends = tensors[: -1 - uneven], tensors[-1 - uneven :]
        return (dense_loss(*tensors, query_lengths=ends[0], key_lengths=ends[-1], given=given, loss_coefficient=0.7),)

    return Record(
        name, call, lambda draw, t: (*dense_operands(draw, (t,), (t,), heads), *_uneven_ends(draw, t, uneven)), 3
    )


def padded_loss(name: str, heads: Heads, given: bool = False) -> Record:
    def call(*tensors: Tensor) -> tuple[Tensor]:
        lengths = dict.fromkeys(("query_lengths", "key_lengths"), tensors[-1])
        return (dense_loss(*tensors[:-1], **lengths, layout="BSND", given=given, loss_coefficient=0.7),)

    return Record(
        name, call, lambda draw, t: (*dense_operands(draw, (2, t), (2, t), heads), draw.integers(t - 2, 2) + 3), 3
    )


ODD = (
    indexer("dsa_indexer", ODD_CSA),
    attention("dsa_sparse_attention", ODD_CSA),
    attention("dsa_sparse_attention-mla", ODD_MLA),
    sparse_loss("dsa_kl_loss", ODD_MLA._replace(ratio=2)),
    compress("dsa_compress", 2, 5, overlap=True),
    lse("dsa_dense_indexer_lse", ODD_HEADS),
    packed_loss("dsa_dense_indexer_kl_loss", ODD_HEADS),
    padded_loss("dsa_dense_indexer_kl_loss-bsnd", ODD_HEADS),
)
VENDOR = (
    *INDEXED,
    attention("dsa_sparse_attention-2x512-mla", Layer((2, 512), (2, 6), 1, 3, rope=64)),
    attention("dsa_sparse_attention-2x512", ODD_CSA._replace(heads=(2, 512))),
    lse("dsa_dense_indexer_lse-8x128", VENDOR_HEADS, uneven=True),
    packed_loss("dsa_dense_indexer_kl_loss-32x128", VENDOR_HEADS, uneven=True, given=True),
    padded_loss("dsa_dense_indexer_kl_loss-32x128-bsnd", VENDOR_HEADS, given=True),
)
MODEL = (
    indexer("dsa_indexer-v3.2", V32),
    attention("dsa_sparse_attention-v3.2", V32),
    attention("dsa_sparse_attention-v4", V4_CSA),
    attention("dsa_sparse_attention-v4-heavy", V4_CSA._replace(ratio=128, slots=None)),
    attention("dsa_sparse_attention-v4-heavy-16", V4_CSA._replace(heads=(16, 512), ratio=128, slots=None)),
    attention("dsa_sparse_attention-v3.2-warmup-32", V32._replace(heads=(32, 512), slots=None)),
    sparse_loss("dsa_kl_loss-v3.2", V32),
    sparse_loss("dsa_kl_loss-v4-warmup", V4_CSA._replace(slots=None)),
    compress("dsa_compress-4x512", 4, 512, overlap=True),
    compress("dsa_compress-128x512", 128, 512, overlap=False),
    packed_loss("dsa_dense_indexer_kl_loss-128x192", Heads((64, 128), (128, 128), 128, 64)),
    replace(padded_loss("dsa_dense_indexer_kl_loss-gqa-eval", Heads((32, 64), (32, 128), 8, 0)), differentiable=0),
    padded_loss("dsa_dense_indexer_kl_loss-largest", Heads((4, 256), (16, 512), 1, 64)),
)
