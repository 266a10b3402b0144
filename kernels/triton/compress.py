"""The compressor."""

from typing import Any

import torch
from torch import Tensor

from hmops.kernels.interface import Kernel, Spec
from hmops.kernels.triton import dsa
from hmops.kernels.triton.chips import USUAL_TOKENS, cover, floor_power, tile_count
from hmops.kernels.triton.device import compress as device
from hmops.kernels.triton.launch import chip_for, launch
from hmops.kernels.triton.operands import dense_wide, list_on


def _pool(pooled: Tensor, *results: Tensor | None, call: dict[str, Any]) -> None:
    kv, bias, ends = call["kv"], call["position_bias"], call["actual_seq_len"]
    ratio, (entries, width), chip = bias.shape[1], pooled.shape[1:], chip_for(kv)
    rows = min(cover(ratio, 2), 32)
    # Large groups are few, so they need narrow tiles to give every core work.
    widest = min(chip.vector_elements(96) // rows, floor_power(USUAL_TOKENS // ratio * width // chip.cores))
    columns = max(8, min(cover(width), widest))
    launch(
        device.pool, dsa.batch_grid(kv, entries * tile_count(width, columns)), pooled, *results,
        kv.contiguous(), call["gate"].contiguous(), dense_wide(bias), list_on(kv.device, ends),
        1 if ends is None else ends.shape[1], kv.shape[1], entries, ratio, width,
        HALVES=1 + call["overlap"], ROWS=rows, WIDTH=columns,
    )  # fmt: skip


def dsa_compress(out: Any, **call: Any) -> None:
    if out.pooled.numel():
        _pool(out.pooled.zero_(), out.positions.zero_(), None, None, None, call=call)


def dsa_compress_backward(d_pooled: Tensor, out: Any, **call: Any) -> None:
    d_kv, d_gate = (
        call[name].new_zeros(call[name].shape) if gradient is None else gradient.zero_()
        for name, gradient in (("kv", out.d_kv), ("gate", out.d_gate))
    )
    terms = d_kv.new_zeros((*d_pooled.shape[:2], *call["position_bias"].shape[1:]), dtype=torch.float32)
    _pool(d_pooled.contiguous(), None, d_kv, d_gate, terms, call=call)
    if out.d_position_bias is not None:
        out.d_position_bias.copy_(terms.sum(1))


def _declines(kv: Spec, **_: Any) -> str | None:
    return dsa.declines(query=kv)


KERNELS = {run.__name__: Kernel(run, _declines) for run in (dsa_compress, dsa_compress_backward)}
