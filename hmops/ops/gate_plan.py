"""The gate's plan: its device, its workers and its stages."""

import functools
from dataclasses import dataclass
from typing import ClassVar

import torch

from hmops.core.checks import check_count
from hmops.core.workers import default_workers, shard_size
from hmops.ops.pipeline import Pipeline, parse_pipeline

ROUTE = """
    Softplus    logits -> softplus
    Sqrt        softplus -> route_scores
    Sigmoid?    logits -> route_scores
    Softmax?    logits -> route_scores
    AddBias     route_scores text_bias* vision_bias* image_mask -> biased_scores
    OpenGroups? biased_scores -> open_scores
    TopK        biased_scores -> top_indices
    Gather      route_scores top_indices -> selected_scores
    ReduceSum   selected_scores -> selected_sum
    AddEpsilon  selected_sum -> normalization_denominator
    Div         selected_scores normalization_denominator -> normalized_scores
    MulScale    normalized_scores -> routing_weights=weights
    CastIndex   top_indices -> expert_indices=indices
"""
_NORMALIZATION_GRAD = """
    MulsScaleGrad         grad_routing_weights -> scaled_grad
    BroadcastDenominator  normalization_denominator -> denominators
    Neg                   scaled_grad -> negated_grad
    DivSelected           selected_scores denominators -> ratio
    DivSelectedRatio      ratio denominators -> ratio_slope
    MulCross              negated_grad ratio_slope -> cross_term
    DivDirect             scaled_grad denominators -> direct_term
    ReduceSum             cross_term -> row_sum
    BroadcastRowSum       row_sum -> row_sums
    AddSelectedGrad       direct_term row_sums -> selected_grad
"""
_TOP1_GRAD = "MulsScaleGrad grad_routing_weights -> selected_grad"
_SAVED = "logits route_scores expert_indices selected_scores normalization_denominator"
_SCATTER_GRAD = f"""
    ZerosLike      route_scores -> zero_grad
    RouteGradPost  {_SAVED} selected_grad zero_grad -> grad_logits=d_logits
"""
ROUTE_GRAD = _NORMALIZATION_GRAD + _SCATTER_GRAD


@dataclass(frozen=True)
class MegaGatePlan:
    """Immutable and independent of shapes. Results do not depend on it. Get one from `build_mega_gate_plan`."""

    device: torch.device
    num_workers: int

    route: ClassVar[Pipeline] = parse_pipeline("Route", ROUTE)
    route_grad: ClassVar[Pipeline] = parse_pipeline("RouteGrad", ROUTE_GRAD)
    route_grad_top1: ClassVar[Pipeline] = parse_pipeline("RouteGrad, K = 1", _TOP1_GRAD + _SCATTER_GRAD)

    def row_shards(self, tokens: int) -> tuple[range, ...]:
        """The rows of worker 0, 1, and so on. Workers that are left without a row are not listed."""
        check_count("row_shards: tokens", tokens, 0)
        size = shard_size(tokens, self.num_workers)
        return tuple(range(start, min(start + size, tokens)) for start in range(0, tokens, size))

    def __str__(self) -> str:
        title = f"MegaGatePlan on {self.device}, num_workers = {self.num_workers}"
        return "\n\n".join(map(str, (title, self.route, self.route_grad, self.route_grad_top1)))


def build_mega_gate_plan(device: torch.device | str, *, num_workers: int | None = None) -> MegaGatePlan:
    """The cached plan for `device`.

    By default it has a worker for each vector core of an NPU, each multiprocessor of a GPU, or each of torch's
    CPU threads.
    """
    if not isinstance(device, (torch.device, str)):
        raise TypeError(f"build_mega_gate_plan: device is a {type(device).__name__}, expected torch.device or str")
    try:
        device = torch.device(device)
    except RuntimeError:
        raise ValueError(
            f"build_mega_gate_plan: device is {device!r}, expected one that torch knows ('npu' needs torch_npu)"
        ) from None
    if num_workers is None:
        num_workers = default_workers(device)
    check_count("build_mega_gate_plan: num_workers", num_workers, 1)
    return _cached_plan(device, int(num_workers))


_cached_plan = functools.cache(MegaGatePlan)
