"""Example calls of the indexer loss, for `hmops check`, the compile checks and the shared suites."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hmops
from hmops.testing._records import Draw, Record


class Heads(NamedTuple):
    """Each pair is a count of heads and their width. The key's rope has one head."""

    indexer: tuple[int, int]
    attention: tuple[int, int]
    key_heads: int
    rope: int


ODD_HEADS = Heads((3, 6), (4, 5), 2, 2)
VENDOR_HEADS = Heads((8, 128), (32, 128), 32, 64)


def operands(draw: Draw, queries: tuple[int, ...], keys: tuple[int, ...], heads: Heads) -> tuple[Tensor, ...]:
    """The indexer's q, k and w, then the teacher's q, k and ropes. `queries` and `keys` are the token axes."""
    (index_heads, index_width), (count, width) = heads.indexer, heads.attention
    mild = index_width**-0.5  # the vendor's loss is exact only while no probability is below 1e-8
    indexer = draw(*queries, *heads.indexer, scale=mild), draw(*keys, 1, index_width)
    teacher = draw(*queries, count, width, scale=mild), draw(*keys, heads.key_heads, width)
    ropes = (draw(*queries, count, heads.rope, scale=mild), draw(*keys, 1, heads.rope)) if heads.rope else ()
    return *indexer, draw(*queries, index_heads, scale=0.5, wide=True), *teacher, *ropes


def loss(
    *tensors: Any, query_lengths: Any = None, key_lengths: Any = None, given: bool = True, **options: Any
) -> Tensor:
    """Of `operands`. The teacher's statistics are `given` as an attention kernel gives them: the vendor needs that."""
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


def _documents(draw: Draw, tokens: int, uneven: bool) -> tuple[Tensor, ...]:
    """An empty document and padding. If `uneven`, there are first more keys than queries, and then fewer."""
    if not uneven:
        return (draw.ends(3, tokens),)
    return tuple(torch.tensor([first, first, tokens - 1], device=draw.device) for first in (2, 4))


def lse(name: str, heads: Heads, uneven: bool = False) -> Record:
    return Record(
        name,
        lambda q, k, w, *ends: hmops.dsa_dense_indexer_lse(q, k, w, query_lengths=ends[0], key_lengths=ends[-1]),
        lambda draw, t: (*operands(draw, (t,), (t,), heads)[:3], *_documents(draw, t, uneven)),
        0,
    )


def packed(name: str, heads: Heads, uneven: bool = False, given: bool = False) -> Record:
    def call(*tensors: Tensor) -> tuple[Tensor]:
        tensors, ends = tensors[: -1 - uneven], tensors[-1 - uneven :]
        return (loss(*tensors, query_lengths=ends[0], key_lengths=ends[-1], given=given, loss_coefficient=0.7),)

    return Record(name, call, lambda draw, t: (*operands(draw, (t,), (t,), heads), *_documents(draw, t, uneven)), 3)


def padded(name: str, heads: Heads, given: bool = False) -> Record:
    def call(*tensors: Tensor) -> tuple[Tensor]:
        lengths = dict.fromkeys(("query_lengths", "key_lengths"), tensors[-1])
        return (loss(*tensors[:-1], **lengths, layout="BSND", given=given, loss_coefficient=0.7),)

    return Record(name, call, lambda draw, t: (*operands(draw, (2, t), (2, t), heads), draw.integers(t - 2, 2) + 3), 3)


ODD = (
    lse("dsa_dense_indexer_lse", ODD_HEADS),
    packed("dsa_dense_indexer_kl_loss", ODD_HEADS),
    padded("dsa_dense_indexer_kl_loss-bsnd", ODD_HEADS),
)
VENDOR = (
    lse("dsa_dense_indexer_lse-8x128", VENDOR_HEADS, uneven=True),
    packed("dsa_dense_indexer_kl_loss-32x128", VENDOR_HEADS, uneven=True, given=True),
    padded("dsa_dense_indexer_kl_loss-32x128-bsnd", VENDOR_HEADS, given=True),
)
MODEL = (
    packed("dsa_dense_indexer_kl_loss-128x192", Heads((64, 128), (128, 128), 128, 64)),
    replace(padded("dsa_dense_indexer_kl_loss-gqa-eval", Heads((32, 64), (32, 128), 8, 0)), differentiable=0),
    padded("dsa_dense_indexer_kl_loss-largest", Heads((4, 256), (16, 512), 1, 64)),
)
