"""The tangents of mHC's forwards and VJP rules, step by step beside those of mhc.py. t_a is the tangent of a.

An absent tangent is None and its terms are left out: as zeros, it would turn an inf beside it into NaN.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hmops.reference.mhc import branch_sizes, folded, project, sigmoid_slope, sinkhorn_axes, spread, streams
from hmops.reference.precision import wide, wide_dtype
from hmops.reference.sums import long_matmul


def _dot(a: Tensor, b: Tensor, axis: int = -1) -> Tensor:
    return (a * b).sum(axis, keepdim=True)


def _sum_of_products(*terms: tuple[Tensor | None, ...]) -> Any:
    """Of the terms that have all their factors. None if no term has."""
    whole: list[Any] = [term for term in terms if all(factor is not None for factor in term)]
    products = [functools.reduce(torch.mul, term) for term in whole]
    return functools.reduce(torch.add, products) if products else None


def _zeros_like(tensor: Tensor) -> Tensor:
    return tensor.new_zeros(()).expand_as(tensor)


def post_jvp_terms(
    primals: tuple[Tensor, Tensor, Tensor, Tensor], tangents: tuple[Tensor | None, ...]
) -> list[tuple[Tensor, ...]]:
    """The operands of each `mhc_post` in the sum that is its tangent. Both are in the order of its arguments."""

    def factors(stream: Tensor | None, weights: Tensor | None, like: int) -> tuple[Tensor, Tensor]:
        if stream is None or weights is None:
            return _zeros_like(primals[like]), _zeros_like(primals[like + 2])
        return stream, weights

    terms: list[tuple[Tensor, ...]] = []
    for rows, weights, moved in ((tangents[:2], primals[2:], tangents[:2]), (primals[:2], tangents[2:], tangents[2:])):
        if any(tangent is not None for tangent in moved):
            (x, h_post), (residual, h_res) = factors(rows[0], weights[0], 0), factors(rows[1], weights[1], 1)
            terms.append((x, residual, h_post, h_res))
    return terms


def _start(h_res: Tensor, t_h_res: Tensor) -> tuple[Tensor, Tensor]:
    start = wide(h_res).softmax(-1)
    return start, start * (t_h_res - _dot(start, t_h_res))


def _steps(m: Tensor, t_m: Tensor, sinkhorn_iters: int, eps: float) -> Iterator[tuple[Any, ...]]:
    for axis in sinkhorn_axes(sinkhorn_iters):
        total, t_total = m.sum(axis, keepdim=True) + eps, t_m.sum(axis, keepdim=True)
        m = m / total
        t_m = (t_m - m * t_total) / total
        yield axis, m, t_m, total, t_total


def sinkhorn_jvp(d_h_res: Tensor, h_res: Tensor, sinkhorn_iters: int, eps: float) -> Tensor:
    start, t_m = _start(h_res, d_h_res)
    for step in _steps(start + eps, t_m, sinkhorn_iters, eps):
        t_m = step[2]
    return t_m


def sinkhorn_hvp(t_d_y: Tensor, t_h_res: Tensor, d_y: Tensor, h_res: Tensor, sinkhorn_iters: int, eps: float) -> Tensor:
    start, t_start = _start(h_res, t_h_res)
    d_m, t_d_m = wide(d_y), wide(t_d_y)
    for axis, m, t_m, total, t_total in reversed(list(_steps(start + eps, t_start, sinkhorn_iters, eps))):
        t_mean = _dot(t_d_m, m, axis) + _dot(d_m, t_m, axis)
        d_m = (d_m - _dot(d_m, m, axis)) / total
        t_d_m = (t_d_m - t_mean - d_m * t_total) / total
    return t_start * (d_m - _dot(d_m, start)) + start * (t_d_m - _dot(t_d_m, start) - _dot(d_m, t_start))


class Projection:
    """`mhc_pre` or `mhc_head` along the tangents of x, phi, branch_alpha, branch_beta and gamma.

    Only the last five methods touch anything as large as x, so a backend can replace them and keep the rest.
    """

    def __init__(self, call: dict[str, Any], tangents: tuple[Tensor | None, ...]) -> None:
        self.call, self.n, self.x, self.gamma = call, call["num_stream"], call["x"], call["gamma"]
        dtype = wide_dtype(self.x.dtype)
        t_x, *small = tangents
        self.t_phi, t_alpha, t_beta, self.t_gamma = (None if t is None else t.to(dtype) for t in small)
        self.phi, self.alpha = call["phi"].to(dtype), spread(call["branch_alpha"].to(dtype), self.n)
        self.t_alpha = None if t_alpha is None else spread(t_alpha, self.n)
        self.weight, t_weight = folded(self.phi, self.gamma, dtype), self._t_folded(self.phi, self.t_phi)
        self.is_x_moved = t_x is not None
        self.t_x = _zeros_like(self.x) if t_x is None else t_x
        self.t_weight = torch.zeros_like(self.weight) if t_weight is None else t_weight
        self.sizes = branch_sizes(call["branch_alpha"], self.n)

        mix, inv_rms, t_mix, overlap = self.project()
        self.inv_rms = inv_rms.unsqueeze(-1)
        growth = -overlap.unsqueeze(-1) * self.inv_rms * self.inv_rms / max(self.x.shape[-1], 1)
        self.growth = None if t_x is None else growth  # of inv_rms
        self.v = mix * self.inv_rms
        is_mix_still = t_x is None and t_weight is None
        self.t_v = None if is_mix_still else _sum_of_products((t_mix, self.inv_rms), (self.growth, self.v))
        self.logits = (self.alpha * self.v + call["branch_beta"].to(dtype).unsqueeze(-2)).split(self.sizes, -1)
        t_shift = _zeros_like(self.v) if t_beta is None else t_beta.unsqueeze(-2).expand_as(self.v)
        t_logits = _sum_of_products((self.alpha, self.t_v), (self.t_alpha, self.v), (t_shift,))
        self.t_logits = t_logits.contiguous().split(self.sizes, -1)
        self.pre = self.logits[0].sigmoid() + call["hc_eps"]
        self.t_pre = sigmoid_slope(self.logits[0]) * self.t_logits[0]

    def _t_folded(self, rows: Tensor, t_rows: Tensor | None) -> Tensor | None:
        if self.gamma is None:
            return t_rows
        t_gamma = None if self.t_gamma is None else self.t_gamma.unsqueeze(-2)
        return _sum_of_products((t_rows, self.gamma.to(rows.dtype).unsqueeze(-2)), (rows, t_gamma))

    def jvp(self) -> tuple[Tensor, ...]:
        if len(self.sizes) == 1:
            return (self.collapse(),)
        _, t_post, t_res = self.t_logits
        return self.collapse(), 2 * sigmoid_slope(self.logits[1]) * t_post, t_res.unflatten(-1, (self.n, self.n))

    def _through_gate(self, branch: int, d_gate: Tensor, t_d_gate: Tensor) -> tuple[Tensor, Tensor]:
        logits, slope = self.logits[branch], sigmoid_slope(self.logits[branch])
        bend = (-logits).sigmoid() - logits.sigmoid()
        return slope * d_gate, slope * (t_d_gate + d_gate * bend * self.t_logits[branch])

    def hvp(self, wanted: Any) -> tuple[Tensor | None, ...]:
        call, branches = self.call, [self._through_gate(0, *self.dots())]
        if len(self.sizes) > 1:
            branches.append(self._through_gate(1, 2 * call["d_h_post"], 2 * call["t_d_h_post"]))
            branches.append((call["d_res_logits"].flatten(-2), call["t_d_res_logits"].flatten(-2)))
        d_logits, t_d_logits = (torch.cat(parts, -1) for parts in zip(*branches, strict=True))
        d_mix = d_logits * self.alpha * self.inv_rms
        t_d_v = _sum_of_products((t_d_logits, self.alpha), (d_logits, self.t_alpha))
        t_d_mix = _sum_of_products((t_d_v, self.inv_rms), (self.growth, d_mix))

        t_d_x = t_d_phi = t_d_gamma = None
        if wanted.t_d_x:
            width = self.x.shape[-1]
            pull = _dot(d_mix, self.v) / width
            t_dot = _sum_of_products((t_d_mix, self.v), (d_mix, self.t_v)).sum(-1, keepdim=True)
            t_pull = _sum_of_products((t_dot / width,), (self.growth, pull))
            t_d_x = self.input_gradient(d_mix, t_d_mix, pull, t_pull)
        if wanted.t_d_phi or wanted.t_d_gamma:
            through_x = self.over_tokens(d_mix, self.t_x) if self.is_x_moved else None
            t_d_phi = t_d_weight = _sum_of_products((self.over_tokens(t_d_mix, self.x),), (through_x,))
            if self.gamma is not None:
                d_weight = self.over_tokens(d_mix, self.x)
                t_d_phi = self._t_folded(d_weight, t_d_weight)
                t_d_gamma = _sum_of_products((t_d_weight, self.phi), (d_weight, self.t_phi)).sum(-2)
        shares = _sum_of_products((t_d_logits, self.v), (d_logits, self.t_v)).sum(-2).split(self.sizes, -1)
        return t_d_x, t_d_phi, torch.stack([share.sum(-1) for share in shares], -1), t_d_logits.sum(-2), t_d_gamma

    def project(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """mix, inv_rms, mix's tangent, and x·t_x."""
        x, t_x = wide(self.x), wide(self.t_x)
        mix, inv_rms = project(x, self.weight, None, self.call["norm_eps"])
        return mix, inv_rms, t_x @ self.weight.mT + x @ self.t_weight.mT, (x * t_x).sum(-1)

    def collapse(self) -> Tensor:
        """y's tangent."""
        x, t_x = streams(self.x, self.n), streams(self.t_x, self.n)
        return (self.t_pre.unsqueeze(-1) * x + self.pre.unsqueeze(-1) * t_x).sum(-2)

    def dots(self) -> tuple[Tensor, Tensor]:
        """Those of d_y with each stream, and their tangents."""
        x, t_x = streams(self.x, self.n), streams(self.t_x, self.n)
        d_y, t_d_y = (wide(self.call[name]).unsqueeze(-2) for name in ("d_y", "t_d_y"))
        return (d_y * x).sum(-1), (t_d_y * x + d_y * t_x).sum(-1)

    def input_gradient(self, d_mix: Tensor, t_d_mix: Tensor, pull: Tensor, t_pull: Tensor) -> Tensor:
        """The tangent of d_mix·weight − pull·x·inv_rms + pre·d_y + d_residual. `t_pull` covers inv_rms's tangent."""
        d_y, t_d_y = (wide(self.call[name]).unsqueeze(-2) for name in ("d_y", "t_d_y"))
        projected = torch.cat([t_d_mix, d_mix], -1) @ torch.cat([self.weight, self.t_weight], -2)
        through_rms = t_pull * (self.x * self.inv_rms) + pull * (self.t_x * self.inv_rms)
        through_y = (self.t_pre.unsqueeze(-1) * d_y + self.pre.unsqueeze(-1) * t_d_y).flatten(-2)
        t_d_x, t_d_residual = projected - through_rms + through_y, self.call.get("t_d_residual")
        return t_d_x if t_d_residual is None else t_d_x + t_d_residual

    def over_tokens(self, d_mix: Tensor, x: Tensor) -> Tensor:
        return long_matmul(d_mix.mT, wide(x))


