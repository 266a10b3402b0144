"""DeepSeek-V4's attention, forward and backward: a sliding window, sinks, and entries that are all read or chosen."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hmops.kernels.cann.dsa.documents import Documents, Launch, Results
from hmops.kernels.cann.dsa.latent_attention import head_limits
from hmops.kernels.cann.dsa.slots import Slots, safe_slots, slot_count, slot_limits
from hmops.kernels.cann.dsa.softmax import join_sinks, log_sums_of, sinks_gradient
from hmops.kernels.cann.kernel import CAUSAL_FROM_THE_END, VendorKernel
from hmops.kernels.cann.limits import at_most, one_of
from hmops.kernels.cann.operands import packed
from hmops.kernels.cann.vendor import OPS_TRANSFORMER, VendorOp, chip, first_missing
from hmops.kernels.interface import Spec

_ATTENTION = VendorOp("sparse_flash_mla", OPS_TRANSFORMER, listed=True)
_METADATA = VendorOp("sparse_flash_mla_metadata", OPS_TRANSFORMER)
_GRADIENT = VendorOp("sparse_flash_mla_grad", OPS_TRANSFORMER, listed=True)
_GRADIENT_METADATA = VendorOp("sparse_flash_mla_grad_metadata", OPS_TRANSFORMER)
_NO_MASK, _BAND = 0, 4
_NO_SINK = -1e30  # the vendor needs sinks, and starts its running maximum from them
# All that A2 and A3 take.
_WINDOW, _CHOSEN_RATIO, _WHOLE_RATIO = 128, 4, 128


def _slot_counts() -> Sequence[int]:
    return range(1, 8192 + 1) if chip() == "950" else (512, 1024)


def _needs_slots(compressed_kv: Tensor | Spec | None, topk_indices: Tensor | Spec | None, ratio: int) -> bool:
    """A2 and A3 read every entry only at one ratio. At the other they can be given a list of them all."""
    return compressed_kv is not None and (topk_indices is not None or (chip() != "950" and ratio != _WHOLE_RATIO))


class _Operands:
    """What the forward, the backward and their metadata all take."""

    def __init__(
        self,
        query_nope: Tensor,
        compressed_kv: Tensor | None,
        window_kv: Tensor,
        sinks: Tensor | None,
        topk_indices: Tensor | None,
        lengths: tuple[Tensor | None, Tensor | None],
        ratio: int,
        window: int,
    ) -> None:
        self.ratio = 1 if compressed_kv is None else ratio
        self.documents = Documents(query_nope, compressed_kv, window_kv, *lengths, self.ratio)
        self.query, self.window_kv = packed(query_nope), packed(window_kv)
        self.entries = None if compressed_kv is None else packed(compressed_kv)
        self.window = min(window, window_kv.shape[1]) if chip() == "950" else _WINDOW
        self.slots: Slots | None = None
        if compressed_kv is not None and _needs_slots(compressed_kv, topk_indices, ratio):
            count = slot_count(topk_indices, compressed_kv, _slot_counts())
            self.slots = safe_slots(topk_indices, self.documents.visible, count)
        # The vendor has one set of sinks, and we have one for each batch row.
        self.passes_sinks = sinks is not None and len(sinks) == 1
        no_sinks = self.query.new_full(self.query.shape[1:2], _NO_SINK, dtype=torch.float32)
        self.sinks = sinks[0].float().maximum(no_sinks) if sinks is not None and self.passes_sinks else no_sinks

    def keywords(self, launch: Launch, metadata: VendorOp | None) -> dict[str, Any]:
        has_entries = self.entries is not None
        layout = {
            "cu_seqlens_q": launch.query_bounds,
            "cu_seqlens_ori_kv": launch.window.bounds,
            "cu_seqlens_cmp_kv": launch.entries.bounds if has_entries else None,
            "cmp_residual_kv": launch.remainders if has_entries else None,
            "cmp_ratio": self.ratio,
            "ori_mask_mode": _BAND,
            "cmp_mask_mode": CAUSAL_FROM_THE_END if has_entries else _NO_MASK,
            "ori_win_left": self.window - 1,
            "ori_win_right": 0,
            "layout_q": "TND",
            "layout_kv": "TND",
        }
        indices = None if self.slots is None else self.slots.indices
        # The manual asks for the longest documents, but the metadata reads these only where it has no bounds.
        tiling = metadata and metadata(
            self.query.shape[1],
            1,
            self.query.shape[2],
            batch_size=len(launch.remainders),
            max_seqlen_q=len(self.query),
            max_seqlen_ori_kv=len(self.window_kv),
            max_seqlen_cmp_kv=0 if self.entries is None else len(self.entries),
            cmp_topk=0 if indices is None else indices.shape[-1],
            has_ori_kv=True,
            has_cmp_kv=has_entries,
            **layout,
        )
        keys = {
            "ori_kv": launch.window.arranged(self.window_kv),
            "cmp_kv": None if self.entries is None else launch.entries.arranged(self.entries),
            "cmp_sparse_indices": indices,
        }
        return {**keys, "sinks": self.sinks, "metadata": tiling, **layout}


def as_log_sums(outputs: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """The vendor gives a log-sum-exp and no maximum. That and 1 describe the same softmax as the reference's pair."""
    output, maximum, total = outputs
    return output, maximum + total.log(), total.masked_fill(total > 0, 1)


