"""Token permutation and SwiGLU: src/moe/."""

from typing import Any

from torch import Tensor

from hmops.kernels.cpu.extension import native
from hmops.kernels.interface import Kernel


def permute(tokens: Tensor, indices: Tensor, out: Any) -> None:
    native.moe_token_permute(tokens, indices, *out)


def permute_backward(d_permuted: Tensor, sorted_indices: Tensor, out: Any) -> None:
    native.moe_token_permute_backward(d_permuted, sorted_indices, *out)


def unpermute(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None, out: Any) -> None:
    native.moe_token_unpermute(permuted_tokens, sorted_indices.cpu(), probs, *out)


def unpermute_backward(
    d_y: Tensor, permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None, out: Any
) -> None:
    native.moe_token_unpermute_backward(d_y, permuted_tokens, sorted_indices.cpu(), probs, *out)


def swiglu(x: Tensor, limit: float | None, out: Any) -> None:
    native.swiglu(x, limit, *out)


def swiglu_backward(d_y: Tensor, x: Tensor, limit: float | None, out: Any) -> None:
    native.swiglu_backward(d_y, x, limit, *out)


def spread(tokens: Tensor, sorted_indices: Tensor, out: Any) -> None:
    native.moe_token_spread(tokens, sorted_indices, *out)


def slot_gradients(
    z: Tensor, u: Tensor | None, probs: Tensor, sorted_indices: Tensor, limit: float | None, out: Any
) -> None:
    native.moe_slot_gradients(z, u, probs, sorted_indices, limit, *out)


KERNELS = {
    "moe_token_permute": Kernel(permute, takes_samples=True),
    "moe_token_permute_backward": Kernel(permute_backward, takes_samples=True),
    "moe_token_unpermute": Kernel(unpermute, takes_samples=True),
    "moe_token_unpermute_backward": Kernel(unpermute_backward, takes_samples=True),
    "swiglu": Kernel(swiglu),
    "swiglu_backward": Kernel(swiglu_backward),
    "moe_token_spread": Kernel(spread, takes_samples=True),
    "moe_slot_gradients": Kernel(slot_gradients, takes_samples=True),
}
