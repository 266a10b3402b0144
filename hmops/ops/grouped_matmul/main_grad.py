"""Megatron's `gemm_fusion`: backward adds the weight's gradient straight into a `main_grad` buffer.

This is the one impure path, so it is an autograd.Function of its own around an op that declares its mutation.
"""

from typing import Any

import torch
from torch import Tensor

from hmops.core.checks import check_dtype, check_tensor, is_dtensor, is_dual
from hmops.core.dispatch import backends
from hmops.core.torch_glue.torch_internals import is_exporting, under_torch_func, view_root, will_backward_reach
from hmops.ops.grouped_matmul.overwriting import (
    address_of,
    clear_once,
    clear_once_in_a_graph,
    note_forward,
    refuse_capture,
)
from hmops.ops.grouped_matmul.primitives import accumulate_op, main_grad_dtypes, matmul_op, matmul_vjp


def fused_grouped_matmul(operands: tuple[Any, ...], weight: Tensor, owner: Tensor) -> Tensor:
    """`operands` are matmul_op's, `weight` is as it was before autocast, and `owner` has the `main_grad`."""
    check_tensor("grouped_matmul", "original_weight", owner)
    compiling = torch.compiler.is_compiling()
    if under_torch_func() or is_exporting() or (not compiling and any(map(is_dual, operands))):
        parameter = owner if compiling else torch.func.debug_unwrap(owner)
        if _allocates_late(parameter) or _main_grad_of(parameter) is not None:
            raise RuntimeError(
                "grouped_matmul: gemm_fusion adds into main_grad, a side effect that torch.func, forward mode and "
                "torch.export cannot express. Pass gemm_fusion=False."
            )
        return matmul_op(*operands)
    if not compiling:
        note_forward(id(owner))
    # A reentrant checkpoint's first pass has no gradients, but overwriting must see it.
    has_work = torch.is_grad_enabled() or (compiling and _overwrites(owner))
    if not (has_work and (weight.requires_grad or owner.requires_grad)) or weight.ndim != 3:
        return matmul_op(*operands)
    # A graph would need the buffer now, and to overwrite it, its address.
    if compiling and (_allocates_late(owner) or (_overwrites(owner) and is_dtensor(owner))):
        return torch.compiler.disable(fused_grouped_matmul)(operands, weight, owner)
    options = _orientation(weight, owner), backends.forced.name
    if not compiling:
        # Megatron's FSDP binds the buffer just before backward, so it is looked up only then. The view gives the
        # weight a node of its own, about which the engine can be asked.
        x, cast_weight, *others = operands
        return _AddsIntoMainGrad.apply(x, cast_weight.view_as(cast_weight), *others, owner, None, None, *options)
    main_grad = _main_grad_of(owner)
    if main_grad is None:
        return matmul_op(*operands)
    if torch.is_grad_enabled():
        owner.grad_added_to_main_grad = True  # type: ignore[attr-defined]
    *floats, group_list, group_list_type = operands
    address, group_list = address_of(main_grad, group_list) if _overwrites(owner) else (None, group_list)
    return _AddsIntoMainGrad.apply(*floats, group_list, group_list_type, None, main_grad, address, *options)


def _allocates_late(owner: Tensor) -> bool:
    """Megatron's FSDP makes a buffer when it is asked for one, and any earlier `main_grad` may now be another's."""
    return hasattr(owner, "__fsdp_param__") and hasattr(owner, "get_main_grad")


def _main_grad_of(owner: Any) -> Tensor | None:
    if _allocates_late(owner):
        refuse_capture(owner, "get_main_grad")
        owner.main_grad = owner.get_main_grad()
    return getattr(owner, "main_grad", None)


def _overwrites(owner: Tensor) -> bool:
    return bool(getattr(owner, "overwrite_main_grad", False))


