"""What `hmops bench` measures of this family. Each builder makes its tensors on the default device."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import hmops
from hmops.bench.case import BF16, Case, Workloads, same_call
from hmops.ops.dsa import plain


def indexer_inputs(tokens: int, heads: int, width: int) -> list[Tensor]:
    indexer = torch.randn(tokens, heads, width), torch.randn(tokens, 1, width), 0.02 * torch.randn(tokens, heads)
    return [tensor.to(BF16) for tensor in indexer]


def dsa(tokens: int = 2048, documents: int = 1, heads: int = 16, width: int = 128) -> Case:
    scale = (width + 64) ** -0.5
    query, key = torch.randn(2, documents, tokens // documents, heads, width + 64).to(BF16)
    statistics = plain.max_and_sum(plain.attention_logits(query, key, scale))
    peak, total = (s.transpose(0, 1).reshape(heads, tokens, 1) for s in statistics)
    (q, q_rope), (k, k_rope) = ([p.contiguous() for p in t.flatten(0, 1).split([width, 64], -1)] for t in (query, key))
    ends = torch.arange(1, documents + 1, device="cpu") * (tokens // documents)
    options: dict[str, Any] = {"query_lengths": ends, "key_lengths": ends}

    def ours(index_query: Tensor, index_key: Tensor, head_weights: Tensor) -> Tensor:
        indexer = index_query, index_key, head_weights
        lse = hmops.dsa_dense_indexer_lse(*indexer, **options)
        return hmops.dsa_dense_indexer_kl_loss(
            *indexer, q, k, peak, total, lse, scale=scale, query_rope=q_rope, key_rope=k_rope, **options
        )

    def eager(*indexer: Tensor) -> Tensor:
        index_query, index_key, head_weights = (t.unflatten(0, (documents, -1)) for t in indexer)
        return plain.summed_kl(index_query, index_key, head_weights, query, key, scale) / tokens

    return Case(indexer_inputs(tokens, heads, width), ours, eager, per_token=3)


def dsa_lse(tokens: int) -> Case:
    ends = torch.tensor([tokens], device="cpu")
    return Case(
        indexer_inputs(tokens, 16, 128),
        lambda q, k, w: hmops.dsa_dense_indexer_lse(q, k, w, query_lengths=ends, key_lengths=ends)[1][0],
        lambda q, k, w: plain.max_and_sum(plain.indexer_scores(q, k, w))[1],
    )


def long_dsa(tokens: int) -> Case:
    """For memory alone: it has no baseline, which would not fit."""
    query, key = torch.randn(2, tokens, 4, 32).to(BF16)
    options: dict[str, Any] = {"scale": 32**-0.5, "query_lengths": [tokens], "key_lengths": [tokens]}

    def ours(q: Tensor, k: Tensor, w: Tensor) -> Tensor:
        return hmops.dsa_dense_indexer_kl_loss(q, k, w, query, key, None, None, None, **options)

    return Case(indexer_inputs(tokens, 4, 32), ours, ours, per_token=3)


def _indexer(tokens: int, heads: int, width: int, ratio: int) -> list[Tensor]:
    query, key, weights = indexer_inputs(tokens, heads, width)
    return [query[None], key[None, : tokens // ratio].clone(), weights[None]]


def _untrained_choice(tokens: int, count: int, ratio: int) -> Tensor:
    q, k, w = _indexer(tokens, 4, 32, ratio)
    return hmops.dsa_indexer(q, k, w, None, None, count, compress_ratio=ratio)[0]


def _keys(*shape: int) -> Tensor:
    return torch.randn(1, *shape).to(BF16)


def top_k(tokens: int = 8192) -> Case:
    """It has no gradient. Sums of indices do not depend on the order within a near tie."""
    q, k, w = _indexer(tokens, 16, 128, 4)
    return Case(
        [],
        lambda: hmops.dsa_indexer(q, k, w, None, None, 512, compress_ratio=4)[0].sum((1, 2)).float(),
        lambda: plain.top_k(q[0], k[0, :, 0], w[0], 512, 4).sum(1).float(),
    )


def windowed(tokens: int = 2048, ratio: int = 4, count: int | None = 128, heads: int = 16, width: int = 512) -> Case:
    """DeepSeek-V4's compressed layers, with the heads of one tensor-parallel rank."""
    indices, scale = None if count is None else _untrained_choice(tokens, count, ratio), width**-0.5
    recent = torch.arange(tokens)[:, None] - torch.arange(128)
    chosen = plain.visible_slots(tokens, ratio) if indices is None else indices[:, 0]
    slots = torch.cat([chosen, (recent + tokens // ratio).where(recent >= 0, -1)], 1)

    def ours(query: Tensor, entries: Tensor, window: Tensor, sinks: Tensor) -> Tensor:
        options: Any = {"compress_ratio": ratio, "window_kv": window, "sliding_window": 128, "sinks": sinks}
        return hmops.dsa_sparse_attention(query, entries, None, None, indices, scale, None, None, **options)[0][0]

    def eager(query: Tensor, entries: Tensor, window: Tensor, sinks: Tensor) -> Tensor:
        keys = torch.cat([entries, window], 1)[0, :, 0]
        return plain.attention(scale * query[0].float(), keys, slots, sinks, width).to(BF16)

    inputs = [
        _keys(tokens, heads, width),
        _keys(tokens // ratio, 1, width),
        _keys(tokens, 1, width),
        torch.randn(heads),
    ]
    return Case(inputs, ours, eager, per_token=3)


def mla(tokens: int = 2048) -> Case:
    """DeepSeek-V3.2's absorbed latent attention."""
    indices, scale, no_sinks = _untrained_choice(tokens, 256, 1), 576**-0.5, torch.full((16,), -torch.inf)

    def ours(query: Tensor, key: Tensor, query_rope: Tensor, key_rope: Tensor) -> Tensor:
        return hmops.dsa_sparse_attention(query, key, query_rope, key_rope, indices, scale, None, None)[0][0]

    def eager(query: Tensor, key: Tensor, query_rope: Tensor, key_rope: Tensor) -> Tensor:
        queries, keys = torch.cat([query, query_rope], -1)[0], torch.cat([key, key_rope], -1)[0, :, 0]
        return F.pad(plain.attention(scale * queries.float(), keys, indices[:, 0], no_sinks, 512).to(BF16), (0, 64))

    return Case([_keys(tokens, heads, width) for width in (512, 64) for heads in (16, 1)], ours, eager, per_token=4)


def sparse_kl(tokens: int = 4096) -> Case:
    indices, scale = _untrained_choice(tokens, 256, 4), 512**-0.5
    query, key = _keys(tokens, 16, 512), _keys(tokens // 4, 1, 512)
    _, maximum, total = hmops.dsa_sparse_attention(
        query, key, None, None, indices, scale, None, None, compress_ratio=4, sinks=torch.zeros(16)
    )
    lse = (maximum + total.log())[0]

    def ours(q: Tensor, k: Tensor, w: Tensor) -> Tensor:
        return hmops.dsa_kl_loss(
            q, k, w, query, key, indices, maximum, total, None, None, None, None, scale, 1.0, compress_ratio=4
        )

    def eager(q: Tensor, k: Tensor, w: Tensor) -> Tensor:
        return plain.kl_loss(q[0], k[0, :, 0], w[0], scale * query[0].float(), key[0, :, 0], indices[:, 0], lse)

    return Case(_indexer(tokens, 16, 128, 4), ours, eager, per_token=3)


def long_sparse(tokens: int) -> Case:
    """The whole stage, for memory alone: it has no baseline, which would not fit."""

    def ours(q: Tensor, k: Tensor, w: Tensor, query: Tensor, entries: Tensor, window: Tensor) -> Tensor:
        indices = hmops.dsa_indexer(q, k, w, None, None, 256, compress_ratio=4)[0]
        output, maximum, total = hmops.dsa_sparse_attention(
            query, entries, None, None, indices, 0.2, None, None, compress_ratio=4, window_kv=window, sliding_window=128
        )
        teacher = query, entries, indices, maximum, total, None, None
        return output.sum() + hmops.dsa_kl_loss(q, k, w, *teacher, None, None, 0.2, 1.0, compress_ratio=4)

    attended = _keys(tokens, 4, 32), _keys(tokens // 4, 1, 32), _keys(tokens, 1, 32)
    return Case([*_indexer(tokens, 4, 32, 4), *attended], ours, ours, per_token=6)


def compress(tokens: int = 8192) -> Case:
    inputs = [torch.randn(1, tokens, 512).to(BF16), torch.randn(1, tokens, 512).to(BF16), torch.randn(128, 512)]
    return same_call(plain, inputs, lambda library, *tensors: library.dsa_compress(*tensors, None)[0], per_token=2)


WORKLOADS = Workloads(
    speed={
        "dsa": (dsa, 1.7),
        "top_k": (top_k, 2.6),
        "csa": (windowed, 3.4),
        "hca": (partial(windowed, ratio=128, count=None), 3.8),
        "mla": (mla, 5.4),
        "sparse_kl": (sparse_kl, 6.3),
    },
    shapes={"compress": compress, "dsa_64_documents": partial(dsa, 4096, 64)},
    small=[dsa_lse, dsa],
    vmap={
        "dsa": partial(dsa, 128, 1, 4, 32),
        "dsa_short": partial(dsa, 8, 1, 2, 16),
        "csa": partial(windowed, 128, 4, 8, 4, 32),
    },
    growth={"dsa": (long_dsa, 1024, 100)},
    peak={"dsa": (long_dsa, 16384, 128), "sparse": (long_sparse, 32768, 384)},
)
