"""The gate: a matmul, and one launch for Route or for RouteGrad."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hmops.kernels.interface import Spec
from hmops.kernels.triton.chips import Chip, cover, tile_count
from hmops.kernels.triton.device import gate as device
from hmops.kernels.triton.launch import chip_for, launch
from hmops.kernels.triton.operands import dense, list_on, over_samples, rows_of, samples_of
from hmops.kernels.triton.products import by_rows, over_tokens, terms_of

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
    tiles: Mapping[str, int | None] = {},
    **_: Any,
) -> None:
    chip, (samples, tokens, experts) = chip_for(logits), logits.shape
    groups = tiles.get("GROUPS")
    rows = max(
        1, _most_experts(chip) // max(cover(experts) * (2 if groups else 1), 4 * cover(top_k), 4 * (groups or 0))
    )
    launch(
        kernel, (min(chip.vector_programs, samples * tile_count(tokens, rows)),), *args, tokens, experts, top_k,
        routed_scaling_factor, scoring_func, normalize, ROWS=rows, EXPERTS=cover(experts), SLOTS=cover(top_k), **tiles,
    )  # fmt: skip


def mega_gate_route(
    logits: Tensor,
    correction_bias: Tensor,
    vision_bias: Tensor | None,
    image_mask: Tensor | None,
    out: Any,
    num_groups: int = 1,
    top_k_groups: int = 1,
    group_top_k: int = 1,
    expert_indices: Tensor | None = None,
    **options: Any,
) -> None:
    vision: tuple[Tensor | None, ...] = None, None
    if vision_bias is not None and image_mask is not None:
        vision = dense(vision_bias), image_mask.contiguous().view(torch.int8)
    given = list_on(logits.device, expert_indices)
    choice = None if given is None else given.float(), num_groups, top_k_groups, group_top_k
    tiles = {"GROUPS": cover(num_groups) if top_k_groups < num_groups and given is None else None}
    _launch(
        device.route, logits, out.weights, out.indices, out.kept, *samples_of(logits), dense(correction_bias), *vision,
        *choice, len(logits), tiles=tiles, **options,
    )  # fmt: skip


def mega_gate(hidden_states: Tensor, weight: Tensor, out: Any, **call: Any) -> None:
    by_rows(out.logits, hidden_states.unsqueeze(1), terms_of(weight, hidden_states).mT)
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
    """No parameter takes part, so all the samples' tokens are one list of rows."""
    d_logits = None if d_logits is None else d_logits.flatten(0, 1)
    cotangents = *rows_of(d_weights.flatten(0, 1)), dense(d_kept), *rows_of(d_logits)
    _launch(
        device.route_backward, d_z.view(1, -1, d_z.shape[2]), d_z, *cotangents, dense(indices), dense(kept), **options
    )


def mega_gate_route_backward(d_kept: Tensor | None, out: Any, **call: Any) -> None:
    if out.d_logits is not None:
        _route_backward(out.d_logits, None, d_kept=d_kept, **call)


def mega_gate_backward(
    d_logits: Tensor | None, d_kept: Tensor | None, hidden_states: Tensor, weight: Tensor, out: Any, **call: Any
) -> None:
    """d_z has K entries a row, but goes through the matrix unit dense: d_weight then needs no atomics."""
    d_z = hidden_states.new_empty((*hidden_states.shape[:2], weight.shape[1]), dtype=torch.float32)
    _route_backward(d_z, d_logits, d_kept=d_kept, **call)
    d_z = terms_of(d_z, hidden_states)
    if out.d_hidden_states is not None:
        by_rows(out.d_hidden_states, d_z, terms_of(weight, hidden_states))
    if out.d_weight is not None:
        over_tokens(out.d_weight, d_z.mT, hidden_states.unsqueeze(1))


def _too_large(operand: Spec, experts: int, top_k: int) -> str | None:
    """A row of logits must fit in one tile."""
    most = _most_experts(chip_for(operand))
    if experts > most:
        return f"needs at most {most} experts, not {experts}"
    return f"needs top_k of at most {most // 4}, not {top_k}" if top_k > most // 4 else None


def _declines(correction_bias: Spec, top_k: int, num_groups: int = 1, **_: Any) -> str | None:
    (experts,), most = correction_bias.shape, _most_experts(chip_for(correction_bias))
    # Huawei's compiler overflows on groups in a tile of one row.
    if num_groups > 1 and (experts > most // 4 or top_k > most // 8 or num_groups > most // 16):
        return f"needs at most {most // 4} experts in {most // 16} groups, and a top_k of at most {most // 8}"
    return _too_large(correction_bias, experts, top_k)


def _gate_backward_declines(weight: Spec, top_k: int, **_: Any) -> str | None:
    return _too_large(weight, weight.shape[0], top_k)


def _route_backward_declines(kept: Spec, top_k: int, wanted: Any, **_: Any) -> str | None:
    return wanted.d_logits and _too_large(kept, wanted.d_logits.shape[-1], top_k)


KERNELS = {
    "mega_gate": over_samples(mega_gate, "hidden_states", 2, _declines),
    "mega_gate_route": over_samples(mega_gate_route, "logits", 2, _declines),
    "mega_gate_backward": over_samples(mega_gate_backward, "kept", 2, _gate_backward_declines),
    "mega_gate_route_backward": over_samples(mega_gate_route_backward, "kept", 2, _route_backward_declines),
}
