"""DeepSeek-V3.2's attention, forward and backward: single tokens that an indexer chose, and no window."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.kernels.cann.dsa.documents import Documents, Launch, Results
from hmops.kernels.cann.dsa.slots import safe_slots, slot_count, slot_limits
from hmops.kernels.cann.dsa.softmax import join_sinks, log_sums_of, sinks_gradient, with_nan_for_huge
from hmops.kernels.cann.kernel import CAUSAL_FROM_THE_END, VendorKernel
from hmops.kernels.cann.limits import HALVES, POWERS_OF_TWO, at_most, one_of
from hmops.kernels.cann.operands import packed
from hmops.kernels.cann.vendor import VendorOp, chip
from hmops.kernels.interface import Spec

ATTENTION = VendorOp("npu_sparse_flash_attention", listed=True)
_GRADIENT = VendorOp("npu_sparse_flash_attention_grad", listed=True)
WIDTH, ROPE_WIDTH = 512, 64
ABSORBED = 2  # its attention_mode
SLOT_COUNTS = range(1024, 8192 + 1, 1024)  # of the backward
_FORWARD_SLOT_COUNTS = range(1, 8192 + 1)
_MOST_TOKENS, _MOST_DOCUMENTS = 128 * 1024, 256


def packed_rope(rope: Tensor | None, main: Tensor) -> Tensor:
    """The vendor needs ropes, so a model without them gets zeros."""
    return main.new_zeros(*main.shape[:-1], ROPE_WIDTH) if rope is None else packed(rope)


def attend(
    documents: Documents, query: Tensor, key: Tensor, query_rope: Tensor, key_rope: Tensor, slots: Tensor, scale: float
) -> Results:
    """The output, the maxima and the sums, all zero for a query with no key. The operands are packed."""

    def call(launch: Launch) -> Results:
        keys = launch.entries.arranged(key)
        output, maximum, total = ATTENTION(
            query[launch.queries],
            keys,
            keys,
            slots[launch.queries],
            scale,
            actual_seq_lengths_query=launch.query_bounds[1:],
            actual_seq_lengths_kv=launch.entries.bounds[1:],
            query_rope=query_rope[launch.queries],
            key_rope=launch.entries.arranged(key_rope),
            layout_query="TND",
            layout_kv="TND",
            sparse_mode=CAUSAL_FROM_THE_END,
            attention_mode=ABSORBED,
            return_softmax_lse=True,
        )
        return Results([output, maximum[0], total[0]])

    return documents.run(call)


def _forward(
    query_nope: Tensor,
    compressed_kv: Tensor,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    sinks: Tensor | None,
    topk_indices: Tensor | None,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    documents = Documents(query_nope, compressed_kv, None, actual_seq_qlen, actual_seq_kvlen, 1)
    count = slot_count(topk_indices, compressed_kv, _FORWARD_SLOT_COUNTS)
    slots = safe_slots(topk_indices, documents.visible, count)
    query, key = packed(query_nope), with_nan_for_huge(packed(compressed_kv), count)
    ropes = packed_rope(query_rope, query), packed_rope(key_rope, key)
    (output, maximum, total), _ = attend(documents, query, key, *ropes, slots.indices, scale)
    maximum = maximum.masked_fill(~documents.has_keys.unsqueeze(1), -torch.inf)
    output.masked_fill_(slots.is_broken.view(-1, 1, 1), torch.nan)
    output = output.view(query_nope.shape)
    maximum, total = (slots.nan_where_broken(statistic).view(query_nope.shape[:3]) for statistic in (maximum, total))
    if sinks is not None:
        output, maximum, total = join_sinks(output, maximum, total, sinks)
    return output if query_rope is None else F.pad(output, (0, ROPE_WIDTH)), maximum, total


def _backward(
    d_output: Tensor,
    output: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    query_nope: Tensor,
    compressed_kv: Tensor,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    sinks: Tensor | None,
    topk_indices: Tensor | None,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    scale: float,
    wanted: Any,
) -> tuple[Tensor | None, ...]:
    """The statistics and the output allow for the sinks, and the vendor needs to know no more of them."""
    documents = Documents(query_nope, compressed_kv, None, actual_seq_qlen, actual_seq_kvlen, 1)
    slots = safe_slots(topk_indices, documents.visible, slot_count(topk_indices, compressed_kv, SLOT_COUNTS))
    d_output, output = d_output[..., :WIDTH], output[..., :WIDTH]
    query, key, d_out, out, total = map(packed, (query_nope, compressed_kv, d_output, output, softmax_sum))
    maximum = slots.nan_where_broken(packed(softmax_max))
    packed_query_rope, packed_key_rope = packed_rope(query_rope, query), packed_rope(key_rope, key)

    def call(launch: Launch) -> Results:
        rows, entries = launch.queries, launch.entries
        keys = entries.arranged(key)
        d_query, d_key, d_value, d_query_rope, d_key_rope = _GRADIENT(
            query[rows],
            keys,
            keys,
            slots.indices[rows],
            d_out[rows],
            out[rows],
            maximum[None, rows],
            total[None, rows],
            scale,
            1,
            query_rope=packed_query_rope[rows],
            key_rope=entries.arranged(packed_key_rope),
            actual_seq_qlen=launch.query_bounds[1:],
            actual_seq_kvlen=entries.bounds[1:],
            layout="TND",
            sparse_mode=CAUSAL_FROM_THE_END,
            attention_mode=ABSORBED,
        )
        d_keys = d_key.float().add_(d_value), d_key_rope
        return Results([d_query, d_query_rope], [*map(entries.restored, d_keys)])

    (d_query, d_query_rope), (d_key, d_key_rope) = documents.run(call, _MOST_TOKENS, _MOST_DOCUMENTS)
    d_sinks = None
    if sinks is not None and wanted.d_sinks:
        d_sinks = sinks_gradient(d_output, output, log_sums_of(softmax_max, softmax_sum), sinks, documents.has_keys)
    return (
        d_query.view(query_nope.shape),
        d_key.view(compressed_kv.shape),
        None if query_rope is None else d_query_rope.view(query_rope.shape),
        None if key_rope is None else d_key_rope.view(key_rope.shape),
        None,
        d_sinks,
    )


def head_limits(query: Spec, query_rope: Spec | None) -> str | None:
    """Those that all the vendor's sparse attentions share."""
    heads = query.shape[2]
    return (
        one_of("the queries", query.dtype, *HALVES)
        or one_of("D", query.shape[3], WIDTH)
        or (None if query_rope is None else one_of("Dr", query_rope.shape[3], ROPE_WIDTH))
        or (at_most("N", heads, 128) if chip() == "950" else one_of("N", heads, *POWERS_OF_TWO))
    )


