"""The indexer's top-k: torch_npu's for single tokens, and cann_ops_transformer's for compressed entries too."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.kernels.cann.dsa.documents import Documents, Launch, Results
from hmops.kernels.cann.dsa.slots import first_entries, meets_the_condition
from hmops.kernels.cann.kernel import CAUSAL_FROM_THE_END, VendorKernel
from hmops.kernels.cann.limits import HALVES, POWERS_OF_TWO, at_most, one_of
from hmops.kernels.cann.operands import packed
from hmops.kernels.cann.vendor import OPS_TRANSFORMER, VendorOp, chip, first_missing
from hmops.kernels.interface import Spec

_TOKENS = VendorOp("npu_lightning_indexer", listed=True)
_ENTRIES = VendorOp("lightning_indexer", OPS_TRANSFORMER, listed="LightningIndexerV2")
_ENTRIES_METADATA = VendorOp("lightning_indexer_metadata", OPS_TRANSFORMER)
_MOST_DOCUMENTS = 65535

# From a launch, its queries, all the keys, its weights, K and the ratio, to indices and their scores.
Select = Callable[[Launch, Tensor, Tensor, Tensor, int, int], tuple[Tensor, Tensor]]


def _gives_any_order() -> bool:
    """The 950 selects without sorting. Only it is asked for the scores, which A2 and A3 cannot return for entries."""
    return chip() == "950"


def _select_tokens(
    launch: Launch, query: Tensor, key: Tensor, weights: Tensor, count: int, ratio: int
) -> tuple[Tensor, Tensor]:
    indices, scores = _TOKENS(
        query,
        key,
        weights if weights.dtype == query.dtype else weights.float(),
        actual_seq_lengths_query=launch.query_bounds[1:],
        actual_seq_lengths_key=launch.entries.bounds[1:],
        layout_query="TND",
        layout_key="TND",
        sparse_count=count if count <= 2048 else -(-count // 1024) * 1024,
        sparse_mode=CAUSAL_FROM_THE_END,
        return_value=_gives_any_order(),
    )
    return indices, scores


def _select_entries(
    launch: Launch, query: Tensor, key: Tensor, weights: Tensor, count: int, ratio: int
) -> tuple[Tensor, Tensor]:
    layout = {
        "cu_seqlens_q": launch.query_bounds,
        "cu_seqlens_k": launch.entries.bounds,
        "cmp_residual_k": launch.remainders if ratio > 1 else None,
        "layout_q": "TND",
        "layout_k": "TND",
        "mask_mode": CAUSAL_FROM_THE_END,
        "cmp_ratio": ratio,
    }
    metadata = _ENTRIES_METADATA(query.shape[1], 1, query.shape[2], count, **layout)
    indices, scores = _ENTRIES(
        query, key, weights.float(), count, metadata=metadata, return_value=int(_gives_any_order()), **layout
    )
    return indices, scores


def _top_k(
    select: Select,
    index_query: Tensor,
    index_key: Tensor,
    merge_weight: Tensor,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    sparse_count: int,
    compress_ratio: int,
) -> Tensor:
    documents = Documents(index_query, index_key, None, actual_seq_qlen, actual_seq_kvlen, compress_ratio)
    query, key, weights = map(packed, (index_query, index_key, merge_weight))
    count = min(sparse_count, index_key.shape[1])

    def call(launch: Launch) -> Results:
        operands = query[launch.queries], launch.entries.arranged(key), weights[launch.queries]
        indices, scores = select(launch, *operands, count, compress_ratio)
        if _gives_any_order():
            order = scores.float().masked_fill(indices < 0, -torch.inf).sort(descending=True).indices
            indices = indices.gather(-1, order)
        return Results([indices[:, 0, :count]])

    (indices,), _ = documents.run(call, most_documents=_MOST_DOCUMENTS)
    # The vendor may leave a slot empty for a score that is not finite, which its own attention could not bear.
    is_sound = meets_the_condition(indices, documents.visible).unsqueeze(1)
    in_order = first_entries(documents.visible, count)
    indices = indices.where(is_sound & (in_order >= 0), in_order)
    return F.pad(indices, (0, sparse_count - count), value=-1).view(*index_query.shape[:2], 1, sparse_count)


def _common_limits(index_query: Spec, index_key: Spec, sparse_count: int, most_slots: int) -> str | None:
    return (
        one_of("index_query", index_query.dtype, *HALVES)
        or one_of("Di", index_query.shape[3], 128)
        or at_most("Hi", index_query.shape[2], 64)
        or at_most("K", min(sparse_count, index_key.shape[1]), most_slots)
    )


def _token_limits(
    index_query: Spec, index_key: Spec, merge_weight: Spec, sparse_count: int, compress_ratio: int
) -> str | None:
    reason = _TOKENS.missing() or _common_limits(index_query, index_key, sparse_count, 8192)
    if not reason and chip() == "950":
        reason = one_of("Hi", index_query.shape[2], 8, 16, 24, 32, 64)
        reason = reason or one_of("merge_weight", merge_weight.dtype, index_query.dtype)
    return reason or (None if compress_ratio == 1 else "has no compressed entries")


def _entry_limits(index_query: Spec, index_key: Spec, sparse_count: int, compress_ratio: int) -> str | None:
    reason = first_missing(_ENTRIES, _ENTRIES_METADATA)
    reason = reason or _common_limits(index_query, index_key, sparse_count, 8192 if chip() == "950" else 2048)
    if reason or chip() == "950":
        return reason or at_most("r", compress_ratio, 128)
    return one_of("Hi", index_query.shape[2], 64) or one_of("r", compress_ratio, *POWERS_OF_TWO)


KERNELS = [
    VendorKernel(partial(_top_k, _select_tokens), _token_limits, name=_TOKENS.name),
    VendorKernel(partial(_top_k, _select_entries), _entry_limits, name=_ENTRIES.name),
]
