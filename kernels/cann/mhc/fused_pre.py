"""mhc_pre on cann_ops_transformer's op, which goes on through Sinkhorn where our primitive stops at its logits.

The forward's Sinkhorn is dropped, and the backward's is bypassed. The op has no gamma, so that is folded into phi.
"""

from functools import partial

import torch
from torch import Tensor

from hmops.kernels.cann.limits import one_of
from hmops.kernels.cann.mhc import sinkhorn_bypass
from hmops.kernels.cann.mhc.pre import gates
from hmops.kernels.cann.mhc.sources import OF_OPS_TRANSFORMER, as_streams
from hmops.kernels.cann.operands import dense, float32
from hmops.kernels.cann.vendor import VendorOp
from hmops.kernels.interface import Spec
from hmops.reference.mhc import folded

_FORWARD, _BACKWARD = OF_OPS_TRANSFORMER.ops["pre_sinkhorn"], OF_OPS_TRANSFORMER.ops["pre_sinkhorn_backward"]


def _forward(
    x: Tensor,
    phi: Tensor,
    branch_alpha: Tensor,
    branch_beta: Tensor,
    gamma: Tensor | None,
    num_stream: int,
    norm_eps: float,
    hc_eps: float,
) -> tuple[Tensor, ...]:
    n, alpha, beta = num_stream, float32(branch_alpha), float32(branch_beta)
    weight = dense(folded(phi, gamma, torch.float32))
    y, h_post, _, _, mix, inv_rms, _, _ = _FORWARD(
        as_streams(x, n), weight, alpha, beta, n, sinkhorn_bypass.ITERATIONS, hc_eps, norm_eps, True
    )
    res_logits = alpha[2] * mix[0, :, 2 * n :] * inv_rms[0] + beta[2 * n :]
    return y[0], h_post[0], res_logits.unflatten(-1, (n, n)), mix[0], inv_rms[0, :, 0]


def _backward(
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
) -> tuple[Tensor | None, ...]:
    sinkhorn_bypass.check_once(_BACKWARD, x.device)
    alpha = float32(branch_alpha)
    pre, _ = gates(mix, inv_rms, alpha, branch_beta, num_stream)
    d_h_res, sums, steps = sinkhorn_bypass.operands(d_res_logits, hc_eps)
    d_x, d_weight, d_alpha, d_beta = _BACKWARD(
        dense(d_y)[None],
        dense(d_h_post)[None],
        d_h_res,
        as_streams(x, num_stream),
        dense(folded(phi, gamma, torch.float32)),
        alpha,
        float32(branch_beta),
        dense(pre + hc_eps)[None],
        dense(mix)[None],
        dense(inv_rms)[None, :, None],
        sums,
        steps,
        hc_eps,
    )
    d_x = d_x.view(x.shape) if d_residual is None else d_x.view(x.shape).add_(d_residual)
    if gamma is None:
        return d_x, d_weight, d_alpha, d_beta, None
    return d_x, d_weight * gamma, d_alpha, d_beta, (d_weight * phi).sum(0)


def _limits(op: VendorOp, x: Spec, num_stream: int) -> str | None:
    return op.missing() or OF_OPS_TRANSFORMER.stream_limits(x, num_stream) or one_of("x", x.dtype, torch.bfloat16)


FORWARD = OF_OPS_TRANSFORMER.kernel(_forward, partial(_limits, _FORWARD))
BACKWARD = OF_OPS_TRANSFORMER.kernel(_backward, partial(_limits, _BACKWARD))