def projection_jvp(
    d_x: Tensor | None,
    d_phi: Tensor | None,
    d_branch_alpha: Tensor | None,
    d_branch_beta: Tensor | None,
    d_gamma: Tensor | None,
    projection: type[Projection] = Projection,
    **call: Any,
) -> tuple[Tensor, ...]:
    return projection(call, (d_x, d_phi, d_branch_alpha, d_branch_beta, d_gamma)).jvp()


def mhc_head_hvp(
    t_d_y: Tensor,
    t_x: Tensor | None,
    t_phi: Tensor | None,
    t_branch_alpha: Tensor | None,
    t_branch_beta: Tensor | None,
    t_gamma: Tensor | None,
    wanted: Any,
    projection: type[Projection] = Projection,
    **call: Any,
) -> tuple[Tensor | None, ...]:
    return projection(call | {"t_d_y": t_d_y}, (t_x, t_phi, t_branch_alpha, t_branch_beta, t_gamma)).hvp(wanted)


def mhc_pre_hvp(
    t_d_y: Tensor,
    t_d_h_post: Tensor,
    t_d_res_logits: Tensor,
    t_d_residual: Tensor | None,
    t_x: Tensor | None,
    t_phi: Tensor | None,
    t_branch_alpha: Tensor | None,
    t_branch_beta: Tensor | None,
    t_gamma: Tensor | None,
    wanted: Any,
    projection: type[Projection] = Projection,
    **call: Any,
) -> tuple[Tensor | None, ...]:
    call |= {"t_d_h_post": t_d_h_post, "t_d_res_logits": t_d_res_logits, "t_d_residual": t_d_residual}
    return mhc_head_hvp(t_d_y, t_x, t_phi, t_branch_alpha, t_branch_beta, t_gamma, wanted, projection, **call)
