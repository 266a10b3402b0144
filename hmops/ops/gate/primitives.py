"""The gate's primitives: routing alone, and routing after a projection."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hmops.core.checks import INTEGERS, check_dtype, check_floats, check_range, check_shape
from hmops.core.define import define_op, register_tangent_primitives
from hmops.core.dispatch.choice import warn_once
from hmops.kernels.interface import Spec
from hmops.ops.gate_plan import ROUTE, ROUTE_GRAD
from hmops.reference import gate as reference
from hmops.reference.precision import wide, wide_dtype

SCORING_FUNCS = ("sqrtsoftplus", "sigmoid", "softmax")


def check_scoring_func(name: str, value: str) -> None:
    if value not in SCORING_FUNCS:
        raise ValueError(f"{name} is {value!r}, expected one of {', '.join(SCORING_FUNCS)}")


def check_groups(experts: int, top_k: int, num_groups: int, top_k_groups: int, group_top_k: int, op: str = "") -> None:
    check_range(f"{op}num_groups", num_groups, 1, experts)
    if experts % num_groups:
        raise ValueError(f"{op}num_groups is {num_groups}, expected it to divide the {experts} experts")
    check_range(f"{op}top_k_groups", top_k_groups, 1, num_groups)
    check_range(f"{op}group_top_k", group_top_k, 1, experts // num_groups)
    if top_k > (most := top_k_groups * (experts // num_groups)):
        raise ValueError(f"{op}top_k is {top_k}, expected at most the {most} experts of the open groups")


def _route_shapes(
    logits: Spec,
    correction_bias: Spec,
    vision_bias: Spec | None,
    image_mask: Spec | None,
    top_k: int,
    routed_scaling_factor: float,
    scoring_func: str,
    num_groups: int,
    top_k_groups: int,
    group_top_k: int,
    expert_indices: Spec | None,
    **_: Any,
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
    check_scoring_func("scoring_func", scoring_func)
    check_groups(experts, top_k, num_groups, top_k_groups, group_top_k)
    if expert_indices is not None:
        check_shape("expert_indices", expert_indices, *tokens, top_k)
        check_dtype("expert_indices", expert_indices, *INTEGERS)
    weights = Spec((*tokens, top_k), wide_dtype(logits.dtype))
    kept = Spec(logits.shape, weights.dtype) if scoring_func == "softmax" else weights
    return weights, Spec(weights.shape, torch.int64), kept


def _gate_shapes(hidden_states: Spec, weight: Spec, **routing: Any) -> tuple[Spec, ...]:
    check_floats("hidden_states", hidden_states, ..., "H")
    check_floats("weight", weight, "E", hidden_states.shape[-1])
    logits = Spec((*hidden_states.shape[:-1], weight.shape[0]), wide_dtype(hidden_states.dtype))
    return logits, *_route_shapes(logits, **routing)


def _check_given_experts(expert_indices: Tensor, correction_bias: Tensor) -> None:
    for extreme in map(int, expert_indices.aminmax()) if expert_indices.numel() else ():
        if not 0 <= extreme < len(correction_bias):
            raise ValueError(f"expert_indices holds {extreme}, expected 0 to {len(correction_bias) - 1}")


def _projection_flops(hidden_states: Spec, weight: Spec) -> int:
    return 2 * math.prod(hidden_states.shape) * weight.shape[0]


def _projection_vjp_flops(hidden_states: Spec, weight: Spec, wanted: Any) -> int:
    return _projection_flops(hidden_states, weight) * sum(spec is not None for spec in wanted)


def _open_scores(
    logits: Tensor,
    correction_bias: Tensor,
    vision_bias: Tensor | None,
    image_mask: Tensor | None,
    scoring_func: str,
    num_groups: int,
    top_k_groups: int,
    group_top_k: int,
    expert_indices: Tensor | None,
) -> Tensor:
    """Where the last open group ties with the first closed one, rounding leaves any choice as good as another."""
    scores = reference.biased(reference.scores_of(wide(logits), scoring_func), correction_bias, vision_bias, image_mask)
    if expert_indices is not None:
        return torch.arange(scores.shape[-1], dtype=scores.dtype).expand_as(scores)  # nothing ties
    if num_groups == 1:
        return scores
    merits = reference.group_merits(scores, num_groups, group_top_k).sort(descending=True).values
    border = merits[..., top_k_groups - 1 : top_k_groups + 1]
    is_tie = torch.isclose(border[..., :1], border[..., 1:], 1e-5, 1e-5).any(-1, keepdim=True)
    experts = reference.open_experts(scores, num_groups, top_k_groups, group_top_k)
    return torch.full_like(scores, -torch.inf).scatter(-1, experts, scores.gather(-1, experts)).masked_fill(is_tie, 0)


def _gate_jvp(
    bind: Callable[..., Any],
    d_hidden_states: Tensor | None,
    d_weight: Tensor | None,
    hidden_states: Tensor,
    weight: Tensor,
    **call: Any,
) -> tuple[Tensor | None, ...]:
    """The gate projects the tangents too. The cheapest routing goes with that, and is dropped."""
    routing = weight.new_zeros(weight.shape[:-1]), None, None, 1, 1.0, "sigmoid", False
    if d_hidden_states is None and d_weight is None:
        return None, None, None, None
    products = [
        (a, b) for a, b in ((d_hidden_states, weight), (hidden_states, d_weight)) if a is not None and b is not None
    ]
    d_logits = functools.reduce(torch.add, (bind(gate_op, a, b, *routing)[0] for a, b in products))
    return d_logits, *reference.mega_gate_route_jvp(d_logits, *map(call.__getitem__, _ROUTING))


def _gate_hvp(
    vjp: Callable[..., Any], t_hidden_states: Tensor, t_weight: Tensor, t_kept: Tensor, d_weights: Tensor, **call: Any
) -> tuple[Tensor | None, ...]:
    _, through_kept = reference.mega_gate_route_hvp(t_kept, d_weights, *map(call.__getitem__, _ROUTING))
    return *vjp(hidden_states=t_hidden_states, weight=t_weight), through_kept


_ROUTING = "indices", "kept", "routed_scaling_factor", "scoring_func", "normalize"
_BIASES = "correction_bias", "vision_bias"
# Backward needs no values of these two, and the caller may change them before it runs.
_ONLY_CHECKED: dict[str, list[str]] = {"expert_indices": [], "correction_bias": []}
_AXES = {"logits correction_bias vision_bias": "e", "weights indices": "k", "image_mask": ""}
_PROJECT = "Project hidden_states weight* -> logits"
_PROJECTION_GRAD = """
    AddLogitsGrad  grad_logits d_logits -> total_grad
    HiddenGrad     total_grad weight* -> d_hidden_states
    WeightGrad     total_grad hidden_states -> d_weight*
