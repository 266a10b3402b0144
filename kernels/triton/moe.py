"""SwiGLU, and the two token permutations, each of which is the other's backward."""

from typing import Any

import torch
from torch import Tensor

from hmops.kernels.interface import Kernel
from hmops.kernels.triton.chips import cover, tile_count
from hmops.kernels.triton.device import moe as device
from hmops.kernels.triton.launch import chip_for, launch
from hmops.kernels.triton.operands import dense_wide, list_on, rows_of


def _swiglu(target: Tensor, d_y: Tensor | None, x: Tensor, limit: float | None) -> None:
    chip, width = chip_for(x), x.shape[1] // 2
    elements = chip.vector_elements(80)
    columns = min(cover(width, 16), elements)
    rows = elements // columns
    grid = (min(chip.vector_programs, tile_count(len(x), rows) * tile_count(width, columns)),)
    launch(device.swiglu, grid, target, *rows_of(d_y), *rows_of(x), len(x), width, limit, rows, columns)


def swiglu(x: Tensor, limit: float | None, out: Any) -> None:
    _swiglu(out.y, None, x, limit)


def swiglu_backward(d_y: Tensor, x: Tensor, limit: float | None, out: Any) -> None:
    if out.d_x is not None:
        _swiglu(out.d_x, d_y, x, limit)


def _move_rows(kernel: Any, tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None, *args: Any) -> None:
    chip, (count, width) = chip_for(tokens), tokens.shape
    launch(
        kernel, (min(chip.vector_programs, count),), *args, list_on(tokens.device, sorted_indices),
        None if probs is None else dense_wide(probs), count, len(sorted_indices) // count, width,
        COLUMNS=min(cover(width, 16), chip.vector_elements(40)),
    )  # fmt: skip


def moe_token_permute(tokens: Tensor, indices: Tensor, out: Any) -> None:
    slot_of_row = indices.flatten().argsort(stable=True)
    out.sorted_indices.scatter_(0, slot_of_row, torch.arange(len(slot_of_row), dtype=torch.int32, device=tokens.device))
    _move_rows(device.scatter_rows, tokens, out.sorted_indices, None, out.permuted, None, *rows_of(tokens), None, 0)


def moe_token_permute_backward(d_permuted: Tensor, sorted_indices: Tensor, out: Any) -> None:
    if out.d_tokens is not None:
        _move_rows(device.gather_rows, out.d_tokens, sorted_indices, None, out.d_tokens, *rows_of(d_permuted))


def moe_token_unpermute(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None, out: Any) -> None:
    _move_rows(device.gather_rows, out.y, sorted_indices, probs, out.y, *rows_of(permuted_tokens))


def moe_token_unpermute_backward(
    d_y: Tensor, permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None, out: Any
) -> None:
    _move_rows(device.scatter_rows, d_y, sorted_indices, probs, *out, *rows_of(d_y), *rows_of(permuted_tokens))


KERNELS = {
    run.__name__: Kernel(run)
    for run in (
        swiglu,
        swiglu_backward,
        moe_token_permute,
        moe_token_permute_backward,
        moe_token_unpermute,
        moe_token_unpermute_backward,
    )
}
