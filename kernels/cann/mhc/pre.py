"""mhc_pre on the ops that stop before Sinkhorn, as our primitive does."""

from functools import partial

from torch import Tensor

from hmops.kernels.cann.mhc.sources import Source, as_streams
from hmops.kernels.cann.operands import dense, float32
from hmops.kernels.cann.vendor import VendorOp
from hmops.kernels.interface import Kernel, Spec


def gates(mix: Tensor, inv_rms: Tensor, alpha: Tensor, branch_beta: Tensor, n: int) -> tuple[Tensor, ...]:
    """The sigmoids of the pre and post branches. The vendor's backward wants them, and no forward keeps them."""
    normed = (mix[:, : 2 * n] * inv_rms.unsqueeze(-1)).unflatten(-1, (2, n))
    return (alpha[:2, None] * normed + branch_beta[: 2 * n].unflatten(0, (2, n))).sigmoid().unbind(1)


def _forward(
    op: VendorOp,
    x: Tensor,
    phi: Tensor,
    branch_alpha: Tensor,
    branch_beta: Tensor,
    gamma: Tensor | None,
    num_stream: int,
    norm_eps: float,
    hc_eps: float,
) -> tuple[Tensor, ...]:
    y, h_post, res_logits, inv_rms, mix, _ = op(
        as_streams(x, num_stream),
        *map(float32, (phi, branch_alpha, branch_beta)),
        gamma=None if gamma is None else float32(gamma).view(num_stream, -1),
        norm_eps=norm_eps,
        hc_eps=hc_eps,
        out_flag=1,
    )
    return y[0], h_post[0], res_logits[0], mix[0], inv_rms[0]


def _backward(
    op: VendorOp,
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
    n, alpha = num_stream, float32(branch_alpha)
    pre, post = gates(mix, inv_rms, alpha, branch_beta, n)
    d_x, d_phi, d_alpha, d_beta, d_gamma = op(
        as_streams(x, n),
        float32(phi),
        alpha,
        *(dense(rows)[None] for rows in (d_y, d_h_post, d_res_logits, inv_rms, mix, pre + hc_eps, 2 * post)),
        gamma=None if gamma is None else float32(gamma).view(n, -1),
        hc_eps=hc_eps,
        grad_x_post=None if d_residual is None else as_streams(d_residual, n),
    )
    return d_x.view(x.shape), d_phi, d_alpha, d_beta, None if gamma is None else d_gamma.flatten()


def _limits(source: Source, op: VendorOp, step_on_950: int, x: Spec, num_stream: int) -> str | None:
    return op.missing() or source.stream_limits(x, num_stream, step_on_950)


def forward_kernel(source: Source) -> Kernel:
    op = source.ops["pre"]
    return source.kernel(partial(_forward, op), partial(_limits, source, op, 16))


def backward_kernel(source: Source) -> Kernel:
    op = source.ops["pre_backward"]
    return source.kernel(partial(_backward, op), partial(_limits, source, op, 64))
