"""Weighting a loss."""

import torch
from torch import Tensor

from hmops.core.checks import check_range, check_shape


def check_coefficient(name: str, coefficient: float | Tensor) -> None:
    if isinstance(coefficient, Tensor):
        check_shape(name, coefficient)
    elif not torch.compiler.is_compiling():  # where a check would make each new value recompile
        check_range(name, coefficient)


def weighted_mean(sums: Tensor, coefficient: float | Tensor, tokens: Tensor | int) -> Tensor:
    """The total of `sums`, times the coefficient, over `tokens`."""
    if isinstance(coefficient, Tensor):
        coefficient = _for_graphs(coefficient.to(sums.dtype), sums)
    elif not torch.compiler.is_compiling():
        coefficient = float(coefficient)
    if isinstance(tokens, Tensor):
        tokens = _for_graphs(tokens, sums)
    # torch cannot scale an empty vmap of scalars, and a coefficient in float16 must not be divided in that dtype.
    return (sums.unsqueeze(-1) * coefficient / tokens).sum()


def _for_graphs(scalar: Tensor, sums: Tensor) -> Tensor:
    """A launch takes a host scalar by value, and a device graph would replay that. A compiler leaves an upload out."""
    return scalar.to(sums.device) if torch.compiler.is_compiling() else scalar
