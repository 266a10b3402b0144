"""Example calls of the sparse stage, for `hmops check`, the compile checks and the shared suites."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import hmops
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


def loss(name: str, layer: Layer) -> Record:
    """The teacher is renormalised, so any statistics will do."""

    def operands(draw: Draw, tokens: int) -> tuple[Tensor, ...]:
        maximum, log_sum = draw(2, 1, tokens, layer.heads[0], wide=True)
        query, entries, *rest = _attended(draw, tokens, layer)
        teacher = query, entries, *(rest if layer.rope else rest[2:])
        return *_indexer_inputs(draw, tokens, layer), maximum.clone(), torch.exp(log_sum), *teacher

    def call(*tensors: Any) -> tuple[Tensor]:
        q, k, w, maximum, total, query, key, *rest, ends = tensors
        query_rope, key_rope = rest[:2] if layer.rope else (None, None)
        teacher = query, key, rest[-1] if layer.slots else None, maximum, total, query_rope, key_rope
        return (hmops.dsa_kl_loss(q, k, w, *teacher, ends, ends, 0.7, 0.3, compress_ratio=layer.ratio),)

    return Record(name, call, operands, 3)


ODD = (
    indexer("dsa_indexer", ODD_CSA),
    attention("dsa_sparse_attention", ODD_CSA),
    attention("dsa_sparse_attention-mla", ODD_MLA),
    loss("dsa_kl_loss", ODD_MLA._replace(ratio=2)),
)
VENDOR = (
    attention("dsa_sparse_attention-2x512-mla", Layer((2, 512), (2, 6), 1, 3, rope=64)),
    attention("dsa_sparse_attention-2x512", ODD_CSA._replace(heads=(2, 512))),
)
MODEL = (
    indexer("dsa_indexer-v3.2", V32),
    attention("dsa_sparse_attention-v3.2", V32),
    attention("dsa_sparse_attention-v4", V4_CSA),
    attention("dsa_sparse_attention-v4-heavy", V4_CSA._replace(ratio=128, slots=None)),
    loss("dsa_kl_loss-v3.2", V32),
    loss("dsa_kl_loss-v4-warmup", V4_CSA._replace(slots=None)),
)
