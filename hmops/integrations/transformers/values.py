"""Asking about a tensor's values and objecting to them, without breaking a graph or making an NPU's host wait."""

import torch
from torch import Tensor
from transformers.utils import is_tracing

from hmops.core.dispatch.choice import warn_once
from hmops.kernels.transfer import upload


def can_read(tensor: Tensor) -> bool:
    return not (is_tracing(tensor) or tensor.device.type in ("meta", "npu"))


def largest(values: Tensor, bound: int) -> int:
    """The largest of the values, over all samples under vmap, or `bound` if they cannot be read."""
    return int(torch.func.debug_unwrap(values).max()) if can_read(values) else bound


def may_hold(condition: Tensor) -> bool:
    """False only if it is known to hold nowhere."""
    return largest(condition, bound=1) > 0


def surely_holds(condition: Tensor) -> bool:
    """True only if it is known to hold somewhere."""
    return largest(condition, bound=0) > 0


def refuse(fault: Tensor, message: str) -> Tensor | None:
    """Raise if `fault` holds anywhere.

    On an NPU that would take a sync, so whether it holds is returned, and the caller turns its result into NaN.
    """
    if fault.device.type == "npu":
        return fault.any()
    if not can_read(fault):
        torch._assert_async(~fault.any(), message)
    elif surely_holds(fault):
        raise ValueError(message)
    return None


@torch.compiler.assume_constant_result
def warn(message: str) -> None:
    """Once. Compiled code warns as it is traced."""
    warn_once(message)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Host tensors go through pinned memory, which lets the host run on."""
    is_upload = tensor.is_cpu and device.type != "meta" and not is_tracing(tensor)
    return upload(tensor, device) if is_upload else tensor.to(device)
