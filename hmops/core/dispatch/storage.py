"""Refusing a tensor whose memory is gone, as FSDP leaves a parameter or a bucket between its uses."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch


def check_storage(op: str, names: Sequence[str], args: Sequence[Any], tensors: Iterable[int]) -> None:
    """`tensors` are positions in `args`. A kernel could not tell: a view at an offset still has an address."""
    for i in tensors:
        if (tensor := args[i]) is None or tensor.layout is not torch.strided:
            continue
        if not tensor.untyped_storage().nbytes() and tensor.numel():
            raise ValueError(f"{op}: the storage of {names[i]} has been freed, expected its data")
