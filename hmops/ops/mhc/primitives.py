"""mHC's primitives."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from hmops.core.checks import check_dtype, check_floats, check_range, check_shape
from hmops.core.define import define_op, register_tangent_primitives
from hmops.kernels.interface import Spec
from hmops.ops.mhc import stages
from hmops.reference import mhc as reference
from hmops.reference import mhc_tangents as tangents
from hmops.reference.precision import wide_dtype

MAX_STREAMS = 16
MAX_ITERATIONS = 65536  # backward keeps every step, and models take 20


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
    check_range("sinkhorn_iters", sinkhorn_iters, 1, MAX_ITERATIONS)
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


def _projection_flops(x: Spec, phi: Spec) -> int:
    return 2 * math.prod(x.shape) * phi.shape[0]


def _projection_vjp_flops(x: Spec, phi: Spec, wanted: Any) -> int:
    return _projection_flops(x, phi) * (bool(wanted.d_x) + bool(wanted.d_phi or wanted.d_gamma))


def _post_flops(residual: Spec, num_stream: int) -> int:
    return 2 * math.prod(residual.shape) * num_stream


def _post_vjp_flops(residual: Spec, num_stream: int, wanted: Any) -> int:
    return _post_flops(residual, num_stream) * (bool(wanted.d_residual) + bool(wanted.d_h_res))


def _post_hvp(
    vjp: Callable[..., Any],
    t_d_y: Tensor | None,
    t_x: Tensor | None,
    t_residual: Tensor | None,
    t_h_post: Tensor | None,
    t_h_res: Tensor | None,
) -> list[Tensor | None]:
    """Each gradient is linear in d_y and in one other input: x's in h_post, residual's in h_res, and the reverse."""
    moved = {"h_post": t_h_post, "h_res": t_h_res, "x": t_x, "residual": t_residual}
    given = {name: tangent for name, tangent in moved.items() if tangent is not None}
    through_inputs = vjp(**given) if given else [None] * 4
    through_d_y = [None] * 4 if t_d_y is None else vjp(d_y=t_d_y)
    return [
        second if first is None or name not in given else first if second is None else first + second
        for name, first, second in zip(moved, through_inputs, through_d_y, strict=True)
    ]


_PROJECTION: dict[str, Any] = {
    "jvp": tangents.projection_jvp,
    "residuals": ("mix", "inv_rms"),
    "rows": ("x",),
    "broadcasts": True,
    "axes": {"x gamma": "features", "phi": "columns features", "branch_beta mix": "columns"},
    "flops": _projection_flops,
    "vjp_flops": _projection_vjp_flops,
}

pre_op = define_op(
    "hmops::mhc_pre",
    reference.mhc_pre,
    reference.mhc_pre_vjp,
    _pre_shapes,
    hvp=tangents.mhc_pre_hvp,
    outputs=("y", "h_post", "res_logits"),
    passthrough={"residual": "x"},
    stages=stages.PRE,
    vjp_stages=stages.PRE_GRAD,
    **_PROJECTION,
)
head_op = define_op(
    "hmops::mhc_head",
    reference.mhc_head,
    reference.mhc_head_vjp,
    _head_shapes,
    hvp=tangents.mhc_head_hvp,
    stages=stages.HEAD,
    vjp_stages=stages.HEAD_GRAD,
    **_PROJECTION,
)
sinkhorn_op = define_op(
    "hmops::sinkhorn",
    reference.sinkhorn,
    reference.sinkhorn_vjp,
    _sinkhorn_shapes,
    jvp=tangents.sinkhorn_jvp,
    hvp=tangents.sinkhorn_hvp,
    rows=("h_res",),
    row_ndim=2,
    broadcasts=True,
    axes={"h_res y": "n n"},
    masks=("h_res",),
    stages=stages.SINKHORN,
    vjp_stages=stages.SINKHORN_GRAD,
)
post_op = define_op(
    "hmops::mhc_post",
    reference.mhc_post,
    reference.mhc_post_vjp,
    _post_shapes,
    bilinear=[("x", "h_post"), ("residual", "h_res")],
    hvp=_post_hvp,  # which also takes d_y's tangent, as its kernel does
    rows=("x", "residual", "h_post", "h_res"),
    broadcasts=True,
    axes={"residual y": "features", "h_post": "n", "h_res": "n n"},
    flops=_post_flops,
    vjp_flops=_post_vjp_flops,
    stages=stages.POST,
    vjp_stages=stages.POST_GRAD,
)

register_tangent_primitives(pre_op, head_op, sinkhorn_op, post_op)
