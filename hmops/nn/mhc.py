"""Manifold-constrained hyper-connections as modules. `x.tile(n)` makes the n streams from an embedding."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hmops.core.checks import check_tensor
from hmops.nn._base import Device
from hmops.nn._options import as_flag, as_number, as_size
from hmops.nn._sharded import assign, draw
from hmops.ops.mhc import mhc_head, mhc_post, mhc_pre
from hmops.ops.mhc.primitives import MAX_ITERATIONS, MAX_STREAMS

_INITIAL_ALPHA = 0.01  # the mixing starts out nearly independent of the token
_INITIAL_DIAGONAL = 4.0  # a stream keeps most of itself, yet the rest of h_res is large enough to get a gradient


class _Projection(nn.Module):
    """The parameters of the first `branches` of pre, post and res."""

    gamma: Tensor | None

    def __init__(
        self,
        branches: int,
        hidden_size: int,
        num_stream: int,
        norm_eps: float,
        hc_eps: float,
        elementwise_affine: bool,
        initializer_range: float,
        **factory: Any,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        self.hidden_size = as_size(f"{name}: hidden_size", hidden_size)
        self.num_stream = n = as_size(f"{name}: num_stream", num_stream, MAX_STREAMS)
        self.norm_eps = as_number(f"{name}: norm_eps", norm_eps, 0)
        self.hc_eps = as_number(f"{name}: hc_eps", hc_eps, 0)
        self.initializer_range = as_number(f"{name}: initializer_range", initializer_range, 0)
        elementwise_affine = as_flag(f"{name}: elementwise_affine", elementwise_affine)
        rows, width = sum((n, n, n * n)[:branches]), n * self.hidden_size
        self.phi = nn.Parameter(torch.empty(rows, width, **factory))
        self.branch_alpha = nn.Parameter(torch.empty(branches, **factory))
        self.branch_beta = nn.Parameter(torch.empty(rows, **factory))
        self.register_parameter("gamma", nn.Parameter(torch.empty(width, **factory)) if elementwise_affine else None)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Start near a plain residual connection: pre averages the streams, and post is 1."""
        n, beta = self.num_stream, self.branch_beta
        draw(nn.init.normal_, self.phi, std=self.initializer_range)
        nn.init.constant_(self.branch_alpha, _INITIAL_ALPHA)
        if self.gamma is not None:
            nn.init.ones_(self.gamma)
        pre = -math.log(n - 1) if n > 1 else _INITIAL_DIAGONAL
        res = [_INITIAL_DIAGONAL * (i == j) for i in range(n) for j in range(n)]
        assign(beta, torch.tensor([*[pre] * n, *[0.0] * n, *res][: len(beta)], dtype=beta.dtype, device=beta.device))

    def _check_streams(self, x: Tensor) -> None:
        """The op would blame phi, which the user never passed."""
        check_tensor(type(self).__name__, "x", x)
        if x.ndim == 0 or x.shape[-1] != self.num_stream * self.hidden_size:
            raise ValueError(
                f"{type(self).__name__}: x has shape {list(x.shape)}, expected "
                f"[..., {self.num_stream * self.hidden_size}]. x.tile({self.num_stream}) makes streams of an embedding."
            )

    def extra_repr(self) -> str:
        return f"hidden_size={self.hidden_size}, num_stream={self.num_stream}"


class HyperConnection(_Projection):
    """Takes the place of `x + block(x)`, for x [..., n·D] that holds n streams and a block from [..., D] to [..., D].

    Further arguments go to the block. If it returns a tuple, the first item is mixed and the others are handed on.
    """

    def __init__(
        self,
        block: Callable[..., Any],
        *,
        hidden_size: int,
        num_stream: int,
        sinkhorn_iters: int = 20,
        norm_eps: float = 1e-6,
        hc_eps: float = 1e-6,
        elementwise_affine: bool = False,
        initializer_range: float = 0.02,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = norm_eps, hc_eps, elementwise_affine, initializer_range
        super().__init__(3, hidden_size, num_stream, *options, device=device, dtype=dtype)
        self.sinkhorn_iters = as_size("HyperConnection: sinkhorn_iters", sinkhorn_iters, MAX_ITERATIONS)
        if not callable(block):
            raise TypeError(f"HyperConnection: block is a {type(block).__name__}, expected a module or function")
        self.block = block

    def forward(self, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        self._check_streams(x)
        options = self.num_stream, self.sinkhorn_iters, self.norm_eps, self.hc_eps
        y, h_post, h_res, residual = mhc_pre(x, self.phi, self.branch_alpha, self.branch_beta, *options, self.gamma)
        result = self.block(y, *args, **kwargs)
        if isinstance(result, tuple):
            return mhc_post(result[0], residual, h_post, h_res, self.num_stream), *result[1:]
        return mhc_post(result, residual, h_post, h_res, self.num_stream)


class HyperHead(_Projection):
    """A model's last step: collapses the streams [..., n·D] to [..., D]."""

    def __init__(
        self,
        *,
        hidden_size: int,
        num_stream: int,
        norm_eps: float = 1e-6,
        hc_eps: float = 1e-6,
        elementwise_affine: bool = False,
        initializer_range: float = 0.02,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = norm_eps, hc_eps, elementwise_affine, initializer_range
        super().__init__(1, hidden_size, num_stream, *options, device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        self._check_streams(x)
        options = self.num_stream, self.norm_eps, self.hc_eps
        return mhc_head(x, self.phi, self.branch_alpha, self.branch_beta, *options, self.gamma)
