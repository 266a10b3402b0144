"""The indexer loss's primitives. Their rows are batch rows, of which TND has one; see reference/dsa.py."""

from typing import Any

import torch
from torch import Tensor

from hmops.core.checks import INTEGERS, check_dtype, check_floats, check_range, check_shape
from hmops.core.define import define_op, open_to_kernels
from hmops.kernels.interface import Spec
from hmops.ops.dsa import stages
from hmops.ops.index_lists import check_ends
from hmops.reference import dsa as reference
from hmops.reference import dsa_chunked
from hmops.reference.dsa_backward import backward_from, jvp_from_gradients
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


def _spans(query: Tensor | Spec, key: Tensor | Spec, *lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    """The first key that each query sees, and the one after its last."""
    shells = (torch.empty((*tokens.shape[:2], 0, 0), device="cpu") for tokens in (query, key))
    query_ends, key_ends = map(reference.document_ends, lengths, shells)
    return reference.key_spans(query_ends, key_ends, query.shape[1])


def _padding(query: Tensor, key: Tensor, query_lengths: Tensor | None, key_lengths: Tensor | None) -> dict[str, Tensor]:
    """The queries that see no key, and the keys that no query sees."""
    first, stop = _spans(query, key, query_lengths, key_lengths)
    edges, ones = first.new_zeros(len(first), key.shape[1] + 1), torch.ones_like(first)
    viewers = edges.scatter_add(-1, first, ones).scatter_add(-1, stop, -ones).cumsum(-1)
    return {"q": stop == first, "k": viewers[:, :-1] == 0}


def _indexer_padding(
    index_query: Tensor, index_key: Tensor, query_lengths: Tensor | None, key_lengths: Tensor | None
) -> dict[str, Tensor]:
    return _padding(index_query, index_key, query_lengths, key_lengths)


def _pair_flops(query: Spec, key: Spec, query_lengths: Tensor | None, key_lengths: Tensor | None, rope: int = 0) -> int:
    """Of the products of each query's heads with the keys that it sees. Unknown lengths count as one document."""
    batch, queries, heads, width = query.shape
    if query_lengths is None and key_lengths is None:  # in arithmetic that also serves symbolic sizes
        seeing = torch.sym_min(queries, key.shape[1])
        pairs = batch * (seeing * key.shape[1] - seeing * (seeing - 1) // 2)
    else:
        first, stop = _spans(query, key, query_lengths, key_lengths)
        pairs = int((stop - first).sum())
    return 2 * pairs * heads * (width + rope)


def _indexer_flops(index_query: Spec, index_key: Spec, query_lengths: Any, key_lengths: Any) -> int:
    return _pair_flops(index_query, index_key, query_lengths, key_lengths)


def _attention_flops(query: Spec, key: Spec, query_rope: Spec | None, query_lengths: Any, key_lengths: Any) -> int:
    return _pair_flops(query, key, query_lengths, key_lengths, query_rope.shape[-1] if query_rope else 0)


def _kl_flops(**call: Any) -> int:
    attention = _attention_flops(*(call[name] for name in ("query", "key", "query_rope", *_LENGTHS)))
    return attention + _indexer_flops(*(call[name] for name in ("index_query", "index_key", *_LENGTHS)))


def _kl_vjp_flops(index_query: Spec, index_key: Spec, query_lengths: Any, key_lengths: Any, wanted: Any) -> int:
    """Counted with the backward, as for any other op, though kernels do this work during the forward."""
    products = bool(wanted.d_index_query) + bool(wanted.d_index_key)
    return products * _pair_flops(index_query, index_key, query_lengths, key_lengths)


_INDEXER_AXES = {"index_query": "q hi di", "index_key": "k _ di", "head_weights": "q hi"}
_TEACHER_AXES = {"query": "q n d", "key": "k nkv d", "query_rope": "q _ dr", "key_rope": "k _ dr"}
_BY_HEAD = "nkv q group"
_DOCUMENTS: dict[str, Any] = {"row_ndim": 3, "host_inputs": _LENGTHS, "tokens": "q k"}

indexer_lse_op = define_op(
    "hmops::dsa_dense_indexer_lse",
    reference.dsa_dense_indexer_lse,
    None,
    _indexer_shapes,
    outputs=("maximum", "exp_sum"),
    rows=(*_INDEXER, *_LENGTHS),
    check_values=_check_indexer_ends,
    axes=_INDEXER_AXES | {"maximum exp_sum": "_ q"},
    padding=_indexer_padding,
    flops=_indexer_flops,
    stages=stages.INDEXER_LSE,
    **_DOCUMENTS,
)
attention_lse_op = define_op(
    "hmops::dsa_dense_attention_lse",
    reference.dsa_dense_attention_lse,
    None,
    _attention_shapes,
    outputs=("maximum", "exp_sum"),
    rows=(*_TEACHER, *_LENGTHS),
    check_values=_check_attention_ends,
    axes=_TEACHER_AXES | {"maximum exp_sum": _BY_HEAD, "attention": f"{_BY_HEAD} k"},
    padding=_padding,
    flops=_attention_flops,
    stages=stages.ATTENTION_LSE,
    **_DOCUMENTS,
)
kl_op = define_op(
    "hmops::dsa_dense_indexer_kl_loss",
    reference.dsa_dense_indexer_kl_loss,
    reference.dsa_dense_indexer_kl_loss_vjp,
    _kl_shapes,
    jvp=jvp_from_gradients(*_INDEXER),
    hvp=reference.dsa_dense_indexer_kl_loss_hvp,
    outputs=("kl",),
    residuals=("kept_query", "kept_key", "kept_weights"),
    differentiable=_INDEXER,
    rows=(*_INDEXER, *_TEACHER, *_STATISTICS, *_LENGTHS),
    broadcasts=True,
    check_values=_check_indexer_ends,
    axes=_INDEXER_AXES
    | _TEACHER_AXES
    | {"softmax_max softmax_sum": _BY_HEAD, "indexer_max indexer_sum": "_ q", "attention": f"{_BY_HEAD} k"}
    | {"kept_query": "q hi di", "kept_key": "k _ di", "kept_weights": "q hi"},
    padding=_indexer_padding,
    flops=_kl_flops,
    vjp_flops=_kl_vjp_flops,
    stages=stages.KL,
    vjp_stages=stages.KL_GRAD,
    **_DOCUMENTS,
)

indexer_lse_op.register_kernel("reference")(dsa_chunked.dsa_dense_indexer_lse)
attention_lse_op.register_kernel("reference")(dsa_chunked.dsa_dense_attention_lse)
kl_op.register_kernel("reference")(dsa_chunked.dsa_dense_indexer_kl_loss)
kl_op.register_vjp_kernel("reference")(backward_from(dsa_chunked.dsa_dense_indexer_kl_loss))
open_to_kernels(kl_op, rules=["hvp"])
kl_op.register_hvp_kernel("reference")(dsa_chunked.dsa_dense_indexer_kl_loss_hvp)
