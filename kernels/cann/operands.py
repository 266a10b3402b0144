"""Tensors as the vendor's kernels want them."""

import torch
from torch import Tensor


def dense(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return tensor.to(dtype or tensor.dtype).contiguous()


def float32(tensor: Tensor) -> Tensor:
    return dense(tensor, torch.float32)


def packed(tensor: Tensor) -> Tensor:
    """[B, S, ...] in the layout TND, with its batch rows end to end."""
    return dense(tensor).flatten(0, 1)


def per_row(mask: Tensor, tensor: Tensor) -> Tensor:
    """A mask of `tensor`'s rows, shaped to broadcast against it."""
    return mask.view(-1, *[1] * (tensor.ndim - 1))
