"""The benchmarks' baselines: plain PyTorch as a user would write it, with no attempt at the hard cases."""

import torch
import torch.nn.functional as F
from torch import Tensor


def moe_token_permute(tokens: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    slots = indices.flatten().argsort(stable=True)
    return tokens.index_select(0, slots // indices.shape[1]), slots.argsort()


def moe_token_unpermute(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor) -> Tensor:
    copies = permuted_tokens.index_select(0, sorted_indices).unflatten(0, probs.shape)
    return (probs.unsqueeze(-1) * copies).sum(1).to(permuted_tokens.dtype)


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def moe_experts(
    hidden_states: Tensor, expert_indices: Tensor, routing_weights: Tensor, gate_up_weight: Tensor, down_weight: Tensor
) -> Tensor:
    rows, sorted_indices = moe_token_permute(hidden_states, expert_indices)
    groups = rows.split(expert_indices.flatten().bincount(minlength=len(down_weight)).tolist())
    experts = zip(groups, gate_up_weight.unbind(), down_weight.unbind(), strict=True)
    dtype = torch.float32 if rows.is_cpu else rows.dtype  # without bfloat16 instructions a CPU is 100x slower in it
    outputs = torch.cat([swiglu(x.to(dtype) @ gate_up.to(dtype)) @ down.to(dtype) for x, gate_up, down in experts])
    return moe_token_unpermute(outputs, sorted_indices, routing_weights).to(rows.dtype)
