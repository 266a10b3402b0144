"""DeepSeek-V3.2's sparse indexer loss on the vendor's op that also makes the teacher. Its lengths are on the host.

That op averages the attention over its heads and does not renormalise it, as if the slots held all of its mass. Sinks
and windows take some. So the attention's forward first measures that mass, and the sums are scaled by it.
"""

import math
from typing import Any

import torch
from torch import Tensor

from hmops.kernels.cann.dsa.documents import Documents
from hmops.kernels.cann.dsa.host_runs import MOST_KEYS, ends_of, runs_of
from hmops.kernels.cann.dsa.latent_attention import ATTENTION, SLOT_COUNTS, attend, head_limits, packed_rope
from hmops.kernels.cann.dsa.slots import safe_slots, slot_count, slot_limits
from hmops.kernels.cann.dsa.softmax import log_sums_of
from hmops.kernels.cann.kernel import A2_AND_A3, VendorKernel
from hmops.kernels.cann.limits import at_most, one_of
from hmops.kernels.cann.operands import dense, packed
from hmops.kernels.cann.vendor import VendorOp, first_missing
from hmops.kernels.interface import Spec
from hmops.reference.dsa.losses import backward_from

_LOSS = VendorOp("npu_sparse_lightning_indexer_grad_kl_loss", listed=True)
MOST_QUERIES = 8192


def _loss(
    index_query: Tensor,
    index_key: Tensor,
    merge_weight: Tensor,
    query: Tensor,
    key: Tensor,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    topk_indices: Tensor | None,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    scale: float,
    keep_gradients: bool,
    out: Any,
) -> None:
    documents = Documents(query, key, None, actual_seq_qlen, actual_seq_kvlen, 1)
    slots = safe_slots(topk_indices, documents.visible, slot_count(topk_indices, key, SLOT_COUNTS))
    q, k = packed(query), packed(key)
    q_rope, k_rope = packed_rope(query_rope, q), packed_rope(key_rope, k)
    (_, maximum, total), _ = attend(documents, q, k, q_rope, k_rope, slots.indices, scale)
    log_sums = packed(log_sums_of(softmax_max, softmax_sum))
    log_mass = (log_sums_of(maximum, total) - log_sums).logsumexp(1, keepdim=True) - math.log(q.shape[1])
    log_sums = slots.nan_where_broken(log_sums + log_mass)

    for target in out:
        if target is not None:
            target.zero_()
    query_ends = ends_of(actual_seq_qlen, *query.shape[:2])
    key_ends = query_ends if actual_seq_kvlen is None else ends_of(actual_seq_kvlen, *key.shape[:2])
    weights = merge_weight if merge_weight.dtype == query.dtype else merge_weight.float()
    for run in runs_of(query_ends, key_ends, MOST_QUERIES):
        row = run.row
        queries, keys = _in_row(run.queries, row, query), _in_row(run.keys, row, key)
        d_query, d_key, d_weights, loss = _LOSS(
            q[queries],
            k[keys],
            dense(index_query[row, run.queries]),
            dense(index_key[row, run.keys]),
            dense(weights[row, run.queries]),
            slots.indices[queries],
            log_sums[None, queries],
            torch.ones_like(log_sums[None, queries]),
            scale,
            query_rope=q_rope[queries],
            key_rope=k_rope[keys],
            **run.layout(),
        )
        out.kl[row : row + 1].add_(loss)
        if keep_gradients:
            out.kept_query[row, run.queries], out.kept_weights[row, run.queries] = d_query, d_weights
            out.kept_key[row, run.keys].add_(d_key)
    out.kl.masked_fill_(slots.is_broken.view(len(query), -1).any(1), torch.nan)


def _in_row(tokens: slice, row: int, tensor: Tensor) -> slice:
    """Where a batch row's tokens lie once `tensor` is packed."""
    return slice(row * tensor.shape[1] + tokens.start, row * tensor.shape[1] + tokens.stop)


def _limits(
    index_query: Spec,
    query: Spec,
    key: Spec,
    query_rope: Spec | None,
    topk_indices: Spec | None,
    actual_seq_qlen: Spec | None,
    actual_seq_kvlen: Spec | None,
    compress_ratio: int,
    from_indexer: bool,
    token_weights: Spec | None,
) -> str | None:
    lengths = [spec for spec in (actual_seq_qlen, actual_seq_kvlen) if spec is not None]
    return (
        first_missing(_LOSS, ATTENTION)
        or one_of("index_query", index_query.dtype, query.dtype)
        or one_of("Di", index_query.shape[3], 128)
        or one_of("Hi", index_query.shape[2], 8, 16, 32, 64)
        or one_of("N", query.shape[2], 32, 64, 128)
        or head_limits(query, query_rope)
        or (None if compress_ratio == 1 else "has no compressed entries")
        or (None if token_weights is None else "has no token_weights")
        or slot_limits(topk_indices, key, from_indexer, SLOT_COUNTS)
        or at_most("keys", key.shape[1], MOST_KEYS)
        or (None if all(spec.device == torch.device("cpu") for spec in lengths) else "needs its lengths on the host")
    )


FORWARD = VendorKernel(_loss, _limits, chips=A2_AND_A3, name=_LOSS.name)
BACKWARD = FORWARD._replace(run=backward_from(_loss, "merge_weight"))
