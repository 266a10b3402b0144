"""Either indexer loss's backward on any backend: its forward makes the gradients, in one pass over the teacher."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hmops.reference.dsa import scale_gradients


class _Outputs(NamedTuple):
    kl: Tensor
    kept_query: Tensor
    kept_key: Tensor
    kept_weights: Tensor


def backward_from(
    forward: Callable[..., None], weights: str = "head_weights"
) -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
    """`forward` takes every argument of the loss by keyword, and fills `out`. `weights` names its third."""

    def backward(
        d_kl: Tensor, kept_query: Tensor | None, kept_key: Tensor | None, kept_weights: Tensor | None, **call: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        if kept_query is not None and kept_key is not None and kept_weights is not None:
            return scale_gradients(d_kl, kept_query, kept_key, kept_weights)
        # requires_grad was only a hint: it reads False under grad(vmap) and compile(grad).
        shapes = d_kl.shape, *(call[name].shape for name in ("index_query", "index_key", weights))
        out = _Outputs(*map(d_kl.new_empty, shapes))
        forward(out=out, **call | {"keep_gradients": True})
        return scale_gradients(d_kl, out.kept_query, out.kept_key, out.kept_weights)

    return backward


def jvp_from_gradients(*inputs: str) -> Callable[..., Tensor]:
    """A batch row's loss is one number, so its tangent is its gradients' dot product with the inputs' tangents."""

    def jvp(vjp: Callable[..., Any], wanted: Any, **call: Any) -> Tensor:
        ones = call[inputs[0]].new_ones(wanted.d_kl.shape, dtype=wanted.d_kl.dtype)
        total = torch.zeros_like(ones)
        # The gradients of a sum over many tokens would overflow float16.
        widened = {name: call[name].float() for name in inputs if call[name].dtype == torch.float16}
        for name, gradient in zip(inputs, vjp(d_kl=ones, **widened), strict=True):
            if gradient is not None:
                tangent = call[f"d_{name}"].to(ones.dtype)
                tangent = tangent.where(tangent.isfinite() | (gradient != 0), 0)  # padding may hold NaN
                total = total + (gradient * tangent).sum(tuple(range(ones.ndim, tangent.ndim)))
        return total

    return jvp
