"""The gate's primitives: routing alone, and routing after a projection."""

import math
from typing import Any

import torch
from torch import Tensor

from hmops.core.checks import check_dtype, check_floats, check_range, check_shape
from hmops.core.choice import warn_once
from hmops.core.define import define_op
from hmops.kernels.interface import Spec
from hmops.ops.gate_plan import ROUTE, ROUTE_GRAD
from hmops.reference import gate as reference
from hmops.reference.precision import wide, wide_dtype

SCORING_FUNCS = ("sqrtsoftplus", "sigmoid", "softmax")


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


def _projection_flops(hidden_states: Spec, weight: Spec) -> int:
    return 2 * math.prod(hidden_states.shape) * weight.shape[0]


def _projection_vjp_flops(hidden_states: Spec, weight: Spec, wanted: Any) -> int:
    return _projection_flops(hidden_states, weight) * sum(spec is not None for spec in wanted)


def _biased_scores(
    logits: Tensor, correction_bias: Tensor, vision_bias: Tensor | None, image_mask: Tensor | None, scoring_func: str
) -> Tensor:
    return reference.biased(reference.scores_of(wide(logits), scoring_func), correction_bias, vision_bias, image_mask)


_BIASES = "correction_bias", "vision_bias"
_ROUTING: dict[str, Any] = {
    "broadcasts": True,
    "constants": _BIASES,  # modules keep them as buffers, which no parallel style turns into DTensors
    "selects": {"indices": _biased_scores},
}
_AXES = {"logits correction_bias vision_bias": "e", "weights indices": "k", "image_mask": ""}
_PROJECTION_GRAD = """
    AddLogitsGrad  grad_logits d_logits -> total_grad
    HiddenGrad     total_grad weight* -> d_hidden_states
    WeightGrad     total_grad hidden_states -> d_weight*
"""

# `kept` is an output, not a residual, so that second derivatives flow through it and the logits need not be saved.
route_op = define_op(
    "hmops::mega_gate_route",
    reference.mega_gate_route,
    reference.mega_gate_route_vjp,
    _route_shapes,
    outputs=("weights", "indices", "kept"),
    differentiable=("logits",),
    rows=("logits", "image_mask"),
    axes=_AXES,
    masks=(*_BIASES, "biased_scores", "logits", "kept"),
    stages=ROUTE,
    vjp_stages=ROUTE_GRAD,
    **_ROUTING,
)
gate_op = define_op(
    "hmops::mega_gate",
    reference.mega_gate,
    reference.mega_gate_vjp,
    _gate_shapes,
    outputs=("logits", "weights", "indices", "kept"),
    differentiable=("hidden_states", "weight"),
    saved_for={"hidden_states": ["weight"], "weight": ["hidden_states"]},
    rows=("hidden_states", "image_mask"),
    axes=_AXES | {"hidden_states": "h", "weight": "e h"},
    masks=(*_BIASES, "biased_scores"),
    flops=_projection_flops,
    vjp_flops=_projection_vjp_flops,
    stages="Project hidden_states weight* -> logits" + ROUTE,
    vjp_stages=ROUTE_GRAD + _PROJECTION_GRAD,
    **_ROUTING,
)
