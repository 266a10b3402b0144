"""Counting and picking tokens in each batch row. It is all in int32, which Ascend keeps on its AI Core."""

from typing import Any

import torch
from torch import Tensor

from hmops.reference.precision import wide_dtype


def for_each_row(parameter: Tensor, rows: tuple[int, ...], dtype: Any) -> Tensor:
    """As a row input it costs vmap no loop. Widened first, its gradient is summed before it is rounded."""
    return parameter.to(wide_dtype(dtype)).expand(*rows, *parameter.shape)


def running_count(values: Tensor) -> Tensor:
    return values.int().cumsum(-1, dtype=torch.int32)


def count_up_to(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=device)


def row_numbers(values: Tensor, places: Tensor) -> Tensor:
    """Where values[b, places[b, i]], or the nearest that exists, lies once the first two axes are merged."""
    batch, length = values.shape[:2]
    return (places.clamp(0, length - 1) + length * count_up_to(batch, values.device).unsqueeze(-1)).flatten()


def rows_at(values: Tensor, places: Tensor) -> Tensor:
    """values[b, places[b, i]], or the nearest that exists."""
    return values.flatten(0, 1).index_select(0, row_numbers(values, places)).unflatten(0, places.shape)
