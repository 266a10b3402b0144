"""The benchmarks' baselines: plain PyTorch as a user would write it, with no attempt at the hard cases."""

import torch.nn.functional as F
from torch import Tensor

from hmops.reference.precision import wide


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
