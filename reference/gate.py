"""The mixture-of-experts gate. z is logits, s scores, u the selected scores and d their sum."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.reference.precision import wide
from hmops.reference.stages import stage
from hmops.reference.sums import long_matmul

EPSILON = 1e-20
# Below this softplus(z) is exp(z) even in float64, and exp(z / 2) is still there when exp(z) has underflowed.
_TAIL = -40.0


def scores_of(z: Tensor, scoring_func: str) -> Tensor:
    if scoring_func == "softmax":
        return stage("Softmax", z.softmax(-1))
    if scoring_func == "sigmoid":
        return stage("Sigmoid", z.sigmoid())
    in_tail = z < _TAIL
    softplus = stage("Softplus", F.softplus(z, threshold=-_TAIL)).masked_fill(in_tail, 1)
    return stage("Sqrt", torch.where(in_tail, (z.masked_fill(~in_tail, 0) / 2).exp(), softplus.sqrt()))


def scores_vjp(d_s: Tensor, z: Tensor, s: Tensor, scoring_func: str) -> Tensor:
    if scoring_func == "softmax":
        return s * (d_s - (d_s * s).sum(-1, keepdim=True))
    if scoring_func == "sigmoid":
        return d_s * (s * (-z).sigmoid())
    in_tail = z < _TAIL
    return d_s * torch.where(in_tail, s / 2, z.sigmoid() / (2 * s.masked_fill(in_tail, 1)))


def biased(s: Tensor, text_bias: Tensor, vision_bias: Tensor | None, image_mask: Tensor | None) -> Tensor:
    bias = text_bias.to(s.dtype).unsqueeze(-2)
    if vision_bias is not None and image_mask is not None:
        bias = torch.where(image_mask.unsqueeze(-1), vision_bias.to(s.dtype).unsqueeze(-2), bias)
    return stage("AddBias", s + bias)


def select(merits: Tensor, top_k: int) -> Tensor:
    # Unlike topk, a stable sort gives ties to the lower expert. NaN ranks highest, and so reaches the weights.
    return stage("TopK", merits.argsort(dim=-1, descending=True, stable=True)[..., :top_k])


def group_merits(merits: Tensor, num_groups: int, group_top_k: int) -> Tensor:
    return merits.unflatten(-1, (num_groups, merits.shape[-1] // num_groups)).topk(group_top_k).values.sum(-1)


def open_experts(merits: Tensor, num_groups: int, top_k_groups: int, group_top_k: int) -> Tensor:
    """Those of the best groups, in rising order. Closing a group by -inf would tie it with an open expert's -inf."""
    width = merits.shape[-1] // num_groups
    best = group_merits(merits, num_groups, group_top_k).argsort(dim=-1, descending=True, stable=True)
    starts = width * best[..., :top_k_groups].sort().values
    return (starts.unsqueeze(-1) + torch.arange(width, device=merits.device)).flatten(-2)


