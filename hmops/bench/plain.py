"""The ops as a user would write them in plain PyTorch: the baselines. They make no attempt at the hard cases."""

from typing import Any

import torch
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


def sinkhorn(h_res: Tensor, sinkhorn_iters: int = 20, eps: float = 1e-6) -> Tensor:
    m = h_res.softmax(-1) + eps
    m = m / (m.sum(-2, keepdim=True) + eps)
    for _ in range(sinkhorn_iters - 1):
        m = m / (m.sum(-1, keepdim=True) + eps)
        m = m / (m.sum(-2, keepdim=True) + eps)
    return m


def mhc_pre(x: Tensor, phi: Tensor, alpha: Tensor, beta: Tensor, n: int, eps: float = 1e-6) -> tuple[Tensor, ...]:
    flat = wide(x)
    mix = F.linear(flat, phi) * (flat.square().mean(-1, keepdim=True) + eps).rsqrt()
    pre = (alpha[0] * mix[..., :n] + beta[:n]).sigmoid() + eps
    post = 2 * (alpha[1] * mix[..., n : 2 * n] + beta[n : 2 * n]).sigmoid()
    res = (alpha[2] * mix[..., 2 * n :] + beta[2 * n :]).unflatten(-1, (n, n))
    y = (pre.unsqueeze(-1) * flat.unflatten(-1, (n, -1))).sum(-2).to(x.dtype)
    return y, post, sinkhorn(res), x


def mhc_post(x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor, n: int) -> Tensor:
    mixed = h_res.mT @ wide(residual).unflatten(-1, (n, -1))
    return (h_post.unsqueeze(-1) * wide(x).unsqueeze(-2) + mixed).flatten(-2).to(x.dtype)


def mhc_head(x: Tensor, phi: Tensor, alpha: Tensor, beta: Tensor, n: int, eps: float = 1e-6) -> Tensor:
    flat = wide(x)
    mix = F.linear(flat, phi) * (flat.square().mean(-1, keepdim=True) + eps).rsqrt()
    pre = (alpha * mix + beta).sigmoid() + eps
    return (pre.unsqueeze(-1) * flat.unflatten(-1, (n, -1))).sum(-2).to(x.dtype)


def moe_token_permute(tokens: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    slots = indices.flatten().argsort(stable=True)
    return tokens.index_select(0, slots // indices.shape[1]), slots.argsort()


def moe_token_unpermute(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor) -> Tensor:
    copies = permuted_tokens.index_select(0, sorted_indices).unflatten(0, probs.shape)
    return (probs.unsqueeze(-1) * copies).sum(1).to(permuted_tokens.dtype)


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def grouped_matmul(x: Tensor, weight: Tensor, sizes: list[int], widen: bool = True) -> Tensor:
    """One matmul a group. Widening pays on a CPU with no bfloat16 instructions."""
    cast = wide if widen else lambda tensor: tensor
    parts = zip(cast(x).split(sizes), weight.unbind(), strict=True)
    return torch.cat([part @ cast(matrix) for part, matrix in parts]).to(x.dtype)


def _future(logits: Tensor) -> Tensor:
    position = torch.arange(logits.shape[-1], device=logits.device)
    return position > position[:, None]


def attention_logits(query: Tensor, key: Tensor, scale: float) -> Tensor:
    """[..., heads, queries, keys], masked."""
    logits = scale * torch.einsum("...ihd,...jhd->...hij", wide(query), wide(key))
    return logits.masked_fill(_future(logits), -torch.inf)


def indexer_scores(index_query: Tensor, index_key: Tensor, head_weights: Tensor) -> Tensor:
    """[..., queries, keys], masked."""
    dots = torch.einsum("...ihd,...jd->...ihj", wide(index_query), wide(index_key.squeeze(-2))).relu()
    scores = (dots * wide(head_weights).unsqueeze(-1)).sum(-2)
    return scores.masked_fill(_future(scores), -torch.inf)


def max_and_sum(logits: Tensor) -> tuple[Tensor, Tensor]:
    peak = logits.amax(-1)
    return peak, (logits - peak.unsqueeze(-1)).exp().sum(-1)


def summed_kl(
    index_query: Tensor, index_key: Tensor, head_weights: Tensor, query: Tensor, key: Tensor, scale: float
) -> Tensor:
    """Leading axes are documents of one length."""
    teacher = attention_logits(query, key, scale).softmax(-1).mean(-3).detach()
    log_student = indexer_scores(index_query, index_key, head_weights).log_softmax(-1)
    return (torch.xlogy(teacher, teacher) - teacher * log_student.masked_fill(_future(teacher), 0)).sum()
