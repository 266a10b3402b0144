"""The primitives around the experts: the two token permutations and SwiGLU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hmops.core.checks import INTEGERS, check_dtype, check_floats, check_range, check_shape, holds
from hmops.core.define import define_op
from hmops.core.dispatch.choice import warn_once
from hmops.kernels.interface import Spec
from hmops.reference import moe as reference
from hmops.reference.precision import wide


def _permute_shapes(tokens: Spec, indices: Spec) -> tuple[Spec, Spec]:
    check_floats("tokens", tokens, "T", "H")
    check_shape("indices", indices, tokens.shape[0], "K")
    check_dtype("indices", indices, *INTEGERS)
    slots = indices.shape[0] * indices.shape[1]
    if isinstance(slots, int):  # a symbolic count is checked when the op runs
        check_range("the size of indices", slots, 0, 2**31 - 1)
    return Spec((slots, tokens.shape[1]), tokens.dtype), Spec((slots,), torch.int32)


def _unpermute_shapes(permuted_tokens: Spec, sorted_indices: Spec, probs: Spec | None) -> Spec:
    check_floats("permuted_tokens", permuted_tokens, "T·K", "H")
    slots, width = permuted_tokens.shape
    check_shape("sorted_indices", sorted_indices, slots)
    check_dtype("sorted_indices", sorted_indices, *INTEGERS)
    if probs is None:
        return permuted_tokens
    check_floats("probs", probs, "T", "K")
    if not holds(probs.shape[0] * probs.shape[1] == slots):
        raise ValueError(f"probs has shape {list(probs.shape)}, expected [T, K] with T·K = {slots}")
    return Spec((probs.shape[0], width), permuted_tokens.dtype)


def _check_permutation(sorted_indices: Tensor) -> None:
    rows = sorted_indices.cpu()
    if len(rows) <= 256:  # for so few, Python is quicker than torch's four calls
        is_permutation = sorted(rows.tolist()) == list(range(len(rows)))
    else:
        is_permutation = 0 <= int(rows.min()) <= int(rows.max()) == len(rows) - 1 and bool(rows.bincount().all())
    if not is_permutation:
        raise ValueError(f"sorted_indices repeats or skips a row, expected a permutation of range({len(rows)})")


def _swiglu_shapes(x: Spec, limit: float | None) -> Spec:
    check_floats("x", x, ..., "2·I")
    if x.shape[-1] % 2:
        raise ValueError(f"x has size {x.shape[-1]} along dim, expected an even one")
    if limit is not None:
        check_range("limit", limit, 0)
    if isinstance(limit, (int, float)) and limit == 0:
        warn_once("hmops' swiglu has limit=0, which makes every output zero. For no limit, pass None.")
    return Spec((*x.shape[:-1], x.shape[-1] // 2), x.dtype)


def _permute_jvp(bind: Callable[..., Any], d_tokens: Tensor, indices: Tensor) -> tuple[Tensor, None]:
    return bind(permute_op, d_tokens, indices)[0], None


def _swiglu_jvp(vjp: Callable[..., Any], d_x: Tensor) -> Tensor:
    """An element of x moves just one of y, so the gradient of y's sum holds every slope."""
    half = d_x.shape[-1] // 2
    (slopes,) = vjp(d_y=torch.ones_like(d_x.narrow(-1, 0, half)))
    terms = wide(slopes) * wide(d_x)
    return terms.narrow(-1, 0, half) + terms.narrow(-1, half, half)


# A sort needs every token, and so does a gather by its result.
permute_op = define_op(
    "hmops::moe_token_permute",
    reference.moe_token_permute,
    reference.moe_token_permute_vjp,
    _permute_shapes,
    jvp=_permute_jvp,
    hvp=lambda: None,  # it is linear
    outputs=("permuted", "sorted_indices"),
    differentiable=("tokens",),
    broadcasts=True,
    axes={"tokens": "t h", "indices": "t k", "permuted": "slots h", "sorted_indices": "slots"},
    tokens="t slots",
    independent="h",
    gathered="t slots",
    stages="""
        Sort    indices -> slot_of_row
        Gather  tokens slot_of_row -> permuted
        Invert  slot_of_row -> sorted_indices
    """,
    vjp_stages="""
        Gather    d_permuted sorted_indices -> slots_grad
        SumSlots  slots_grad -> d_tokens
    """,
)
unpermute_op = define_op(
    "hmops::moe_token_unpermute",
    reference.moe_token_unpermute,
    reference.moe_token_unpermute_vjp,
    _unpermute_shapes,
    bilinear=[("permuted_tokens", "probs")],
    differentiable=("permuted_tokens", "probs"),
    broadcasts=True,
    host_inputs=("sorted_indices",),
    check_values=_check_permutation,
    axes={"permuted_tokens": "slots h", "sorted_indices": "slots", "probs": "t k", "y": "t h"},
    tokens="t slots",
    independent="h",
    gathered="t slots",
    stages="""
        Gather   permuted_tokens sorted_indices -> slots
        Combine  slots probs -> y
    """,
    vjp_stages="""
        ProbsGrad  d_y permuted_tokens sorted_indices -> d_probs
        SlotsGrad  d_y probs -> slots_grad
        Scatter    slots_grad sorted_indices -> d_permuted_tokens
    """,
)
swiglu_op = define_op(
    "hmops::swiglu",
    reference.swiglu,
    reference.swiglu_vjp,
    _swiglu_shapes,
    jvp=_swiglu_jvp,
    hvp=reference.swiglu_hvp,
    rows=("x",),
    broadcasts=True,
    stages="""
        Silu  x -> activation
        Mul   activation x -> y
    """,
    vjp_stages="""
        GateGrad  d_y x -> gate_grad
        UpGrad    d_y x -> up_grad
        Concat    gate_grad up_grad x -> d_x
    """,
)
