"""The benchmarks' baselines: plain PyTorch as a user would write it, with no attempt at the hard cases."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from hmops.reference.precision import wide


def mega_gate_route(logits: Tensor, bias: Tensor, *, top_k: int, routed_scaling_factor: float) -> tuple[Tensor, Tensor]:
    scores = F.softplus(wide(logits)).sqrt()
    indices = (scores + bias).topk(top_k).indices
    picked = scores.gather(-1, indices)
    if top_k > 1:
        picked = picked / (picked.sum(-1, keepdim=True) + 1e-20)
    return picked * routed_scaling_factor, indices


def mega_gate(hidden_states: Tensor, weight: Tensor, bias: Tensor, **options: Any) -> tuple[Tensor, Tensor, Tensor]:
    logits = F.linear(wide(hidden_states.flatten(0, -2)), wide(weight))
    return logits, *mega_gate_route(logits, bias, **options)
