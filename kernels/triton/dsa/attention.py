"""Sparse attention, as the products of bands.py with a kernel for the softmax between them."""

from typing import Any

import torch
from torch import Tensor

from hmops.kernels.interface import Kernel, Spec
from hmops.kernels.triton.chips import fit, tile_count
from hmops.kernels.triton.device import sparse as device
from hmops.kernels.triton.dsa.arguments import declines_batch
from hmops.kernels.triton.dsa.bands import HEADS, SLOTS, Band, bands, bank_of, copy_rows, gradient_bank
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
        self.bank = bank_of(compressed_kv, window_kv)
        self.rope_bank: Any = None if key_rope is None else bank_of(key_rope)
        no_sinks = self.query.new_full((batch, self.heads), -torch.inf, dtype=torch.float32)
        self.sinks, self.scale = no_sinks if sinks is None else dense_wide(sinks), scale

    def probabilities(
        self,
        band: Band,
        *,
        softmax_max: Tensor | None = None,
        softmax_sum: Tensor | None = None,
        d_probabilities: Tensor | None = None,
        sink_terms: Tensor | None = None,
    ) -> Tensor:
        """It fills the statistics. Or it turns `d_probabilities` into the gradient of q·k, and fills `sink_terms`."""
        dots, tile = band.dots(self.query, self.width, self.bank, self.rope, self.rope_bank), fit(self.heads, HEADS)
        band.launch(
            device.softmax, tile_count(self.heads, tile), dots, d_probabilities, softmax_max, softmax_sum, sink_terms,
            self.sinks, heads=self.heads, scale=self.scale, HEADS=tile, SLOTS=SLOTS,
        )  # fmt: skip
        return dots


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
    out.output[..., attention.width :].zero_()
    for band in bands(query_nope, compressed_kv, topk_indices, *documents, attention.heads, window_kv, sliding_window):
        probabilities = attention.probabilities(band, softmax_max=out.softmax_max, softmax_sum=out.softmax_sum)
        band.weigh(out.output, attention.width, probabilities, attention.bank)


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
    wants_keys = out.d_compressed_kv is not None or out.d_window_kv is not None
    d_bank = gradient_bank("dsa_sparse_attention", attention.bank) if wants_keys else None
    d_rope_bank = None if out.d_key_rope is None else gradient_bank("dsa_sparse_attention", attention.rope_bank)
    sink_terms = query_nope.new_empty(query_nope.shape[:3], dtype=torch.float32)
    for band in bands(query_nope, compressed_kv, topk_indices, *documents, attention.heads, window_kv, sliding_window):
        d_dots = band.dots(d_output, attention.width, attention.bank)
        probabilities = attention.probabilities(band, d_probabilities=d_dots, sink_terms=sink_terms)
        for gradient, bank in ((out.d_query_nope, attention.bank), (out.d_query_rope, attention.rope_bank)):
            if gradient is not None:
                band.weigh(gradient, gradient.shape[3], d_dots, bank)
        if d_bank is not None:
            band.scatter(d_bank, d_dots, attention.query, (probabilities, d_output))
        if d_rope_bank is not None and attention.rope is not None:
            band.scatter(d_rope_bank, d_dots, attention.rope)
    copy_rows(out.d_compressed_kv, d_bank, 0)
    copy_rows(out.d_window_kv, d_bank, 0 if compressed_kv is None else compressed_kv.shape[1])
    copy_rows(out.d_key_rope, d_rope_bank, 0)
    if out.d_sinks is not None:
        out.d_sinks.copy_(sink_terms.sum(1))


def _declines(query_nope: Spec, **_: Any) -> str | None:
    return declines_batch(query_nope)


KERNELS = {run.__name__: Kernel(run, _declines) for run in (dsa_sparse_attention, dsa_sparse_attention_backward)}