def mega_gate_route(
    logits: Tensor,
    correction_bias: Tensor,
    vision_bias: Tensor | None,
    image_mask: Tensor | None,
    top_k: int,
    routed_scaling_factor: float,
    scoring_func: str,
    normalize: bool,
    num_groups: int = 1,
    top_k_groups: int = 1,
    group_top_k: int = 1,
    expert_indices: Tensor | None = None,
    *,
    indices: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Weights, indices, and the logits that backward needs: the selected ones, or for softmax the whole row."""
    z = wide(logits)
    s = scores_of(z, scoring_func)
    options = routed_scaling_factor, scoring_func, normalize
    if expert_indices is not None:
        given = expert_indices.to(z.device, torch.int64)
        indices = given.clamp(0, z.shape[-1] - 1)  # on an accelerator they are unchecked
        return _weigh(z, s.gather(-1, indices).masked_fill(indices != given, torch.nan), indices, *options)
    if indices is None and num_groups == 1:
        indices = select(biased(s, correction_bias, vision_bias, image_mask), top_k)
    elif indices is None:
        merits = biased(s, correction_bias, vision_bias, image_mask)
        experts = open_experts(merits, num_groups, top_k_groups, group_top_k)
        indices = experts.gather(-1, select(stage("OpenGroups", merits.gather(-1, experts)), top_k))
    return _weigh(z, s.gather(-1, indices), indices, *options)


def _weigh(
    z: Tensor, u: Tensor, indices: Tensor, routed_scaling_factor: float, scoring_func: str, normalize: bool
) -> tuple[Tensor, Tensor, Tensor]:
    u = stage("Gather", u)
    if normalize:
        d = stage("AddEpsilon", stage("ReduceSum", u.sum(-1, keepdim=True)) + EPSILON)
        u = stage("Div", u / d)
    kept = z if scoring_func == "softmax" else z.gather(-1, indices)
    return stage("MulScale", u * routed_scaling_factor), stage("CastIndex", indices.long()), kept


def _normalization_vjp(a: Tensor, u: Tensor) -> Tensor:
    """(a − Σ a·(u/d)) / d, for d·d would underflow. Upstream's stages divide each term by d, and are shown so."""

    def over_d(term: Tensor) -> Tensor:
        return term / d

    d = stage("BroadcastDenominator", u.sum(-1, keepdim=True) + EPSILON, lambda d: d.expand_as(u))
    minus_a = stage("Neg", -a)
    ratio = stage("DivSelectedRatio", stage("DivSelected", u / d), over_d)
    cross = stage("MulCross", minus_a * ratio, over_d)
    direct = stage("DivDirect", a, over_d)
    row_sum = stage("ReduceSum", cross.sum(-1, keepdim=True), over_d)
    total = direct + stage("BroadcastRowSum", row_sum.expand_as(cross), over_d)
    # total / d, in a form whose own derivative does not pass through 1 / d² and overflow.
    return stage("AddSelectedGrad", total / (d / d.detach()) / d.detach())


def logits_vjp(
    d_weights: Tensor,
    d_kept: Tensor | None,
    indices: Tensor,
    kept: Tensor,
    routed_scaling_factor: float,
    scoring_func: str,
    normalize: bool,
    experts: int,
) -> Tensor:
    def scatter(slots: Tensor) -> Tensor:
        return stage("ZerosLike", slots.new_zeros(*slots.shape[:-1], experts)).scatter_add(-1, indices, slots)

    whole_row = scoring_func == "softmax"
    s = scores_of(kept, scoring_func)
    u = s.gather(-1, indices) if whole_row else s
    d_u = stage("MulsScaleGrad", routed_scaling_factor * d_weights)
    if normalize:
        d_u = _normalization_vjp(d_u, u)
    d_z = scores_vjp(scatter(d_u) if whole_row else d_u, kept, s, scoring_func)
    if d_kept is not None:
        d_z = d_z + d_kept
    return stage("RouteGradPost", d_z if whole_row else scatter(d_z))


def mega_gate_route_vjp(
    d_weights: Tensor,
    d_kept: Tensor | None,
    indices: Tensor,
    kept: Tensor,
    routed_scaling_factor: float,
    scoring_func: str,
    normalize: bool,
    wanted: Any,
) -> Tensor:
    experts = wanted.d_logits.shape[-1]
    return logits_vjp(d_weights, d_kept, indices, kept, routed_scaling_factor, scoring_func, normalize, experts)


def _scores_with_tangents(
    t_kept: Tensor, kept: Tensor, indices: Tensor, scoring_func: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """s and u, each with its tangent. Every scoring function has a symmetric Jacobian."""
    s = scores_of(kept, scoring_func)
    t_s = scores_vjp(t_kept, kept, s, scoring_func)
    u, t_u = (row.gather(-1, indices) if scoring_func == "softmax" else row for row in (s, t_s))
    return s, t_s, u, t_u


def _normalized(u: Tensor, t_u: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """u / d and its tangent, d, and d's tangent over d."""
    d = u.sum(-1, keepdim=True) + EPSILON
    share, growth = u / d, t_u.sum(-1, keepdim=True) / d
    return share, t_u / d - share * growth, d, growth


def mega_gate_route_jvp(
    d_logits: Tensor, indices: Tensor, kept: Tensor, routed_scaling_factor: float, scoring_func: str, normalize: bool
) -> tuple[Tensor, None, Tensor]:
    t_kept = wide(d_logits if scoring_func == "softmax" else d_logits.gather(-1, indices))
    _, _, u, t_u = _scores_with_tangents(t_kept, kept, indices, scoring_func)
    return routed_scaling_factor * (_normalized(u, t_u)[1] if normalize else t_u), None, t_kept


def mega_gate_route_hvp(
    t_kept: Tensor,
    d_weights: Tensor,
    indices: Tensor,
    kept: Tensor,
    routed_scaling_factor: float,
    scoring_func: str,
    normalize: bool,
) -> tuple[None, Tensor]:
    """All of the curvature lies in `kept`, which is linear in the logits."""
    s, t_s, u, t_u = _scores_with_tangents(t_kept, kept, indices, scoring_func)
    d_u = routed_scaling_factor * d_weights
    t_d_u = torch.zeros_like(d_u)
    if normalize:
        share, t_share, d, growth = _normalized(u, t_u)
        d_u, t_mean = (d_u - (d_u * share).sum(-1, keepdim=True)) / d, (d_u * t_share).sum(-1, keepdim=True)
        t_d_u = -t_mean / d - d_u * growth
    if scoring_func == "softmax":
        d_s, t_d_s = (torch.zeros_like(s).scatter_add(-1, indices, slots) for slots in (d_u, t_d_u))
        turned = t_s * (d_s - (d_s * s).sum(-1, keepdim=True)) - s * (d_s * t_s).sum(-1, keepdim=True)
        return None, scores_vjp(t_d_s, kept, s, scoring_func) + turned
    return None, scores_vjp(t_d_u + d_u * t_kept * _log_slope_derivative(kept, s, scoring_func), kept, s, scoring_func)


def _log_slope_derivative(z: Tensor, s: Tensor, scoring_func: str) -> Tensor:
    """An elementwise score's second derivative over its first."""
    if scoring_func == "sigmoid":
        return (-z).sigmoid() - s
    in_tail = z < _TAIL
    return ((-z).sigmoid() - z.sigmoid() / (2 * s.masked_fill(in_tail, 1).square())).masked_fill(in_tail, 0.5)


def _project(hidden_states: Tensor, weight: Tensor) -> Tensor:
    hidden = wide(hidden_states)
    return stage("Project", hidden @ weight.to(hidden.dtype).mT)


def mega_gate(
    hidden_states: Tensor,
    weight: Tensor,
    correction_bias: Tensor,
    vision_bias: Tensor | None,
    image_mask: Tensor | None,
    top_k: int,
    routed_scaling_factor: float,
    scoring_func: str,
    normalize: bool,
    num_groups: int = 1,
    top_k_groups: int = 1,
    group_top_k: int = 1,
    expert_indices: Tensor | None = None,
    *,
    indices: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    z = _project(hidden_states, weight)
    options = top_k, routed_scaling_factor, scoring_func, normalize, num_groups, top_k_groups, group_top_k
    biases = correction_bias, vision_bias, image_mask
    args = z, *biases, *options, expert_indices
    return z, *mega_gate_route(*args, indices=indices)


def mega_gate_vjp(
    d_logits: Tensor | None,
    d_weights: Tensor,
    d_kept: Tensor | None,
    indices: Tensor,
    kept: Tensor,
    hidden_states: Tensor,
    weight: Tensor,
    routed_scaling_factor: float,
    scoring_func: str,
    normalize: bool,
) -> tuple[Tensor, Tensor]:
    d_z = logits_vjp(d_weights, d_kept, indices, kept, routed_scaling_factor, scoring_func, normalize, weight.shape[-2])
    d_z = stage("AddLogitsGrad", d_z if d_logits is None else d_z + d_logits)
    d_hidden = stage("HiddenGrad", d_z @ weight.to(d_z.dtype))
    return d_hidden, stage("WeightGrad", long_matmul(d_z.mT, wide(hidden_states)))
