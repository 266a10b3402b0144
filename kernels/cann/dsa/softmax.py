"""Mending the results of the vendor's attention: its sinks, its queries with no key, and its huge values."""

import torch
from torch import Tensor

LARGEST_SUM = 1e10


def with_nan_for_huge(keys: Tensor, slots: int) -> Tensor:
    """npu_sparse_flash_attention turns a weighted sum past LARGEST_SUM into zero, silently. Its weights are below 2."""
    return keys.where(keys.abs() <= min(LARGEST_SUM / (2 * slots), torch.finfo(keys.dtype).max), torch.nan)


def join_sinks(output: Tensor, maximum: Tensor, total: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A sink is one more logit, whose value is zero. `output` [B, T, N, D] is scaled in place; `sinks` is [B, N]."""
    sinks = sinks.float().unsqueeze(1)
    top = maximum.maximum(sinks)
    shift = top.where(top != -torch.inf, 0)
    of_keys = total * (maximum - shift).exp()
    total = of_keys + (sinks - shift).exp()
    return output.mul_((of_keys / total.where(total != 0, 1)).unsqueeze(-1)), top, total


def sinks_gradient(d_output: Tensor, output: Tensor, log_sums: Tensor, sinks: Tensor, has_keys: Tensor) -> Tensor:
    """[B, N]. A sink takes its share from every value alike, so it is −share · (d_output · output), summed."""
    terms = (sinks.float().unsqueeze(1) - log_sums).exp() * (d_output * output).sum(-1, dtype=torch.float32)
    return -terms.where(has_keys.view(*terms.shape[:2], 1), 0).sum(1)


def log_sums_of(maximum: Tensor, total: Tensor) -> Tensor:
    return maximum.float() + total.float().log()
