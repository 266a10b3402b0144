"""The mixture-of-experts gate: src/gate/."""

from typing import Any

from torch import Tensor

from hmops.kernels.cpu.extension import native
from hmops.kernels.interface import Kernel


def route(
    logits: Tensor,
    correction_bias: Tensor,
    vision_bias: Tensor | None,
    image_mask: Tensor | None,
    routed_scaling_factor: float,
    scoring_func: str,
    normalize: bool,
    num_groups: int,
    top_k_groups: int,
    group_top_k: int,
    expert_indices: Tensor | None,
    out: Any,
) -> None:
    options = routed_scaling_factor, scoring_func, normalize
    if expert_indices is None:
        groups = num_groups, top_k_groups, group_top_k
        native.mega_gate_route(logits, correction_bias, vision_bias, image_mask, *options, *groups, *out)
    else:
        native.mega_gate_route_given(logits, expert_indices.cpu(), *options, *out)


def route_backward(
    d_weights: Tensor,
    d_kept: Tensor | None,
    indices: Tensor,
    kept: Tensor,
    routed_scaling_factor: float,
    scoring_func: str,
    normalize: bool,
    out: Any,
) -> None:
    options = routed_scaling_factor, scoring_func, normalize
    native.mega_gate_route_backward(d_weights, d_kept, indices, kept, *options, *out)


def route_jvp(
    d_logits: Tensor,
    indices: Tensor,
    kept: Tensor,
    routed_scaling_factor: float,
    scoring_func: str,
    normalize: bool,
    out: Any,
) -> None:
    options = routed_scaling_factor, scoring_func, normalize
    native.mega_gate_route_jvp(d_logits, indices, kept, *options, out.d_weights, out.d_kept)


def _reads_whole_rows(scoring_func: str) -> str | None:
    return "leaves a softmax to the rule" if scoring_func == "softmax" else None


def gate(hidden_states: Tensor, weight: Tensor, top_k: int, out: Any, **routing: Any) -> None:
    native.mega_gate_logits(hidden_states, weight, out.logits)
    route(out.logits, out=out[1:], **routing)


def gate_backward(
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
    out: Any,
) -> None:
    options = routed_scaling_factor, scoring_func, normalize
    native.mega_gate_backward(d_logits, d_weights, d_kept, indices, kept, hidden_states, weight, *options, *out)


KERNELS = {
    "mega_gate_route": Kernel(route),
    "mega_gate_route_backward": Kernel(route_backward),
    "mega_gate": Kernel(gate, takes_samples=True),
    "mega_gate_backward": Kernel(gate_backward, takes_samples=True),
    "mega_gate_route_jvp": Kernel(route_jvp, _reads_whole_rows),
}
