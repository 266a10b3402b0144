"""What the indexer's two losses share. Each is a KL divergence from a teacher p to the indexer's softmax y.

A loss's forward also makes the three gradients, in its one pass over the teacher, and keeps them for backward to scale.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hmops.reference.stages import stage

Gradients = tuple[Tensor, Tensor, Tensor]  # of the indexer's queries, keys and weights


class LossOutputs(NamedTuple):
    """Each batch row's KL, summed over its queries, and its unscaled gradients."""

    kl: Tensor
    kept_query: Tensor
    kept_key: Tensor
    kept_weights: Tensor


def log_student(scores: Tensor, visible: Tensor) -> Tensor:
    """log y where visible, else 0."""
    hidden = ~visible & visible.any(-1, keepdim=True)
    return scores.masked_fill(hidden, -torch.inf).log_softmax(-1).where(visible, 0)


def scale_gradients(d_kl: Tensor, d_query: Tensor, d_key: Tensor, d_weights: Tensor) -> Gradients:
    """Done while the gradients are still wide, so that a loss scale can lift them into float16's range."""
    d_kl = d_kl[..., None, None]
    return (
        stage("ScaleQueryGrad", d_query * d_kl.unsqueeze(-1)),
        stage("ScaleKeyGrad", d_key * d_kl.unsqueeze(-1)),
        stage("ScaleWeightsGrad", d_weights * d_kl),
    )


def backward_from(forward: Callable[..., None], weights: str = "head_weights") -> Callable[..., Gradients]:
    """A loss's backward kernel on any backend.

    Args:
        forward: The backend's forward kernel. It asks for the loss's arguments by name, and fills `out`.
        weights: What the loss calls the indexer's weights.
    """
    parameters = inspect.signature(forward).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    def backward(
        d_kl: Tensor, kept_query: Tensor | None, kept_key: Tensor | None, kept_weights: Tensor | None, **arguments: Any
    ) -> Gradients:
        if kept_query is not None and kept_key is not None and kept_weights is not None:
            return scale_gradients(d_kl, kept_query, kept_key, kept_weights)
        # requires_grad was only a hint: it reads False under grad(vmap) and compile(grad).
        shapes = d_kl.shape, *(arguments[name].shape for name in ("index_query", "index_key", weights))
        out = LossOutputs(*map(d_kl.new_empty, shapes))
        arguments["keep_gradients"] = True
        forward(out=out, **{name: value for name, value in arguments.items() if takes_all or name in parameters})
        return scale_gradients(d_kl, out.kept_query, out.kept_key, out.kept_weights)

    return backward


def tangent_of_loss(
    vjp: Callable[..., Any], kl: Any, inputs: Mapping[str, Tensor], tangents: Sequence[Tensor | None]
) -> Tensor:
    """A batch row's loss is one number, so its tangent is its gradients' dot product with the inputs' tangents.

    Args:
        vjp: The loss's backward, as a jvp rule is given it.
        kl: The Spec of the loss.
        inputs: The indexer's three, by name.
        tangents: Theirs.
    """
    ones = inputs["index_query"].new_ones(kl.shape, dtype=kl.dtype)
    total = torch.zeros_like(ones)
    # The gradients of a sum over many tokens would overflow float16.
    widened = {name: tensor.float() for name, tensor in inputs.items() if tensor.dtype == torch.float16}
    for gradient, tangent in zip(vjp(d_kl=ones, **widened), tangents, strict=True):
        if gradient is not None and tangent is not None:
            tangent = tangent.to(ones.dtype).where(tangent.isfinite() | (gradient != 0), 0)  # padding may hold NaN
            total = total + (gradient * tangent).sum(tuple(range(ones.ndim, tangent.ndim)))
    return total


def student_tangents(
    w: Tensor, t_w: Tensor, dots: Tensor, t_dots: Tensor, y: Tensor, d_scores: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of q·k, its tangent, and the tangent of w's gradient. Pairs are [queries, heads or 1, keys]."""
    is_active = dots > 0
    w, t_w, t_dots = w.unsqueeze(-1), t_w.unsqueeze(-1), t_dots.where(is_active, 0)
    t_scores = w.mT @ t_dots + t_w.mT @ dots
    t_d_scores = y * (t_scores - (y * t_scores).sum(-1, keepdim=True))
    t_d_weights = (dots @ t_d_scores.mT + t_dots @ d_scores.mT).squeeze(-1)
    return w * d_scores * is_active, (t_w * d_scores + w * t_d_scores) * is_active, t_d_weights
