"""Manifold-constrained hyper-connections. A token x is n streams of D numbers, and v its normalised projection."""

import torch
from torch import Tensor

from hmops.reference.precision import wide
from hmops.reference.stages import stage
from hmops.reference.sums import long_matmul


def sinkhorn_axes(sinkhorn_iters: int) -> list[int]:
    return [-2] + [-1, -2] * (sinkhorn_iters - 1)


def sinkhorn(h_res: Tensor, sinkhorn_iters: int, eps: float) -> Tensor:
    m = stage("Softmax", wide(h_res).softmax(-1)) + eps
    for axis in sinkhorn_axes(sinkhorn_iters):
        m = m / (m.sum(axis, keepdim=True) + eps)
    return stage("Normalize", m)


def sinkhorn_vjp(d_y: Tensor, h_res: Tensor, sinkhorn_iters: int, eps: float) -> Tensor:
    """Back through every step: the loop stops well short of its fixed point."""
    start = stage("Softmax", wide(h_res).softmax(-1))
    m, steps = start + eps, []
    for axis in sinkhorn_axes(sinkhorn_iters):
        total = m.sum(axis, keepdim=True) + eps
        m = m / total
        steps.append((axis, m, total))
    d_m = wide(d_y)
    for axis, m, total in reversed(steps):
        d_m = (d_m - (d_m * m).sum(axis, keepdim=True)) / total
    d_m = stage("NormalizeGrad", d_m)
    return stage("SoftmaxGrad", start * (d_m - (d_m * start).sum(-1, keepdim=True)))


