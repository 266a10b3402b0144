"""Auxiliary losses that keep a router balanced and its logits small. They are plain torch, and take no coefficient."""

from typing import Any

import torch
from torch import Tensor

from hmops.core.checks import FLOATS, INTEGERS, check_dtype, check_shape, check_tensor, is_dtensor, reported_as
from hmops.ops.gate.primitives import check_scoring_func
from hmops.ops.slots import DROPPED, count_slots, nan_for_unknown_experts
from hmops.reference.gate import EPSILON, scores_of
from hmops.reference.precision import wide


def switch_balance_loss(
    logits: Tensor, expert_indices: Tensor, *, scoring_func: str = "sqrtsoftplus", mask: Tensor | None = None
) -> Tensor:
    """E·Σₑ fₑ·Pₑ, for fₑ an expert's share of the slots and Pₑ its mean share of a token's scores.

    `logits` [T, E] and `expert_indices` [T, K] are the gate's, and so is `scoring_func`. `mask` [T] marks real tokens.
    """
    return _balance("switch_balance_loss", ("T",), logits, expert_indices, scoring_func, mask)


def sequence_balance_loss(
    logits: Tensor, expert_indices: Tensor, *, scoring_func: str = "sqrtsoftplus", mask: Tensor | None = None
) -> Tensor:
    """DeepSeek-V3's: `switch_balance_loss` of each sequence, averaged over those that have a real token.

    `logits` is [B, S, E], `expert_indices` [B, S, K] and `mask` [B, S].
    """
    return _balance("sequence_balance_loss", ("B", "S"), logits, expert_indices, scoring_func, mask)


def router_z_loss(logits: Tensor, *, mask: Tensor | None = None) -> Tensor:
    """The mean over real tokens of logsumexp(logits)². `logits` is [..., E], and `mask` has its leading axes."""
    z, is_real = _real_logits("router_z_loss", (...,), logits, mask)
    return (z.logsumexp(-1, keepdim=True).square() * is_real).sum() / is_real.sum().clamp(min=1)


def _real_logits(op: str, axes: tuple[Any, ...], logits: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The logits, wide and with zeros for padding, which may hold NaN; and [..., 1] ones for the real tokens."""
    check_tensor(op, "logits", logits)
    check_shape(f"{op}: logits", logits, *axes, "E")
    check_dtype(f"{op}: logits", logits, *FLOATS)
    if logits.shape[-1] == 0:
        raise ValueError(f"{op}: logits has shape {list(logits.shape)}, expected at least one expert")
    z = wide(logits)
    if mask is None:
        return z, torch.ones_like(z[..., :1])
    check_tensor(op, "mask", mask)
    check_shape(f"{op}: mask", mask, *logits.shape[:-1])
    check_dtype(f"{op}: mask", mask, torch.bool)
    return z.masked_fill(~mask.unsqueeze(-1), 0), mask.unsqueeze(-1).to(z.dtype)


def _balance(
    op: str, axes: tuple[str, ...], logits: Tensor, indices: Tensor, scoring_func: str, mask: Tensor | None
) -> Tensor:
    z, is_real = _real_logits(op, axes, logits, mask)
    check_tensor(op, "expert_indices", indices)
    check_shape(f"{op}: expert_indices", indices, *z.shape[:-1], "K")
    check_dtype(f"{op}: expert_indices", indices, *INTEGERS)
    check_scoring_func(f"{op}: scoring_func", scoring_func)
    experts, top_k = z.shape[-1], max(indices.shape[-1], 1)
    indices = indices if mask is None else indices.masked_fill(~mask.unsqueeze(-1), DROPPED)
    with reported_as(op):
        loads = count_slots(indices, experts, start_dim=-2).to(z.dtype)
    if is_dtensor(z):
        loads = type(z).from_local(loads, z.device_mesh)  # type: ignore[attr-defined]
    scores, tokens = scores_of(z, scoring_func), is_real.sum(-2)
    shares = scores * (nan_for_unknown_experts(is_real, indices, experts) / (scores.sum(-1, keepdim=True) + EPSILON))
    losses = loads * shares.sum(-2) / tokens.clamp(min=1).square()
    return losses.sum() * (experts / top_k) / tokens.clamp(max=1).sum().clamp(min=1)