def _layer_limits(query_nope: Spec, query_rope: Spec | None, window_kv: Spec | None, ratio: int) -> str | None:
    is_latent = window_kv is None and ratio == 1
    return head_limits(query_nope, query_rope) or (None if is_latent else "has no window and no compressed entries")


def _forward_limits(
    query_nope: Spec,
    compressed_kv: Spec,
    query_rope: Spec | None,
    window_kv: Spec | None,
    topk_indices: Spec | None,
    compress_ratio: int,
    from_indexer: bool,
) -> str | None:
    return (
        ATTENTION.missing()
        or _layer_limits(query_nope, query_rope, window_kv, compress_ratio)
        or slot_limits(topk_indices, compressed_kv, from_indexer, _FORWARD_SLOT_COUNTS)
    )


def _backward_limits(
    output: Spec | None,
    query_nope: Spec,
    compressed_kv: Spec,
    query_rope: Spec | None,
    window_kv: Spec | None,
    topk_indices: Spec | None,
    compress_ratio: int,
    from_indexer: bool,
) -> str | None:
    return (
        _GRADIENT.missing()
        or _layer_limits(query_nope, query_rope, window_kv, compress_ratio)
        or one_of("N", query_nope.shape[2], *POWERS_OF_TWO)
        or slot_limits(topk_indices, compressed_kv, from_indexer, SLOT_COUNTS)
        or at_most("keys", compressed_kv.shape[1], _MOST_TOKENS)
        or (None if output else "needs the forward's output")
    )


FORWARD = VendorKernel(_forward, _forward_limits, name=ATTENTION.name)
BACKWARD = VendorKernel(_backward, _backward_limits, name=_GRADIENT.name)
