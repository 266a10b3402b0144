"""The mixture-of-experts gate."""

import torch
from torch import Tensor

from hmops.core.checks import check_shape, check_tensor
from hmops.core.torch_glue.numpy_options import python_number
from hmops.ops.gate.primitives import gate_op, route_op
from hmops.ops.gate_plan import MegaGatePlan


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
    normalize: bool = True,
    num_groups: int = 1,
    top_k_groups: int = 1,
    group_top_k: int = 2,
    expert_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Project tokens onto experts and route each to its `top_k` best.

    `hidden_states` [..., H] is flattened to T rows; `weight` is [E, H]. The rest is as in `mega_gate_route`.
    Returns logits [T, E] and routing weights [T, K], both wide, and expert indices [T, K].
    """
    hidden, mask = _as_rows("mega_gate", "hidden_states", hidden_states, image_mask)
    if plan is not None:
        _check_plan(plan, hidden.device)
    scoring = top_k, routed_scaling_factor, scoring_func, _normalises(normalize, normalize_top1, top_k)
    groups = num_groups, top_k_groups, _merit_count(num_groups, group_top_k)
    return gate_op(hidden, weight, correction_bias, vision_bias, mask, *scoring, *groups, expert_indices)[:3]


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
    normalize: bool = True,
    num_groups: int = 1,
    top_k_groups: int = 1,
    group_top_k: int = 2,
    expert_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Route each row of `logits` [T, E] to the `top_k` experts with the largest score + bias.

    The bias [E] is `vision_bias` where `image_mask` [T] is set, else `correction_bias`; it only selects, and gets no
    gradient. The chosen scores are scaled to sum to `routed_scaling_factor`, but for K = 1 are only multiplied by it,
    unless `normalize_top1`; `normalize=False` does that at every K. Slots fall by biased score, and ties go to the
    lower expert.

    With `num_groups`, the experts form that many equal runs, and only the `top_k_groups` best may be chosen from. A
    run's merit is the sum of its `group_top_k` largest biased scores. `expert_indices` [T, K] replace the choice.
    Returns routing weights [T, K], wide, and expert indices [T, K].
    """
    logits, mask = _as_rows("mega_gate_route", "logits", logits, image_mask)
    scoring = top_k, routed_scaling_factor, scoring_func, _normalises(normalize, normalize_top1, top_k)
    groups = num_groups, top_k_groups, _merit_count(num_groups, group_top_k)
    return route_op(logits, correction_bias, vision_bias, mask, *scoring, *groups, expert_indices)[:2]


def _normalises(normalize: bool, normalize_top1: bool, top_k: int) -> bool:
    if isinstance(normalize, str):  # "false" would be true, so it is left for the primitive to refuse
        return normalize
    normalize, normalize_top1, top_k = python_number((normalize, normalize_top1, top_k))
    return normalize and (normalize_top1 or top_k != 1)


def _merit_count(num_groups: int, group_top_k: int) -> int:
    """A single group needs no merit, and may have one expert."""
    return 1 if python_number(num_groups) == 1 else group_top_k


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
