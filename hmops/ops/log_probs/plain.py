"""The benchmarks' baseline: plain PyTorch as a user would write it, with no attempt at the hard cases."""

import torch.nn.functional as F
from torch import Tensor


def linear_log_probs(hidden_states: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return -F.cross_entropy(F.linear(hidden_states, weight).float(), targets, reduction="none")
