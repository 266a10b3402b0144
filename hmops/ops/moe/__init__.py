"""What an expert layer needs around the gate and the grouped matmul."""

from torch import Tensor

from hmops.core.checks import check_convertible, check_range, check_tensor
from hmops.core.torch_glue.numpy_options import python_number
from hmops.ops.moe.primitives import permute_op, swiglu_op, unpermute_op


def moe_token_permute(tokens: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Copy each of `tokens` [T, H] once for each of its experts `indices` [T, K], and sort the copies by expert.

    The sort of the slots t·K + k is stable, and puts those with a negative index, which go to no expert, last.
    Returns permuted [T·K, H], and each slot's row in it as int32 [T·K].
    """
    return permute_op(tokens, indices)


def moe_token_unpermute(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None = None) -> Tensor:
    """out[t] = Σₖ probs[t, k]·permuted_tokens[sorted_indices[t·K + k]]. With no `probs`, the slots in order."""
    return unpermute_op(permuted_tokens, sorted_indices, probs)


def swiglu(x: Tensor, dim: int = -1, limit: float | None = None) -> Tensor:
    """silu(first half)·second half along `dim`. `limit` clamps the first from above and the second on both sides."""
    dim = python_number(dim)
    if dim == -1:
        return swiglu_op(x, limit)
    check_tensor("swiglu", "x", x)
    check_convertible("swiglu: dim", dim, int)
    check_range("swiglu: dim", dim, -x.ndim, x.ndim - 1)
    return swiglu_op(x.movedim(dim, -1), limit).movedim(-1, dim)
