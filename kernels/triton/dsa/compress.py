"""The compressor. One device kernel serves both directions."""

from typing import Any

import torch
from torch import Tensor

from hmops.kernels.interface import Kernel, Spec
from hmops.kernels.triton.chips import USUAL_TOKENS, cover, floor_power, tile_count
from hmops.kernels.triton.device import compress as device
from hmops.kernels.triton.dsa.arguments import batch_grid, declines_batch
from hmops.kernels.triton.launch import chip_for, launch
from hmops.kernels.triton.operands import dense_wide, list_on


def _pool(
    kv: Tensor,
    gate: Tensor,
    bias: Tensor,
    ends: Tensor | None,
    overlap: bool,
    pooled: Tensor,
    positions: Tensor | None = None,
    gradients: tuple[Tensor | None, ...] = (None, None, None),
) -> None:
    """It fills `pooled` and `positions`, or takes `pooled` as the cotangent and fills the `gradients`."""
    ratio, (entries, width), chip = bias.shape[1], pooled.shape[1:], chip_for(kv)
    rows = min(cover(ratio, 2), 32)
    # Large groups are few, so they need narrow tiles to give every core work.
    widest = min(chip.vector_elements(96) // rows, floor_power(USUAL_TOKENS // ratio * width // chip.cores))
    columns = max(8, min(cover(width), widest))
    launch(
        device.pool, batch_grid(kv, entries * tile_count(width, columns)), pooled, positions, *gradients,
        kv.contiguous(), gate.contiguous(), dense_wide(bias), list_on(kv.device, ends),
        1 if ends is None else ends.shape[1], kv.shape[1], entries, ratio, width,
        HALVES=1 + overlap, ROWS=rows, WIDTH=columns,
    )  # fmt: skip


def dsa_compress(
    kv: Tensor, gate: Tensor, position_bias: Tensor, actual_seq_len: Tensor | None, overlap: bool, out: Any
) -> None:
    if out.pooled.numel():
        _pool(kv, gate, position_bias, actual_seq_len, overlap, out.pooled.zero_(), out.positions.zero_())


def dsa_compress_backward(
    d_pooled: Tensor,
    kv: Tensor,
    gate: Tensor,
    position_bias: Tensor,
    actual_seq_len: Tensor | None,
    overlap: bool,
    out: Any,
) -> None:
    d_kv = kv.new_zeros(kv.shape) if out.d_kv is None else out.d_kv.zero_()
    d_gate = gate.new_zeros(gate.shape) if out.d_gate is None else out.d_gate.zero_()
    bias_terms = kv.new_zeros((*d_pooled.shape[:2], *position_bias.shape[1:]), dtype=torch.float32)
    _pool(kv, gate, position_bias, actual_seq_len, overlap, d_pooled.contiguous(), gradients=(d_kv, d_gate, bias_terms))
    if out.d_position_bias is not None:
        out.d_position_bias.copy_(bias_terms.sum(1))


def _declines(kv: Spec, **_: Any) -> str | None:
    return declines_batch(kv)


KERNELS = {run.__name__: Kernel(run, _declines) for run in (dsa_compress, dsa_compress_backward)}
