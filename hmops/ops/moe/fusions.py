"""The steps between the products of an expert layer's backward. `sorted_indices` [T, K] has each slot's row."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hmops.core.checks import INTEGERS, check_dtype, check_floats, check_shape
from hmops.core.fusion import define_fusion
from hmops.kernels.interface import Spec
from hmops.ops.moe.primitives import permute_op, swiglu_op, unpermute_op
from hmops.reference import moe as reference

Bind = Callable[..., Any]


def _check_rows(sorted_indices: Spec, *shape: int | str) -> int:
    check_shape("sorted_indices", sorted_indices, *shape)
    check_dtype("sorted_indices", sorted_indices, *INTEGERS)
    return sorted_indices.shape[0] * sorted_indices.shape[1]


def _spread_shapes(tokens: Spec, sorted_indices: Spec) -> Spec:
    check_floats("tokens", tokens, "T", "H")
    return Spec((_check_rows(sorted_indices, tokens.shape[0], "K"), tokens.shape[1]), tokens.dtype)


def _spread(bind: Bind, tokens: Tensor, sorted_indices: Tensor) -> Tensor:
    """Sorting the slots by their rows puts each in its row."""
    return bind(permute_op.primitive, tokens, sorted_indices)[0]


def _slot_gradients_shapes(
    z: Spec, u: Spec | None, probs: Spec, sorted_indices: Spec, wanted: list[bool]
) -> tuple[Spec, Spec, Spec]:
    check_floats("probs", probs, "T", "K")
    check_floats("z", z, _check_rows(sorted_indices, *probs.shape), "2·I")
    if z.shape[1] % 2:
        raise ValueError(f"z has {z.shape[1]} columns, expected an even number")
    activations = Spec((z.shape[0], z.shape[1] // 2), z.dtype)
    if u is not None:
        check_shape("u", u, *activations.shape)
        check_dtype("u", u, z.dtype)
    elif any(wanted[:2]):
        raise ValueError("u is None, but d_z or d_probs is wanted")
    return z, probs, activations


def _slot_gradients(
    bind: Bind, wanted: Any, z: Tensor, u: Tensor | None, probs: Tensor, sorted_indices: Tensor, limit: float | None
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    rows, a = sorted_indices.flatten(), bind(swiglu_op.primitive, z, limit)
    w = _spread(bind, probs.flatten().unsqueeze(-1), rows.unsqueeze(-1))
    # Unpermuting with K = 1 and every row in its place scales the rows. Its backward then gives w·u and ⟨u, a⟩.
    in_place = torch.arange(rows.shape[0], dtype=torch.int32, device=rows.device)
    weighted = wanted.weighted and bind(unpermute_op.primitive, a, in_place, w)
    if not (wanted.d_z or wanted.d_probs):
        return None, None, weighted
    flags = [bool(wanted.d_z), bool(wanted.d_probs)]
    d_a, d_w = bind(torch.ops.hmops.moe_token_unpermute_backward, u, a, in_place, w, flags)
    del a
    d_z = wanted.d_z and bind(torch.ops.hmops.swiglu_backward, d_a, z, limit, [True])
    return d_z, wanted.d_probs and bind(unpermute_op.primitive, d_w, rows, None).view_as(probs), weighted


spread_op = define_fusion(
    "hmops::moe_token_spread",
    reference.moe_token_spread,
    _spread,
    _spread_shapes,
    parts=["hmops::moe_token_permute"],
    outputs=["permuted"],
    differentiable=["tokens"],
    axes={"tokens": "t h", "sorted_indices": "t k", "permuted": "slots h"},
    tokens="t slots",
    stages="""
        Invert  sorted_indices -> slot_of_row
        Gather  tokens slot_of_row -> permuted
    """,
)
slot_gradients_op = define_fusion(
    "hmops::moe_slot_gradients",
    reference.moe_slot_gradients,
    _slot_gradients,
    _slot_gradients_shapes,
    parts=[
        "hmops::moe_token_permute",
        "hmops::moe_token_unpermute",
        "hmops::moe_token_unpermute_backward",
        "hmops::swiglu",
        "hmops::swiglu_backward",
    ],
    outputs=["d_z", "d_probs", "weighted"],
    differentiable=["z", "u", "probs"],
    axes={"z": "slots halves", "u weighted": "slots i", "probs sorted_indices": "t k"},
    tokens="t slots",
    stages="""
        Silu       z -> activation
        Mul        activation z -> a
        Gather     probs sorted_indices -> w
        Weigh      w a -> weighted
        ProbsGrad  u a sorted_indices -> d_probs
        SlotsGrad  w u -> a_grad
        GateGrad   a_grad z -> gate_grad
        UpGrad     a_grad z -> up_grad
        Concat     gate_grad up_grad z -> d_z
    """,
)
