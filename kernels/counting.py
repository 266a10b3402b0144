"""Counting on an accelerator. Ascend's AI Core cannot search, and sums no int64."""

import torch
from torch import Tensor


def count_at_most(values: Tensor, stop: int) -> Tensor:
    """For each i below `stop`, how many of a row's `values`, which lie in [0, stop], are at most i.

    Of running ends, that is the document of each token, and one more after the last end.
    """
    ones = torch.ones_like(values, dtype=torch.int32)
    counts = ones.new_zeros(*values.shape[:-1], stop + 1).scatter_add_(-1, values.long(), ones)
    return counts[..., :-1].cumsum(-1, dtype=torch.int32).long()
