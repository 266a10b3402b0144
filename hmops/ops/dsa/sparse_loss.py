"""The indexer's loss over the chosen entries, whose teacher is the sparse attention."""

from typing import Any

import torch
from torch import Tensor

from hmops.core.checks import check_dtype, check_floats, check_range, check_shape, check_tensor
from hmops.core.define import define_op, register_tangent_primitives
from hmops.kernels.interface import Spec
from hmops.ops.coefficient import check_coefficient, weighted_mean
from hmops.ops.dsa import documents, indexer
from hmops.ops.dsa.batch_layout import BatchLayout, unmerged
from hmops.ops.dsa.documents import SPARSE_LENGTHS
from hmops.ops.dsa.operands import check_indexer, check_indices, check_like, check_ropes, width_of
from hmops.ops.index_lists import IndexList
from hmops.reference.dsa import sparse_loss as reference
from hmops.reference.dsa.losses import backward_from
from hmops.reference.dsa.slots import as_kernel
from hmops.reference.precision import wide_dtype
from hmops.reference.sizes import larger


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
    from_indexer: bool = False,
    token_weights: Tensor | None = None,
) -> Tensor:
    """The KL divergence from the attention to the indexer's softmax over the chosen entries, averaged over tokens.

    It takes the inputs and results of `dsa_indexer` and `dsa_sparse_attention`. Only the indexer's three inputs get
    gradients. Any tensor shown as [B, ...] may have its first two axes merged, as `dsa_indexer` returns them.

    Args:
        index_query: [B, S, Hi, Di].
        index_key: [B, Sc, 1, Di].
        merge_weight: [B, S, Hi].
        query: The attention's `query_nope` [B, S, N, D].
        key: Its `compressed_kv` [B, Sc, 1, D].
        topk_indices: [B·S, 1, K], or None for every visible entry, as in the warm-up.
        softmax_max: The attention's, [1, B·S, N].
        softmax_sum: The attention's, [1, B·S, N].
        query_rope: [B, S, N, Dr], or None.
        key_rope: [B, Sc, 1, Dr], or None if `query_rope` is.
        actual_seq_qlen: The documents' running ends over the B·S queries. With None, each batch row is one document.
        actual_seq_kvlen: Their running ends in key tokens, or None if `actual_seq_qlen` is.
        scale: The attention's.
        loss_coeff: A factor on the result.
        compress_ratio: How many key tokens an entry stands for.
        from_indexer: The same promise about `topk_indices` as in `dsa_sparse_attention`.
        token_weights: [B, S], a factor on each token's divergence, or None. It gets no gradient.

    Returns:
        A scalar, at least float32. The mean is over all B·S tokens, padding included.

    Raises:
        ValueError: If every tensor is merged and there are no lengths, so that nothing says where documents end.
    """
    op, lengths = "dsa_kl_loss", {"actual_seq_qlen": actual_seq_qlen, "actual_seq_kvlen": actual_seq_kvlen}
    check_coefficient(f"{op}: loss_coeff", loss_coeff)
    check_tensor(op, "index_query", index_query)
    batch = _batch_size(merge_weight, index_query, index_key, query, key, query_rope, key_rope)
    if batch is None and actual_seq_qlen is None and actual_seq_kvlen is None:
        raise ValueError(
            f"{op}: every input has its batch and token axes merged and there are no lengths, so nothing says where "
            "documents end. Pass query as [B, S, N, D], or give actual_seq_qlen and actual_seq_kvlen."
        )

    def in_batch(name: str, tensor: Any, ndim: int = 4) -> Any:
        is_merged = isinstance(tensor, Tensor) and tensor.ndim == ndim - 1
        return unmerged(f"{op}: {name}", tensor, 1 if batch is None else batch) if is_merged else tensor

    layout = BatchLayout(op, "index_query", in_batch("index_query", index_query), ("Hi", "Di"), lengths)
    statistics = []
    for name, statistic in (("softmax_max", softmax_max), ("softmax_sum", softmax_sum)):
        check_tensor(op, name, statistic)
        check_shape(f"{op}: {name}", statistic, 1, layout.tokens, "N")
        statistics.append(layout.per_token(name, statistic[0], "N"))
    learns = any(isinstance(t, Tensor) and t.requires_grad for t in (index_query, index_key, merge_weight))
    kl = kl_op(
        layout.first,
        layout.keys("index_key", in_batch("index_key", index_key), 1, index_query.shape[-1]),
        layout.queries("merge_weight", in_batch("merge_weight", merge_weight, 3), "Hi"),
        layout.queries("query", in_batch("query", query), "N", "D"),
        layout.keys("key", in_batch("key", key), 1, "D"),
        layout.queries("query_rope", in_batch("query_rope", query_rope), "N", "Dr"),
        layout.keys("key_rope", in_batch("key_rope", key_rope), 1, "Dr"),
        layout.per_token("topk_indices", topk_indices, 1, "K"),
        *statistics,
        *layout.ends,
        scale,
        compress_ratio,
        torch.is_grad_enabled() and learns,
        from_indexer,
        layout.queries("token_weights", in_batch("token_weights", token_weights, 2)),
    )
    return weighted_mean(kl, loss_coeff, larger(layout.tokens, 1))


def _batch_size(merge_weight: Tensor, *others: Tensor | None) -> int | None:
    """B, from any input that still has it."""
    for tensor, ndim in (*((other, 4) for other in others), (merge_weight, 3)):
        if isinstance(tensor, Tensor) and tensor.ndim == ndim:
            return tensor.shape[0]
    return None


