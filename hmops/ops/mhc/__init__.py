"""Manifold-constrained hyper-connections (mHC)."""

import torch
from torch import Tensor

from hmops.core.checks import check_dtype, check_floats, check_range, check_shape
from hmops.core.define import define_op
from hmops.kernels.interface import Spec
from hmops.reference import mhc as reference
from hmops.reference.precision import wide_dtype

MAX_STREAMS = 16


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
    check_range("mhc_pre: sinkhorn_iters", sinkhorn_iters, 1)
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


def _projection_shapes(branches: int, call: dict[str, Spec], n: int, norm_eps: float, hc_eps: float) -> list[Spec]:
    """y, and the residuals mix and inv_rms."""
    x = call["x"]
    check_range("num_stream", n, 1, MAX_STREAMS)
    check_floats("x", x, ..., "n·D")
    *tokens, width = x.shape
    if width % n:
        raise ValueError(f"x has {width} features, expected a multiple of num_stream = {n}")
    rows = sum((n, n, n * n)[:branches])
    check_floats("phi", call["phi"], rows, width)
    check_floats("branch_alpha", call["branch_alpha"], branches)
    check_floats("branch_beta", call["branch_beta"], rows)
    check_floats("gamma", call["gamma"], width)
    check_range("norm_eps", norm_eps, 0)
    check_range("hc_eps", hc_eps, 0)
    wide = wide_dtype(x.dtype)
    return [Spec((*tokens, width // n), x.dtype), Spec((*tokens, rows), wide), Spec(tuple(tokens), wide)]


def _pre_shapes(num_stream: int, norm_eps: float, hc_eps: float, **tensors: Spec) -> tuple[Spec, ...]:
    y, mix, inv_rms = _projection_shapes(3, tensors, num_stream, norm_eps, hc_eps)
    h_post = Spec((*inv_rms.shape, num_stream), mix.dtype)
    return y, h_post, Spec((*h_post.shape, num_stream), mix.dtype), mix, inv_rms


def _head_shapes(num_stream: int, norm_eps: float, hc_eps: float, **tensors: Spec) -> list[Spec]:
    return _projection_shapes(1, tensors, num_stream, norm_eps, hc_eps)


def _sinkhorn_shapes(h_res: Spec, sinkhorn_iters: int, eps: float) -> Spec:
    check_floats("h_res", h_res, ..., "n", "n")
    check_shape("h_res", h_res, ..., h_res.shape[-1], h_res.shape[-1])
    check_range("sinkhorn_iters", sinkhorn_iters, 1)
    check_range("eps", eps, 0)
    return h_res


def _post_shapes(x: Spec, residual: Spec, h_post: Spec, h_res: Spec, num_stream: int) -> Spec:
    check_range("num_stream", num_stream, 1, MAX_STREAMS)
    check_floats("x", x, ..., "D")
    *tokens, width = x.shape
    check_floats("residual", residual, *tokens, num_stream * width)
    check_dtype("residual", residual, x.dtype)
    check_floats("h_post", h_post, *tokens, num_stream)
    check_floats("h_res", h_res, *tokens, num_stream, num_stream)
    return residual


pre_op = define_op(
    "hmops::mhc_pre",
    reference.mhc_pre,
    reference.mhc_pre_vjp,
    _pre_shapes,
    outputs=("y", "h_post", "res_logits"),
    residuals=("mix", "inv_rms"),
    passthrough={"residual": "x"},
    rows=("x",),
    broadcasts=True,
)
head_op = define_op(
    "hmops::mhc_head",
    reference.mhc_head,
    reference.mhc_head_vjp,
    _head_shapes,
    residuals=("mix", "inv_rms"),
    rows=("x",),
    broadcasts=True,
)
sinkhorn_op = define_op(
    "hmops::sinkhorn",
    reference.sinkhorn,
    reference.sinkhorn_vjp,
    _sinkhorn_shapes,
    rows=("h_res",),
    row_ndim=2,
    broadcasts=True,
)
post_op = define_op(
    "hmops::mhc_post",
    reference.mhc_post,
    reference.mhc_post_vjp,
    _post_shapes,
    rows=("x", "residual", "h_post", "h_res"),
    broadcasts=True,
)
