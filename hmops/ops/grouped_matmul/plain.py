"""The benchmarks' baselines: plain PyTorch as a user would write it, with no attempt at the hard cases."""

import torch
from torch import Tensor

from hmops.reference.precision import wide


def grouped_matmul(x: Tensor, weight: Tensor, sizes: list[int], widen: bool = True) -> Tensor:
    """One matmul a group. Widening pays on a CPU with no bfloat16 instructions."""
    cast = wide if widen else lambda tensor: tensor
    parts = zip(cast(x).split(sizes), weight.unbind(), strict=True)
    return torch.cat([part @ cast(matrix) for part, matrix in parts]).to(x.dtype)
