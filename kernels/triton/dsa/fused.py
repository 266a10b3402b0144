"""What the launches of the fused kernels share: their limits and their tiles."""

from typing import Any

from torch import Tensor

from hmops.kernels.interface import Spec
from hmops.kernels.triton.chips import cover, fit
from hmops.kernels.triton.dsa.arguments import declines_batch
from hmops.kernels.triton.launch import chip_for, name_of, schedule_of

_WIDEST_ROPE = 64


def declines_heads(kernel: Any, query: Spec, query_rope: Spec | None = None) -> str | None:
    """Why a fused kernel cannot hold such heads."""
    if reason := declines_batch(query):
        return reason
    chip = chip_for(query)
    if name_of(kernel) not in chip.schedules:
        return "has no fused kernel for this chip"
    if query.dtype not in chip.fused_dtypes:
        return f"has no fused kernel for {query.dtype}"
    if query.shape[3] > (widest := schedule_of(kernel, query).width):
        return f"needs heads of at most {widest}, not {query.shape[3]}"
    if query_rope is not None and query_rope.shape[3] > _WIDEST_ROPE:
        return f"needs ropes of at most {_WIDEST_ROPE}, not {query_rope.shape[3]}"
    return None


def head_tiles(kernel: Any, query: Tensor) -> dict[str, int]:
    (heads, width), most = query.shape[2:], schedule_of(kernel, query)
    return {"N": heads, "D": width, "HEADS": fit(heads, most.heads), "SLOTS": most.slots, "WIDTH": cover(width, 16)}


def rope_tiles(query_rope: Tensor | None) -> dict[str, int]:
    width = 0 if query_rope is None else query_rope.shape[3]
    return {"ROPE": width, "ROPE_WIDTH": cover(width, 16)}
