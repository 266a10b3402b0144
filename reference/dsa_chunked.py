"""The reference backend of the indexer loss: dsa.py's formulas on a few queries at a time, in linear memory.

A run of queries with the keys that its last one sees is itself a document, so the formulas need no change.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from hmops.reference import dsa
from hmops.reference.stages import piece_from

_CHUNK_ELEMENTS = 1 << 20  # of one [queries, heads, keys] array; a handful are alive at once
_PER_QUERY = ("index_query", "head_weights", "query", "query_rope", "t_index_query", "t_head_weights")
_PER_KEY = ("index_key", "key", "key_rope", "t_index_key")
_STATISTICS = ("softmax_max", "softmax_sum", "indexer_max", "indexer_sum")


def _chunks(call: dict[str, Any]) -> Iterator[tuple[slice, slice, slice, dict[str, Any]]]:
    """The batch row, the queries, the keys, and the call cut down to them."""
    query, key = (call["query"], call["key"]) if "query" in call else (call["index_query"], call["index_key"])
    heads = max(query.shape[2], call.get("index_query", query).shape[2], 1)
    query_ends = dsa.document_ends(call["query_lengths"], query).tolist()
    key_ends = dsa.document_ends(call["key_lengths"], key).tolist()
    for b, (q_ends, k_ends) in enumerate(zip(query_ends, key_ends, strict=True)):
        for q_start, q_end, k_start, k_end in zip([0, *q_ends], q_ends, [0, *k_ends], k_ends, strict=False):
            step = max(1, _CHUNK_ELEMENTS // max(1, heads * (k_end - k_start)))
            for start in range(max(q_start, q_end - (k_end - k_start)), q_end, step):
                stop = min(start + step, q_end)
                row, queries, keys = slice(b, b + 1), slice(start, stop), slice(k_start, k_end - (q_end - stop))
                cuts: dict[str, Any] = dict.fromkeys(_PER_QUERY, (row, queries)) | dict.fromkeys(_PER_KEY, (row, keys))
                cuts |= dict.fromkeys(_STATISTICS, (row, slice(None), queries))
                cut = {name: call[name][index] for name, index in cuts.items() if call.get(name) is not None}
                with piece_from(b * query.shape[1] + start):
                    yield row, queries, keys, call | cut | {"query_lengths": None, "key_lengths": None}


def _statistics(formula: Callable[..., tuple[Tensor, Tensor]]) -> Callable[..., None]:
    def chunked(out: Any, **call: Any) -> None:
        maximum, exp_sum = out
        maximum.fill_(-torch.inf)
        exp_sum.zero_()
        for row, queries, _, chunk in _chunks(call):
            maximum[row, :, queries], exp_sum[row, :, queries] = formula(**chunk)

    return chunked


dsa_dense_indexer_lse = _statistics(dsa.dsa_dense_indexer_lse)
dsa_dense_attention_lse = _statistics(dsa.dsa_dense_attention_lse)


def dsa_dense_indexer_kl_loss(out: Any, **call: Any) -> None:
    for tensor in out:
        if tensor is not None:
            tensor.zero_()
    for row, queries, keys, chunk in _chunks(call):
        kl, d_query, d_key, d_weights = dsa.dsa_dense_indexer_kl_loss(**chunk)
        out.kl[row] += kl
        if call["keep_gradients"]:
            out.kept_query[row, queries], out.kept_weights[row, queries] = d_query, d_weights
            out.kept_key[row, keys] += d_key


def dsa_dense_indexer_kl_loss_hvp(d_kl: Tensor, **call: Any) -> tuple[Tensor, Tensor, Tensor]:
    shapes = (call[name].shape for name in ("index_query", "index_key", "head_weights"))
    of_query, of_key, of_weights = map(d_kl.new_zeros, shapes)
    for row, queries, keys, chunk in _chunks(call):
        of_query[row, queries], term, of_weights[row, queries] = dsa.dsa_dense_indexer_kl_loss_hvp(
            d_kl=d_kl[row], **chunk
        )
        of_key[row, keys] += term
    return of_query, of_key, of_weights
