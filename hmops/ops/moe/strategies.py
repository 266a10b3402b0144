"""Calls of the ops around the experts."""

import torch
from torch import Tensor

import hmops
from hmops.testing._blocks import laid_out
from hmops.testing._call import Call
from hmops.testing._operands import Operands, call_strategy, inverse_root


def _expert_indices(operands: Operands, tokens: int, top_k: int, experts: int) -> Tensor:
    """A high power sends most slots to the first expert, and none to some."""
    shares = torch.rand(tokens, top_k, generator=operands.generator()) ** operands.choice(1, 6)
    return operands.indices(shares * experts)


@call_strategy
def moe_token_permute(operands: Operands) -> Call:
    """Calls of `hmops.moe_token_permute`, with even and skewed choices of expert."""
    (tokens, width), top_k = operands.axes(2, volume=1), operands.choice(1, 2, 3, 8)
    indices = _expert_indices(operands, tokens, top_k, operands.choice(2, 7, 384, 2**20))
    return Call(hmops.moe_token_permute, operands.tensor(tokens, width), indices)


@call_strategy
def moe_token_unpermute(operands: Operands) -> Call:
    """Calls of `hmops.moe_token_unpermute`, with and without probs."""
    (tokens, width), top_k = operands.axes(2, volume=1), operands.choice(1, 2, 3, 8)
    order = operands.indices(torch.randperm(tokens * top_k, generator=operands.generator()))
    probs = operands.parameter(tokens, top_k) if operands.choice(False, True, True) else None
    return Call(hmops.moe_token_unpermute, operands.tensor(tokens * top_k, width), order, probs)


@call_strategy
def swiglu(operands: Operands) -> Call:
    """Calls of `hmops.swiglu` along the first or the last axis. No element lies at the limit."""
    rows, width = operands.axes(2, volume=1)
    dim, limit = operands.choice(-1, 0), operands.choice(None, 0.75, 10.0)
    x = operands.tensor(*((2 * width, rows) if dim == 0 else (*operands.leading(rows), 2 * width)))
    if limit is not None and (near := (x.detach().abs() - limit).abs() < limit / 32).any():
        x = laid_out(operands.draw, torch.where(near, x * 1.125, x).detach()).detach().requires_grad_()
    return Call(hmops.swiglu, x, dim=dim, limit=limit)


@call_strategy
def moe_experts(operands: Operands) -> Call:
    """Calls of `hmops.moe_experts`. A limit lies in a gap between the values that it clamps."""
    operands.extreme &= operands.dtype != torch.float16  # whose range its intermediate results would leave
    tokens, width, inner = operands.axes(3, volume=1)
    experts, top_k = operands.choice(1, 2, 5), operands.choice(1, 2, 3)
    hidden = operands.tensor(*operands.leading(tokens), width, at_most=8)
    gate_up = operands.tensor(experts, width, 2 * inner, scale=inverse_root(width), at_most=8)
    down = operands.tensor(experts, inner, width, scale=inverse_root(inner))
    routing = _expert_indices(operands, tokens, top_k, experts), operands.parameter(tokens, top_k)
    limit = None
    if operands.flag():
        limit = _in_widest_gap(hidden.detach().double().reshape(tokens, width) @ gate_up.detach().double())
    return Call(hmops.moe_experts, hidden, *routing, gate_up, down, limit=limit)


def _in_widest_gap(values: Tensor) -> float | None:
    """None if no gap is wide enough for a value's rounding to stay on its side."""
    levels = values.abs().flatten().sort().values
    if len(levels) < 2:
        return None
    low, high = levels[int(levels.diff().argmax()) :][:2].tolist()
    return (low + high) / 2 if high - low > float(levels[-1]) / 16 else None
