"""The mixture-of-experts gate."""

import torch
from torch import Tensor

from hmops.core.checks import check_dtype, check_floats, check_range, check_shape, check_tensor
from hmops.core.choice import warn_once
from hmops.core.define import define_op
from hmops.kernels.interface import Spec
from hmops.ops.gate_plan import MegaGatePlan
from hmops.reference import gate as reference
from hmops.reference.precision import wide_dtype

SCORING_FUNCS = ("sqrtsoftplus", "sigmoid", "softmax")


def mega_gate(
    hidden_states: Tensor,
    weight: Tensor,
    correction_bias: Tensor,
    plan: MegaGatePlan | None = None,
    *,
    vision_bias: Tensor | None = None,
    image_mask: Tensor | None = None,
    top_k: int,
    routed_scaling_factor: float,
    scoring_func: str = "sqrtsoftplus",
    normalize_top1: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Project tokens onto experts and route each to its `top_k` best.

    `hidden_states` [..., H] is flattened to T rows; `weight` is [E, H]. The rest is as in `mega_gate_route`.
    Returns logits [T, E] and routing weights [T, K], both wide, and expert indices [T, K].
    """
    hidden, mask = _as_rows("mega_gate", "hidden_states", hidden_states, image_mask)
    if plan is not None:
        _check_plan(plan, hidden.device)
    options = top_k, routed_scaling_factor, scoring_func, normalize_top1 or top_k != 1
    return gate_op(hidden, weight, correction_bias, vision_bias, mask, *options)[:3]


def mega_gate_route(
    logits: Tensor,
    correction_bias: Tensor,
    *,
    vision_bias: Tensor | None = None,
    image_mask: Tensor | None = None,
    top_k: int,
    routed_scaling_factor: float,
    scoring_func: str = "sqrtsoftplus",
    normalize_top1: bool = False,
) -> tuple[Tensor, Tensor]:
    """Route each row of `logits` [T, E] to the `top_k` experts with the largest score + bias.

    The bias [E] is `vision_bias` where `image_mask` [T] is set, else `correction_bias`; it only selects, and gets no
    gradient. The chosen scores are scaled to sum to `routed_scaling_factor`, but for K = 1 are only multiplied by it,
    unless `normalize_top1`. Slots fall by biased score, and ties go to the lower expert.
    Returns routing weights [T, K], wide, and expert indices [T, K].
    """
    logits, mask = _as_rows("mega_gate_route", "logits", logits, image_mask)
    options = top_k, routed_scaling_factor, scoring_func, normalize_top1 or top_k != 1
    return route_op(logits, correction_bias, vision_bias, mask, *options)[:2]


def _as_rows(op: str, name: str, tokens: Tensor, image_mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    check_tensor(op, name, tokens)
    if tokens.ndim == 2 and (not isinstance(image_mask, Tensor) or image_mask.ndim == 1):
        return tokens, image_mask
    if tokens.ndim == 0:
        raise ValueError(f"{op}: {name} has shape [], expected at least one axis")
    if isinstance(image_mask, Tensor) and image_mask.ndim != 1:
        check_shape(f"{op}: image_mask", image_mask, *tokens.shape[:-1])
        image_mask = image_mask.flatten()
    return tokens.flatten(0, -2) if tokens.ndim > 1 else tokens.unsqueeze(0), image_mask


def _check_plan(plan: MegaGatePlan, device: torch.device) -> None:
    if not isinstance(plan, MegaGatePlan):
        raise TypeError(f"mega_gate: plan is a {type(plan).__name__}, expected MegaGatePlan or None")
    if device.type not in (plan.device.type, "meta"):
        raise ValueError(f"mega_gate: plan is for {plan.device}, expected {device} like hidden_states")


def _route_shapes(
    logits: Spec,
    correction_bias: Spec,
    vision_bias: Spec | None,
    image_mask: Spec | None,
    top_k: int,
    routed_scaling_factor: float,
    scoring_func: str,
) -> tuple[Spec, Spec, Spec]:
    check_floats("logits", logits, ..., "E")
    *tokens, experts = logits.shape
    check_floats("correction_bias", correction_bias, experts)
    check_floats("vision_bias", vision_bias, experts)
    if image_mask is not None:
        check_shape("image_mask", image_mask, *tokens)
        check_dtype("image_mask", image_mask, torch.bool)
        if vision_bias is None:
            warn_once("hmops' gate ignores image_mask, because vision_bias is None")
    check_range("top_k", top_k, 1, experts)
    check_range("routed_scaling_factor", routed_scaling_factor)
    if scoring_func not in SCORING_FUNCS:
        raise ValueError(f"scoring_func is {scoring_func!r}, expected one of {', '.join(SCORING_FUNCS)}")
    weights = Spec((*tokens, top_k), wide_dtype(logits.dtype))
    kept = Spec(logits.shape, weights.dtype) if scoring_func == "softmax" else weights
    return weights, Spec(weights.shape, torch.int64), kept


def _gate_shapes(
    hidden_states: Spec,
    weight: Spec,
    correction_bias: Spec,
    vision_bias: Spec | None,
    image_mask: Spec | None,
    top_k: int,
    routed_scaling_factor: float,
    scoring_func: str,
) -> tuple[Spec, ...]:
    check_floats("hidden_states", hidden_states, ..., "H")
    check_floats("weight", weight, "E", hidden_states.shape[-1])
    logits = Spec((*hidden_states.shape[:-1], weight.shape[0]), wide_dtype(hidden_states.dtype))
    options = top_k, routed_scaling_factor, scoring_func
    return logits, *_route_shapes(logits, correction_bias, vision_bias, image_mask, *options)


# `kept` is an output, not a residual, so that second derivatives flow through it and the logits need not be saved.
route_op = define_op(
    "hmops::mega_gate_route",
    reference.mega_gate_route,
    reference.mega_gate_route_vjp,
    _route_shapes,
    outputs=("weights", "indices", "kept"),
    differentiable=("logits",),
    rows=("logits", "image_mask"),
    broadcasts=True,
)
gate_op = define_op(
    "hmops::mega_gate",
    reference.mega_gate,
    reference.mega_gate_vjp,
    _gate_shapes,
    outputs=("logits", "weights", "indices", "kept"),
    differentiable=("hidden_states", "weight"),
    rows=("hidden_states", "image_mask"),
    broadcasts=True,
)