def _orientation(weight: Tensor, owner: Tensor) -> str | None:
    """How `weight` lies in `owner`, or None if that cannot be told."""
    if weight is owner:
        return "same"
    is_alias = not torch.compiler.is_compiling() and weight.data_ptr() == owner.data_ptr() != 0  # 0 in a DTensor
    if not (is_alias or view_root(weight) is view_root(owner)):  # only its shape can show that a copy is not transposed
        return "same" if weight.shape == owner.shape and weight.shape[1] != weight.shape[2] else None
    for orientation, view in (("same", weight), ("transposed", weight.mT)):
        alike = view.shape == owner.shape and view.stride() == owner.stride()
        if alike or (view.is_contiguous() and owner.is_contiguous() and view.numel() == owner.numel()):
            return orientation
    return None


def _as_groups(main_grad: Tensor, weight: Tensor, orientation: str | None) -> Tensor:
    if orientation is None:
        raise ValueError(
            "grouped_matmul: weight's layout in original_weight is unknown, expected it to be original_weight "
            "itself, or a reshaped or transposed view of all of it"
        )
    check_dtype("grouped_matmul: main_grad", main_grad, *main_grad_dtypes(weight.dtype))
    shape = weight.mT.shape if orientation == "transposed" else weight.shape
    if main_grad.shape == shape:
        return main_grad
    if main_grad.numel() != weight.numel() or not main_grad.is_contiguous():
        raise ValueError(
            f"grouped_matmul: main_grad has shape {list(main_grad.shape)} and strides {list(main_grad.stride())}, "
            f"expected {list(shape)}, or as many contiguous elements"
        )
    return main_grad.view(shape)


class _AddsIntoMainGrad(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        group_list: Tensor,
        group_list_type: int,
        owner: Tensor | None,
        main_grad: Tensor | None,
        address: Tensor | None,
        orientation: str | None,
        backend: str,
    ) -> Tensor:
        """Eager code gives `owner`. Compiled code gives its `main_grad`, and to overwrite it, its `address`."""
        ctx.save_for_backward(x, weight, bias, group_list, address)
        # Not saved: other layers add into the same bucket before backward, which would trip the version check.
        ctx.owner, ctx.main_grad = owner, main_grad
        ctx.options = group_list_type, orientation, backend
        return matmul_op(x, weight, bias, group_list, group_list_type)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, group_list, address = ctx.saved_tensors
        group_list_type, orientation, backend = ctx.options

        def is_asked_for(position: int) -> bool:
            """A pipeline may ask for dx now and dW later. Each is then computed once, and dW added once."""
            node = None if ctx.owner is None else ctx.next_functions[position][0]
            return node is None or will_backward_reach(node)

        wants_x, wants_bias = (ctx.needs_input_grad[i] and is_asked_for(i) for i in (0, 2))
        wants_weight = is_asked_for(1)
        main_grad = _main_grad_of(ctx.owner) if wants_weight and ctx.owner is not None else ctx.main_grad
        needed = wants_x, wants_weight and main_grad is None, wants_bias
        needs = [name for name, is_needed in zip(("x", "weight", "bias"), needed, strict=True) if is_needed]

        def bind(op: Any, *operands: Any) -> Tensor:
            return op.primitive(*operands, backend=backend)

        d_x, d_weight, d_bias = matmul_vjp(bind, needs, d_y, x, weight, bias, group_list, group_list_type)
        if wants_weight and main_grad is not None:
            left, right = (d_y, x) if orientation == "transposed" else (x, d_y)
            target = _as_groups(main_grad, weight, orientation)
            if address is not None:
                clear_once_in_a_graph(target, address)
            elif ctx.owner is not None and _overwrites(ctx.owner):
                clear_once(target, ctx.owner)
            bind(accumulate_op, target, left.detach().mT, right.detach(), group_list, group_list_type)
            if ctx.owner is not None:
                ctx.owner.grad_added_to_main_grad = True
            d_weight = weight.new_zeros(()).expand_as(weight)  # so that the parameter's hooks fire
        return d_x, d_weight, d_bias, *[None] * 7
