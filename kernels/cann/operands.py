"""Tensors as the vendor's kernels want them."""

import torch
from torch import Tensor


def dense(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return tensor.to(dtype or tensor.dtype).contiguous()
