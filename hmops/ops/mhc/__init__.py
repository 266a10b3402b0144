"""Manifold-constrained hyper-connections (mHC)."""

import torch
from torch import Tensor

from hmops.core.checks import check_convertible, check_range
from hmops.core.torch_glue.numpy_options import python_number
from hmops.ops.mhc.primitives import MAX_ITERATIONS, head_op, post_op, pre_op, sinkhorn_op


def mhc_pre(
    x: Tensor,
    phi: Tensor,
    branch_alpha: Tensor,
    branch_beta: Tensor,
    num_stream: int,
    sinkhorn_iters: int = 20,
    norm_eps: float = 1e-6,
    hc_eps: float = 1e-6,
    gamma: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Collapse n streams into a block's input, and compute how `mhc_post` will mix them afterwards.

    x is [..., n·D], stream-major. phi [n²+2n, n·D] and `branch_beta` [n²+2n] are ordered pre, post, res;
    `branch_alpha` is [3]; gamma has n·D elements.
    Returns y [..., D], h_post [..., n] and h_res [..., n, n], the last two wide, and x itself as the residual. Pass on
    that one rather than x: its cotangent is then added inside the backward kernel.
    """
    sinkhorn_iters = python_number(sinkhorn_iters)
    check_convertible("mhc_pre: sinkhorn_iters", sinkhorn_iters, int)
    check_range("mhc_pre: sinkhorn_iters", sinkhorn_iters, 1, MAX_ITERATIONS)
    y, h_post, res_logits, residual = pre_op(
        x, phi, branch_alpha, branch_beta, _flat(gamma), num_stream, norm_eps, hc_eps
    )
    return y, h_post, sinkhorn_op(res_logits, sinkhorn_iters, hc_eps), residual


def sinkhorn(h_res: Tensor, sinkhorn_iters: int = 20, eps: float = 1e-6) -> Tensor:
    """Take logits [..., n, n] towards a doubly stochastic matrix. The gradient is that of the unrolled loop."""
    return sinkhorn_op(h_res, sinkhorn_iters, eps)


def mhc_post(x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor, num_stream: int) -> Tensor:
    """Spread a block's output x [..., D] over the mixed streams: out[j] = h_post[j]·x + Σᵢ h_res[i, j]·residual[i].

    `residual` and the result are [..., n·D]. If x and `residual` differ in dtype, as under autocast, the wider wins.
    """
    tensors = isinstance(x, Tensor) and isinstance(residual, Tensor)
    if tensors and x.dtype != residual.dtype and x.is_floating_point() and residual.is_floating_point():
        dtype = torch.promote_types(x.dtype, residual.dtype)
        x, residual = x.to(dtype), residual.to(dtype)
    return post_op(x, residual, h_post, h_res, num_stream)


def mhc_head(
    x: Tensor,
    phi: Tensor,
    branch_alpha: Tensor,
    branch_beta: Tensor,
    num_stream: int,
    norm_eps: float = 1e-6,
    hc_eps: float = 1e-6,
    gamma: Tensor | None = None,
) -> Tensor:
    """A model's last step: collapse x [..., n·D] to [..., D] by the pre branch alone.

    phi is [n, n·D], `branch_alpha` [1] and `branch_beta` [n].
    """
    return head_op(x, phi, branch_alpha, branch_beta, _flat(gamma), num_stream, norm_eps, hc_eps)


def _flat(gamma: Tensor | None) -> Tensor | None:
    return gamma.flatten() if isinstance(gamma, Tensor) else gamma
