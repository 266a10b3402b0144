"""What `hmops bench` measures of this family. Each builder makes its tensors on the default device."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import hmops
from hmops.bench.case import BF16, Case, Workloads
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


WORKLOADS = Workloads(
    speed={"dsa": (dsa, 1.7)},
    shapes={"dsa_64_documents": partial(dsa, 4096, 64)},
    small=[dsa_lse, dsa],
    vmap={"dsa": partial(dsa, 128, 1, 4, 32), "dsa_short": partial(dsa, 8, 1, 2, 16)},
    growth={"dsa": (long_dsa, 1024, 100)},
    peak={"dsa": (long_dsa, 16384, 128)},
)
