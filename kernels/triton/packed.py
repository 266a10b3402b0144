"""Grouped matmul with a packed weight, and its transpose."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hmops.kernels.triton.chips import Chip, fit, floor_power, square_side, tile_count
from hmops.kernels.triton.device import packed as device
from hmops.kernels.triton.launch import chip_for, launch
from hmops.kernels.triton.operands import dense_wide, distinct, list_on, over_samples, samples_of, step
from hmops.kernels.triton.products import matrix_grid

_SHORTEST_BLOCK = 32  # along K. Ascend would pad shorter ones.
_DEPTH = 64  # two of those, for it pads a single column of scales too


def _tiles(chip: Chip, dtype: torch.dtype, longest_step: int, block_rows: int, has_bias: bool) -> dict[str, int]:
    """Half the columns of a plain product, to leave room for decoding. Fewer rows would mean decoding more often."""
    area = chip.wide_area if dtype == torch.float32 else chip.accumulator_bytes // 4
    rows, columns = area // square_side(area), square_side(area) // 2
    if has_bias:  # the result then passes through the vector memory too
        rows = min(rows, chip.vector_elements(48) // columns)
    if 1 < block_rows < columns:  # each scale is then spread over a few rows, which takes registers
        columns //= 2
    return {"ROWS": rows, "COLUMNS": columns, "DEPTH": fit(longest_step, min(_DEPTH, chip.depth(dtype)))}


def _stored(name: str, bits: Tensor) -> dict[str, Any]:
    """[samples, groups, rows, columns]. It is copied if a row is not contiguous."""
    if bits.stride(3) != 1 and bits.shape[3] > 1:
        bits = distinct(bits).contiguous()
    return {
        name: bits.view(torch.int8) if bits.dtype == torch.uint8 else bits,
        f"{name}_sample_stride": step(bits, 0),
        f"{name}_group_stride": step(bits, 1),
        f"{name}_stride": bits.stride(2),
    }


def _multiply(
    y: Tensor,
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    code_format: str,
    block: Sequence[int],
    bias: Tensor | None,
    group_list: Tensor,
    group_list_type: int,
    sums_over_k: bool,
) -> None:
    chip, (samples, tokens, columns), groups, depth = chip_for(y), y.shape, codes.shape[1], x.shape[2]
    tiles = _tiles(chip, x.dtype, _DEPTH if sums_over_k else depth, block[0], bias is not None)
    row_tiles = tile_count(tokens, tiles["ROWS"]) + groups - 1  # each group may end inside a tile
    bias = None if bias is None else dense_wide(distinct(bias))
    launch(
        device.packed_rows, matrix_grid(chip, row_tiles * tile_count(columns, tiles["COLUMNS"]), samples), y,
        *samples_of(x), **_stored("codes", codes), **_stored("scales", scales), bias=bias,
        bias_sample_stride=0 if bias is None else step(bias, 0), group_list=list_on(x.device, group_list),
        samples=samples, groups=groups, tokens=tokens, columns=columns, depth=depth, SIZES=group_list_type == 1,
        SUMS_OVER_K=sums_over_k, FP4=code_format == "e2m1", BLOCK_N=block[0], BLOCK_K=block[1], **tiles,
    )  # fmt: skip


def grouped_matmul_packed(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    code_format: str,
    block: Sequence[int],
    bias: Tensor | None,
    group_list: Tensor,
    group_list_type: int,
    out: Any,
) -> None:
    _multiply(out.y, x, codes, scales, code_format, block, bias, group_list, group_list_type, sums_over_k=True)


def grouped_matmul_packed_transposed(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    code_format: str,
    block: Sequence[int],
    group_list: Tensor,
    group_list_type: int,
    out: Any,
) -> None:
    _multiply(out.y, x, codes, scales, code_format, block, None, group_list, group_list_type, sums_over_k=False)


def _declines(block: Sequence[int]) -> str | None:
    """Blocks of other sizes would straddle the tiles."""
    if all(size == floor_power(size) for size in block) and block[1] >= _SHORTEST_BLOCK:
        return None
    return f"needs a block of powers of two, at least {_SHORTEST_BLOCK} along K, not {tuple(block)}"


# A weight beside 16-bit activations is rounded to their dtype.
KERNELS = {
    run.__name__: over_samples(run, "x", 2, _declines)._replace(rounds_inside=True)
    for run in (grouped_matmul_packed, grouped_matmul_packed_transposed)
}
