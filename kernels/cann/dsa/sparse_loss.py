"""The sparse indexer loss with its lengths on the device. The vendor's op takes the teacher, which is made here.

Its own source of a teacher on A2 and A3 is the attention's whole backward: five products where one will do, and only
for DeepSeek-V4's keys.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hmops.kernels.cann.dsa.documents import Documents, Launch, Results
from hmops.kernels.cann.dsa.slots import safe_slots, slot_count, slot_limits
from hmops.kernels.cann.dsa.softmax import log_sums_of
from hmops.kernels.cann.kernel import CAUSAL_FROM_THE_END, VendorKernel
from hmops.kernels.cann.limits import HALVES, at_most, one_of
from hmops.kernels.cann.operands import packed
from hmops.kernels.cann.vendor import OPS_TRANSFORMER, VendorOp, chip, first_missing
from hmops.kernels.interface import Spec
from hmops.reference.dsa.losses import backward_from

_GRADIENT = VendorOp("sparse_lightning_indexer_kl_loss_grad", OPS_TRANSFORMER, listed=True)
_METADATA = VendorOp("sparse_lightning_indexer_kl_loss_grad_metadata", OPS_TRANSFORMER)
_LIMITS_OF_A2_AND_A3 = {"most_queries": 8192, "most_documents": 256}
_MOST_ENTRIES = 512 * 1024
GATHERED_ELEMENTS = 2**26  # of the keys that the teacher holds at a time


def _slot_counts() -> Sequence[int]:
    return range(1, 2048 + 1) if chip() == "950" else (512, 1024, 2048, 4096, 8192)


def _with_rope(main: Tensor, rope: Tensor | None) -> Tensor:
    return (main if rope is None else torch.cat([main, rope], -1)).float()


def _teacher(
    query: Tensor, query_rope: Tensor | None, keys: Tensor, rows: Tensor, log_sums: Tensor, scale: float
) -> Tensor:
    """[queries, 1, K]: the attention's mean over heads on these `rows` of the keys, renormalised. -1 is no row."""
    teacher = torch.empty_like(rows, dtype=torch.float32)
    step = max(1, GATHERED_ELEMENTS // (rows.shape[-1] * keys.shape[-1]))
    for start in range(0, len(rows), step):
        chunk = slice(start, start + step)
        is_empty = rows[chunk] < 0
        gathered = keys.index_select(0, rows[chunk].clamp(min=0).flatten()).view(-1, rows.shape[-1], keys.shape[-1])
        queries = _with_rope(query[chunk], None if query_rope is None else query_rope[chunk])
        logs = torch.baddbmm(log_sums[chunk].unsqueeze(-1), queries, gathered.mT, beta=-1, alpha=scale)
        # One softmax over heads and slots renormalises it, even where its mass would underflow.
        shares = logs.masked_fill_(is_empty, -torch.inf).flatten(1).softmax(-1).view_as(logs)
        teacher[chunk] = shares.sum(1, keepdim=True).masked_fill_(is_empty, 0)
    return teacher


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
    compress_ratio: int,
    keep_gradients: bool,
    token_weights: Tensor | None,
    out: Any,
) -> None:
    documents = Documents(index_query, index_key, None, actual_seq_qlen, actual_seq_kvlen, compress_ratio)
    count = slot_count(topk_indices, index_key, _slot_counts())
    slots = safe_slots(topk_indices, documents.visible, count)
    rows = (slots.indices + documents.first_entry.view(-1, 1, 1)).where(slots.indices >= 0, -1)
    keys, log_sums = _with_rope(key, key_rope).flatten(0, 2), packed(log_sums_of(softmax_max, softmax_sum))
    rope = None if query_rope is None else query_rope.flatten(0, 1)
    teacher = slots.nan_where_broken(_teacher(query.flatten(0, 1), rope, keys, rows, log_sums, scale))
    # The vendor's gradient of the scores is student · Σ teacher − teacher, so a weight on the teacher is one on it all.
    weighted = teacher
    if token_weights is not None:
        weighted = teacher * token_weights.float().flatten().where(documents.has_keys, 0).view(-1, 1, 1)
    q, k, w = packed(index_query), packed(index_key), packed(merge_weight.float())

    def call(launch: Launch) -> Results:
        layout = {
            "cu_seqlens_q": launch.query_bounds,
            "cu_seqlens_k": launch.entries.bounds,
            "cmp_residual_k": launch.remainders if compress_ratio > 1 else None,
            "layout_q": "TND",
            "layout_k": "TND",
            "mask_mode": CAUSAL_FROM_THE_END,
            "cmp_ratio": compress_ratio,
        }
        metadata = _METADATA(q.shape[1], 1, q.shape[2], batch_size=len(launch.remainders), topk=count, **layout)
        own = launch.queries
        d_query, d_key, d_weights, student = _GRADIENT(
            q[own], launch.entries.arranged(k), w[own], slots.indices[own], weighted[own], metadata=metadata, **layout
        )
        return Results([d_query, d_weights, student], [launch.entries.restored(d_key)])

    (d_query, d_weights, student), (d_key,) = documents.run(call, **{} if chip() == "950" else _LIMITS_OF_A2_AND_A3)
    smallest = torch.finfo(torch.float32).tiny
    terms = weighted * (teacher.clamp(min=smallest).log() - student.clamp(min=smallest).log())
    divergence = slots.nan_where_broken(terms.where(slots.indices >= 0, 0).sum((1, 2)))
    out.kl.copy_(divergence.view(len(index_query), -1).sum(1))
    if keep_gradients:
        for target, gradient in ((out.kept_query, d_query), (out.kept_key, d_key), (out.kept_weights, d_weights)):
            target.copy_(gradient.view(target.shape))


def _limits(
    index_query: Spec, index_key: Spec, topk_indices: Spec | None, compress_ratio: int, from_indexer: bool
) -> str | None:
    heads = index_query.shape[2]
    return (
        first_missing(_GRADIENT, _METADATA)
        or one_of("index_query", index_query.dtype, *HALVES)
        or one_of("Di", index_query.shape[3], 128)
        or (at_most("Hi", heads, 128) if chip() == "950" else one_of("Hi", heads, 8, 16, 32, 64))
        or at_most("r", compress_ratio, 128)
        or slot_limits(topk_indices, index_key, from_indexer, _slot_counts())
        or (None if chip() == "950" else at_most("entries", index_key.shape[1], _MOST_ENTRIES))
    )


FORWARD = VendorKernel(_loss, _limits, name=_GRADIENT.name)
BACKWARD = FORWARD._replace(run=backward_from(_loss, "merge_weight"))
