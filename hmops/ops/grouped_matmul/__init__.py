"""Grouped matmul."""

import torch
from torch import Tensor

from hmops.core.checks import check_tensor, reported_as
from hmops.core.torch_glue.numpy_options import python_number
from hmops.ops.autocast import as_autocast
from hmops.ops.grouped_matmul.main_grad import fused_grouped_matmul
from hmops.ops.grouped_matmul.packed_primitives import packed_op
from hmops.ops.grouped_matmul.packed_weight import PackedWeight
from hmops.ops.grouped_matmul.primitives import matmul_op, outer_op
from hmops.ops.index_lists import IndexList, as_index_tensor

__all__ = ["PackedWeight", "grouped_matmul"]


def grouped_matmul(
    x: Tensor,
    weight: Tensor | PackedWeight,
    bias: Tensor | None = None,
    group_list: IndexList | None = None,
    group_type: int = 0,
    group_list_type: int = 0,
    gemm_fusion: bool = False,
    original_weight: Tensor | None = None,
) -> Tensor:
    """One matmul for each group. It follows autocast, as matmul does.

    `group_type` 0: x [M, K], weight [G, K, N], bias [G, N] give [M, N]. Rows past the last group are zero.
    `group_type` 2: x [M, K], weight [K, N] give [G, M, N], where slice g contracts group g's part of K.
    `group_list` [G] holds running ends (`group_list_type` 0) or sizes (1).
    With `gemm_fusion`, backward adds the weight's gradient into `original_weight.main_grad`, if there is one.
    With `group_type` 0, `weight` may be a `PackedWeight`, which is frozen.
    """
    check_tensor("grouped_matmul", "x", x)
    if group_list is None:
        raise ValueError("grouped_matmul: group_list is None, expected each group's running end or size")
    group_type, gemm_fusion = python_number((group_type, gemm_fusion))
    if group_type not in (0, 2):
        raise ValueError(f"grouped_matmul: group_type is {group_type!r}, expected 0 or 2")
    groups = as_index_tensor("grouped_matmul", "group_list", group_list)
    left, bias = as_autocast(x), _autocast_bias(bias)
    if isinstance(weight, PackedWeight):
        if group_type != 0 or gemm_fusion:
            raise ValueError("grouped_matmul: weight is a PackedWeight, expected group_type 0 and no gemm_fusion")
        with reported_as("grouped_matmul"):
            return packed_op(left, *weight.bits(), bias, groups, group_list_type)
    check_tensor("grouped_matmul", "weight", weight)
    right = as_autocast(weight)
    if group_type == 2:
        if bias is not None or gemm_fusion:
            raise ValueError("grouped_matmul: group_type is 2, expected 0 with a bias or gemm_fusion")
        with reported_as("grouped_matmul"):
            return outer_op(left, right, groups, group_list_type)
    if gemm_fusion:
        owner = weight if original_weight is None else original_weight
        return fused_grouped_matmul((left, right, bias, groups, group_list_type), weight, owner)
    return matmul_op(left, right, bias, groups, group_list_type)


def _autocast_bias(bias: Tensor | None) -> Tensor | None:
    """A float32 bias serves every dtype as it is."""
    return as_autocast(bias) if isinstance(bias, Tensor) and bias.dtype in (torch.float16, torch.bfloat16) else bias
