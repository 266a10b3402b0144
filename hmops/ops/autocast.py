"""Following autocast, as matmul does. An op's primitive never does that by itself."""

import torch
from torch import Tensor


def as_autocast(operand: Tensor) -> Tensor:
    device = operand.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return operand
    is_cast = operand.is_floating_point() and operand.dtype != torch.float64
    return operand.to(torch.get_autocast_dtype(device)) if is_cast else operand
