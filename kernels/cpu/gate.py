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
    out: Any,
) -> None:
    options = routed_scaling_factor, scoring_func, normalize
    native.mega_gate_route(logits, correction_bias, vision_bias, image_mask, *options, *out)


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


def gate(
    hidden_states: Tensor,
    weight: Tensor,
    correction_bias: Tensor,
    vision_bias: Tensor | None,
    image_mask: Tensor | None,
    routed_scaling_factor: float,
    scoring_func: str,
    normalize: bool,
    out: Any,
) -> None:
    native.mega_gate_logits(hidden_states, weight, out.logits)
    route(out.logits, correction_bias, vision_bias, image_mask, routed_scaling_factor, scoring_func, normalize, out[1:])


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
}
