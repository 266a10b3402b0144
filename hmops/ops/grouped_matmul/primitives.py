"""Grouped matmul's two group types, each the other's transpose, and the form of the second that accumulates."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from hmops.core.checks import INTEGERS, check_dtype, check_floats, check_shape
from hmops.core.define import define_accumulating_op, define_op
from hmops.kernels.interface import Spec
from hmops.ops.grouped_matmul import shards
from hmops.ops.index_lists import check_ends, check_sizes
from hmops.reference import grouped_matmul as reference
from hmops.reference.grouped_matmul import group_ends
from hmops.reference.precision import wide_dtype

Bind = Callable[..., Tensor]


def _check_operands(x: Spec, weight: Spec, group_list: Spec, group_list_type: int, *groups: str) -> None:
    check_floats("x", x, "M", "K")
    check_shape("weight", weight, *groups, x.shape[1], "N")
    check_dtype("weight", weight, x.dtype)
    check_shape("group_list", group_list, weight.shape[0] if groups else "G")
    check_dtype("group_list", group_list, *INTEGERS)
    if group_list_type not in (0, 1):
        raise ValueError(f"group_list_type is {group_list_type}, expected 0 (running ends) or 1 (sizes)")


def _matmul_shapes(x: Spec, weight: Spec, bias: Spec | None, group_list: Spec, group_list_type: int) -> Spec:
    _check_operands(x, weight, group_list, group_list_type, "G")
    if bias is not None:
        check_shape("bias", bias, weight.shape[0], weight.shape[2])
        check_dtype("bias", bias, x.dtype, wide_dtype(x.dtype))
    return Spec((x.shape[0], weight.shape[2]), x.dtype)


def _outer_shapes(x: Spec, weight: Spec, group_list: Spec, group_list_type: int) -> Spec:
    _check_operands(x, weight, group_list, group_list_type)
    return Spec((group_list.shape[0], x.shape[0], weight.shape[1]), x.dtype)


def main_grad_dtypes(operands: torch.dtype) -> tuple[torch.dtype, ...]:
    """Megatron's buffers are float32, or bfloat16 under `--grad-reduce-in-bf16`."""
    return (torch.float32, torch.float64) if operands == torch.float64 else (torch.float32, torch.bfloat16)


def _check_accumulate(main_grad: Spec, x: Spec, weight: Spec, group_list: Spec, group_list_type: int) -> None:
    check_shape("main_grad", main_grad, *_outer_shapes(x, weight, group_list, group_list_type).shape)
    check_dtype("main_grad", main_grad, *main_grad_dtypes(x.dtype))


def _check_matmul_groups(x: Tensor, group_list: Tensor, group_list_type: int) -> None:
    (check_sizes if group_list_type else check_ends)("group_list", group_list.tolist(), x.shape[0])


def _check_outer_groups(weight: Tensor, group_list: Tensor, group_list_type: int) -> None:
    _check_matmul_groups(weight, group_list, group_list_type)


def matmul_vjp(
    bind: Bind,
    needs: Collection[str],
    d_y: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    group_list: Tensor,
    group_list_type: int,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    groups = group_list, group_list_type
    d_x = bind(matmul_op, d_y, weight.mT, None, *groups) if "x" in needs else None
    d_weight = None
    if "weight" in needs:
        # In the weight's own layout, or autograd would transpose a copy of every expert.
        is_transposed = weight.stride(-2) == 1 and weight.stride(-1) != 1
        d_weight = bind(outer_op, d_y.mT, x, *groups).mT if is_transposed else bind(outer_op, x.mT, d_y, *groups)
    if bias is None or "bias" not in needs:
        return d_x, d_weight, None
    d_y = d_y.to(bias.dtype)
    ones = torch.ones_like(d_y.narrow(-1, 0, min(1, d_y.shape[-1])))  # a bias is the weight of an input of ones
    return d_x, d_weight, bind(outer_op, ones.mT, d_y, *groups).sum(-2)


def _outer_vjp(
    bind: Bind, needs: Collection[str], d_y: Tensor, x: Tensor, weight: Tensor, group_list: Tensor, group_list_type: int
) -> tuple[Tensor | None, Tensor | None]:
    groups = group_list, group_list_type
    d_x = bind(matmul_op, weight, d_y.mT, None, *groups).mT if "x" in needs else None
    return d_x, bind(matmul_op, x.mT, d_y, None, *groups) if "weight" in needs else None


def _covered(group_list: Tensor | None, group_list_type: int, total: int) -> int:
    """How many rows are in some group: all of them, for all that is known, if the list's values are not."""
    return total if group_list is None else int(group_ends(group_list, group_list_type, total)[-1:].sum())


def _matmul_flops(x: Spec, weight: Spec, group_list: Tensor | None, group_list_type: int) -> int:
    return 2 * _covered(group_list, group_list_type, x.shape[0]) * weight.shape[1] * weight.shape[2]


def _outer_flops(x: Spec, weight: Spec, group_list: Tensor | None, group_list_type: int) -> int:
    return 2 * _covered(group_list, group_list_type, x.shape[1]) * x.shape[0] * weight.shape[1]


def _past_the_groups(rows: Tensor, group_list: Tensor, group_list_type: int) -> Tensor:
    return torch.arange(len(rows), device="cpu") >= _covered(group_list, group_list_type, len(rows))


_GROUP_ENDS = "GroupEnds group_list* -> ends*\n"

matmul_op = define_op(
    "hmops::grouped_matmul",
    reference.grouped_matmul,
    matmul_vjp,
    _matmul_shapes,
    bilinear=[("x", "weight")],
    differentiable=("x", "weight", "bias"),
    host_inputs=("group_list",),
    check_values=_check_matmul_groups,
    axes={"x": "m k", "weight": "g k n", "bias": "g n", "y": "m n"},
    tokens="m",
    independent="m n",
    # A rank's y is zero in the rows of the others' groups. Along k, every rank would add the bias.
    summed=lambda bias: "g k" if bias is None else "g",
    on_shard=shards.matmul,
    padding=lambda x, group_list, group_list_type: {"m": _past_the_groups(x, group_list, group_list_type)},
    flops=_matmul_flops,
    stages=_GROUP_ENDS + "Matmul x weight* ends -> product\nAddBias product bias* -> y",
)
outer_op = define_op(
    "hmops::grouped_matmul_outer",
    reference.grouped_matmul_outer,
    _outer_vjp,
    _outer_shapes,
    bilinear=[("x", "weight")],
    differentiable=("x", "weight"),
    host_inputs=("group_list",),
    check_values=_check_outer_groups,
    axes={"x": "m k", "weight": "k n", "y": "g m n", "group_list": "g"},
    tokens="k",
    independent="m n",
    summed="k",
    on_shard=shards.outer,
    padding=lambda weight, group_list, group_list_type: {"k": _past_the_groups(weight, group_list, group_list_type)},
    flops=_outer_flops,
    stages=_GROUP_ENDS + "Contract x weight ends -> y*",
    part_of="hmops::grouped_matmul",
)
accumulate_op = define_accumulating_op(
    "hmops::grouped_matmul_accumulate_",
    reference.grouped_matmul_accumulate_,
    _check_accumulate,
    adds=outer_op,
    stages=_GROUP_ENDS + "Contract main_grad* x weight ends -> accumulated*=main_grad",
)
