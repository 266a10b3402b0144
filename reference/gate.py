"""The mixture-of-experts gate. z is logits, s scores, u the selected scores and d their sum."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.reference.precision import wide

EPSILON = 1e-20
# Below this softplus(z) is exp(z) even in float64, and exp(z / 2) is still there when exp(z) has underflowed.
_TAIL = -40.0


def scores_of(z: Tensor, scoring_func: str) -> Tensor:
    if scoring_func == "softmax":
        return z.softmax(-1)
    if scoring_func == "sigmoid":
        return z.sigmoid()
    in_tail = z < _TAIL
    softplus = F.softplus(z.masked_fill(in_tail, 0), threshold=-_TAIL)
    return torch.where(in_tail, (z.masked_fill(~in_tail, 0) / 2).exp(), softplus.sqrt())


def scores_vjp(d_s: Tensor, z: Tensor, s: Tensor, scoring_func: str) -> Tensor:
    if scoring_func == "softmax":
        return s * (d_s - (d_s * s).sum(-1, keepdim=True))
    if scoring_func == "sigmoid":
        return d_s * (s * (-z).sigmoid())
    in_tail = z < _TAIL
    return d_s * torch.where(in_tail, s / 2, z.sigmoid() / (2 * s.masked_fill(in_tail, 1)))


def select(s: Tensor, text_bias: Tensor, vision_bias: Tensor | None, image_mask: Tensor | None, top_k: int) -> Tensor:
    bias = text_bias.to(s.dtype).unsqueeze(-2)
    if vision_bias is not None and image_mask is not None:
        bias = torch.where(image_mask.unsqueeze(-1), vision_bias.to(s.dtype).unsqueeze(-2), bias)
    # Unlike topk, a stable sort gives ties to the lower expert. NaN ranks highest, and so reaches the weights.
    return (s + bias).argsort(dim=-1, descending=True, stable=True)[..., :top_k]


def mega_gate_route(
    logits: Tensor,
    correction_bias: Tensor,
    vision_bias: Tensor | None,
    image_mask: Tensor | None,
    top_k: int,
    routed_scaling_factor: float,
    scoring_func: str,
    normalize: bool,
    *,
    indices: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Weights, indices, and the logits that backward needs: the selected ones, or for softmax the whole row."""
    z = wide(logits)
    s = scores_of(z, scoring_func)
    if indices is None:
        indices = select(s, correction_bias, vision_bias, image_mask, top_k)
    u = s.gather(-1, indices)
    if normalize:
        u = u / (u.sum(-1, keepdim=True) + EPSILON)
    return u * routed_scaling_factor, indices, z if scoring_func == "softmax" else z.gather(-1, indices)


def logits_vjp(
    d_weights: Tensor,
    d_kept: Tensor | None,
    indices: Tensor,
    kept: Tensor,
    routed_scaling_factor: float,
    scoring_func: str,
    normalize: bool,
    experts: int,
) -> Tensor:
    def scatter(slots: Tensor) -> Tensor:
        return slots.new_zeros(*slots.shape[:-1], experts).scatter(-1, indices, slots)

    whole_row = scoring_func == "softmax"
    s = scores_of(kept, scoring_func)
    u = s.gather(-1, indices) if whole_row else s
    d_u = routed_scaling_factor * d_weights
    if normalize:
        d = u.sum(-1, keepdim=True) + EPSILON
        d_u = (d_u - (d_u * (u / d)).sum(-1, keepdim=True)) / d  # d * d would underflow
    d_z = scores_vjp(scatter(d_u) if whole_row else d_u, kept, s, scoring_func)
    if d_kept is not None:
        d_z = d_z + d_kept
    return d_z if whole_row else scatter(d_z)


def mega_gate_route_vjp(
    d_weights: Tensor,
    d_kept: Tensor | None,
    indices: Tensor,
    kept: Tensor,
    routed_scaling_factor: float,
    scoring_func: str,
    normalize: bool,
    wanted: Any,
) -> Tensor:
    experts = wanted.d_logits.shape[-1]
    return logits_vjp(d_weights, d_kept, indices, kept, routed_scaling_factor, scoring_func, normalize, experts)


def mega_gate(
    hidden_states: Tensor,
    weight: Tensor,
    correction_bias: Tensor,
    vision_bias: Tensor | None,
    image_mask: Tensor | None,
    top_k: int,
    routed_scaling_factor: float,
    scoring_func: str,
    normalize: bool,
    *,
    indices: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    hidden = wide(hidden_states)
    z = hidden @ weight.to(hidden.dtype).mT
    options = top_k, routed_scaling_factor, scoring_func, normalize
    return z, *mega_gate_route(z, correction_bias, vision_bias, image_mask, *options, indices=indices)


def mega_gate_vjp(
    d_logits: Tensor | None,
    d_weights: Tensor,
    d_kept: Tensor | None,
    indices: Tensor,
    kept: Tensor,
    hidden_states: Tensor,
    weight: Tensor,
    routed_scaling_factor: float,
    scoring_func: str,
    normalize: bool,
) -> tuple[Tensor, Tensor]:
    d_z = logits_vjp(d_weights, d_kept, indices, kept, routed_scaling_factor, scoring_func, normalize, weight.shape[-2])
    if d_logits is not None:
        d_z = d_z + d_logits
    return d_z @ weight.to(d_z.dtype), d_z.mT @ wide(hidden_states)
