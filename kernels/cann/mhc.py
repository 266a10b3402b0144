"""mHC: torch_npu's ops, or omni's on A2 and A3. The two take the same arguments, with a batch axis."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hmops.kernels.cann.kernel import VendorKernel
from hmops.kernels.cann.limits import HALVES, at_most, multiple_of, one_of
from hmops.kernels.cann.operands import dense
from hmops.kernels.cann.vendor import OMNI, VendorOp, chip
from hmops.kernels.interface import Spec

_STREAMS = (4, 6, 8)


class _Sources:
    """Ops that work together, from torch_npu or from omni. omni comes first, for it takes more shapes."""

    def __init__(self, *names: tuple[str, str]) -> None:
        self.own = [VendorOp(own, listed=True) for own, _ in names]
        self.omni = [VendorOp(omni, OMNI) for _, omni in names]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        (op,) = self.ops()
        return op(*args, **kwargs)

    def ops(self) -> list[VendorOp]:
        """This never changes in a process: the two differ in their limits, so a planned call must not switch."""
        has_omni = chip() != "950" and all(op.is_bound() for op in self.omni)
        return self.omni if has_omni else self.own

    def missing(self) -> str | None:
        reason = _missing(ops := self.ops())
        return f"{reason}, or else {_missing(self.omni)}" if reason and ops is self.own and chip() != "950" else reason


def _missing(ops: list[VendorOp]) -> str | None:
    return next(filter(None, map(VendorOp.missing, ops)), None)


_PRE = _Sources(("npu_mhc_pre", "npu_manifold_constrained_hyper_connection_pre"))
_PRE_BACKWARD = _Sources(("npu_mhc_pre_backward", "npu_manifold_constrained_hyper_connection_pre_grad"))
_SINKHORN = _Sources(("npu_mhc_sinkhorn", "npu_sinkhorn"))
_SINKHORN_BOTH_WAYS = _Sources(("npu_mhc_sinkhorn", "npu_sinkhorn"), ("npu_mhc_sinkhorn_backward", "npu_sinkhorn_grad"))
_POST = _Sources(("npu_mhc_post", "npu_ai_infra_manifold_constrained_hyper_connection_post"))
_POST_BACKWARD = _Sources(("npu_mhc_post_backward", "npu_ai_infra_mhc_post_grad"))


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
    y, h_post, res_logits, inv_rms, mix, _ = _PRE(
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
    d_x, d_phi, d_alpha, d_beta, d_gamma = _PRE_BACKWARD(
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
    return _SINKHORN(_float32(h_res)[None], eps=eps, num_iters=sinkhorn_iters, out_flag=0)[0][0]


def _sinkhorn_backward(d_y: Tensor, h_res: Tensor, sinkhorn_iters: int, eps: float) -> Tensor:
    """The vendor's backward reads every step, in a layout that follows its tiling, so its forward runs again."""
    forward, backward = _SINKHORN_BOTH_WAYS.ops()
    _, steps, sums = forward(_float32(h_res)[None], eps=eps, num_iters=sinkhorn_iters, out_flag=1)
    return backward(_float32(d_y)[None], steps, sums)[0]


def _post_operands(x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor, n: int) -> tuple[Tensor, ...]:
    """The kernels apply h_res transposed, as we do; torch_npu's manual prints it the other way."""
    return _streams(residual, n), _float32(h_res)[None], dense(x)[None], _float32(h_post)[None]


def _post(x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor, num_stream: int) -> Tensor:
    return _POST(*_post_operands(x, residual, h_post, h_res, num_stream)).view(residual.shape)


def _post_backward(
    d_y: Tensor, x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor, num_stream: int
) -> tuple[Tensor, ...]:
    operands = _post_operands(x, residual, h_post, h_res, num_stream)
    d_residual, d_h_res, d_x, d_h_post = _POST_BACKWARD(_streams(d_y, num_stream), *operands)
    return d_x[0], d_residual.view(residual.shape), d_h_post[0], d_h_res[0]


def _stream_limits(sources: _Sources, streams: Spec, n: int, step_on_950: int | None = None) -> str | None:
    """Only the projection limits D on the 950."""
    if reason := sources.missing() or one_of("x", streams.dtype, *HALVES):
        return reason
    width = streams.shape[1] // n
    if sources.ops() is sources.omni:
        return one_of("n", n, *_STREAMS) or multiple_of("D", width, 16) or at_most("n·D", n * width, 65535)
    if chip() != "950":
        return one_of("n", n, 4) or multiple_of("D", width, 128) or at_most("D", width, 100000)
    if (reason := one_of("n", n, *_STREAMS)) or step_on_950 is None:
        return reason
    return multiple_of("D", width, step_on_950) or at_most("D", width, 16384)


def _sinkhorn_limits(sources: _Sources, h_res: Spec, sinkhorn_iters: int) -> str | None:
    return (
        sources.missing()
        or one_of("n", h_res.shape[-1], *_STREAMS)
        or at_most("sinkhorn_iters", sinkhorn_iters, 100)
        or at_most("tokens", h_res.shape[0], 65536)
    )


KERNELS = {
    "mhc_pre": VendorKernel(_pre, lambda x, num_stream: _stream_limits(_PRE, x, num_stream, 16)),
    "mhc_pre_backward": VendorKernel(
        _pre_backward, lambda x, num_stream: _stream_limits(_PRE_BACKWARD, x, num_stream, 64)
    ),
    "sinkhorn": VendorKernel(_sinkhorn, partial(_sinkhorn_limits, _SINKHORN)),
    "sinkhorn_backward": VendorKernel(_sinkhorn_backward, partial(_sinkhorn_limits, _SINKHORN_BOTH_WAYS)),
    "mhc_post": VendorKernel(_post, lambda residual, num_stream: _stream_limits(_POST, residual, num_stream)),
    "mhc_post_backward": VendorKernel(
        _post_backward, lambda residual, num_stream: _stream_limits(_POST_BACKWARD, residual, num_stream)
    ),
}
