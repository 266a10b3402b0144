"""The sparse loss on CUDA: one kernel for the teacher, and one for the indexer's divergence and gradients."""

from typing import Any

import torch
from torch import Tensor

from hmops.kernels.interface import Kernel, Spec
from hmops.kernels.triton.chips import tile_count
from hmops.kernels.triton.device import fused_loss as device
from hmops.kernels.triton.dsa.fused import declines_heads, head_tiles, rope_tiles
from hmops.kernels.triton.dsa.key_sums import add_in_order, copy_rows, must_add_in_order
from hmops.kernels.triton.dsa.slots import band_ranges, slots_of
from hmops.kernels.triton.launch import launch, schedule_of
from hmops.kernels.triton.operands import dense, dense_wide
from hmops.reference.dsa.losses import backward_from


def dsa_kl_loss(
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
    (batch, queries, heads, _), (entry_rows, _, index_width) = query.shape, index_key.shape[1:]
    slots = slots_of(query, key, topk_indices, actual_seq_qlen, actual_seq_kvlen, compress_ratio)
    teacher = *map(dense_wide, (softmax_max, softmax_sum)), *map(dense, (query, query_rope, key, key_rope))
    token_weights = None if token_weights is None else dense_wide(token_weights)
    student = index_query.contiguous(), index_key.contiguous(), dense_wide(merge_weight), token_weights
    teacher_tiles = head_tiles(device.teacher_masses, query) | rope_tiles(query_rope)
    teachers, terms = tile_count(heads, teacher_tiles["HEADS"]), out.kl.new_empty((batch, queries))
    d_bank = terms.new_zeros((batch, 1 + entry_rows, index_width)) if keep_gradients else None
    in_order = keep_gradients and must_add_in_order(index_key)

    for band in band_ranges(queries, slots.entry_slots, max(teachers, index_width if in_order else 0)):
        masses = terms.new_empty((batch, len(band), teachers, slots.entry_slots))
        where = slots.indices, slots.visible, queries, entry_rows, band.start, len(band)
        launch(
            device.teacher_masses, (len(band) * teachers, batch), masses, *teacher, *where, slots.entry_slots,
            slots.top_k, scale, **teacher_tiles,
        )  # fmt: skip
        d_keys, target_rows = None if d_bank is None else d_bank[:, 1:], 1 + entry_rows
        if in_order:
            target_rows = len(band) * slots.entry_slots
            d_keys = terms.new_empty((batch, target_rows, index_width))
        launch(
            device.divergence, (len(band), batch), terms, out.kept_query, d_keys, out.kept_weights, masses, *student,
            *where, target_rows, slots.entry_slots, slots.top_k, TEACHERS=teachers, IN_ORDER=in_order,
            **head_tiles(device.divergence, index_query),
        )  # fmt: skip
        if in_order and d_keys is not None and d_bank is not None:
            add_in_order(slots.listed(band).rows, (d_keys, d_bank))
        del masses, d_keys  # before the next band's are allocated
    torch.sum(terms, 1, out=out.kl)
    copy_rows(out.kept_key, d_bank)


_with_forward_again = backward_from(dsa_kl_loss, "merge_weight")


def dsa_kl_loss_backward(
    d_kl: Tensor, kept_query: Tensor | None, kept_key: Tensor | None, kept_weights: Tensor | None, out: Any, **call: Any
) -> None:
    """It scales and rounds each kept gradient in one pass."""
    kept = kept_query, kept_key, kept_weights
    if any(gradient is None for gradient in kept):
        kept = _with_forward_again(torch.ones_like(d_kl), *kept, **call)
    for result, gradient in zip(out, kept, strict=True):
        if result is not None and gradient is not None:
            torch.mul(gradient, d_kl.reshape(-1, *[1] * (gradient.ndim - 1)), out=result)


def _declines(index_query: Spec, query: Spec, query_rope: Spec | None, **_: Any) -> str | None:
    if reason := declines_heads(device.teacher_masses, query, query_rope):
        return reason
    if index_query.shape[2] > (most := schedule_of(device.divergence, index_query).heads):
        return f"needs at most {most} indexer heads, not {index_query.shape[2]}"
    return declines_heads(device.divergence, index_query)


KERNELS = {
    run.__name__: Kernel(run, _declines, rounds_inside=True, name="the fused kernels")
    for run in (dsa_kl_loss, dsa_kl_loss_backward)
}
