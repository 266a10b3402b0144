"""`linear_log_probs` in tiles that stay in the cache, on the products of src/gemm/."""

from typing import Any

import torch
from torch import Tensor

from hmops.kernels import logit_tiles
from hmops.kernels.cpu.extension import native
from hmops.kernels.interface import Kernel


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    product = a.new_empty(len(a), b.shape[1], dtype=torch.float32)
    native.grouped_matmul(a, b.unsqueeze(0), None, torch.tensor([len(a)], device="cpu"), 0, product)
    return product


def _add(total: Tensor, a: Tensor, b: Tensor) -> None:
    native.grouped_matmul_accumulate(total.unsqueeze(0), a, b, torch.tensor([len(b)], device="cpu"), 0)


PRODUCTS = logit_tiles.Products((1152, 1024), _multiply, _add, _add)


def _spread(values: Tensor, is_scored: Tensor, fill: float = 0) -> Tensor:
    """The scored tokens' values among `fill` for the others."""
    return values.new_full((len(is_scored), *values.shape[1:]), fill).index_put_((is_scored,), values)


def log_probs(
    hidden_states: Tensor, weight: Tensor, targets: Tensor, ignore_index: int, temperature: float
) -> tuple[Tensor, ...]:
    """Ignored tokens, such as a prompt's, cost no product. Their statistics are those of logits of zero."""
    is_scored = targets.long() != ignore_index
    values, maximum, exp_sum = logit_tiles.forward(
        PRODUCTS, hidden_states[is_scored], weight, targets[is_scored], ignore_index, temperature
    )
    return _spread(values, is_scored), _spread(maximum, is_scored), _spread(exp_sum, is_scored, len(weight))


def log_probs_backward(
    d_log_probs: Tensor,
    maximum: Tensor,
    exp_sum: Tensor,
    hidden_states: Tensor,
    weight: Tensor,
    targets: Tensor,
    ignore_index: int,
    temperature: float,
    wanted: Any,
) -> tuple[Tensor | None, Tensor | None]:
    is_scored = targets.long() != ignore_index
    per_token = d_log_probs[is_scored], maximum[is_scored], exp_sum[is_scored], hidden_states[is_scored]
    d_hidden, d_weight = logit_tiles.backward(
        PRODUCTS, *per_token, weight, targets[is_scored], ignore_index, temperature, wanted
    )
    return None if d_hidden is None else _spread(d_hidden, is_scored), d_weight


KERNELS = {"linear_log_probs": Kernel(log_probs), "linear_log_probs_backward": Kernel(log_probs_backward)}
