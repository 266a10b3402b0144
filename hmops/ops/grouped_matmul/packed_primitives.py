"""Grouped matmul with a packed weight, and its transpose. Each is linear in x, and so the other's gradient."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hmops.core.checks import check_dtype, check_floats, check_shape
from hmops.core.define import define_op
from hmops.kernels.interface import Spec
from hmops.ops.grouped_matmul import groups, shards
from hmops.ops.grouped_matmul.packed_weight import check_blocks
from hmops.ops.grouped_matmul.primitives import outer_op
from hmops.reference import packed as reference
from hmops.reference.packed import CODES_PER_BYTE
from hmops.reference.precision import wide_dtype

Bind = Callable[..., Tensor]


def _weight_shape(codes: Spec, scales: Spec, code_format: str, block: Sequence[int]) -> tuple[int, int, int]:
    """G, N and K."""
    if code_format not in CODES_PER_BYTE:
        raise ValueError(f"code_format is {code_format!r}, expected {' or '.join(map(repr, CODES_PER_BYTE))}")
    check_shape("codes", codes, "G", "N", "K")
    check_dtype("codes", codes, torch.uint8)
    check_dtype("scales", scales, torch.uint8, torch.int32)
    check_blocks(codes, scales, code_format, block)
    return codes.shape[0], codes.shape[1], codes.shape[2] * CODES_PER_BYTE[code_format]


def _packed_shapes(
    x: Spec,
    codes: Spec,
    scales: Spec,
    code_format: str,
    block: Sequence[int],
    bias: Spec | None,
    group_list: Spec,
    group_list_type: int,
) -> Spec:
    count, outputs, inputs = _weight_shape(codes, scales, code_format, block)
    check_floats("x", x, "M", inputs)
    groups.check_list(group_list, group_list_type, count)
    if bias is not None:
        check_shape("bias", bias, count, outputs)
        check_dtype("bias", bias, x.dtype, wide_dtype(x.dtype))
    return Spec((x.shape[0], outputs), x.dtype)


def _transposed_shapes(
    x: Spec, codes: Spec, scales: Spec, code_format: str, block: Sequence[int], group_list: Spec, group_list_type: int
) -> Spec:
    count, outputs, inputs = _weight_shape(codes, scales, code_format, block)
    check_floats("x", x, "M", outputs)
    groups.check_list(group_list, group_list_type, count)
    return Spec((x.shape[0], inputs), x.dtype)


def _packed_vjp(
    bind: Bind,
    needs: Collection[str],
    d_y: Tensor,
    codes: Tensor,
    scales: Tensor,
    code_format: str,
    block: Sequence[int],
    bias: Tensor | None,
    group_list: Tensor,
    group_list_type: int,
) -> tuple[Tensor | None, Tensor | None]:
    d_x = d_bias = None
    if "x" in needs:
        d_x = bind(transposed_op, d_y, codes, scales, code_format, block, group_list, group_list_type)
    if bias is not None and "bias" in needs:
        ones = torch.ones_like(d_y[..., :1], dtype=bias.dtype)  # the input whose weight a bias is
        d_bias = bind(outer_op, ones.mT, d_y.to(bias.dtype), group_list, group_list_type).sum(-2)
    return d_x, d_bias


def _packed_jvp(
    bind: Bind,
    d_x: Tensor | None,
    d_bias: Tensor | None,
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    code_format: str,
    block: Sequence[int],
    group_list: Tensor,
    group_list_type: int,
) -> Tensor:
    d_x = torch.zeros_like(x) if d_x is None else d_x
    return bind(packed_op, d_x, codes, scales, code_format, block, d_bias, group_list, group_list_type)


def _transposed_vjp(
    bind: Bind,
    d_y: Tensor,
    codes: Tensor,
    scales: Tensor,
    code_format: str,
    block: Sequence[int],
    group_list: Tensor,
    group_list_type: int,
) -> Tensor:
    return bind(packed_op, d_y, codes, scales, code_format, block, None, group_list, group_list_type)


def _transposed_jvp(
    bind: Bind,
    d_x: Tensor,
    codes: Tensor,
    scales: Tensor,
    code_format: str,
    block: Sequence[int],
    group_list: Tensor,
    group_list_type: int,
) -> Tensor:
    return bind(transposed_op, d_x, codes, scales, code_format, block, group_list, group_list_type)


def _flops(x: Spec, codes: Spec, code_format: str, group_list: Tensor | None, group_list_type: int) -> int:
    weights_of_a_group = codes.shape[1] * codes.shape[2] * CODES_PER_BYTE[code_format]
    return 2 * groups.covered_rows(group_list, group_list_type, x.shape[0]) * weights_of_a_group


def _on_shard(
    call: Callable[..., Tensor],
    starts: Mapping[str, int],
    x: Tensor,
    codes: Tensor,
    group_list: Tensor,
    group_list_type: int,
) -> Tensor:
    return shards.matmul(call, starts, x, codes, group_list, group_list_type)


# A shard along N or K could cut through a block, so only rows and groups are sharded.
_SHARED_FACTS: dict[str, Any] = {
    "host_inputs": ("group_list",),
    "check_values": groups.check_rows,
    "tokens": "m",
    "independent": "m",
    "summed": "g",
    "on_shard": _on_shard,
    "padding": lambda x, group_list, group_list_type: {"m": groups.past_the_last(x, group_list, group_list_type)},
    "flops": _flops,
    "part_of": "hmops::grouped_matmul",
}

packed_op = define_op(
    "hmops::grouped_matmul_packed",
    reference.grouped_matmul_packed,
    _packed_vjp,
    _packed_shapes,
    jvp=_packed_jvp,
    differentiable=("x", "bias"),
    saved_for={"bias": []},
    axes={"x": "m k", "codes scales": "g _ _", "bias": "g n", "y": "m n"},
    stages=groups.ENDS_STAGE + "Matmul x codes* scales* ends -> product\nAddBias product bias* -> y",
    **_SHARED_FACTS,
)
transposed_op = define_op(
    "hmops::grouped_matmul_packed_transposed",
    reference.grouped_matmul_packed_transposed,
    _transposed_vjp,
    _transposed_shapes,
    jvp=_transposed_jvp,
    differentiable=("x",),
    axes={"x": "m n", "codes": "g n bytes", "scales": "g _ _", "y": "m k"},
    stages=groups.ENDS_STAGE + "Matmul x codes* scales* ends -> y",
    **_SHARED_FACTS,
)
