"""Hyper-connections, which keep n residual streams [B, S, n, D] and mix them around each block."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Size, Tensor

from hmops.integrations.transformers.parts.base import Part
from hmops.integrations.transformers.parts.hooks import has_hooks, has_own_hooks
from hmops.ops.mhc import mhc_head, mhc_post, mhc_pre
from hmops.ops.mhc.primitives import MAX_STREAMS, pre_op


class _Streams(Part):
    @classmethod
    def objection(cls, module: Any) -> str | None:
        if getattr(module, "hc_mult", 1) > MAX_STREAMS:
            return f"has {module.hc_mult} streams, expected at most {MAX_STREAMS}"
        return None

    @classmethod
    def run_trial(cls, module: Any, draw: Callable[..., Tensor]) -> list[Tensor]:
        width = next(weight.shape[1] for weight in module.parameters() if weight.ndim == 2)
        outputs = module(draw(1, 3, module.hc_mult, width // module.hc_mult))
        return [outputs] if isinstance(outputs, Tensor) else list(outputs)


class HyperConnection(_Streams):
    holds: ClassVar = {"fn", "base", "scale", "input_norm"}

    def forward(self, hidden_streams: Tensor, return_residual: bool = False) -> Any:
        if not return_residual and has_own_hooks(self.input_norm):
            return super().forward(hidden_streams)
        options = self.hc_mult, self.hc_sinkhorn_iters, self.input_norm.variance_epsilon, self.hc_eps
        collapsed, post, comb, residual = mhc_pre(hidden_streams.flatten(-2), self.fn, self.scale, self.base, *options)
        return (post, comb, collapsed, residual) if return_residual else (post, comb, collapsed)


class UnmixedHyperConnection(_Streams):
    """Hy4's, whose streams do not mix. The op gets zeros for the mixing weights, and its result for them is dropped."""

    holds: ClassVar = HyperConnection.holds

    def forward(self, hidden_streams: Tensor) -> tuple[Tensor, Tensor]:
        if has_own_hooks(self.input_norm):
            return super().forward(hidden_streams)
        n = self.hc_mult
        weights = F.pad(self.fn, (0, 0, 0, n * n)), F.pad(self.scale, (0, 1)), F.pad(self.base, (0, n * n))
        options = n, self.input_norm.variance_epsilon, self.hc_eps
        collapsed, post, _, _ = pre_op(hidden_streams.flatten(-2), *weights, None, *options)
        return post * (self.hc_post_magnitude / 2) + self.hc_eps, collapsed


class HyperHead(_Streams):
    holds: ClassVar = {"hc_fn", "hc_base", "hc_scale", "input_norm"}

    def forward(self, x: Tensor) -> Tensor:
        if has_own_hooks(self.input_norm):
            return super().forward(x)
        options = self.hc_mult, self.input_norm.variance_epsilon, self.eps
        return mhc_head(x.flatten(-2), self.hc_fn, self.hc_scale, self.hc_base, *options)


def collapse(connection: Any, streams: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Its three outputs and the residual. Taking that from it too saves backward an addition, but a hook would see."""
    if isinstance(connection, HyperConnection) and not (has_hooks(connection) or has_hooks(connection.input_norm)):
        return connection(streams, return_residual=True)
    post, comb, collapsed = connection(streams)
    return post, comb, collapsed, streams.flatten(-2)


def mix(output: Tensor, residual: Tensor, post: Tensor, comb: Tensor, shape: Size) -> Tensor:
    """It broadcasts as the stock layer does, for a hook may have put one value in the place of every token's."""
    *tokens, streams, width = shape
    post, comb = post.expand(*tokens, streams), comb.expand(*tokens, streams, streams)
    return mhc_post(output.expand(*tokens, width), residual, post, comb, streams).view(shape)
