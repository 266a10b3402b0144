"""mHC: torch_npu's ops on the 950, and omni's on A2 and A3. The two take the same arguments, with a batch axis."""

from typing import NamedTuple

import torch
from torch import Tensor

from hmops.kernels.cann.limits import HALVES, at_most, multiple_of, one_of
from hmops.kernels.cann.operands import dense
from hmops.kernels.cann.vendor import OMNI, VendorOp, chip
from hmops.kernels.interface import Kernel, Spec

_STREAMS = (4, 6, 8)


class _Ops(NamedTuple):
    pre: VendorOp
    pre_backward: VendorOp
    sinkhorn: VendorOp
    sinkhorn_backward: VendorOp
    post: VendorOp
    post_backward: VendorOp


_TORCH_NPU_OPS = _Ops(
    VendorOp("npu_mhc_pre"),
    VendorOp("npu_mhc_pre_backward"),
    VendorOp("npu_mhc_sinkhorn"),
    VendorOp("npu_mhc_sinkhorn_backward"),
    VendorOp("npu_mhc_post"),
    VendorOp("npu_mhc_post_backward"),
)
_OMNI_OPS = _Ops(
    VendorOp("npu_manifold_constrained_hyper_connection_pre", OMNI),
    VendorOp("npu_manifold_constrained_hyper_connection_pre_grad", OMNI),
    VendorOp("npu_sinkhorn", OMNI),
    VendorOp("npu_sinkhorn_grad", OMNI),
    VendorOp("npu_ai_infra_manifold_constrained_hyper_connection_post", OMNI),
    VendorOp("npu_ai_infra_mhc_post_grad", OMNI),
)


def _ops() -> _Ops:
    return _TORCH_NPU_OPS if chip() == "950" else _OMNI_OPS


def _streams(x: Tensor, n: int) -> Tensor:
    """[T, n·D] as [1, T, n, D]."""
    return dense(x).view(1, len(x), n, -1)


def _float32(tensor: Tensor) -> Tensor:
    return dense(tensor, torch.float32)


def _pre(
    x: Tensor,
    phi: Tensor,
    branch_alpha: Tensor,
    branch_beta: Tensor,
    gamma: Tensor | None,
    num_stream: int,
    norm_eps: float,
    hc_eps: float,
) -> tuple[Tensor, ...]:
    y, h_post, res_logits, inv_rms, mix, _ = _ops().pre(
        _streams(x, num_stream),
        *map(_float32, (phi, branch_alpha, branch_beta)),
        gamma=None if gamma is None else _float32(gamma).view(num_stream, -1),
        norm_eps=norm_eps,
        hc_eps=hc_eps,
        out_flag=1,
    )
    return y[0], h_post[0], res_logits[0], mix[0], inv_rms[0]


def _pre_backward(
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
    n, alpha = num_stream, _float32(branch_alpha)
    # The vendor also wants both gates, which no backend's forward keeps.
    v = (mix[:, : 2 * n] * inv_rms.unsqueeze(-1)).unflatten(-1, (2, n))
    pre, post = (alpha[:2, None] * v + branch_beta[: 2 * n].unflatten(0, (2, n))).sigmoid().unbind(1)
    d_x, d_phi, d_alpha, d_beta, d_gamma = _ops().pre_backward(
        _streams(x, n),
        _float32(phi),
        alpha,
        *(dense(rows)[None] for rows in (d_y, d_h_post, d_res_logits, inv_rms, mix, pre + hc_eps, 2 * post)),
        gamma=None if gamma is None else _float32(gamma).view(n, -1),
        hc_eps=hc_eps,
        grad_x_post=None if d_residual is None else _streams(d_residual, n),
    )
    return d_x.view(x.shape), d_phi, d_alpha, d_beta, None if gamma is None else d_gamma.flatten()


def _sinkhorn(h_res: Tensor, sinkhorn_iters: int, eps: float) -> Tensor:
    return _ops().sinkhorn(_float32(h_res)[None], eps=eps, num_iters=sinkhorn_iters, out_flag=0)[0][0]


def _sinkhorn_backward(d_y: Tensor, h_res: Tensor, sinkhorn_iters: int, eps: float) -> Tensor:
    """The vendor's backward reads every step, in a layout that follows its tiling, so its forward runs again."""
    ops = _ops()
    _, steps, sums = ops.sinkhorn(_float32(h_res)[None], eps=eps, num_iters=sinkhorn_iters, out_flag=1)
    return ops.sinkhorn_backward(_float32(d_y)[None], steps, sums)[0]


def _post_operands(x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor, n: int) -> tuple[Tensor, ...]:
    """The kernels apply h_res transposed, as we do; torch_npu's manual prints it the other way."""
    return _streams(residual, n), _float32(h_res)[None], dense(x)[None], _float32(h_post)[None]


def _post(x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor, num_stream: int) -> Tensor:
    return _ops().post(*_post_operands(x, residual, h_post, h_res, num_stream)).view(residual.shape)


def _post_backward(
    d_y: Tensor, x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor, num_stream: int
) -> tuple[Tensor, ...]:
    operands = _post_operands(x, residual, h_post, h_res, num_stream)
    d_residual, d_h_res, d_x, d_h_post = _ops().post_backward(_streams(d_y, num_stream), *operands)
    return d_x[0], d_residual.view(residual.shape), d_h_post[0], d_h_res[0]


def _stream_limits(op: VendorOp, streams: Spec, n: int) -> str | None:
    reason = op.missing() or one_of("x", streams.dtype, *HALVES) or one_of("n", n, *_STREAMS)
    if reason or op.package != OMNI:
        return reason
    return multiple_of("D", streams.shape[1] // n, 16) or at_most("n·D", streams.shape[1], 65535)


def _projection_limits(op: VendorOp, x: Spec, n: int, step_on_950: int) -> str | None:
    reason = _stream_limits(op, x, n)
    if reason or op.package == OMNI:
        return reason
    return multiple_of("D", x.shape[1] // n, step_on_950) or at_most("D", x.shape[1] // n, 16384)


def _sinkhorn_declines(h_res: Spec, sinkhorn_iters: int) -> str | None:
    return (
        _ops().sinkhorn.missing()
        or one_of("n", h_res.shape[-1], *_STREAMS)
        or at_most("sinkhorn_iters", sinkhorn_iters, 100)
        or at_most("tokens", h_res.shape[0], 65536)
    )


def _sinkhorn_backward_declines(h_res: Spec, sinkhorn_iters: int) -> str | None:
    return _ops().sinkhorn_backward.missing() or _sinkhorn_declines(h_res, sinkhorn_iters)


KERNELS = {
    "mhc_pre": Kernel(_pre, lambda x, num_stream: _projection_limits(_ops().pre, x, num_stream, 16)),
    "mhc_pre_backward": Kernel(
        _pre_backward, lambda x, num_stream: _projection_limits(_ops().pre_backward, x, num_stream, 64)
    ),
    "sinkhorn": Kernel(_sinkhorn, _sinkhorn_declines),
    "sinkhorn_backward": Kernel(_sinkhorn_backward, _sinkhorn_backward_declines),
    "mhc_post": Kernel(_post, lambda residual, num_stream: _stream_limits(_ops().post, residual, num_stream)),
    "mhc_post_backward": Kernel(
        _post_backward, lambda residual, num_stream: _stream_limits(_ops().post_backward, residual, num_stream)
    ),
}
