"""Calls of the hyper-connections' ops."""

from typing import Any

from torch import Tensor

import hmops
from hmops.testing._blocks import sizes
from hmops.testing._call import Call
from hmops.testing._operands import Operands, call_strategy, inverse_root


def _streams(operands: Operands) -> int:
    return 4 if operands.flag() and operands.max_size >= 4 else operands.draw(sizes(1, min(16, operands.max_size)))


def _shape(operands: Operands) -> tuple[tuple[int, ...], int, int]:
    """The leading axes, n and D. Many streams get few features, because phi grows as n³·D."""
    n, (tokens, width) = _streams(operands), operands.axes(2, volume=1)
    return operands.leading(tokens), n, min(width, 2**15 // n**3)


def _projection(operands: Operands, branches: int) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
    leading, n, width = _shape(operands)
    rows, features = sum((n, n, n * n)[:branches]), n * width
    x, phi = (
        operands.tensor(*leading, features),
        operands.parameter(rows, features, scale=inverse_root(features), at_most=8),
    )
    alpha, beta = operands.parameter(branches, at_most=8), operands.parameter(rows, at_most=64)
    options = {"num_stream": n, "norm_eps": operands.choice(1e-6, 1e-2), "hc_eps": operands.choice(1e-6, 1e-2)}
    gamma = {"gamma": operands.parameter(features, at_most=1)} if operands.flag() else {}
    return (x, phi, alpha, beta), options | gamma


@call_strategy
def mhc_pre(operands: Operands) -> Call:
    """Calls of `hmops.mhc_pre`, with 1 to 16 streams, with and without gamma."""
    args, options = _projection(operands, 3)
    return Call(hmops.mhc_pre, *args, sinkhorn_iters=operands.choice(1, 2, 3), **options)


@call_strategy
def mhc_head(operands: Operands) -> Call:
    """Calls of `hmops.mhc_head`, with 1 to 16 streams, with and without gamma."""
    args, options = _projection(operands, 1)
    return Call(hmops.mhc_head, *args, **options)


@call_strategy
def sinkhorn(operands: Operands) -> Call:
    """Calls of `hmops.sinkhorn`, with 1 to 20 iterations."""
    n, (tokens,) = _streams(operands), operands.axes(1)
    logits = operands.tensor(*operands.leading(tokens), n, n)
    eps = operands.choice(1e-6, 1e-2, *([] if operands.extreme else [0.0]))  # without it a column may be 0 / 0
    return Call(hmops.sinkhorn, logits, sinkhorn_iters=operands.choice(1, 2, 3, 5, 20), eps=eps)


@call_strategy
def mhc_post(operands: Operands) -> Call:
    """Calls of `hmops.mhc_post`, with 1 to 16 streams."""
    leading, n, width = _shape(operands)
    x, residual = operands.tensor(*leading, width), operands.tensor(*leading, n * width)
    mixing = operands.parameter(*leading, n), operands.parameter(*leading, n, n)
    return Call(hmops.mhc_post, x, residual, *mixing, num_stream=n)
