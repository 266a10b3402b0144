"""The forms that a kernel's operands must have."""

import torch
from torch import Tensor

from hmops.kernels.transfer import upload


def rows_of(tensor: Tensor | None) -> tuple[Tensor | None, int]:
    """A tensor and its row stride, copied only if a row is not contiguous: Ascend moves nothing else at speed."""
    if tensor is None:
        return None, 0
    if not tensor[0].is_contiguous():
        tensor = tensor.contiguous()
    return tensor, tensor.stride(0)


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def dense_wide(tensor: Tensor) -> Tensor:
    """For small operands, so that their dtypes do not multiply the kernels to compile."""
    return tensor.float().contiguous()


def list_on(device: torch.device, entries: Tensor | None) -> Tensor | None:
    """A group list or lengths on `device`."""
    return None if entries is None else upload(entries.contiguous(), device)