def _shapes(
    index_query: Spec,
    index_key: Spec,
    merge_weight: Spec,
    query: Spec,
    key: Spec,
    query_rope: Spec | None,
    key_rope: Spec | None,
    topk_indices: Spec | None,
    softmax_max: Spec,
    softmax_sum: Spec,
    actual_seq_qlen: Spec | None,
    actual_seq_kvlen: Spec | None,
    scale: float,
    compress_ratio: int,
    keep_gradients: bool,
    token_weights: Spec | None,
) -> tuple[Spec | None, ...]:
    check_indexer(index_query, index_key, "merge_weight", merge_weight, ("T", "Sc"))
    lengths = actual_seq_qlen, actual_seq_kvlen
    documents.check_sparse_length_shapes(index_query, *lengths, compress_ratio, "index_key", index_key)
    check_floats("query", query, *index_query.shape[:-2], "N", "D")
    if query.shape[-2] == 0:
        raise ValueError("query has no heads, expected at least one")
    check_like("key", key, query, index_key.shape[-3], 1, query.shape[-1])
    check_ropes(query, key, query_rope, key_rope)
    check_indices(query, topk_indices)
    check_range("scale", scale)
    for name, statistic in (("softmax_max", softmax_max), ("softmax_sum", softmax_sum)):
        check_shape(name, statistic, *query.shape[:-1])
        check_dtype(name, statistic, torch.float32, torch.float64)
    check_floats("token_weights", token_weights, *query.shape[:-2])
    dtype = wide_dtype(index_query.dtype)
    kept = [Spec(spec.shape, dtype) if keep_gradients else None for spec in (index_query, index_key, merge_weight)]
    return Spec(index_query.shape[:-3], dtype), *kept


def _flops(
    index_query: Spec,
    query: Spec,
    query_rope: Spec | None,
    topk_indices: Spec | None,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    compress_ratio: int,
) -> int:
    top_k = None if topk_indices is None else topk_indices.shape[-1]
    pairs = documents.count_pairs(query, actual_seq_qlen, actual_seq_kvlen, compress_ratio, top_k)
    of_teacher = query.shape[-2] * (query.shape[-1] + width_of(query_rope))
    return 2 * pairs * (of_teacher + index_query.shape[-2] * index_query.shape[-1])


def _vjp_flops(
    index_query: Spec,
    topk_indices: Spec | None,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    compress_ratio: int,
    wanted: Any,
) -> int:
    """Counted with the backward, as for any other op, though kernels do this work during the forward."""
    top_k = None if topk_indices is None else topk_indices.shape[-1]
    pairs = documents.count_pairs(index_query, actual_seq_qlen, actual_seq_kvlen, compress_ratio, top_k)
    products = bool(wanted.d_index_query) + bool(wanted.d_index_key)
    return 2 * products * pairs * index_query.shape[-2] * index_query.shape[-1]


_DIVERGENCE_STAGES = """
    AttentionLogits  query key* query_rope key_rope* topk_indices -> attention
    Teacher          attention softmax_max softmax_sum -> teacher
    LogStudent       scores -> log_student
    Divergence       teacher log_student token_weights -> terms
    ScoresGrad       log_student teacher token_weights -> scores_grad
    DotsGrad         scores_grad merge_weight dots -> dots_grad
    Sum              terms -> kl*
    QueryGrad        dots_grad index_key* -> kept_query
    KeyGrad          dots_grad index_query -> kept_key*
    WeightsGrad      dots scores_grad -> kept_weights
"""
_SCALING_STAGES = """
    ScaleQueryGrad    kept_query d_kl* -> d_index_query
    ScaleKeyGrad      kept_key* d_kl* -> d_index_key*
    ScaleWeightsGrad  kept_weights d_kl* -> d_merge_weight
"""
_STUDENT = ("index_query", "index_key", "merge_weight")
_TEACHER = ("query", "key", "query_rope", "key_rope", "topk_indices", "softmax_max", "softmax_sum")

kl_op = define_op(
    "hmops::dsa_kl_loss",
    reference.dsa_kl_loss,
    reference.dsa_kl_loss_vjp,
    _shapes,
    jvp=reference.dsa_kl_loss_jvp,
    hvp=reference.dsa_kl_loss_hvp,
    outputs=("kl",),
    residuals=("kept_query", "kept_key", "kept_weights"),
    differentiable=_STUDENT,
    rows=(*_STUDENT, *_TEACHER, *SPARSE_LENGTHS, "token_weights"),
    row_ndim=3,
    broadcasts=True,
    host_inputs=SPARSE_LENGTHS,
    check_values=indexer.check_values,
    axes={
        "index_query kept_query": "q hi di",
        "index_key kept_key": "e _ di",
        "merge_weight kept_weights": "q hi",
        "query": "q n d",
        "key": "e _ d",
        "query_rope": "q n dr",
        "key_rope": "e _ dr",
        "topk_indices": "q _ k",
        "softmax_max softmax_sum": "q n",
        "token_weights": "q",
    },
    tokens="q e",
    padding=indexer.padding,
    masks=("softmax_max",),
    flops=_flops,
    vjp_flops=_vjp_flops,
    stages=indexer.SCORE_STAGES + _DIVERGENCE_STAGES,
    vjp_stages=indexer.SCORE_STAGES + _DIVERGENCE_STAGES + _SCALING_STAGES,
    opt_in=("token_weights",),
)


_reference_kernel = as_kernel(reference.dsa_kl_loss)


def _reference_into(out: tuple[Tensor, ...], **arguments: Any) -> None:
    for target, result in zip(out, _reference_kernel(**arguments), strict=True):
        target.copy_(result)


kl_op.register_kernel("reference")(_reference_kernel)
kl_op.register_vjp_kernel("reference")(backward_from(_reference_into, "merge_weight"))
register_tangent_primitives(kl_op, rules=["hvp"])
kl_op.register_hvp_kernel("reference")(as_kernel(reference.dsa_kl_loss_hvp))
