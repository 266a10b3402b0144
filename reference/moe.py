"""What an expert layer needs around the gate and the grouped matmul. Slot t·K + k is token t's k-th expert."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.reference.precision import wide
from hmops.reference.stages import stage


def _across(indices: Tensor, rows: Tensor) -> Tensor:
    return indices.to(rows.device, torch.int64).unsqueeze(-1).expand(*indices.shape, rows.shape[-1])


def _take(rows: Tensor, indices: Tensor) -> Tensor:
    return rows.gather(-2, _across(indices, rows))


def dropped_last(indices: Tensor) -> Tensor:
    """Keys by which a negative index sorts after every expert."""
    return indices.masked_fill(indices < 0, torch.iinfo(indices.dtype).max)


def moe_token_permute(tokens: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    slot_of_row = stage("Sort", dropped_last(indices).flatten(-2).argsort(dim=-1, stable=True))
    permuted = stage("Gather", _take(tokens, slot_of_row // indices.shape[-1]))
    return permuted, stage("Invert", slot_of_row.argsort(dim=-1))


def moe_token_permute_vjp(d_permuted: Tensor, sorted_indices: Tensor, indices: Tensor) -> Tensor:
    d_slots = stage("Gather", _take(wide(d_permuted), sorted_indices))
    return stage("SumSlots", d_slots.unflatten(-2, indices.shape[-2:]).sum(-2))


def moe_token_unpermute(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None) -> Tensor:
    slots = stage("Gather", _take(wide(permuted_tokens), sorted_indices))
    if probs is None:
        return slots
    return stage("Combine", (probs.to(slots.dtype).unsqueeze(-1) * slots.unflatten(-2, probs.shape[-2:])).sum(-2))


def moe_token_unpermute_vjp(
    d_y: Tensor, permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    d_slots, d_probs = wide(d_y), None
    if probs is not None:
        slots = _take(wide(permuted_tokens), sorted_indices).unflatten(-2, probs.shape[-2:])
        d_probs = stage("ProbsGrad", (d_slots.unsqueeze(-2) * slots).sum(-1))
        d_slots = stage("SlotsGrad", (probs.to(slots.dtype).unsqueeze(-1) * d_slots.unsqueeze(-2)).flatten(-3, -2))
    return stage("Scatter", torch.zeros_like(d_slots).scatter(-2, _across(sorted_indices, d_slots), d_slots)), d_probs


def _halves(x: Tensor, limit: float | None) -> tuple[Tensor, Tensor]:
    x, half = wide(x), x.shape[-1] // 2
    gate, up = x.narrow(-1, 0, half), x.narrow(-1, half, half)
    return (gate, up) if limit is None else (gate.clamp(max=limit), up.clamp(-limit, limit))


def _unless_clamped(d_gate: Tensor, d_up: Tensor, x: Tensor, limit: float | None) -> tuple[Tensor, Tensor]:
    if limit is None:
        return d_gate, d_up
    gate, up = _halves(x, None)
    return d_gate.masked_fill(gate > limit, 0), d_up.masked_fill(up.abs() > limit, 0)


def swiglu(x: Tensor, limit: float | None) -> Tensor:
    gate, up = _halves(x, limit)
    return stage("Mul", stage("Silu", F.silu(gate)) * up)


def swiglu_vjp(d_y: Tensor, x: Tensor, limit: float | None) -> Tensor:
    gate, up = _halves(x, limit)
    d_gate = stage("GateGrad", wide(d_y) * up * gate.sigmoid() * (1 + gate * (-gate).sigmoid()))
    d_up = stage("UpGrad", wide(d_y) * F.silu(gate))
    return stage("Concat", torch.cat(_unless_clamped(d_gate, d_up, x, limit), -1))


def swiglu_hvp(t_x: Tensor, d_y: Tensor, x: Tensor, limit: float | None) -> Tensor:
    (gate, up), (t_gate, t_up) = _halves(x, limit), _unless_clamped(*_halves(t_x, None), x, limit)
    rising, falling = gate.sigmoid(), (-gate).sigmoid()
    slope = wide(d_y) * rising * (1 + gate * falling)
    bend = wide(d_y) * rising * falling * (2 + gate * (falling - rising))
    return torch.cat(_unless_clamped(slope * t_up + bend * up * t_gate, slope * t_gate, x, limit), -1)


def moe_token_spread(tokens: Tensor, sorted_indices: Tensor) -> Tensor:
    """`moe_token_permute` again, from its result as [T, K]."""
    slot_of_row = stage("Invert", sorted_indices.flatten(-2).argsort(dim=-1))
    return stage("Gather", _take(tokens, slot_of_row // sorted_indices.shape[-1]))


def moe_slot_gradients(
    z: Tensor, u: Tensor | None, probs: Tensor, sorted_indices: Tensor, limit: float | None
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    """swiglu′(z)·(w·u), ⟨u, a⟩ and w·a, where a = swiglu(z) and w is each row's entry of `probs`."""
    rows, a = sorted_indices.flatten(-2), swiglu(z, limit)
    w = stage("Gather", _take(probs.to(a.dtype).flatten(-2).unsqueeze(-1), rows.argsort(dim=-1)))
    weighted = stage("Weigh", w * a)
    if u is None:
        return None, None, weighted
    d_probs = stage("ProbsGrad", _take((wide(u) * a).sum(-1, keepdim=True), rows).reshape(probs.shape))
    return swiglu_vjp(stage("SlotsGrad", w * wide(u)), z, limit), d_probs, weighted
