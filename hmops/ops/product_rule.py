"""The tangent of an op that is linear in each of two operands."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor


def product_terms(a: Tensor, b: Tensor, d_a: Tensor | None, d_b: Tensor | None) -> list[tuple[Tensor, Tensor]]:
    """The operands of each term. With no tangent at all, there is one term of zeros."""
    if d_a is None and d_b is None:
        d_a = torch.zeros_like(a)
    return [(left, right) for left, right in ((d_a, b), (a, d_b)) if left is not None and right is not None]


def total(terms: Iterable[Tensor]) -> Tensor:
    """Unlike `sum`, it spends no pass on adding the first term to 0."""
    return functools.reduce(torch.add, terms)
