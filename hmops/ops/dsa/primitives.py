"""The indexer loss's primitives. Their rows are batch rows, of which TND has one; see reference/dsa.py."""

from typing import Any

import torch
from torch import Tensor

from hmops.core.checks import INTEGERS, check_dtype, check_floats, check_range, check_shape
from hmops.core.define import define_op
from hmops.kernels.interface import Spec
from hmops.ops.index_lists import check_ends
from hmops.reference import dsa as reference
from hmops.reference import dsa_chunked
from hmops.reference.dsa_backward import backward_from
from hmops.reference.precision import wide_dtype

_INDEXER = ("index_query", "index_key", "head_weights")
_TEACHER = ("query", "key", "query_rope", "key_rope")
_STATISTICS = ("softmax_max", "softmax_sum", "indexer_max", "indexer_sum")
_LENGTHS = ("query_lengths", "key_lengths")


def _check_lengths(batch: list[int], query_lengths: Spec | None, key_lengths: Spec | None) -> None:
    """Absent lengths stand for one document."""
    documents: Any = "documents" if query_lengths and key_lengths else 1
    for name, lengths in zip(_LENGTHS, (query_lengths, key_lengths), strict=True):
        if lengths is not None:
            check_shape(name, lengths, *batch, documents)
            check_dtype(name, lengths, *INTEGERS)
            documents = lengths.shape[-1]


def _indexer_shapes(
    index_query: Spec, index_key: Spec, head_weights: Spec, query_lengths: Spec | None, key_lengths: Spec | None
) -> tuple[Spec, Spec]:
    check_floats("index_query", index_query, ..., "Tq", "Hi", "Di")
    *batch, queries, heads, width = index_query.shape
    check_shape("index_key", index_key, *batch, "Tk", 1, width)
    check_dtype("index_key", index_key, index_query.dtype)
    check_floats("head_weights", head_weights, *batch, queries, heads)
    _check_lengths(batch, query_lengths, key_lengths)
    statistic = Spec((*batch, 1, queries), wide_dtype(index_query.dtype))
    return statistic, statistic


def _attention_shapes(
    query: Spec,
    key: Spec,
    query_rope: Spec | None,
    key_rope: Spec | None,
    query_lengths: Spec | None,
    key_lengths: Spec | None,
    scale: float,
) -> tuple[Spec, Spec]:
    check_floats("query", query, ..., "Tq", "N", "D")
    *batch, queries, heads, width = query.shape
    check_shape("key", key, *batch, "Tk", "Nkv", width)
    check_dtype("key", key, query.dtype)
    key_heads = key.shape[-2]
    if heads == 0 or key_heads == 0 or heads % key_heads:
        raise ValueError(f"query has {heads} heads, expected a positive multiple of key's {key_heads}")
    if (query_rope is None) != (key_rope is None):
        raise ValueError("only one of query_rope and key_rope is None, expected both or neither")
    if query_rope is not None and key_rope is not None:
        check_shape("query_rope", query_rope, *batch, queries, "N", "Dr")
        for name, rope, main in (("query_rope", query_rope, query), ("key_rope", key_rope, key)):
            rope_heads = 1 if rope.shape[-2:-1] == (1,) else main.shape[-2]
            check_shape(name, rope, *main.shape[:-2], rope_heads, query_rope.shape[-1])
            check_dtype(name, rope, query.dtype)
    _check_lengths(batch, query_lengths, key_lengths)
    check_range("scale", scale)
    statistic = Spec((*batch, key_heads, queries, heads // key_heads), wide_dtype(query.dtype))
    return statistic, statistic


def _kl_shapes(scale: float, keep_gradients: bool, **call: Any) -> tuple[Spec | None, ...]:
    indexer, _ = _indexer_shapes(*(call[name] for name in (*_INDEXER, *_LENGTHS)))
    check_shape("query", call["query"], *call["index_query"].shape[:-2], "N", "D")
    check_shape("key", call["key"], *call["index_key"].shape[:-2], "Nkv", "D")
    attention, _ = _attention_shapes(*(call[name] for name in (*_TEACHER, *_LENGTHS)), scale)  # type: ignore[call-arg]
    for name, expected in zip(_STATISTICS, (attention, attention, indexer, indexer), strict=True):
        label = name if expected is attention else "indexer_lse"
        check_shape(label, call[name], *expected.shape)
        check_dtype(label, call[name], torch.float32, torch.float64)
    kept = [Spec(call[name].shape, indexer.dtype) if keep_gradients else None for name in _INDEXER]
    return Spec(indexer.shape[:-2], indexer.dtype), *kept


def _check_attention_ends(query: Tensor, key: Tensor, query_lengths: Tensor | None, key_lengths: Tensor | None) -> None:
    for name, lengths, tokens in zip(_LENGTHS, (query_lengths, key_lengths), (query, key), strict=True):
        for ends in () if lengths is None else lengths.tolist():
            check_ends(name, ends, tokens.shape[1])


def _check_indexer_ends(
    index_query: Tensor, index_key: Tensor, query_lengths: Tensor | None, key_lengths: Tensor | None
) -> None:
    _check_attention_ends(index_query, index_key, query_lengths, key_lengths)


indexer_lse_op = define_op(
    "hmops::dsa_dense_indexer_lse",
    reference.dsa_dense_indexer_lse,
    None,
    _indexer_shapes,
    outputs=("maximum", "exp_sum"),
    rows=(*_INDEXER, *_LENGTHS),
    row_ndim=3,
    host_inputs=_LENGTHS,
    check_values=_check_indexer_ends,
)
attention_lse_op = define_op(
    "hmops::dsa_dense_attention_lse",
    reference.dsa_dense_attention_lse,
    None,
    _attention_shapes,
    outputs=("maximum", "exp_sum"),
    rows=(*_TEACHER, *_LENGTHS),
    row_ndim=3,
    host_inputs=_LENGTHS,
    check_values=_check_attention_ends,
)
kl_op = define_op(
    "hmops::dsa_dense_indexer_kl_loss",
    reference.dsa_dense_indexer_kl_loss,
    reference.dsa_dense_indexer_kl_loss_vjp,
    _kl_shapes,
    outputs=("kl",),
    residuals=("kept_query", "kept_key", "kept_weights"),
    differentiable=_INDEXER,
    rows=(*_INDEXER, *_TEACHER, *_STATISTICS, *_LENGTHS),
    row_ndim=3,
    broadcasts=True,
    host_inputs=_LENGTHS,
    check_values=_check_indexer_ends,
)

indexer_lse_op.register_kernel("reference")(dsa_chunked.dsa_dense_indexer_lse)
attention_lse_op.register_kernel("reference")(dsa_chunked.dsa_dense_attention_lse)
kl_op.register_kernel("reference")(dsa_chunked.dsa_dense_indexer_kl_loss)
kl_op.register_vjp_kernel("reference")(backward_from(dsa_chunked.dsa_dense_indexer_kl_loss))