"""

# `kept` is an output, not a residual, so that second derivatives flow through it and the logits need not be saved.
_ROUTE: dict[str, Any] = {
    "vjp": reference.mega_gate_route_vjp,
    "jvp": reference.mega_gate_route_jvp,
    "hvp": reference.mega_gate_route_hvp,
    "shapes": _route_shapes,
    "outputs": ("weights", "indices", "kept"),
    "differentiable": ("logits",),
    "rows": ("logits", "image_mask", "expert_indices"),
    "host_inputs": ("expert_indices",),
    "check_values": _check_given_experts,
    "saved_for": _ONLY_CHECKED,
    "opt_in": ("num_groups", "top_k_groups", "expert_indices"),
    "broadcasts": True,
    "axes": _AXES,
    "constants": _BIASES,  # modules keep them as buffers, which no parallel style turns into DTensors
    "masks": (*_BIASES, "biased_scores", "open_scores", "logits", "kept"),
    "selects": {"indices": _open_scores},
    "stages": ROUTE,
    "vjp_stages": ROUTE_GRAD,
}
_GATE: dict[str, Any] = _ROUTE | {
    "vjp": reference.mega_gate_vjp,
    "jvp": _gate_jvp,
    "hvp": _gate_hvp,
    "shapes": _gate_shapes,
    "outputs": ("logits", "weights", "indices", "kept"),
    "differentiable": ("hidden_states", "weight"),
    "saved_for": _ONLY_CHECKED | {"hidden_states": ["weight"], "weight": ["hidden_states"]},
    "rows": ("hidden_states", "image_mask", "expert_indices"),
    "axes": _AXES | {"hidden_states": "h", "weight": "e h"},
    "masks": (*_BIASES, "biased_scores", "open_scores"),
    "flops": _projection_flops,
    "vjp_flops": _projection_vjp_flops,
    "stages": _PROJECT + ROUTE,
    "vjp_stages": ROUTE_GRAD + _PROJECTION_GRAD,
}

route_op = define_op(
    "hmops::mega_gate_route", reference.mega_gate_route, **_ROUTE, former_names=["hmops::mega_gate_route_restricted"]
)
gate_op = define_op("hmops::mega_gate", reference.mega_gate, **_GATE, former_names=["hmops::mega_gate_restricted"])
register_tangent_primitives(route_op, rules=["jvp"])
