"""Manifold-constrained hyper-connections: src/mhc/."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hmops.kernels.cpu.extension import native
from hmops.kernels.interface import Kernel, Spec
from hmops.reference.mhc_tangents import Projection, mhc_head_hvp, mhc_pre_hvp, post_jvp_terms, projection_jvp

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


class _Projection(Projection):
    """The rule's own arithmetic, with its passes over x in C++."""

    def project(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        mix, inv_rms = self.call["mix"], self.call["inv_rms"]
        t_mix, overlap = mix.new_empty(mix.shape), mix.new_empty(len(mix))
        native.mhc_project_tangent(self.x, self.t_x, self.weight, self.t_weight, t_mix, overlap)
        return mix, inv_rms, t_mix, overlap

    def collapse(self) -> Tensor:
        t_y = self.x.new_empty(len(self.x), self.x.shape[1] // self.n)
        native.mhc_collapse_tangent(self.x, self.t_x, torch.cat([self.t_pre, self.pre], 1), t_y)
        return t_y

    def dots(self) -> tuple[Tensor, Tensor]:
        dots = self.v.new_empty(len(self.x), 2, 2, self.n)
        native.mhc_stream_dots(self.call["d_y"], self.call["t_d_y"], self.x, self.t_x, dots)
        return dots[:, 0, 0], dots[:, 0, 1] + dots[:, 1, 0]

    def input_gradient(self, d_mix: Tensor, t_d_mix: Tensor, pull: Tensor, t_pull: Tensor) -> Tensor:
        product = torch.cat([t_d_mix, d_mix], 1), torch.cat([self.weight, self.t_weight])
        factors, t_d_x = (
            torch.cat([self.t_pre, self.pre, t_pull, pull, self.inv_rms], 1),
            self.x.new_empty(self.x.shape),
        )
        cotangents = map(self.call.get, ("d_y", "t_d_y", "t_d_residual"))
        native.mhc_input_gradient_tangent(*product, factors, self.x, self.t_x, *cotangents, t_d_x)
        return t_d_x

    def over_tokens(self, d_mix: Tensor, x: Tensor) -> Tensor:
        d_weight = d_mix.new_empty(self.weight.shape)
        native.mhc_over_tokens(d_mix, x, d_weight)
        return d_weight


pre_jvp = partial(projection_jvp, projection=_Projection)
pre_hvp = partial(mhc_pre_hvp, projection=_Projection)
head_hvp = partial(mhc_head_hvp, projection=_Projection)


def sinkhorn(h_res: Tensor, sinkhorn_iters: int, eps: float, out: Any) -> None:
    native.sinkhorn(h_res, sinkhorn_iters, eps, *out)


def sinkhorn_backward(d_y: Tensor, h_res: Tensor, sinkhorn_iters: int, eps: float, out: Any) -> None:
    native.sinkhorn_backward(d_y, h_res, sinkhorn_iters, eps, *out)


def sinkhorn_jvp(d_h_res: Tensor, h_res: Tensor, sinkhorn_iters: int, eps: float, out: Any) -> None:
    native.sinkhorn_jvp(h_res, d_h_res, sinkhorn_iters, eps, *out)


def sinkhorn_hvp(
    t_d_y: Tensor, t_h_res: Tensor, d_y: Tensor, h_res: Tensor, sinkhorn_iters: int, eps: float, out: Any
) -> None:
    native.sinkhorn_hvp(d_y, t_d_y, h_res, t_h_res, sinkhorn_iters, eps, *out)


def sinkhorn_declines(h_res: Spec) -> str | None:
    n = h_res.shape[-1]
    return f"needs n up to {_MAX_SINKHORN_SIZE}, not {n}" if n > _MAX_SINKHORN_SIZE else None


def post(x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor, out: Any) -> None:
    native.mhc_post(x, residual, h_post, h_res, *out)


def post_backward(d_y: Tensor, x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor, out: Any) -> None:
    native.mhc_post_backward(d_y, x, residual, h_post, h_res, *out)


def post_jvp(
    d_x: Tensor | None,
    d_residual: Tensor | None,
    d_h_post: Tensor | None,
    d_h_res: Tensor | None,
    x: Tensor,
    residual: Tensor,
    h_post: Tensor,
    h_res: Tensor,
    out: Any,
) -> None:
    (t_y,) = out
    if t_y is None:
        return
    match post_jvp_terms((x, residual, h_post, h_res), (d_x, d_residual, d_h_post, d_h_res)):
        case [first, second]:
            native.mhc_post_jvp(*second[:2], *first[2:], *first[:2], *second[2:], t_y)  # the primals, then the tangents
        case [only]:
            native.mhc_post(*only, t_y)
        case _:
            t_y.zero_()


def post_hvp(
    t_d_y: Tensor | None,
    t_x: Tensor | None,
    t_residual: Tensor | None,
    t_h_post: Tensor | None,
    t_h_res: Tensor | None,
    d_y: Tensor,
    x: Tensor,
    residual: Tensor,
    h_post: Tensor,
    h_res: Tensor,
    out: Any,
) -> None:
    primals, tangents = (x, residual, h_post, h_res), (t_x, t_residual, t_h_post, t_h_res)
    factors = t_h_post, t_h_res, t_x, t_residual  # of d_y, in each result
    moved = [None if factor is None else target for target, factor in zip(out, factors, strict=True)]
    still = [target if factor is None else None for target, factor in zip(out, factors, strict=True)]
    if any(target is not None for target in moved):
        # No result that is asked for here reads the stand-in for an absent tangent.
        operands = [primal if tangent is None else tangent for primal, tangent in zip(primals, tangents, strict=True)]
        native.mhc_post_hvp(t_d_y, *primals, d_y, *operands, *moved)
    if t_d_y is None:
        for target in still:
            if target is not None:
                target.zero_()
    elif any(target is not None for target in still):
        native.mhc_post_backward(t_d_y, *primals, *still)


KERNELS = {
    "mhc_pre": Kernel(pre, takes_samples=True),
    "mhc_pre_backward": Kernel(pre_backward, takes_samples=True),
    "mhc_pre_jvp": Kernel(pre_jvp),
    "mhc_pre_hvp": Kernel(pre_hvp),
    "mhc_head": Kernel(pre, takes_samples=True),
    "mhc_head_backward": Kernel(head_backward, takes_samples=True),
    "mhc_head_jvp": Kernel(pre_jvp),
    "mhc_head_hvp": Kernel(head_hvp),
    "sinkhorn": Kernel(sinkhorn, sinkhorn_declines),
    "sinkhorn_backward": Kernel(sinkhorn_backward, sinkhorn_declines),
    "sinkhorn_jvp": Kernel(sinkhorn_jvp, sinkhorn_declines),
    "sinkhorn_hvp": Kernel(sinkhorn_hvp, sinkhorn_declines),
    "mhc_post": Kernel(post),
    "mhc_post_backward": Kernel(post_backward),
    "mhc_post_jvp": Kernel(post_jvp),
    "mhc_post_hvp": Kernel(post_hvp),
}
