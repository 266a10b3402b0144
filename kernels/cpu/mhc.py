"""Manifold-constrained hyper-connections: src/mhc/."""

from typing import Any

from torch import Tensor

from hmops.kernels.cpu.extension import native
from hmops.kernels.interface import Kernel, Spec

# Backward keeps every step of a whole vector of matrices, which for a few large ones is mostly waste.
_MAX_SINKHORN_SIZE = 64


def pre(
    x: Tensor,
    phi: Tensor,
    branch_alpha: Tensor,
    branch_beta: Tensor,
    gamma: Tensor | None,
    num_stream: int,
    norm_eps: float,
    hc_eps: float,
    out: Any,
) -> None:
    """Also the head, which has no post or res branch."""
    y, *branches, mix, inv_rms = out
    outputs = y, *(branches or (None, None)), mix, inv_rms
    native.mhc_pre(x, phi, branch_alpha, branch_beta, gamma, num_stream, norm_eps, hc_eps, *outputs)


def pre_backward(
    d_y: Tensor,
    d_h_post: Tensor,
    d_res_logits: Tensor,
    d_residual: Tensor | None,
    mix: Tensor,
    inv_rms: Tensor,
    x: Tensor,
    phi: Tensor,
    branch_alpha: Tensor,
    branch_beta: Tensor,
    gamma: Tensor | None,
    num_stream: int,
    hc_eps: float,
    out: Any,
) -> None:
    saved = mix, inv_rms, x, phi, branch_alpha, branch_beta, gamma
    native.mhc_pre_backward(d_y, d_h_post, d_res_logits, d_residual, *saved, num_stream, hc_eps, *out)


def head_backward(
    d_y: Tensor,
    mix: Tensor,
    inv_rms: Tensor,
    x: Tensor,
    phi: Tensor,
    branch_alpha: Tensor,
    branch_beta: Tensor,
    gamma: Tensor | None,
    num_stream: int,
    hc_eps: float,
    out: Any,
) -> None:
    saved = mix, inv_rms, x, phi, branch_alpha, branch_beta, gamma
    native.mhc_pre_backward(d_y, None, None, None, *saved, num_stream, hc_eps, *out)


def sinkhorn(h_res: Tensor, sinkhorn_iters: int, eps: float, out: Any) -> None:
    native.sinkhorn(h_res, sinkhorn_iters, eps, *out)


def sinkhorn_backward(d_y: Tensor, h_res: Tensor, sinkhorn_iters: int, eps: float, out: Any) -> None:
    native.sinkhorn_backward(d_y, h_res, sinkhorn_iters, eps, *out)


def sinkhorn_declines(h_res: Spec) -> str | None:
    n = h_res.shape[-1]
    return f"needs n up to {_MAX_SINKHORN_SIZE}, not {n}" if n > _MAX_SINKHORN_SIZE else None


def post(x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor, out: Any) -> None:
    native.mhc_post(x, residual, h_post, h_res, *out)


def post_backward(d_y: Tensor, x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor, out: Any) -> None:
    native.mhc_post_backward(d_y, x, residual, h_post, h_res, *out)


KERNELS = {
    "mhc_pre": Kernel(pre, takes_samples=True),
    "mhc_pre_backward": Kernel(pre_backward, takes_samples=True),
    "mhc_head": Kernel(pre, takes_samples=True),
    "mhc_head_backward": Kernel(head_backward, takes_samples=True),
    "sinkhorn": Kernel(sinkhorn, sinkhorn_declines),
    "sinkhorn_backward": Kernel(sinkhorn_backward, sinkhorn_declines),
    "mhc_post": Kernel(post),
    "mhc_post_backward": Kernel(post_backward),
}
