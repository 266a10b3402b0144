"""The reference kernels of the dense loss: the formulas of dense_loss.py on a chunk at a time, in linear memory.

A chunk of one document's queries, with the keys that its last one sees, is itself a document with a larger query
offset. So the formulas need no change.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hmops.reference.dsa import dense_loss
from hmops.reference.dsa.chunks import query_chunks
from hmops.reference.dsa.documents import Documents
from hmops.reference.dsa.losses import Gradients


class _Chunk(NamedTuple):
    """Its methods give views of tensors, and None for None."""

    batch_row: slice
    query_range: slice
    key_range: slice

    def queries(self, tensor: Tensor | None) -> Any:
        return None if tensor is None else tensor[self.batch_row, self.query_range]

    def keys(self, tensor: Tensor | None) -> Any:
        return None if tensor is None else tensor[self.batch_row, self.key_range]

    def statistics(self, maximum: Tensor, exp_sum: Tensor) -> tuple[Tensor, Tensor]:
        return maximum[self.batch_row, :, self.query_range], exp_sum[self.batch_row, :, self.query_range]

    def indexer(self, query: Tensor, key: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.queries(query), self.keys(key), self.queries(weights)

    def teacher(
        self, query: Tensor, key: Tensor, query_rope: Tensor | None, key_rope: Tensor | None
    ) -> tuple[Tensor, Tensor, Any, Any]:
        return self.queries(query), self.keys(key), self.queries(query_rope), self.keys(key_rope)


def _chunks(
    query: Tensor, key: Tensor, query_lengths: Tensor | None, key_lengths: Tensor | None, heads: int
) -> Iterator[_Chunk]:
    """Of the queries that see a key. None crosses a document's edge, so a NaN stays in its own document."""
    row_length = query.shape[1]
    for document in Documents.of(query_lengths, key_lengths, query.shape[:2], key.shape[1], "cpu").listed():
        blind = max(0, -document.query_offset)
        if blind == document.queries:
            continue
        seeing = document._replace(first_query=document.first_query + blind, queries=document.queries - blind)
        row, origin = document.batch_row, document.batch_row * row_length
        for queries, keys in query_chunks([seeing], row_length, lambda keys: heads * keys):
            query_range = slice(queries.start - origin, queries.stop - origin)
            yield _Chunk(slice(row, row + 1), query_range, slice(document.first_key, document.first_key + keys))


def _fill(targets: tuple[Tensor, ...], results: tuple[Tensor, ...]) -> None:
    for target, result in zip(targets, results, strict=True):
        target.copy_(result)


def _add(targets: tuple[Tensor, ...], terms: tuple[Tensor, ...]) -> None:
    for target, term in zip(targets, terms, strict=True):
        target.add_(term)


def dsa_dense_indexer_lse(
    index_query: Tensor,
    index_key: Tensor,
    head_weights: Tensor,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
    out: tuple[Tensor, Tensor],
) -> None:
    maximum, exp_sum = out[0].fill_(-torch.inf), out[1].zero_()
    for chunk in _chunks(index_query, index_key, query_lengths, key_lengths, index_query.shape[2]):
        indexer = chunk.indexer(index_query, index_key, head_weights)
        _fill(chunk.statistics(maximum, exp_sum), dense_loss.dsa_dense_indexer_lse(*indexer, None, None))


def dsa_dense_attention_lse(
    query: Tensor,
    key: Tensor,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
    scale: float,
    out: tuple[Tensor, Tensor],
) -> None:
    maximum, exp_sum = out[0].fill_(-torch.inf), out[1].zero_()
    for chunk in _chunks(query, key, query_lengths, key_lengths, query.shape[2]):
        teacher = chunk.teacher(query, key, query_rope, key_rope)
        _fill(chunk.statistics(maximum, exp_sum), dense_loss.dsa_dense_attention_lse(*teacher, None, None, scale))


def dsa_dense_indexer_kl_loss(
    index_query: Tensor,
    index_key: Tensor,
    head_weights: Tensor,
    query: Tensor,
    key: Tensor,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    indexer_max: Tensor,
    indexer_sum: Tensor,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
    scale: float,
    keep_gradients: bool,
    out: Any,
) -> None:
    for tensor in out:
        if tensor is not None:
            tensor.zero_()
    for chunk in _chunks(query, key, query_lengths, key_lengths, max(query.shape[2], index_query.shape[2])):
        kl, *gradients = dense_loss.dsa_dense_indexer_kl_loss(
            *chunk.indexer(index_query, index_key, head_weights),
            *chunk.teacher(query, key, query_rope, key_rope),
            *chunk.statistics(softmax_max, softmax_sum),
            *chunk.statistics(indexer_max, indexer_sum),
            query_lengths=None,
            key_lengths=None,
            scale=scale,
            keep_gradients=keep_gradients,
        )
        out.kl[chunk.batch_row] += kl
        if keep_gradients:
            _add(chunk.indexer(out.kept_query, out.kept_key, out.kept_weights), tuple(gradients))


def dsa_dense_indexer_kl_loss_hvp(
    d_kl: Tensor,
    t_index_query: Tensor,
    t_index_key: Tensor,
    t_head_weights: Tensor,
    index_query: Tensor,
    index_key: Tensor,
    head_weights: Tensor,
    query: Tensor,
    key: Tensor,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
    scale: float,
) -> Gradients:
    t_d_query, t_d_key, t_d_weights = (d_kl.new_zeros(like.shape) for like in (index_query, index_key, head_weights))
    for chunk in _chunks(query, key, query_lengths, key_lengths, max(query.shape[2], index_query.shape[2])):
        terms = dense_loss.dsa_dense_indexer_kl_loss_hvp(
            d_kl[chunk.batch_row],
            *chunk.indexer(t_index_query, t_index_key, t_head_weights),
            *chunk.indexer(index_query, index_key, head_weights),
            *chunk.teacher(query, key, query_rope, key_rope),
            *chunk.statistics(softmax_max, softmax_sum),
            query_lengths=None,
            key_lengths=None,
            scale=scale,
        )
        _add(chunk.indexer(t_d_query, t_d_key, t_d_weights), terms)
    return t_d_query, t_d_key, t_d_weights
