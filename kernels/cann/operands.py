"""Tensors as the vendor's kernels want them."""

import torch
from torch import Tensor


def dense(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return tensor.to(dtype or tensor.dtype).contiguous()


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Only a copy from pinned memory lets the host run on."""
    if tensor.device == device:
        return tensor
    return (tensor.pin_memory() if tensor.is_cpu else tensor).to(device, non_blocking=True)
