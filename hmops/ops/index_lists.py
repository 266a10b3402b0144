"""Group lists and lengths: the forms that they may take, and the values that they may hold."""

import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor

if TYPE_CHECKING:
    from numpy import ndarray
else:
    ndarray = Any  # NumPy is no dependency

IndexList: TypeAlias = Tensor | Sequence[int] | ndarray


def as_index_tensor(op: str, name: str, values: Any) -> Tensor:
    """Lists stay on the host, where checking them costs no sync."""
    if isinstance(values, Tensor):
        return values
    if isinstance(values, (list, tuple, range)):
        for value in values:
            if isinstance(value, bool) or not isinstance(value, (numbers.Integral, torch.SymInt)):
                raise TypeError(f"{op}: {name} holds a {type(value).__name__}, expected integers")
            if not torch.compiler.is_compiling() and abs(int(value)) >= 2**63:
                raise ValueError(f"{op}: {name} holds {value}, expected integers of 64 bits")
        return torch.tensor(values, dtype=torch.int64, device="cpu")
    if type(values).__name__ == "ndarray":
        return torch.from_numpy(values.copy())  # torch takes neither negative strides nor read-only memory
    raise TypeError(f"{op}: {name} is a {type(values).__name__}, expected a tensor, list, tuple or array of integers")


def check_ends(name: str, ends: Sequence[int], total: int) -> None:
    previous = 0
    for end in ends:
        if end < previous:
            raise ValueError(f"{name} falls from {previous} to {end}, expected running ends that rise from 0")
        previous = end
    if previous > total:
        raise ValueError(f"{name} covers {previous} rows, expected at most {total}")


def check_sizes(name: str, sizes: Sequence[int], total: int) -> None:
    if min(sizes, default=0) < 0:
        raise ValueError(f"{name} holds the size {min(sizes)}, expected none below 0")
    check_ends(name, [sum(sizes)], total)  # Python's integers do not wrap around
