"""The sparse stage of DeepSeek sparse attention (DSA).

Lengths are the documents' running ends over the flattened [B, S]. Without them each batch row is one document.
"""

import torch
from torch import Tensor

from hmops.core.checks import check_shape, check_tensor
from hmops.ops.coefficient import check_coefficient, weighted_mean
from hmops.ops.index_lists import IndexList
from hmops.ops.sparse.primitives import attention_op, indexer_op, kl_op
from hmops.ops.token_rows import TokenRows, merged


def dsa_indexer(
    index_query: Tensor,
    index_key: Tensor,
    merge_weight: Tensor,
    actual_seq_qlen: IndexList | None,
    actual_seq_kvlen: IndexList | None,
    sparse_count: int,
    *,
    compress_ratio: int = 1,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each query's `sparse_count` best visible entries by Σₕ wₕ·relu(qₕ·k), and the three inputs with [B, S] merged.

    `index_query` is [B, S, Hi, Di], `index_key` [B, Sc, 1, Di] and `merge_weight` [B, S, Hi]. The indices
    [B·S, 1, K] are int32, count from their document's first entry, fall by score and end in -1 where too few are
    visible. An entry stands for `compress_ratio` of the key tokens that `actual_seq_kvlen` counts.
    """
    lengths = {"actual_seq_qlen": actual_seq_qlen, "actual_seq_kvlen": actual_seq_kvlen}
    rows = TokenRows("dsa_indexer", "index_query", index_query, ("Hi", "Di"), lengths)
    keys, weights = (
        rows.keys("index_key", index_key, 1, index_query.shape[-1]),
        rows.queries("merge_weight", merge_weight, "Hi"),
    )
    indices = indexer_op(rows.first, keys, weights, *rows.ends, sparse_count, compress_ratio)
    return rows.merged(indices), merged(index_query), merged(index_key), merged(merge_weight)


def dsa_sparse_attention(
    query_nope: Tensor,
    compressed_kv: Tensor | None,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    topk_indices: Tensor | None,
    scale: float,
    actual_seq_qlen: IndexList | None,
    actual_seq_kvlen: IndexList | None,
    *,
    compress_ratio: int = 1,
    window_kv: Tensor | None = None,
    sliding_window: int | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attention to the entries in `topk_indices` and to a sliding window. Every head shares each key, its own value.

    `query_nope` is [B, S, N, D], `compressed_kv` [B, Sc, 1, D], the ropes alike with width Dr, `window_kv`
    [B, Sk, 1, D] and `sinks` [N]. `topk_indices` is as `dsa_indexer` gives it, or None for every visible entry.
    Returns the output [B, S, N, D + Dr], whose last Dr channels are zero, and the softmax's maximum and sum
    [1, B·S, N], which are wide and have no gradient.
    """
    lengths = {"actual_seq_qlen": actual_seq_qlen, "actual_seq_kvlen": actual_seq_kvlen}
    rows = TokenRows("dsa_sparse_attention", "query_nope", query_nope, ("N", "D"), lengths)
    output, maximum, total = attention_op(
        rows.first,
        rows.keys("compressed_kv", compressed_kv, 1, query_nope.shape[3]),
        rows.queries("query_rope", query_rope, "N", "Dr"),
        rows.keys("key_rope", key_rope, 1, "Dr"),
        rows.keys("window_kv", window_kv, 1, query_nope.shape[3]),
        rows.parameter("sinks", sinks, query_nope.shape[2]),
        rows.per_token("topk_indices", topk_indices, 1, "K"),
        *rows.ends,
        scale,
        compress_ratio,
        sliding_window,
    )
    return rows.batched(output, query_nope.shape[1]), rows.merged(maximum)[None], rows.merged(total)[None]


def dsa_kl_loss(
    index_query: Tensor,
    index_key: Tensor,
    merge_weight: Tensor,
    query: Tensor,
    key: Tensor,
    topk_indices: Tensor | None,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    actual_seq_qlen: IndexList | None,
    actual_seq_kvlen: IndexList | None,
    scale: float,
    loss_coeff: float | Tensor,
    *,
    compress_ratio: int = 1,
) -> Tensor:
    """The KL divergence from the attention to the indexer's softmax over the chosen entries, averaged over tokens.

    It takes the inputs and results of `dsa_indexer` and `dsa_sparse_attention`. The inputs may have their first two
    axes merged, and are then one batch row. Only the three of the indexer get gradients.
    """
    op, lengths = "dsa_kl_loss", {"actual_seq_qlen": actual_seq_qlen, "actual_seq_kvlen": actual_seq_kvlen}
    check_coefficient(f"{op}: loss_coeff", loss_coeff)
    rows = TokenRows(op, "index_query", index_query, ("Hi", "Di"), lengths, may_be_merged=True)
    statistics = []
    for name, statistic in (("softmax_max", softmax_max), ("softmax_sum", softmax_sum)):
        check_tensor(op, name, statistic)
        check_shape(f"{op}: {name}", statistic, 1, rows.tokens, "N")
        statistics.append(rows.per_token(name, statistic[0], "N"))
    indexer = index_query, index_key, merge_weight
    kl = kl_op(
        rows.first,
        rows.keys("index_key", index_key, 1, index_query.shape[-1]),
        rows.queries("merge_weight", merge_weight, "Hi"),
        rows.queries("query", query, "N", "D"),
        rows.keys("key", key, 1, "D"),
        rows.queries("query_rope", query_rope, "N", "Dr"),
        rows.keys("key_rope", key_rope, 1, "Dr"),
        rows.per_token("topk_indices", topk_indices, 1, "K"),
        *statistics,
        *rows.ends,
        scale,
        compress_ratio,
        torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in indexer),
    )
    return weighted_mean(kl, loss_coeff, torch.sym_max(rows.tokens, 1))
