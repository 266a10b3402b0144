"""The benchmarks' baselines: plain PyTorch as a user would write it, with no attempt at the hard cases."""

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
