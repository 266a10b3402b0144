"""The benchmarks' baselines: plain PyTorch as a user would write it, with no attempt at the hard cases."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.reference.precision import wide


def mega_gate_route(
    logits: Tensor,
    bias: Tensor,
    *,
    top_k: int,
    routed_scaling_factor: float,
    scoring_func: str = "sqrtsoftplus",
    num_groups: int = 1,
    top_k_groups: int = 1,
) -> tuple[Tensor, Tensor]:
    scores = wide(logits).sigmoid() if scoring_func == "sigmoid" else F.softplus(wide(logits)).sqrt()
    biased = scores.detach() + bias
    if num_groups > 1:
        groups = biased.unflatten(-1, (num_groups, -1))
        merits = groups.topk(2).values.sum(-1)
        closed = torch.ones_like(merits, dtype=torch.bool).scatter(-1, merits.topk(top_k_groups).indices, False)
        biased = groups.masked_fill(closed.unsqueeze(-1), -torch.inf).flatten(-2)
    indices = biased.topk(top_k).indices
    picked = scores.gather(-1, indices)
    if top_k > 1:
        picked = picked / (picked.sum(-1, keepdim=True) + 1e-20)
    return picked * routed_scaling_factor, indices


def mega_gate(hidden_states: Tensor, weight: Tensor, bias: Tensor, **options: Any) -> tuple[Tensor, Tensor, Tensor]:
    logits = F.linear(wide(hidden_states.flatten(0, -2)), wide(weight))
    return logits, *mega_gate_route(logits, bias, **options)
