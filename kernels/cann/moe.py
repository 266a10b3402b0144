"""Token permutation and SwiGLU."""

import math
from functools import partial

import torch
from torch import Tensor

from hmops.kernels.cann.kernel import VendorKernel
from hmops.kernels.cann.limits import at_most
from hmops.kernels.cann.operands import dense
from hmops.kernels.cann.vendor import VendorOp, chip
from hmops.kernels.interface import Spec
from hmops.kernels.transfer import upload
from hmops.reference.moe import dropped_last

_PERMUTE = VendorOp("npu_moe_token_permute")
_PERMUTE_BACKWARD = VendorOp("npu_moe_token_permute_grad")
_UNPERMUTE = VendorOp("npu_moe_token_unpermute")
_UNPERMUTE_BACKWARD = VendorOp("npu_moe_token_unpermute_grad")
_SWIGLU = VendorOp("npu_swiglu")
_SWIGLU_BACKWARD = VendorOp("npu_swiglu_backward")
_MAX_SLOTS = 2**24 - 2


def _permute(tokens: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The vendor sorts only numbers from 0 to `_MAX_SLOTS`."""
    return _PERMUTE(dense(tokens), dense(dropped_last(indices).clamp(max=_MAX_SLOTS)))


def _permute_backward(d_permuted: Tensor, sorted_indices: Tensor, indices: Tensor) -> Tensor:
    d_permuted = dense(d_permuted)
    like_tokens = d_permuted[: len(indices)]  # the vendor reads only the shape and dtype of the tokens
    return _PERMUTE_BACKWARD(like_tokens, d_permuted, dense(indices), _rows(sorted_indices, d_permuted))


def _rows(sorted_indices: Tensor, like: Tensor) -> Tensor:
    """Rows on the device are unchecked, so they are clamped."""
    return upload(dense(sorted_indices.clamp(0, len(sorted_indices) - 1), torch.int32), like.device)


def _unpermute_operands(sorted_indices: Tensor, probs: Tensor | None, like: Tensor) -> tuple[Tensor, Tensor | None]:
    return _rows(sorted_indices, like), None if probs is None else dense(probs)


def _unpermute(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None) -> Tensor:
    return _UNPERMUTE(dense(permuted_tokens), *_unpermute_operands(sorted_indices, probs, permuted_tokens))


def _unpermute_backward(
    d_y: Tensor, permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    return _UNPERMUTE_BACKWARD(dense(permuted_tokens), dense(d_y), *_unpermute_operands(sorted_indices, probs, d_y))


def _clamped(x: Tensor, limit: float | None) -> Tensor:
    """The vendor's SwiGLU has no limit, and its clipped one has no backward."""
    if limit is None:
        return dense(x)
    gate, up = x.chunk(2, -1)
    return torch.cat([gate.clamp(max=limit), up.clamp(-limit, limit)], -1)


def _swiglu(x: Tensor, limit: float | None) -> Tensor:
    return _SWIGLU(_clamped(x, limit))


def _swiglu_backward(d_y: Tensor, x: Tensor, limit: float | None) -> Tensor:
    clamped = _clamped(x, limit)
    d_x = _SWIGLU_BACKWARD(dense(d_y), clamped)
    return d_x if limit is None else d_x.masked_fill_(clamped.abs() < x.abs(), 0)


def _slot_limits(op: VendorOp, slots: Spec | None) -> str | None:
    """`slots` is [T, K]."""
    if (reason := op.missing()) or slots is None:
        return reason
    too_many = at_most("T·K", math.prod(slots.shape), _MAX_SLOTS)
    return too_many or (None if chip() == "950" else at_most("K", slots.shape[1], 512))


def _swiglu_limits(op: VendorOp, x: Spec, limit: float | None) -> str | None:
    """We clamp in x's dtype. A rounded limit would switch the gradient off at other values than the reference does."""
    exact = (
        limit is None or x.dtype == torch.float32 or torch.tensor(limit, dtype=x.dtype, device="cpu").item() == limit
    )
    return op.missing() or (None if exact else f"needs a limit that x's dtype holds exactly, not {limit}")


def _has_a_limit(limit: float | None) -> str | None:
    return None if limit is None else "it would apply the limit in passes of its own"


KERNELS = {
    "moe_token_permute": VendorKernel(_permute, lambda indices: _slot_limits(_PERMUTE, indices)),
    "moe_token_permute_backward": VendorKernel(
        _permute_backward, lambda indices: _slot_limits(_PERMUTE_BACKWARD, indices)
    ),
    "moe_token_unpermute": VendorKernel(_unpermute, lambda probs: _slot_limits(_UNPERMUTE, probs)),
    "moe_token_unpermute_backward": VendorKernel(
        _unpermute_backward, lambda probs: _slot_limits(_UNPERMUTE_BACKWARD, probs)
    ),
    "swiglu": VendorKernel(_swiglu, partial(_swiglu_limits, _SWIGLU), defers=_has_a_limit),
    "swiglu_backward": VendorKernel(_swiglu_backward, partial(_swiglu_limits, _SWIGLU_BACKWARD), defers=_has_a_limit),
}
