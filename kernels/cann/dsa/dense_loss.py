"""The dense indexer loss. The vendor ignores lengths in its layout BSND, so the documents go in as runs."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hmops.kernels.cann.dsa.host_runs import MOST_KEYS, Run, ends_of, runs_of
from hmops.kernels.cann.kernel import VendorKernel
from hmops.kernels.cann.limits import HALVES, at_most, one_of
from hmops.kernels.cann.operands import dense
from hmops.kernels.cann.vendor import VendorOp
from hmops.kernels.interface import Spec
from hmops.reference.dsa.losses import backward_from

_LSE = VendorOp("npu_dense_lightning_indexer_softmax_lse", listed=True)
_KL = VendorOp("npu_dense_lightning_indexer_grad_kl_loss", listed=True)


def _runs(query: Tensor, key: Tensor, query_lengths: Tensor | None, key_lengths: Tensor | None) -> Iterator[Run]:
    if query_lengths is not None and key_lengths is not None and query_lengths.device == key_lengths.device:
        query_lengths, key_lengths = torch.stack([query_lengths, key_lengths]).cpu()  # one sync serves both
    query_lengths, key_lengths = (None if ends is None else ends.cpu() for ends in (query_lengths, key_lengths))
    return runs_of(ends_of(query_lengths, *query.shape[:2]), ends_of(key_lengths, *key.shape[:2]))


def _indexer(run: Run, index_query: Tensor, index_key: Tensor, head_weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    weights_dtype = index_query.dtype if head_weights.dtype == index_query.dtype else torch.float32
    return (
        dense(index_query[run.row, run.queries]),
        dense(index_key[run.row, run.keys]),
        dense(head_weights[run.row, run.queries], weights_dtype),
    )


def _lse(
    index_query: Tensor,
    index_key: Tensor,
    head_weights: Tensor,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
    out: Any,
) -> None:
    out.maximum.fill_(-torch.inf)
    out.exp_sum.zero_()
    for run in _runs(index_query, index_key, query_lengths, key_lengths):
        statistics = _LSE(*_indexer(run, index_query, index_key, head_weights), **run.layout())
        for target, statistic in zip(out, statistics, strict=True):
            target[run.row, :, run.queries] = statistic


def _rope(rope: Tensor | None, row: int, tokens: slice, heads: int) -> Tensor | None:
    """The vendor wants a rope for every head."""
    return None if rope is None else dense(rope[row, tokens].expand(-1, heads, -1))


def _kl(query: Tensor, key: Tensor, scale: float, keep_gradients: bool, out: Any, **call: Any) -> None:
    for target in out:
        if target is not None:
            target.zero_()
    indexer = call["index_query"], call["index_key"], call["head_weights"]
    statistics = call["softmax_max"], call["softmax_sum"], call["indexer_max"], call["indexer_sum"]
    for run in _runs(query, key, call["query_lengths"], call["key_lengths"]):
        row, queries, keys = run.row, run.queries, run.keys
        d_query, d_key, d_weights, loss = _KL(
            dense(query[row, queries]),
            dense(key[row, keys]),
            *_indexer(run, *indexer),
            *(dense(statistic[row, :, queries]) for statistic in statistics),
            scale,
            query_rope=_rope(call["query_rope"], row, queries, query.shape[2]),
            key_rope=_rope(call["key_rope"], row, keys, key.shape[2]),
            **run.layout(),
        )
        out.kl[row : row + 1].add_(loss)
        if keep_gradients:
            out.kept_query[row, queries], out.kept_weights[row, queries] = d_query, d_weights
            out.kept_key[row, keys] = d_key


def _indexer_limits(op: VendorOp, index_query: Spec, index_key: Spec) -> str | None:
    """The vendor limits each document's keys. We cannot see the lengths here, so we limit the row's."""
    return (
        op.missing()
        or one_of("index_query", index_query.dtype, *HALVES)
        or one_of("Hi", index_query.shape[2], 8, 16, 32, 64)
        or one_of("Di", index_query.shape[3], 128)
        or at_most("keys", index_key.shape[1], MOST_KEYS)
    )


def _kl_declines(index_query: Spec, index_key: Spec, query: Spec, key: Spec, query_rope: Spec | None) -> str | None:
    return (
        _indexer_limits(_KL, index_query, index_key)
        or one_of("query's dtype", query.dtype, index_query.dtype)
        or one_of("N", query.shape[2], 32, 64, 128)
        or one_of("Nkv = N", key.shape[2], query.shape[2])
        or one_of("D", query.shape[3], 128)
        or (None if query_rope is None else one_of("Dr", query_rope.shape[3], 64))
    )


def _many_short_rows(index_query: Spec, index_key: Spec) -> str | None:
    """Up to 1024 by 1024, a row's products should take less time than launching the vendor's call and its copies."""
    rows, queries = index_query.shape[:2]
    is_short = queries * index_key.shape[1] <= 1024**2
    return f"it would make a call for each of {rows} short batch rows" if rows >= 4 and is_short else None


_COSTS: Any = {"defers": _many_short_rows, "reads_lists": True}

KERNELS = {
    "dsa_dense_indexer_lse": VendorKernel(_lse, partial(_indexer_limits, _LSE), **_COSTS),
    "dsa_dense_indexer_kl_loss": VendorKernel(_kl, _kl_declines, **_COSTS),
    "dsa_dense_indexer_kl_loss_backward": VendorKernel(backward_from(_kl), _kl_declines, **_COSTS),
}