def _forward(
    query_nope: Tensor,
    compressed_kv: Tensor | None,
    window_kv: Tensor,
    sinks: Tensor | None,
    topk_indices: Tensor | None,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    scale: float,
    compress_ratio: int,
    sliding_window: int,
) -> tuple[Tensor, Tensor, Tensor]:
    lengths = actual_seq_qlen, actual_seq_kvlen
    given = _Operands(
        query_nope, compressed_kv, window_kv, sinks, topk_indices, lengths, compress_ratio, sliding_window
    )

    def call(launch: Launch) -> Results:
        output, log_sums = _ATTENTION(
            given.query, softmax_scale=scale, return_softmax_lse=True, **given.keywords(launch, _METADATA)
        )
        return Results([output, log_sums[0]])

    (output, log_sums), _ = given.documents.run(call)
    without_keys = sinks.float() if sinks is not None and given.passes_sinks else -torch.inf
    log_sums = log_sums.where(given.documents.has_keys.unsqueeze(1), without_keys)
    if given.slots is not None and topk_indices is not None:
        output.masked_fill_(given.slots.is_broken.view(-1, 1, 1), torch.nan)
        log_sums = given.slots.nan_where_broken(log_sums)
    output, log_sums = output.view(query_nope.shape), log_sums.view(query_nope.shape[:3])
    total = (log_sums != -torch.inf).float().masked_fill(log_sums.isnan(), torch.nan)
    if sinks is None or given.passes_sinks:
        return output, log_sums, total
    return as_log_sums(join_sinks(output, log_sums, total, sinks))


def _backward(
    d_output: Tensor,
    output: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    query_nope: Tensor,
    compressed_kv: Tensor | None,
    window_kv: Tensor,
    sinks: Tensor | None,
    topk_indices: Tensor | None,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    scale: float,
    compress_ratio: int,
    sliding_window: int,
    wanted: Any,
) -> tuple[Tensor | None, ...]:
    lengths = actual_seq_qlen, actual_seq_kvlen
    given = _Operands(
        query_nope, compressed_kv, window_kv, sinks, topk_indices, lengths, compress_ratio, sliding_window
    )
    has_keys, log_sums = given.documents.has_keys, log_sums_of(softmax_max, softmax_sum)
    query, d_out, packed_log_sums = given.query, packed(d_output), packed(log_sums)
    if given.slots is not None:
        packed_log_sums = given.slots.nan_where_broken(packed_log_sums)
    if actual_seq_qlen is not None:  # padding may hold NaN, and the vendor multiplies tiles of neighbouring queries
        query, d_out = (rows.masked_fill(~has_keys.view(-1, 1, 1), 0) for rows in (query, d_out))
        packed_log_sums = packed_log_sums.where(has_keys.unsqueeze(1), given.sinks.clamp(min=0))

    def call(launch: Launch) -> Results:
        keywords = given.keywords(launch, _GRADIENT_METADATA if chip() == "950" else None)
        d_query, d_window, d_entries, d_sinks, _, _ = _GRADIENT(
            query, d_out, packed(output), packed_log_sums[None], softmax_scale=scale, **keywords
        )
        sums = [launch.window.restored(d_window), d_sinks]
        return Results([d_query], sums if compressed_kv is None else [*sums, launch.entries.restored(d_entries)])

    (d_query,), (d_window, d_sinks, *d_entries) = given.documents.run(call)
    if sinks is not None and wanted.d_sinks and not given.passes_sinks:
        d_sinks = sinks_gradient(d_output, output, log_sums, sinks, has_keys)
    return (
        d_query.view(query_nope.shape),
        None if compressed_kv is None else d_entries[0].view(compressed_kv.shape),
        None,
        None,
        d_window.view(window_kv.shape),
        d_sinks.view(-1, query_nope.shape[2]),
    )


def _limits(
    ops: tuple[VendorOp, VendorOp],
    query_nope: Spec,
    compressed_kv: Spec | None,
    window_kv: Spec | None,
    topk_indices: Spec | None,
    compress_ratio: int,
    sliding_window: int | None,
    from_indexer: bool,
) -> str | None:
    if reason := first_missing(*ops) or head_limits(query_nope, None):
        return reason
    if window_kv is None or sliding_window is None:
        return "needs a window"
    if chip() != "950" and min(sliding_window, window_kv.shape[1]) != min(_WINDOW, window_kv.shape[1]):
        return f"needs a window of {_WINDOW}, not {sliding_window}"
    if compressed_kv is None:
        return None
    if not _needs_slots(compressed_kv, topk_indices, compress_ratio):
        return at_most("r", compress_ratio, 128)
    reason = at_most("r", compress_ratio, 128) if chip() == "950" else one_of("r", compress_ratio, _CHOSEN_RATIO)
    return reason or slot_limits(topk_indices, compressed_kv, from_indexer, _slot_counts())


def _backward_limits(
    output: Spec | None,
    query_nope: Spec,
    compressed_kv: Spec | None,
    window_kv: Spec | None,
    topk_indices: Spec | None,
    compress_ratio: int,
    sliding_window: int | None,
    from_indexer: bool,
) -> str | None:
    layer = query_nope, compressed_kv, window_kv, topk_indices, compress_ratio, sliding_window, from_indexer
    return _limits((_GRADIENT, _GRADIENT_METADATA), *layer) or (None if output else "needs the forward's output")


FORWARD = VendorKernel(
    _forward, partial(_limits, (_ATTENTION, _METADATA)), name=_ATTENTION.name, result_form=as_log_sums
)
BACKWARD = VendorKernel(_backward, _backward_limits, name=_GRADIENT.name)
