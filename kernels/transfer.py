"""Moving a list from the host to an accelerator."""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Only a copy from pinned memory lets the host run on."""
    if tensor.device == device:
        return tensor
    pins = tensor.is_cpu and device.type != "meta" and not torch.compiler.is_compiling()
    return (tensor.pin_memory() if pins else tensor).to(device, non_blocking=device.type != "cpu")
