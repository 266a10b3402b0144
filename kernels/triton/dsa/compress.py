"""The compressor: one kernel forward, and backward one more and a sum for the bias."""

from typing import Any

import torch
from torch import Tensor

from hmops.kernels.interface import Kernel, Spec
from hmops.kernels.triton.chips import USUAL_TOKENS, cover, floor_power, tile_count
from hmops.kernels.triton.device import compress as device
from hmops.kernels.triton.dsa.arguments import batch_grid, declines_batch
from hmops.kernels.triton.launch import chip_for, launch
from hmops.kernels.triton.operands import dense_wide, list_on


def _tiles(kv: Tensor, ratio: int, width: int, overlap: bool) -> dict[str, int]:
    chip, rows = chip_for(kv), min(cover(ratio, 2), 32)
    # Large groups are few, so they need narrow tiles to give every program work.
    widest = min(chip.vector_elements(96) // rows, floor_power(USUAL_TOKENS // ratio * width // chip.matrix_programs))
    return {"HALVES": 1 + overlap, "ROWS": rows, "WIDTH": max(8, min(cover(width), widest))}


def _operands(kv: Tensor, gate: Tensor, bias: Tensor, ends: Tensor | None) -> tuple[Any, ...]:
    documents = 1 if ends is None else ends.shape[1]
    return kv.contiguous(), gate.contiguous(), dense_wide(bias), list_on(kv.device, ends), documents, kv.shape[1]


def dsa_compress(
    kv: Tensor, gate: Tensor, position_bias: Tensor, actual_seq_len: Tensor | None, overlap: bool, out: Any
) -> None:
    if out.pooled.numel():
        ratio, (entries, width) = position_bias.shape[1], out.pooled.shape[1:]
        tiles = _tiles(kv, ratio, width, overlap)
        launch(
            device.pool, batch_grid(kv, entries * tile_count(width, tiles["WIDTH"])), out.pooled, out.positions,
            *_operands(kv, gate, position_bias, actual_seq_len), entries, ratio, width, **tiles,
        )  # fmt: skip


def dsa_compress_backward(
    d_pooled: Tensor,
    kv: Tensor,
    gate: Tensor,
    position_bias: Tensor,
    actual_seq_len: Tensor | None,
    overlap: bool,
    out: Any,
) -> None:
    (ratio, channels), (batch, entries, width) = position_bias.shape[1:], d_pooled.shape
    tiles = _tiles(kv, ratio, width, overlap)
    columns = tile_count(width, tiles["WIDTH"])
    pieces = min(max(1, chip_for(kv).matrix_programs // (batch * columns)), entries)
    d_kv = kv.new_empty(kv.shape) if out.d_kv is None else out.d_kv
    d_gate = gate.new_empty(gate.shape) if out.d_gate is None else out.d_gate
    d_bias = kv.new_empty((batch, pieces, ratio, channels), dtype=torch.float32)
    launch(
        device.pool_backward, batch_grid(kv, pieces * columns), d_kv, d_gate, d_bias, d_pooled.contiguous(),
        *_operands(kv, gate, position_bias, actual_seq_len), entries, pieces, ratio, width, **tiles,
    )  # fmt: skip
    if out.d_position_bias is not None:
        out.d_position_bias.copy_(d_bias.sum(1))


def _declines(kv: Spec, **_: Any) -> str | None:
    return declines_batch(kv)


KERNELS = {run.__name__: Kernel(run, _declines) for run in (dsa_compress, dsa_compress_backward)}