def streams(x: Tensor, n: int) -> Tensor:
    return wide(x).unflatten(-1, (n, x.shape[-1] // n))


def folded(phi: Tensor, gamma: Tensor | None, dtype: torch.dtype) -> Tensor:
    return phi.to(dtype) if gamma is None else phi.to(dtype) * gamma.to(dtype).unsqueeze(-2)


def project(x: Tensor, phi: Tensor, gamma: Tensor | None, norm_eps: float) -> tuple[Tensor, Tensor]:
    x = wide(x)
    mean_square = stage("MeanSquare", x.square().sum(-1) / max(x.shape[-1], 1))
    inv_rms = stage("InvRms", (mean_square + norm_eps).rsqrt())
    return stage("Project", x @ folded(phi, gamma, x.dtype).mT), inv_rms


def branch_sizes(branch_alpha: Tensor, n: int) -> list[int]:
    """Pre, post and res; the head has only the first."""
    return [n, n, n * n][: branch_alpha.shape[-1]]


def spread(branch_alpha: Tensor, n: int) -> Tensor:
    """Each branch's alpha, once for each of its rows of phi."""
    parts = zip(branch_alpha.unsqueeze(-2).split(1, -1), branch_sizes(branch_alpha, n), strict=True)
    return torch.cat([alpha.expand(*alpha.shape[:-1], size) for alpha, size in parts], -1)


def _branch_logits(v: Tensor, branch_alpha: Tensor, branch_beta: Tensor, n: int) -> tuple[Tensor, ...]:
    logits = spread(branch_alpha.to(v.dtype), n) * v + branch_beta.to(v.dtype).unsqueeze(-2)
    return stage("BranchLogits", logits).split(branch_sizes(branch_alpha, n), -1)


def _collapse(x: Tensor, pre_logits: Tensor, hc_eps: float) -> Tensor:
    pre = stage("PreGate", pre_logits.sigmoid() + hc_eps)
    return stage("Collapse", (pre.unsqueeze(-1) * streams(x, pre.shape[-1])).sum(-2))


def mhc_pre(
    x: Tensor,
    phi: Tensor,
    branch_alpha: Tensor,
    branch_beta: Tensor,
    gamma: Tensor | None,
    num_stream: int,
    norm_eps: float,
    hc_eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """y, h_post, Sinkhorn's input, and two residuals whose product is v: phi · (x ⊙ gamma) and 1 / rms(x)."""
    mix, inv_rms = project(x, phi, gamma, norm_eps)
    pre, post, res = _branch_logits(mix * inv_rms.unsqueeze(-1), branch_alpha, branch_beta, num_stream)
    y, h_post = _collapse(x, pre, hc_eps), stage("PostGate", 2 * post.sigmoid())
    return y, h_post, stage("ResLogits", res.unflatten(-1, (num_stream, num_stream))), mix, inv_rms


def mhc_head(
    x: Tensor,
    phi: Tensor,
    branch_alpha: Tensor,
    branch_beta: Tensor,
    gamma: Tensor | None,
    num_stream: int,
    norm_eps: float,
    hc_eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    mix, inv_rms = project(x, phi, gamma, norm_eps)
    (pre,) = _branch_logits(mix * inv_rms.unsqueeze(-1), branch_alpha, branch_beta, num_stream)
    return _collapse(x, pre, hc_eps), mix, inv_rms


def sigmoid_slope(logits: Tensor) -> Tensor:
    return logits.sigmoid() * (-logits).sigmoid()


def mhc_pre_vjp(
    d_y: Tensor,
    d_h_post: Tensor,
    d_res_logits: Tensor,
    d_residual: Tensor | None,
    x: Tensor,
    phi: Tensor,
    branch_alpha: Tensor,
    branch_beta: Tensor,
    gamma: Tensor | None,
    num_stream: int,
    norm_eps: float,
    hc_eps: float,
) -> tuple[Tensor | None, ...]:
    n, x, d_y = num_stream, wide(x), wide(d_y).unsqueeze(-2)
    mix, inv_rms = project(x, phi, gamma, norm_eps)
    inv_rms = inv_rms.unsqueeze(-1)
    v = mix * inv_rms
    pre, *others = _branch_logits(v, branch_alpha, branch_beta, n)

    d_logits = (d_y * streams(x, n)).sum(-1) * sigmoid_slope(pre)
    if others:
        d_logits = torch.cat([d_logits, 2 * d_h_post * sigmoid_slope(others[0]), d_res_logits.flatten(-2)], -1)
    d_logits = stage("LogitsGrad", d_logits)
    d_mix = stage("MixGrad", d_logits * spread(branch_alpha.to(x.dtype), n) * inv_rms)

    through_rms = stage("RmsGrad", (d_mix * v).sum(-1, keepdim=True) * (x * inv_rms) / x.shape[-1])
    through_y = stage("CollapseGrad", ((pre.sigmoid() + hc_eps).unsqueeze(-1) * d_y).flatten(-2))
    d_x = d_mix @ folded(phi, gamma, x.dtype) - through_rms + through_y
    d_x = stage("InputGrad", d_x if d_residual is None else d_x + d_residual)

    d_folded = stage("ProjectGrad", long_matmul(d_mix.mT, x))
    d_phi = stage("PhiGrad", folded(d_folded, gamma, x.dtype))
    d_gamma = None if gamma is None else stage("GammaGrad", (d_folded * phi.to(x.dtype)).sum(-2))
    branches = (d_logits * v).sum(-2).split(branch_sizes(branch_alpha, n), -1)
    d_alpha = stage("AlphaGrad", torch.stack([branch.sum(-1) for branch in branches], -1))
    return d_x, d_phi, d_alpha, stage("BetaGrad", d_logits.sum(-2)), d_gamma


def mhc_head_vjp(
    d_y: Tensor,
    x: Tensor,
    phi: Tensor,
    branch_alpha: Tensor,
    branch_beta: Tensor,
    gamma: Tensor | None,
    num_stream: int,
    norm_eps: float,
    hc_eps: float,
) -> tuple[Tensor | None, ...]:
    unused = d_y.new_empty(0)  # with one alpha there is no post or res branch
    return mhc_pre_vjp(
        d_y, unused, unused, None, x, phi, branch_alpha, branch_beta, gamma, num_stream, norm_eps, hc_eps
    )


def mhc_post(x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor, num_stream: int) -> Tensor:
    """Stream j is h_post[j] · x + Σᵢ h_res[i, j] · residual[i]: the mixing matrix acts transposed."""
    x = wide(x)
    mixed = stage("MixStreams", h_res.to(x.dtype).mT @ streams(residual, num_stream))
    added = stage("Spread", h_post.to(x.dtype).unsqueeze(-1) * x.unsqueeze(-2))
    return stage("Add", (added + mixed).flatten(-2))


def mhc_post_vjp(
    d_y: Tensor, x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor, num_stream: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    d_y = streams(d_y, num_stream)
    return (
        stage("InputGrad", (h_post.to(d_y.dtype).unsqueeze(-1) * d_y).sum(-2)),
        stage("ResidualGrad", (h_res.to(d_y.dtype) @ d_y).flatten(-2)),
        stage("PostGrad", (d_y * wide(x).unsqueeze(-2)).sum(-1)),
        stage("ResGrad", streams(residual, num_stream) @ d_y.mT),
    )
