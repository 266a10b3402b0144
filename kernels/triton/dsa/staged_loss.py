"""The sparse loss in stages: the products of bands.py, with kernels for the arithmetic between them."""

from typing import Any

import torch
from torch import Tensor

from hmops.kernels.interface import Kernel
from hmops.kernels.triton.chips import fit, tile_count
from hmops.kernels.triton.device import sparse as device
from hmops.kernels.triton.dsa.arguments import declines_batch
from hmops.kernels.triton.dsa.bands import HEADS, bands, bank_of, gradient_bank
from hmops.kernels.triton.dsa.key_sums import copy_rows
from hmops.kernels.triton.dsa.slots import SLOTS, slots_of
from hmops.kernels.triton.operands import dense, dense_wide
from hmops.reference.dsa.losses import backward_from


def _weighted(values: Tensor, weights: Tensor) -> Tensor:
    """A query with no key has zeros, and its weight may be NaN."""
    return (values * weights.float()).where(values != 0, 0)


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
    index_query, query, query_rope = index_query.contiguous(), query.contiguous(), dense(query_rope)
    index_bank, bank, rope_bank = bank_of(index_key), bank_of(key), bank_of(key_rope)
    maximum, exp_sum, weights = map(dense_wide, (softmax_max, softmax_sum, merge_weight))
    heads, (index_heads, index_width) = query.shape[2], index_query.shape[2:]
    d_bank = gradient_bank(index_bank) if keep_gradients else None
    terms, tile = out.kl.new_empty(query.shape[:2]), fit(index_heads, HEADS)
    slots = slots_of(query, key, topk_indices, actual_seq_qlen, actual_seq_kvlen, compress_ratio)
    for band in bands(query, slots, max(heads, index_heads)):
        teacher = band.dots(query, query.shape[3], bank, rope=query_rope, rope_bank=rope_bank)
        dots, d_scores = band.dots(index_query, index_width, index_bank), band.array()
        band.launch(
            device.divergence, 1, terms, d_scores, teacher, dots, maximum, exp_sum, weights,
            heads=heads, index_heads=index_heads, scale=scale, HEADS=fit(heads, HEADS), INDEX_HEADS=tile, SLOTS=SLOTS,
        )  # fmt: skip
        if d_bank is not None:
            if token_weights is not None:
                d_scores = _weighted(d_scores, token_weights[:, band.queries.start : band.queries.stop, None])
            band.launch(
                device.through_relu, tile_count(index_heads, tile), dots, out.kept_weights, d_scores, weights,
                heads=index_heads, HEADS=tile, SLOTS=SLOTS,
            )  # fmt: skip
            band.weigh(out.kept_query, index_width, dots, index_bank)
            band.scatter(d_bank, dots, index_query)
    torch.sum(terms if token_weights is None else _weighted(terms, token_weights), 1, out=out.kl)
    copy_rows(out.kept_key, d_bank)


KERNELS = {
    "dsa_kl_loss": Kernel(dsa_kl_loss, declines_batch, name="the staged kernels"),
    "dsa_kl_loss_backward": Kernel(
        backward_from(dsa_kl_loss, "merge_weight"), declines_batch, name="the staged kernels"
    ),
}
