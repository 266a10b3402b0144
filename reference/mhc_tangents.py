"""The tangents of mHC's forwards and VJP rules, step by step beside those of mhc.py. t_a is the tangent of a."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hmops.reference.mhc import branch_sizes, folded, project, sigmoid_slope, sinkhorn_axes, spread, streams
from hmops.reference.precision import wide, wide_dtype
from hmops.reference.sums import long_matmul


def _dot(a: Tensor, b: Tensor, axis: int = -1) -> Tensor:
    return (a * b).sum(axis, keepdim=True)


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
    """`mhc_pre` or `mhc_head` along the tangents that are named `prefix` + input.

    Only the last five methods touch anything as large as x, so a backend can replace them and keep the rest.
    """

    def __init__(self, call: dict[str, Any], prefix: str) -> None:
        self.call, self.n, self.x, self.t_x = call, call["num_stream"], call["x"], call[f"{prefix}x"]
        dtype = wide_dtype(self.x.dtype)
        self.phi, self.t_phi = call["phi"].to(dtype), call[f"{prefix}phi"].to(dtype)
        self.gamma, self.t_gamma = call["gamma"], call[f"{prefix}gamma"]
        self.weight, self.t_weight = folded(self.phi, self.gamma, dtype), self._t_folded(self.phi, self.t_phi)
        self.alpha, self.t_alpha = (spread(call[f"{p}branch_alpha"].to(dtype), self.n) for p in ("", prefix))
        beta, t_beta = (call[f"{p}branch_beta"].to(dtype).unsqueeze(-2) for p in ("", prefix))
        self.sizes = branch_sizes(call["branch_alpha"], self.n)

        mix, inv_rms, t_mix, overlap = self.project()
        self.inv_rms = inv_rms.unsqueeze(-1)
        self.growth = -overlap.unsqueeze(-1) * self.inv_rms * self.inv_rms / max(self.x.shape[-1], 1)  # of inv_rms
        self.v = mix * self.inv_rms
        self.t_v = t_mix * self.inv_rms + self.growth * self.v
        self.logits = (self.alpha * self.v + beta).split(self.sizes, -1)
        self.t_logits = (self.alpha * self.t_v + self.t_alpha * self.v + t_beta).split(self.sizes, -1)
        self.pre = self.logits[0].sigmoid() + call["hc_eps"]
        self.t_pre = sigmoid_slope(self.logits[0]) * self.t_logits[0]

    def _t_folded(self, rows: Tensor, t_rows: Tensor) -> Tensor:
        if self.gamma is None:
            return t_rows
        return folded(t_rows, self.gamma, rows.dtype) + folded(rows, self.t_gamma, rows.dtype)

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
        t_d_mix = (t_d_logits * self.alpha + d_logits * self.t_alpha) * self.inv_rms + self.growth * d_mix

        t_d_x = t_d_phi = t_d_gamma = None
        if wanted.t_d_x:
            width = self.x.shape[-1]
            pull = _dot(d_mix, self.v) / width
            t_pull = (_dot(t_d_mix, self.v) + _dot(d_mix, self.t_v)) / width + self.growth * pull
            t_d_x = self.input_gradient(d_mix, t_d_mix, pull, t_pull)
        if wanted.t_d_phi or wanted.t_d_gamma:
            t_d_phi = t_d_weight = self.over_tokens(t_d_mix, self.x) + self.over_tokens(d_mix, self.t_x)
            if self.gamma is not None:
                d_weight = self.over_tokens(d_mix, self.x)
                t_d_phi = self._t_folded(d_weight, t_d_weight)
                t_d_gamma = (t_d_weight * self.phi + d_weight * self.t_phi).sum(-2)
        shares = (t_d_logits * self.v + d_logits * self.t_v).sum(-2).split(self.sizes, -1)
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


def projection_jvp(**call: Any) -> tuple[Tensor, ...]:
    return Projection(call, "d_").jvp()


def mhc_head_hvp(t_d_y: Tensor, wanted: Any, **call: Any) -> tuple[Tensor | None, ...]:
    return Projection(call | {"t_d_y": t_d_y}, "t_").hvp(wanted)


def mhc_pre_hvp(
    t_d_y: Tensor, t_d_h_post: Tensor, t_d_res_logits: Tensor, t_d_residual: Tensor | None, wanted: Any, **call: Any
) -> tuple[Tensor | None, ...]:
    others = {"t_d_h_post": t_d_h_post, "t_d_res_logits": t_d_res_logits, "t_d_residual": t_d_residual}
    return mhc_head_hvp(t_d_y, wanted, **call, **others)
