"""The gate: a matmul, and one launch for Route or for RouteGrad."""

from typing import Any

import torch
from torch import Tensor

from hmops.kernels.interface import Kernel, Spec
from hmops.kernels.triton.chips import Chip, cover, tile_count
from hmops.kernels.triton.device import gate as device
from hmops.kernels.triton.grouped_matmul import matmul
from hmops.kernels.triton.launch import chip_for, launch
from hmops.kernels.triton.operands import dense, rows_of

_BYTES_PER_LOGIT = 64


def _most_experts(chip: Chip) -> int:
    return chip.vector_elements(_BYTES_PER_LOGIT)


def _launch(
    kernel: Any,
    logits: Tensor,
    *args: Any,
    top_k: int,
    routed_scaling_factor: float,
    scoring_func: str,
    normalize: bool,
    **_: Any,
) -> None:
    chip, (tokens, experts) = chip_for(logits), logits.shape
    rows = max(1, _most_experts(chip) // max(cover(experts), 4 * cover(top_k)))
    launch(
        kernel, (min(chip.vector_programs, tile_count(tokens, rows)),), *args, tokens, experts, top_k,
        routed_scaling_factor, scoring_func, normalize, ROWS=rows, EXPERTS=cover(experts), SLOTS=cover(top_k),
    )  # fmt: skip


def mega_gate_route(
    logits: Tensor,
    correction_bias: Tensor,
    vision_bias: Tensor | None,
    image_mask: Tensor | None,
    out: Any,
    **options: Any,
) -> None:
    vision: tuple[Tensor | None, ...] = None, None
    if vision_bias is not None and image_mask is not None:
        vision = dense(vision_bias), image_mask.contiguous().view(torch.int8)
    outputs = out.weights, out.indices, out.kept
    _launch(device.route, logits, *outputs, *rows_of(logits), dense(correction_bias), *vision, **options)


def mega_gate(hidden_states: Tensor, weight: Tensor, out: Any, **call: Any) -> None:
    matmul(out.logits, hidden_states, weight.mT)
    mega_gate_route(out.logits, out=out, **call)


def _route_backward(
    d_z: Tensor,
    d_logits: Tensor | None,
    d_weights: Tensor,
    d_kept: Tensor | None,
    indices: Tensor,
    kept: Tensor,
    **options: Any,
) -> None:
    cotangents = *rows_of(d_weights), dense(d_kept), *rows_of(d_logits)
    _launch(device.route_backward, d_z, d_z, *cotangents, dense(indices), dense(kept), **options)


def mega_gate_route_backward(d_kept: Tensor | None, out: Any, **call: Any) -> None:
    if out.d_logits is not None:
        _route_backward(out.d_logits, None, d_kept=d_kept, **call)


def mega_gate_backward(
    d_logits: Tensor | None, d_kept: Tensor | None, hidden_states: Tensor, weight: Tensor, out: Any, **call: Any
) -> None:
    """d_z has K entries a row, but goes through the matrix unit dense: a gather would be scalar work on Ascend."""
    d_z = hidden_states.new_empty((len(hidden_states), len(weight)), dtype=torch.float32)
    _route_backward(d_z, d_logits, d_kept=d_kept, **call)
    if out.d_hidden_states is not None:
        matmul(out.d_hidden_states, d_z, weight)
    if out.d_weight is not None:
        matmul(out.d_weight, d_z.mT, hidden_states)


def _too_large(operand: Spec, experts: int, top_k: int) -> str | None:
    """A row of logits must fit in one tile."""
    most = _most_experts(chip_for(operand))
    if experts > most:
        return f"needs at most {most} experts, not {experts}"
    return f"needs top_k of at most {most // 4}, not {top_k}" if top_k > most // 4 else None


def _declines(correction_bias: Spec, top_k: int, **_: Any) -> str | None:
    return _too_large(correction_bias, correction_bias.shape[0], top_k)


def _gate_backward_declines(weight: Spec, top_k: int, **_: Any) -> str | None:
    return _too_large(weight, weight.shape[0], top_k)


def _route_backward_declines(kept: Spec, top_k: int, wanted: Any, **_: Any) -> str | None:
    return wanted.d_logits and _too_large(kept, wanted.d_logits.shape[-1], top_k)


KERNELS = {
    "mega_gate": Kernel(mega_gate, _declines),
    "mega_gate_route": Kernel(mega_gate_route, _declines),
    "mega_gate_backward": Kernel(mega_gate_backward, _gate_backward_declines),
    "mega_gate_route_backward": Kernel(mega_gate_route_backward, _route_backward_declines),
}
