"""Sparse attention in stages: the products of bands.py, with a kernel for the softmax between them."""

from typing import Any

import torch
from torch import Tensor

from hmops.kernels.interface import Kernel, Spec
from hmops.kernels.triton.chips import fit, tile_count
from hmops.kernels.triton.device import sparse as device
from hmops.kernels.triton.dsa.arguments import declines_batch
from hmops.kernels.triton.dsa.bands import HEADS, Band, bands, bank_of, gradient_bank
from hmops.kernels.triton.dsa.key_sums import copy_rows
from hmops.kernels.triton.dsa.slots import SLOTS, slots_of
from hmops.kernels.triton.operands import dense, dense_wide


class _Attention:
    """What forward and backward share."""

    def __init__(
        self,
        query_nope: Tensor,
        compressed_kv: Tensor | None,
        query_rope: Tensor | None,
        key_rope: Tensor | None,
        window_kv: Tensor | None,
        sinks: Tensor | None,
        scale: float,
    ) -> None:
        self.query, self.rope = query_nope.contiguous(), dense(query_rope)
        batch, _, self.heads, self.width = self.query.shape
        self.bank, self.rope_bank, self.window = bank_of(compressed_kv), bank_of(key_rope), dense(window_kv)
        if sinks is None:
            sinks = self.query.new_full((batch, self.heads), -torch.inf, dtype=torch.float32)
        self.sinks, self.scale = dense_wide(sinks), scale

    def probabilities(
        self,
        band: Band,
        *,
        softmax_max: Tensor | None = None,
        softmax_sum: Tensor | None = None,
        d_probabilities: Tensor | None = None,
        d_dots: Tensor | None = None,
        means: Tensor | None = None,
        sink_terms: Tensor | None = None,
    ) -> Tensor:
        """It also fills the statistics, or from `d_probabilities` the other three."""
        dots = band.dots(self.query, self.width, self.bank, self.window, self.rope, self.rope_bank)
        result, tile = band.array(self.heads, dtype=self.query.dtype), fit(self.heads, HEADS)
        band.launch(
            device.softmax, tile_count(self.heads, tile), result, d_dots, softmax_max, softmax_sum, means, sink_terms,
            dots, d_probabilities, self.sinks, heads=self.heads, scale=self.scale, HEADS=tile, SLOTS=SLOTS,
        )  # fmt: skip
        return result


def dsa_sparse_attention(
    query_nope: Tensor,
    compressed_kv: Tensor | None,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    window_kv: Tensor | None,
    sinks: Tensor | None,
    topk_indices: Tensor | None,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    scale: float,
    compress_ratio: int,
    sliding_window: int | None,
    out: Any,
) -> None:
    attention = _Attention(query_nope, compressed_kv, query_rope, key_rope, window_kv, sinks, scale)
    documents = actual_seq_qlen, actual_seq_kvlen, compress_ratio
    slots = slots_of(query_nope, compressed_kv, topk_indices, *documents, window_kv, sliding_window)
    out.output[..., attention.width :].zero_()
    for band in bands(attention.query, slots, attention.heads):
        probabilities = attention.probabilities(band, softmax_max=out.softmax_max, softmax_sum=out.softmax_sum)
        band.weigh(out.output, attention.width, probabilities, attention.bank, attention.window)
        del probabilities  # before the next band's are allocated


def dsa_sparse_attention_backward(
    d_output: Tensor,
    query_nope: Tensor,
    compressed_kv: Tensor | None,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    window_kv: Tensor | None,
    sinks: Tensor | None,
    topk_indices: Tensor | None,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    scale: float,
    compress_ratio: int,
    sliding_window: int | None,
    out: Any,
) -> None:
    attention = _Attention(query_nope, compressed_kv, query_rope, key_rope, window_kv, sinks, scale)
    documents, d_output = (actual_seq_qlen, actual_seq_kvlen, compress_ratio), d_output.contiguous()
    slots = slots_of(query_nope, compressed_kv, topk_indices, *documents, window_kv, sliding_window)
    d_bank = None if out.d_compressed_kv is None else gradient_bank(attention.bank)
    d_rope_bank = None if out.d_key_rope is None else gradient_bank(attention.rope_bank)
    d_window = None if out.d_window_kv is None else gradient_bank(attention.window)
    sink_terms = query_nope.new_empty(query_nope.shape[:3], dtype=torch.float32)

    def add_gradients(band: Band) -> None:
        d_dots = band.array(attention.heads, dtype=query_nope.dtype)
        means = sink_terms.new_empty((*band.counts.shape, attention.heads))
        d_probabilities = band.dots(d_output, attention.width, attention.bank, attention.window)
        probabilities = attention.probabilities(
            band, d_probabilities=d_probabilities, d_dots=d_dots, means=means, sink_terms=sink_terms
        )
        del d_probabilities  # before the keys' terms are allocated
        if out.d_query_nope is not None:
            band.weigh(out.d_query_nope, attention.width, d_dots, attention.bank, attention.window)
        if out.d_query_rope is not None:
            band.weigh(out.d_query_rope, out.d_query_rope.shape[3], d_dots, attention.rope_bank)
        if d_bank is not None:
            band.scatter(d_bank, d_dots, attention.query, (probabilities, d_output))
        if d_rope_bank is not None and attention.rope is not None:
            band.scatter(d_rope_bank, d_dots, attention.rope)
        if d_window is not None:
            band.add_window_gradients(d_window, d_dots, probabilities, d_output, means)

    for band in bands(attention.query, slots, attention.heads):
        add_gradients(band)
    copy_rows(out.d_compressed_kv, d_bank)
    copy_rows(out.d_key_rope, d_rope_bank)
    if d_window is not None:
        out.d_window_kv.copy_(d_window)
    if out.d_sinks is not None:
        out.d_sinks.copy_(sink_terms.sum(1))


def _declines(query_nope: Spec, **_: Any) -> str | None:
    return declines_batch(query_nope)


KERNELS = {
    run.__name__: Kernel(run, _declines, rounds_inside=True, name="the staged kernels")
    for run in (dsa_sparse_attention, dsa_sparse_attention_backward)
}
