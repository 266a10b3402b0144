"""Example calls at the sizes of Huawei's fused sparse kernels, with slots as an indexer would fill them.

Those kernels take a K of 512 or more. So that a few queries still have to choose, the first document has a long
prefix of keys.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import hmops
from hmops.testing._records import Draw, Record

_WIDTH, _ROPE, _INDEX_WIDTH = 512, 64, 128


class Layer(NamedTuple):
    """`prefix` counts the key tokens before the first query. A layer has either ropes or a window."""

    ratio: int
    slots: int | None
    prefix: int
    window: int | None


V32 = Layer(1, 1024, 1023, None)
V4_COMPRESSED = Layer(4, 512, 2049, 128)
V4_HEAVILY_COMPRESSED = Layer(128, None, 254, 128)


def _documents(draw: Draw, tokens: int, layer: Layer) -> tuple[Tensor, ...]:
    """The slots, latest entry first, and the two lists of ends: two documents around an empty one, then padding."""
    half, last = tokens // 2, max(tokens - 1, tokens // 2)
    seen = [*range(layer.prefix + 1, layer.prefix + half + 1), *range(1, last - half + 1), *[0] * (tokens - last)]
    visible = torch.tensor(seen, dtype=torch.int32).view(tokens, 1, 1) // layer.ratio
    slots = (visible - 1 - torch.arange(layer.slots or 1, dtype=torch.int32)).clamp(min=-1)
    ends = torch.tensor([half, half, last])
    return tuple(tensor.to(draw.device) for tensor in (slots, ends, ends + layer.prefix))


def _scored(draw: Draw, tokens: int, layer: Layer, heads: int) -> tuple[Tensor, ...]:
    query = draw(1, tokens, heads, _INDEX_WIDTH, scale=_INDEX_WIDTH**-0.5)
    key = draw(1, (layer.prefix + tokens) // layer.ratio, 1, _INDEX_WIDTH)
    return query, key, draw(1, tokens, heads, scale=heads**-0.5)


def _attended(draw: Draw, tokens: int, layer: Layer, heads: int) -> tuple[Tensor, ...]:
    """The queries and the entries, then the ropes or the sinks and the window's keys."""
    keys, scale = layer.prefix + tokens, _WIDTH**-0.5
    main = draw(1, tokens, heads, _WIDTH, scale=scale), draw(1, keys // layer.ratio, 1, _WIDTH)
    if layer.window:
        return *main, draw(heads, wide=True), draw(1, keys, 1, _WIDTH)
    return *main, draw(1, tokens, heads, _ROPE, scale=scale), draw(1, keys, 1, _ROPE)


def _indexer(name: str, layer: Layer) -> Record:
    def operands(draw: Draw, tokens: int) -> tuple[Tensor, ...]:
        return *_scored(draw, tokens, layer, 64), *_documents(draw, tokens, layer)[1:]

    def call(query: Tensor, key: Tensor, weights: Tensor, *ends: Tensor) -> tuple[Tensor, ...]:
        return hmops.dsa_indexer(query, key, weights, ends[0], ends[1], 5, compress_ratio=layer.ratio)[:1]

    return Record(name, call, operands, 0)


def _attention(name: str, layer: Layer) -> Record:
    def operands(draw: Draw, tokens: int) -> tuple[Tensor, ...]:
        return *_attended(draw, tokens, layer, 2), *_documents(draw, tokens, layer)

    def call(query: Tensor, entries: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        *others, slots, query_ends, key_ends = rest
        query_rope, key_rope, sinks, window_kv = (None, None, *others) if layer.window else (*others, None, None)
        operands = query, entries, query_rope, key_rope, slots if layer.slots else None, 0.7, query_ends, key_ends
        window: dict[str, Any] = {"window_kv": window_kv, "sliding_window": layer.window, "sinks": sinks}
        return hmops.dsa_sparse_attention(*operands, compress_ratio=layer.ratio, from_indexer=True, **window)[:1]

    return Record(name, call, operands, 4)


def _loss(name: str, layer: Layer, heads: int) -> Record:
    """The teacher is renormalised, so any statistics will do."""

    def operands(draw: Draw, tokens: int) -> tuple[Tensor, ...]:
        teacher = _attended(draw, tokens, layer, heads)[: 2 if layer.window else 4]
        statistics = draw(1, tokens, heads, wide=True), draw(1, tokens, heads, wide=True).exp()
        return *_scored(draw, tokens, layer, 8), *statistics, *teacher, *_documents(draw, tokens, layer)

    def call(*tensors: Any) -> tuple[Tensor]:
        q, k, w, maximum, total, query, key, *ropes, slots, query_ends, key_ends = tensors
        query_rope, key_rope = ropes or (None, None)
        loss = hmops.dsa_kl_loss(
            q, k, w, query, key, slots, maximum, total, query_rope, key_rope, query_ends, key_ends, 0.7, 0.3,
            compress_ratio=layer.ratio, from_indexer=True,
        )  # fmt: skip
        return (loss,)

    return Record(name, call, operands, 3)


INDEXED = (
    _indexer("dsa_indexer-64x128", V32._replace(prefix=9)),
    _indexer("dsa_indexer-64x128-by-4", V4_COMPRESSED._replace(prefix=33)),
    _attention("dsa_sparse_attention-1024-of-v3.2", V32),
    _attention("dsa_sparse_attention-512-of-v4", V4_COMPRESSED),
    _attention("dsa_sparse_attention-all-of-v4", V4_HEAVILY_COMPRESSED),
    _loss("dsa_kl_loss-1024-of-v3.2", V32, 32),
    _loss("dsa_kl_loss-512-of-v4", V4_COMPRESSED, 2),
)
