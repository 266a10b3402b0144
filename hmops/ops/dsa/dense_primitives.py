"""The dense loss's three primitives: the indexer's statistics, the attention's, and the divergence."""

from typing import Any

import torch
from torch import Tensor

from hmops.core.checks import check_dtype, check_floats, check_range, check_shape
from hmops.core.define import define_op, register_tangent_primitives
from hmops.kernels.interface import Spec
from hmops.ops.dsa import documents
from hmops.ops.dsa.operands import check_both_or_neither, check_indexer, check_like, width_of
from hmops.reference.dsa import dense_chunked
from hmops.reference.dsa import dense_loss as reference
from hmops.reference.dsa.documents import Documents
from hmops.reference.dsa.losses import backward_from
from hmops.reference.precision import wide_dtype

_INDEXER = ("index_query", "index_key", "head_weights")
_TEACHER = ("query", "key", "query_rope", "key_rope")
_STATISTICS = ("softmax_max", "softmax_sum", "indexer_max", "indexer_sum")
_LENGTHS = ("query_lengths", "key_lengths")


def _indexer_shapes(
    index_query: Spec, index_key: Spec, head_weights: Spec, query_lengths: Spec | None, key_lengths: Spec | None
) -> tuple[Spec, Spec]:
    check_indexer(index_query, index_key, "head_weights", head_weights, ("Tq", "Tk"))
    *batch, queries, _, _ = index_query.shape
    documents.check_length_shapes(batch, query_lengths=query_lengths, key_lengths=key_lengths)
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
    check_like("key", key, query, "Tk", "Nkv", width)
    key_heads = key.shape[-2]
    if heads == 0 or key_heads == 0 or heads % key_heads:
        raise ValueError(f"query has {heads} heads, expected a positive multiple of key's {key_heads}")
    check_both_or_neither(query_rope=query_rope, key_rope=key_rope)
    if query_rope is not None and key_rope is not None:
        check_shape("query_rope", query_rope, *batch, queries, "N", "Dr")
        for name, rope, main in (("query_rope", query_rope, query), ("key_rope", key_rope, key)):
            rope_heads = 1 if rope.shape[-2:-1] == (1,) else main.shape[-2]
            check_shape(name, rope, *main.shape[:-2], rope_heads, query_rope.shape[-1])
            check_dtype(name, rope, query.dtype)
    documents.check_length_shapes(batch, query_lengths=query_lengths, key_lengths=key_lengths)
    check_range("scale", scale)
    statistic = Spec((*batch, key_heads, queries, heads // key_heads), wide_dtype(query.dtype))
    return statistic, statistic


def _kl_shapes(
    index_query: Spec,
    index_key: Spec,
    head_weights: Spec,
    query: Spec,
    key: Spec,
    query_rope: Spec | None,
    key_rope: Spec | None,
    softmax_max: Spec,
    softmax_sum: Spec,
    indexer_max: Spec,
    indexer_sum: Spec,
    query_lengths: Spec | None,
    key_lengths: Spec | None,
    scale: float,
    keep_gradients: bool,
) -> tuple[Spec | None, ...]:
    of_indexer, _ = _indexer_shapes(index_query, index_key, head_weights, query_lengths, key_lengths)
    check_shape("query", query, *index_query.shape[:-2], "N", "D")
    check_shape("key", key, *index_key.shape[:-2], "Nkv", "D")
    of_attention, _ = _attention_shapes(query, key, query_rope, key_rope, query_lengths, key_lengths, scale)
    for name, statistic, expected in (
        ("softmax_max", softmax_max, of_attention),
        ("softmax_sum", softmax_sum, of_attention),
        ("indexer_lse", indexer_max, of_indexer),
        ("indexer_lse", indexer_sum, of_indexer),
    ):
        check_shape(name, statistic, *expected.shape)
        check_dtype(name, statistic, torch.float32, torch.float64)
    dtype = of_indexer.dtype
    kept = [Spec(spec.shape, dtype) if keep_gradients else None for spec in (index_query, index_key, head_weights)]
    return Spec(index_query.shape[:-3], dtype), *kept


def _check_attention_values(
    query: Tensor, key: Tensor, query_lengths: Tensor | None, key_lengths: Tensor | None
) -> None:
    documents.check_lengths("query_lengths", query_lengths, query.shape[1])
    documents.check_lengths("key_lengths", key_lengths, key.shape[1])


def _check_indexer_values(
    index_query: Tensor, index_key: Tensor, query_lengths: Tensor | None, key_lengths: Tensor | None
) -> None:
    _check_attention_values(index_query, index_key, query_lengths, key_lengths)


def _attention_padding(
    query: Tensor, key: Tensor, query_lengths: Tensor | None, key_lengths: Tensor | None
) -> dict[str, Tensor]:
    packed = Documents.of(query_lengths, key_lengths, query.shape[:2], key.shape[1], "cpu")
    queries, keys, _ = documents.padding(packed, 1, key.shape[1])
    return {"q": queries, "k": keys}


def _indexer_padding(
    index_query: Tensor, index_key: Tensor, query_lengths: Tensor | None, key_lengths: Tensor | None
) -> dict[str, Tensor]:
    return _attention_padding(index_query, index_key, query_lengths, key_lengths)


def _attention_flops(
    query: Spec, key: Spec, query_rope: Spec | None, query_lengths: Tensor | None, key_lengths: Tensor | None
) -> int:
    pairs = documents.count_pairs(query, query_lengths, key_lengths, key_tokens=key.shape[1])
    return 2 * pairs * query.shape[2] * (query.shape[3] + width_of(query_rope))


def _indexer_flops(index_query: Spec, index_key: Spec, query_lengths: Tensor | None, key_lengths: Tensor | None) -> int:
    return _attention_flops(index_query, index_key, None, query_lengths, key_lengths)


def _kl_flops(
    index_query: Spec,
    index_key: Spec,
    query: Spec,
    key: Spec,
    query_rope: Spec | None,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
) -> int:
    lengths = query_lengths, key_lengths
    return _attention_flops(query, key, query_rope, *lengths) + _indexer_flops(index_query, index_key, *lengths)


def _kl_vjp_flops(
    index_query: Spec, index_key: Spec, query_lengths: Tensor | None, key_lengths: Tensor | None, wanted: Any
) -> int:
    """Counted with the backward, as for any other op, though kernels do this work during the forward."""
    products = bool(wanted.d_index_query) + bool(wanted.d_index_key)
    return products * _indexer_flops(index_query, index_key, query_lengths, key_lengths)


_SCORE_STAGES = """
    ReluDots  index_query index_key* -> dots
    Scores    dots head_weights -> scores
"""
_ATTENTION_STAGES = "AttentionLogits query key* query_rope key_rope* -> attention"
_STATISTIC_STAGES = """
    Max     {0} -> maximum
    ExpSum  {0} maximum -> exp_sum
"""
_DIVERGENCE_STAGES = """
    Teacher      attention softmax_max softmax_sum -> teacher
    LogStudent   scores -> log_student
    Divergence   teacher log_student -> terms
    Sum          terms -> kl*
    ScoresGrad   scores teacher -> scores_grad
    DotsGrad     scores_grad head_weights dots -> dots_grad
    QueryGrad    dots_grad index_key* -> kept_query
    KeyGrad      dots_grad index_query -> kept_key*
    WeightsGrad  dots scores_grad -> kept_weights
"""
_SCALING_STAGES = """
    ScaleQueryGrad    kept_query d_kl* -> d_index_query
    ScaleKeyGrad      kept_key* d_kl* -> d_index_key*
    ScaleWeightsGrad  kept_weights d_kl* -> d_head_weights
"""
_INDEXER_AXES = {"index_query": "q hi di", "index_key": "k _ di", "head_weights": "q hi"}
_TEACHER_AXES = {"query": "q n d", "key": "k nkv d", "query_rope": "q _ dr", "key_rope": "k _ dr"}
_BY_HEAD = "nkv q group"

indexer_lse_op = define_op(
    "hmops::dsa_dense_indexer_lse",
    reference.dsa_dense_indexer_lse,
    None,
    _indexer_shapes,
    outputs=("maximum", "exp_sum"),
    rows=(*_INDEXER, *_LENGTHS),
    row_ndim=3,
    host_inputs=_LENGTHS,
    check_values=_check_indexer_values,
    axes=_INDEXER_AXES | {"maximum exp_sum": "_ q"},
    tokens="q k",
    padding=_indexer_padding,
    flops=_indexer_flops,
    stages=_SCORE_STAGES + _STATISTIC_STAGES.format("scores"),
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
    check_values=_check_attention_values,
    axes=_TEACHER_AXES | {"maximum exp_sum": _BY_HEAD, "attention": f"{_BY_HEAD} k"},
    tokens="q k",
    padding=_attention_padding,
    flops=_attention_flops,
    stages=_ATTENTION_STAGES + _STATISTIC_STAGES.format("attention"),
)
kl_op = define_op(
    "hmops::dsa_dense_indexer_kl_loss",
    reference.dsa_dense_indexer_kl_loss,
    reference.dsa_dense_indexer_kl_loss_vjp,
    _kl_shapes,
    jvp=reference.dsa_dense_indexer_kl_loss_jvp,
    hvp=reference.dsa_dense_indexer_kl_loss_hvp,
    outputs=("kl",),
    residuals=("kept_query", "kept_key", "kept_weights"),
    differentiable=_INDEXER,
    rows=(*_INDEXER, *_TEACHER, *_STATISTICS, *_LENGTHS),
    broadcasts=True,
    row_ndim=3,
    host_inputs=_LENGTHS,
    check_values=_check_indexer_values,
    axes=_INDEXER_AXES
    | _TEACHER_AXES
    | {"softmax_max softmax_sum": _BY_HEAD, "indexer_max indexer_sum": "_ q", "attention": f"{_BY_HEAD} k"}
    | {"kept_query": "q hi di", "kept_key": "k _ di", "kept_weights": "q hi"},
    tokens="q k",
    padding=_indexer_padding,
    flops=_kl_flops,
    vjp_flops=_kl_vjp_flops,
    stages=_SCORE_STAGES + _ATTENTION_STAGES + _DIVERGENCE_STAGES,
    vjp_stages=_SCORE_STAGES + _ATTENTION_STAGES + _DIVERGENCE_STAGES + _SCALING_STAGES,
)

indexer_lse_op.register_kernel("reference")(dense_chunked.dsa_dense_indexer_lse)
attention_lse_op.register_kernel("reference")(dense_chunked.dsa_dense_attention_lse)
kl_op.register_kernel("reference")(dense_chunked.dsa_dense_indexer_kl_loss)
kl_op.register_vjp_kernel("reference")(backward_from(dense_chunked.dsa_dense_indexer_kl_loss))
register_tangent_primitives(kl_op, rules=["hvp"])
kl_op.register_hvp_kernel("reference")(dense_chunked.dsa_dense_indexer_kl_loss_hvp)
