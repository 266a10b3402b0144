"""`linear_log_probs` in tiles, on this backend's products. Its logits are never rounded."""

from functools import partial

import torch
from torch import Tensor

from hmops.kernels import logit_tiles
from hmops.kernels.interface import Kernel
from hmops.kernels.triton.products import by_rows, over_tokens


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    product = a.new_empty(len(a), b.shape[1], dtype=torch.float32)
    by_rows(product[None], a[None, None], b[None, None])
    return product


def _add_over_tokens(total: Tensor, a: Tensor, b: Tensor) -> None:
    product = torch.empty_like(total)
    over_tokens(product[None], a[None, None], b[None, None])
    total.add_(product)


PRODUCTS = logit_tiles.Products(
    logit_tiles.ACCELERATOR_TILE,
    _multiply,
    lambda total, a, b: total.add_(_multiply(a, b)),
    _add_over_tokens,
    rounds_cotangents=True,
)

KERNELS = {
    "linear_log_probs": Kernel(partial(logit_tiles.forward, PRODUCTS)),
    "linear_log_probs_backward": Kernel(partial(logit_tiles.backward, PRODUCTS), rounds_inside=True),
}
