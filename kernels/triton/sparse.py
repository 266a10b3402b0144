"""The sparse stage of DSA, as the products of bands.py with a kernel for the arithmetic between them."""

from typing import Any

import torch
from torch import Tensor

from hmops.kernels.interface import Kernel, Spec
from hmops.kernels.triton import dsa
from hmops.kernels.triton.bands import (
    SLOTS,
    Band,
    band_ranges,
    bands,
    bank_of,
    entry_documents,
    gradient_bank,
    whole_tiles,
)
from hmops.kernels.triton.chips import fit, tile_count
from hmops.kernels.triton.device import sparse as device
from hmops.kernels.triton.device.slots import score_entries
from hmops.kernels.triton.launch import launch
from hmops.kernels.triton.operands import dense, dense_wide
from hmops.reference.dsa_backward import backward_from

_HEADS = 32  # of a tile of elementwise work


def dsa_indexer(index_query: Tensor, index_key: Tensor, merge_weight: Tensor, out: Any, **call: Any) -> None:
    """torch's sort is the stable one, and on Ascend it keeps floats on the AI Core."""
    batch, queries, _, count = out.topk_indices.shape
    tiles, slots = dsa.score_tiles(index_query), whole_tiles(max(index_key.shape[1], count))
    shared = dsa.indexer_arguments(index_query, index_key, merge_weight) | tiles
    shared |= entry_documents(index_query, index_key.shape[1], None, call)
    for extent in band_ranges(queries, slots, max(1, min(slots, 2048) // count)):
        first, height = extent.values()
        scores = index_query.new_full((batch, height, slots), -torch.inf, dtype=torch.float32)
        tasks = dsa.most_tiles(height, tiles["QUERIES"], call["actual_seq_qlen"]) * tile_count(slots, tiles["KEYS"])
        launch(score_entries, dsa.batch_grid(index_query, tasks), scores, slots=slots, **extent, **shared)
        best, places = (part[..., :count] for part in scores.sort(dim=-1, descending=True, stable=True))
        out.topk_indices[:, first : first + height, 0] = places.int().masked_fill(best == -torch.inf, -1)


class _Attention:
    """What forward and backward share."""

    def __init__(self, call: dict[str, Any]) -> None:
        self.query, self.rope = call["query_nope"].contiguous(), dense(call["query_rope"])
        batch, _, self.heads, self.width = self.query.shape
        self.bank = bank_of(call["compressed_kv"], call["window_kv"])
        self.rope_bank: Any = None if self.rope is None else bank_of(call["key_rope"])
        no_sinks = self.query.new_full((batch, self.heads), -torch.inf, dtype=torch.float32)
        self.sinks, self.scale = no_sinks if call["sinks"] is None else dense_wide(call["sinks"]), call["scale"]
        self.bands = bands(self.query, call["compressed_kv"], self.heads, call)

    def probabilities(self, band: Band, *results: Tensor | None) -> Tensor:
        dots, tile = band.dots(self.query, self.width, self.bank, self.rope, self.rope_bank), fit(self.heads, _HEADS)
        band.launch(
            device.softmax, tile_count(self.heads, tile), dots, *results, self.sinks,
            heads=self.heads, scale=self.scale, HEADS=tile, SLOTS=SLOTS,
        )  # fmt: skip
        return dots


def dsa_sparse_attention(out: Any, **call: Any) -> None:
    attention = _Attention(call)
    out.output[..., attention.width :].zero_()
    for band in attention.bands:
        probabilities = attention.probabilities(band, None, out.softmax_max, out.softmax_sum, None)
        band.weigh(out.output, attention.width, probabilities, attention.bank)


def dsa_sparse_attention_backward(d_output: Tensor, out: Any, **call: Any) -> None:
    attention, d_output, op = _Attention(call), d_output.contiguous(), "dsa_sparse_attention"
    query, rope, width = attention.query, attention.rope, attention.width
    wants_keys = out.d_compressed_kv is not None or out.d_window_kv is not None
    d_bank = gradient_bank(op, attention.bank) if wants_keys else None
    d_rope_bank = None if out.d_key_rope is None else gradient_bank(op, attention.rope_bank)
    sink_terms = query.new_empty(query.shape[:3], dtype=torch.float32)
    for band in attention.bands:
        d_dots = band.dots(d_output, width, attention.bank)
        probabilities = attention.probabilities(band, d_dots, None, None, sink_terms)
        for gradient, bank in ((out.d_query_nope, attention.bank), (out.d_query_rope, attention.rope_bank)):
            if gradient is not None:
                band.weigh(gradient, gradient.shape[3], d_dots, bank)
        if d_bank is not None:
            band.scatter(d_bank, d_dots, query, (probabilities, d_output))
        if d_rope_bank is not None and rope is not None:
            band.scatter(d_rope_bank, d_dots, rope)
    _copy_rows(out.d_compressed_kv, d_bank, 0)
    _copy_rows(out.d_window_kv, d_bank, 0 if call["compressed_kv"] is None else call["compressed_kv"].shape[1])
    _copy_rows(out.d_key_rope, d_rope_bank, 0)
    if out.d_sinks is not None:
        out.d_sinks.copy_(sink_terms.sum(1))


def _copy_rows(gradient: Tensor | None, bank: Tensor | None, first: int) -> None:
    if gradient is not None and bank is not None:
        gradient[:, :, 0] = bank[:, 1 + first : 1 + first + gradient.shape[1], : gradient.shape[3]]


def dsa_kl_loss(index_key: Tensor, key: Tensor, scale: float, keep_gradients: bool, out: Any, **call: Any) -> None:
    index_query, query, rope = call["index_query"].contiguous(), call["query"].contiguous(), dense(call["query_rope"])
    index_bank, bank, rope_bank = bank_of(index_key), bank_of(key), None if rope is None else bank_of(call["key_rope"])
    maximum, exp_sum, weights = (dense_wide(call[name]) for name in ("softmax_max", "softmax_sum", "merge_weight"))
    heads, (index_heads, index_width) = query.shape[2], index_query.shape[2:]
    d_bank = gradient_bank("dsa_kl_loss", index_bank) if keep_gradients else None
    terms, tile = out.kl.new_empty(query.shape[:2]), fit(index_heads, _HEADS)
    for band in bands(query, key, max(heads, index_heads), call):
        teacher = band.dots(query, query.shape[3], bank, rope, rope_bank)
        dots, d_scores = band.dots(index_query, index_width, index_bank), band.array()
        band.launch(
            device.divergence, 1, terms, d_scores, teacher, dots, maximum, exp_sum, weights,
            heads=heads, index_heads=index_heads, scale=scale, HEADS=fit(heads, _HEADS), INDEX_HEADS=tile, SLOTS=SLOTS,
        )  # fmt: skip
        if d_bank is not None:
            band.launch(
                device.through_relu, tile_count(index_heads, tile), dots, out.kept_weights, d_scores, weights,
                heads=index_heads, HEADS=tile, SLOTS=SLOTS,
            )  # fmt: skip
            band.weigh(out.kept_query, index_width, dots, index_bank)
            band.scatter(d_bank, dots, index_query)
    torch.sum(terms, 1, out=out.kl)
    _copy_rows(out.kept_key, d_bank, 0)


def _declines(query_nope: Spec | None = None, query: Spec | None = None, **_: Any) -> str | None:
    return dsa.declines(query=query_nope or query)


KERNELS = {
    "dsa_indexer": Kernel(dsa_indexer, dsa.declines),
    "dsa_sparse_attention": Kernel(dsa_sparse_attention, _declines),
    "dsa_sparse_attention_backward": Kernel(dsa_sparse_attention_backward, _declines),
    "dsa_kl_loss": Kernel(dsa_kl_loss, _declines),
    "dsa_kl_loss_backward": Kernel(backward_from(dsa_kl_loss, "merge_weight"), _declines),
}
