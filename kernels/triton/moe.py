"""SwiGLU, and the two token permutations, each of which is the other's backward."""

from typing import Any

from torch import Tensor

from hmops.kernels.interface import Kernel
from hmops.kernels.triton.chips import cover, tile_count
from hmops.kernels.triton.device import moe as device
from hmops.kernels.triton.launch import chip_for, launch
from hmops.kernels.triton.operands import dense_wide, distinct, list_on, over_samples, rows_of, samples_of
from hmops.kernels.triton.sorting import stable_order
from hmops.reference.moe import dropped_last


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


def _move_rows(kernel: Any, tokens: Tensor, slots: int, *args: Any) -> None:
    chip, (samples, count, width) = chip_for(tokens), tokens.shape
    launch(
        kernel, (min(chip.vector_programs, samples * count),), *args, samples, count, slots // count, width,
        COLUMNS=min(cover(width, 16), chip.vector_elements(40)),
    )  # fmt: skip


def _follow_list(kernel: Any, tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None, *args: Any) -> None:
    lists = list_on(tokens.device, sorted_indices), None if probs is None else dense_wide(probs)
    _move_rows(kernel, tokens, sorted_indices.shape[1], *args, *lists)


def moe_token_permute(tokens: Tensor, indices: Tensor, out: Any) -> None:
    order = stable_order(dropped_last(distinct(indices)).flatten(1))
    slot_of_row = order.expand_as(out.sorted_indices).contiguous()
    _move_rows(device.permute_rows, tokens, order.shape[1], *out, *samples_of(tokens), slot_of_row)


def moe_token_permute_backward(d_permuted: Tensor, sorted_indices: Tensor, out: Any) -> None:
    if out.d_tokens is not None:
        _follow_list(device.gather_rows, out.d_tokens, sorted_indices, None, out.d_tokens, *samples_of(d_permuted))


def moe_token_unpermute(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None, out: Any) -> None:
    _follow_list(device.gather_rows, out.y, sorted_indices, probs, out.y, *samples_of(permuted_tokens))


def moe_token_unpermute_backward(
    d_y: Tensor, permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None, out: Any
) -> None:
    _follow_list(device.scatter_rows, d_y, sorted_indices, probs, *out, *samples_of(d_y), *samples_of(permuted_tokens))


def moe_token_spread(tokens: Tensor, sorted_indices: Tensor, out: Any) -> None:
    rows, arrays = sorted_indices.flatten(1), (out.permuted, None, *samples_of(tokens), *samples_of(None))
    _follow_list(device.scatter_rows, tokens, rows, None, *arrays)


def moe_slot_gradients(
    z: Tensor, u: Tensor | None, probs: Tensor, sorted_indices: Tensor, limit: float | None, out: Any
) -> None:
    chip, width = chip_for(z), z.shape[1] // 2
    launch(
        device.slot_gradients, (min(chip.vector_programs, len(z)),), *out, *rows_of(z), *rows_of(u),
        sorted_indices.contiguous(), dense_wide(probs), *probs.shape, width, limit,
        COLUMNS=min(cover(width, 16), chip.vector_elements(96)),
    )  # fmt: skip


KERNELS = {
    "swiglu": Kernel(swiglu),
    "swiglu_backward": Kernel(swiglu_backward),
    "moe_token_permute": over_samples(moe_token_permute, "tokens", 2),
    "moe_token_permute_backward": over_samples(moe_token_permute_backward, "sorted_indices", 1),
    "moe_token_unpermute": over_samples(moe_token_unpermute, "sorted_indices", 1),
    "moe_token_unpermute_backward": over_samples(moe_token_unpermute_backward, "sorted_indices", 1),
    "moe_token_spread": over_samples(moe_token_spread, "tokens", 2),
    "moe_slot_gradients": Kernel(moe_slot_gradients),
}
